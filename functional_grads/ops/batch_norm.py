"""BatchNorm and InstanceNorm, and what they mean once a batch is split into samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import torch_private
from ..rows import widened
from .norms import affine_factors, mixes_dtypes, standardised
from .registry import Context, Func, Operation, other_spellings
from .steps import Cut, Step, Tensors, aligned, each, folded, per_channel

_IN_CACHE = 2**19
_WORTH_WIDENING = 2**18


class BatchNorm(NamedTuple):
    func: Func
    input: Tensor
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    """Whether the input's own statistics are used."""
    momentum: float = 0.1
    eps: float = 1e-5


def _instance_norm(func: Func, *args: Any, use_input_stats: bool, **options: Any) -> BatchNorm:
    """`F.instance_norm` passes all its options to a mode by name."""
    return BatchNorm(func, *args, training=use_input_stats, **options)  # type: ignore[misc]


def _kernel(function: Callable[..., Any], flag: str) -> Callable[..., BatchNorm]:
    names = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"

    def signature(_: Any, *args: Any, cudnn_enabled: bool = True, **named: Any) -> BatchNorm:
        named = {"training" if name == flag else name: value for name, value in named.items()}
        return BatchNorm(function, **dict(zip(names, args, strict=False)), **named)

    return signature


BATCH_NORM = Operation(
    {BatchNorm: [F.batch_norm], _kernel(F.batch_norm, "training"): other_spellings(F.batch_norm)}
)
INSTANCE_NORM = Operation(
    {
        _instance_norm: [F.instance_norm],
        _kernel(F.instance_norm, "use_input_stats"): other_spellings(F.instance_norm),
    }
)


@BATCH_NORM.factors
def _factors(context: Context, call: BatchNorm) -> Any:
    func, input, running_mean, running_var, weight, bias, training, _, eps = call
    if training or running_mean is None or running_var is None or mixes_dtypes(context, call):
        return NotImplemented
    if (batch := context.batch) is not None and (
        batch.holds(running_mean) or batch.holds(running_var)
    ):
        return NotImplemented

    def normalise(x: Tensor, weight: Any, bias: Any) -> Tensor:
        mean, variance = running_mean, running_var
        if weight is None and x.dtype.itemsize > mean.dtype.itemsize:
            mean, variance = mean.to(x.dtype), variance.to(x.dtype)
        return unambiguous(lambda x: func(x, mean, variance, weight, bias, False, 0.0, eps), x)

    return affine_factors(context, normalise, input, weight, bias, input.shape[1:2], True)


@BATCH_NORM.form
def _batch_norm_form(context: Context, call: BatchNorm) -> Any:
    func, input, running_mean, running_var, weight, bias, training, momentum, eps = call
    if mixes_dtypes(context, call):
        return context.run(*call._replace(input=input.float())).to(input.dtype)
    affine = isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter)
    if training and (fixed := context.batch_statistics(input, running_mean, running_var, affine)):
        return context.run(func, input, *fixed, weight, bias, False, momentum, eps)
    if training:
        _update_statistics(context, call, [0, *range(2, input.dim())])
    if training and context.create_graph and input.numel() > input.shape[1:2].numel():
        return _by_arithmetic(input, [0, *range(2, input.dim())], weight, bias, eps)
    stored = (None, None) if training else (running_mean, running_var)
    return unambiguous(lambda x: func(x, *stored, weight, bias, training, momentum, eps), input)


@INSTANCE_NORM.form
def _instance_norm_form(context: Context, call: BatchNorm) -> Any:
    func, input, _, _, weight, bias, own_statistics, momentum, eps = call
    if mixes_dtypes(context, call):
        return _instance_norm_form(context, call._replace(input=input.float())).to(input.dtype)
    if not own_statistics:
        return context.run(*call._replace(func=F.batch_norm, momentum=0.0))
    _update_statistics(context, call, list(range(2, input.dim())))
    if context.create_graph and input.shape[2:].numel() > 1:
        return _by_arithmetic(input, range(2, input.dim()), weight, bias, eps)
    return unambiguous(lambda x: func(x, None, None, weight, bias, True, momentum, eps), input)


