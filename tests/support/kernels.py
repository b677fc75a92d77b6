"""Watching the ATen operations of a call, and standing in for a GPU's rounding."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Kernels(TorchDispatchMode):
    """Counts operations, and names those that wait for values and the float64 products."""

    def __init__(self):
        super().__init__()
        self.count, self.waits, self.doubles = 0, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        if func.overloadpacket is aten.index:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = not _WAITS.isdisjoint(func.tags)
        self.waits += [str(func)] * waits
        if func.overloadpacket in PRODUCTS and args[0].dtype == torch.float64:
            self.doubles.append(str(func))
        return func(*args, **(kwargs or {}))


def kernels_of(call, *args):
    """Those of a warm call."""
    call(*args)
    with Kernels() as kernels:
        call(*args)
    return kernels


class Rounding(TorchDispatchMode):
    """These kernels keep `bits` of each float32 operand's significand; TF32 has 11."""

    def __init__(self, kernels, bits=11):
        super().__init__()
        self.kernels, self.unit = kernels, 2 ** (24 - bits)

    def rounded(self, value):
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        return ((value.view(torch.int32) + self.unit // 2) & -self.unit).view(torch.float32)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in self.kernels:
            args = [self.rounded(value) for value in args]
        return func(*args, **(kwargs or {}))
