"""A trace whose weights are differentiated."""

from __future__ import annotations

from torch import Tensor

from .. import torch_private, trees
from ..interpreter.graph import survey
from .graph import Node
from .trace import Trace
from .traced import Traced


class WeightTrace(Trace):
    """Every use of a differentiated weight must be a step that can give that weight's rows."""

    def real(self, tensor: Traced, operation: str) -> Tensor:
        if tensor.node.live:
            self.give_up(f"`{operation}` is not a local operation")
        return super().real(tensor, operation)

    def is_constant(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None:
            base = torch_private.base_of(tensor)
            if base is None or id(base) not in self.weights or not _is_reshape(tensor, base):
                self.give_up("a layer's weight is computed from other tensors")
            self.weights[id(tensor)] = base
        return super().is_constant(tensor)

    def accepts(self, node: Node) -> bool:
        assert node.step is not None and node.call is not None
        covered = [*node.step.weights(), *(operand.value for operand in node.inputs)]
        used = {id(t) for t in trees.operands(node.call[1:])} & self.weights.keys()
        if node.live and not used <= set(map(id, covered)):
            self.give_up(f"`{node.name}` has no windowed gradient for its weight")
        return True


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    same = base.is_contiguous() and view.is_contiguous() and base.numel() == view.numel()
    return same and not survey([view], [base], {}).functions
