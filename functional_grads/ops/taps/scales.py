"""The scales and shifts of normalisation: `Σ g·x̂` and `Σ g`, with the fused kernel kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...rows import Dense, Rows, widened
from ..batch_norm import unambiguous
from ..context import Context
from ..norms import autocast_widens, for_group_norm
from ..registry import rule
from .tape import Site

Normalise = Callable[[Tensor, Any, Any], Tensor]
"""`(x, weight, bias) -> out`, where the samples have joined the first axis of `x`."""


@rule(F.layer_norm, first=True)
def layer_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if context.create_graph:
        return NotImplemented
    shape = tuple(normalized_shape)

    def normalise(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return func(x, shape, weight, bias, eps)

    return _run(context, normalise, input, weight, bias, shape, channels_first=False)


@rule(F.rms_norm, first=True)
def rms_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    shape = tuple(normalized_shape)

    def normalise(x: Tensor, weight: Any, _: Any) -> Tensor:
        return func(x.to(input_dtype), shape, weight, eps)  # the default eps follows the dtype

    input_dtype = input.dtype
    return _run(context, normalise, input, weight, None, shape, channels_first=False)


@rule(F.group_norm, first=True)
def group_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    def normalise(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return torch.group_norm(for_group_norm(context, x), num_groups, weight, bias, eps)

    return _run(context, normalise, input, weight, bias, input.shape[1:2], channels_first=True)


@rule(F.batch_norm, first=True)
def batch_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training or running_mean is None or running_var is None:
        return NotImplemented
    if context.batch is not None and (
        context.batch.holds(running_mean) or context.batch.holds(running_var)
    ):
        return NotImplemented

    def normalise(x: Tensor, weight: Any, bias: Any) -> Tensor:
        mean, variance = running_mean, running_var
        if weight is None and x.dtype.itemsize > mean.dtype.itemsize:
            mean, variance = mean.to(x.dtype), variance.to(x.dtype)
        return unambiguous(lambda x: func(x, mean, variance, weight, bias, False, 0.0, eps), x)

    return _run(context, normalise, input, weight, bias, input.shape[1:2], channels_first=True)


@rule(F.batch_norm, F.group_norm, F.instance_norm, first=True)
def in_one_dtype(
    context: Context, func: Callable[..., Any], input: Tensor, *rest: Any, **kw: Any
) -> Any:
    """The kernels take half-precision inputs beside float32 weights; `vmap` of them does not."""
    if input.element_size() >= 4 or not context.vmap_safe:
        return NotImplemented
    if (
        context.batch is not None and func is not F.instance_norm
    ):  # that backward pass is not batched
        return NotImplemented
    if not any(getattr(other, "dtype", None) == torch.float32 for other in (*rest, *kw.values())):
        return NotImplemented
    out = context.run(func, input.float(), *rest, **kw)
    return out if func is F.group_norm and autocast_widens(input) else out.to(input.dtype)


def _run(
    context: Context,
    normalise: Normalise,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    channels_first: bool,
) -> Any:
    site = Site.of(context, weight, bias)
    if site is None or not site.takes(input) or not input.numel() or not shape:
        return NotImplemented
    size = torch.Size(shape).numel()

    def apply(x: Tensor, weight: Any, bias: Any) -> Tensor:
        if not channels_first:
            return normalise(x, weight, bias)
        return normalise(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2])

    def total(g: Tensor) -> Rows:
        if channels_first:
            sums = g.sum([1, *range(3, g.dim())])
        else:
            sums = g.reshape(len(g), -1, size).sum(1)
        return Dense(sums.view(len(g), shape[0], -1))

    def of_weight(g: Tensor, x: Tensor) -> Rows:
        standard = widened(apply(widened(x), None, None))
        return total(standard.mul_(g) if len(x) == len(g) else standard * g)

    with site:
        x = site.enter(input)
        factors = of_weight, lambda g, _: total(widened(g))
        return site.leave(apply(x, *site.values), factors, x)