def _update_statistics(context: Context, call: BatchNorm, axes: list[int]) -> None:
    """The function may go on to read them. The kernel would write to the buffers, unseen."""
    if call.running_mean is None or call.running_var is None or not call.momentum:
        return
    if getattr(call.input, "is_traced", False) or math.prod(call.input.shape[a] for a in axes) < 2:
        return
    variance, mean = torch.var_mean(widened(call.input.detach()), axes)
    for old, own in ((call.running_mean, mean), (call.running_var, variance)):
        own = (own if 0 in axes else own.mean(0)).to(old.dtype)
        context.redirect(old, old * (1 - call.momentum) + own * call.momentum)


def _by_arithmetic(
    input: Tensor, axes: Iterable[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """The kernel's third derivative, which a penalty on forward mode takes, is wrong or missing."""
    shape = -1, *[1] * (input.dim() - 2)
    weight, bias = (None if own is None else own.reshape(shape) for own in (weight, bias))
    return standardised(input, axes, weight, bias, eps)[0].to(input.dtype)


def unambiguous(normalise: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """`normalise(input)`, past a fault in the backward pass of torch's CPU kernel.

    With an axis of length one, a transposed tensor can be channels-last without looking it. If
    only one of the input and the output's gradient is so, the kernel reads both in one order.
    """
    if getattr(input, "is_traced", False):  # its trace comes back here with real values
        return normalise(input)
    if not input.is_cpu or input.dim() not in (4, 5) or 1 not in input.shape:
        return normalise(input)
    layout = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
    if torch_private.level_of(input) != -1:
        input = input.contiguous()
    elif not input.is_contiguous() and input.is_contiguous(memory_format=layout):
        input = input.clone(memory_format=layout)  # the same order, with strides that show it
    out = normalise(input)
    recorded = out if out.requires_grad else torch_private.innermost(out)
    if recorded.requires_grad:
        recorded.register_hook(_contiguous)
    return out


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


@BATCH_NORM.footprint
@INSTANCE_NORM.footprint
def _footprint(call: BatchNorm) -> Step | None:
    _, input, mean, variance, weight, bias, training, _, eps = call
    if training or mean is None or variance is None or mean.shape != input.shape[1:2]:
        return None
    return _Affine(input, mean, variance, weight, bias, eps)


class _Affine(Step):
    """With stored statistics: a scale and a shift for each channel."""

    mixes, fresh = (1,), True

    def __init__(
        self,
        input: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> None:
        super().__init__([input], input.shape, [aligned(input.ndim, but=(1,))], linear=True)
        self.mean, self.variance, self.eps = mean, variance, eps
        self.weight, self.bias = weight, bias

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        state = self.mean, self.variance, self.weight, self.bias
        return folded(lambda x: F.batch_norm(x, *state, eps=self.eps), crops[0], len(self.shape))

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        scaled = grad * self.scale
        return [scaled if scaled.dtype == grad.dtype else scaled.to(grad.dtype)]

    def overwrite(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        scale = self.scale
        large = grad.is_cpu and grad.ndim > 3 and grad.numel() > _WORTH_WIDENING
        if large and grad.stride(2) == 1:
            # With channels last, a scale for a whole line makes the kernel's inner loop long.
            line = scale.expand(*scale.shape[:-1], grad.shape[-1])
            scale = line.movedim(0, -1).contiguous().movedim(-1, 0)
        return [grad.mul_(scale)]

    def weights(self) -> Sequence[Tensor | None]:
        return self.weight, self.bias

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Tensor:
        if place:
            return per_channel(grad, 2)
        centred = crop - self.mean.view(self.scale.shape)
        centred, rows = each(centred, len(grad)), max(1, _IN_CACHE // grad[0].numel())
        pairs = zip(grad.split(rows), centred.split(rows), strict=True)
        sums = [per_channel(g * x, 2) for g, x in (pairs if grad.is_cpu else [(grad, centred)])]
        return torch.cat(sums) * (self.variance + self.eps).rsqrt_()

    @cached_property
    def scale(self) -> Tensor:
        scale = (self.variance + self.eps).rsqrt_()
        scale = scale if self.weight is None else scale * self.weight
        return scale.view(-1, *[1] * (len(self.shape) - 2))
