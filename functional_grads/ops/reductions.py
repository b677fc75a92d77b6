"""Reductions and scans: global along the axes that they run over, and local on the rest."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .pointwise import identity, pointwise
from .registry import Context, Func, footprint, name_of, rule, spellings
from .steps import Cut, Link, Step, Tensors, aligned, axes_of, each, one_step
from .windows import sizes

_TOTALS = (torch.sum, torch.mean, Tensor.sum, Tensor.mean)


class _Total(Step):
    """A sum or a mean. Its gradient is an expanded view, so a global pooling costs no memory."""

    axes: tuple[int, ...]
    divisor: int

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        shape = sizes(cut.needs[0])
        kept = [1 if axis in self.axes else size for axis, size in enumerate(shape)]
        return [(grad / self.divisor).reshape(len(grad), *kept).expand(-1, *shape)]


@footprint("sum mean amax amin logsumexp")
def reduction(
    func: Any, input: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Step | None:
    if not input.dtype.is_floating_point:
        return None
    if not input.ndim:
        return identity(input, view=False) if func in _TOTALS and not kwargs else None
    if kwargs.keys() - {"correction", "unbiased", "p", "ord", "axis"}:
        return None
    dim = kwargs.pop("axis", dim)
    axes = tuple(range(input.ndim)) if dim in (None, (), []) else axes_of(dim, input.ndim)
    kept = [axis for axis in range(input.ndim) if keepdim or axis not in axes]
    shape = [1 if axis in axes else input.shape[axis] for axis in kept]
    links = tuple(None if axis in axes else Link(kept.index(axis)) for axis in range(input.ndim))
    pooled, shifted = math.prod(input.shape[axis] for axis in axes), [axis + 1 for axis in axes]

    def run(crop: Tensor) -> Tensor:
        return func(crop, dim=shifted, keepdim=keepdim, **kwargs)

    if func not in _TOTALS:
        return Step([input], shape, [links], run, work=pooled)
    step = _Total([input], shape, [links], run, linear=True, work=0)
    step.axes, step.divisor = axes, pooled if func.__name__ == "mean" else 1
    return step


@footprint("var std")
def spread(func: Any, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Step | None:
    kwargs.update(zip(("unbiased", "keepdim"), args, strict=False))
    return None if isinstance(dim, bool) else reduction(func, input, dim, **kwargs)


@footprint("norm")
def norm(func: Any, input: Tensor, p: Any = "fro", dim: Any = None, **kwargs: Any) -> Step | None:
    given = {name: value for name, value in kwargs.items() if value is not None}
    return None if p == "nuc" else reduction(func, input, dim, p=2 if p == "fro" else p, **given)


@footprint("", torch.linalg.vector_norm)
def _vector_norm(func: Any, input: Tensor, ord: Any = 2, *args: Any, **kwargs: Any) -> Step | None:
    return reduction(func, input, *args, ord=ord, **kwargs)


@footprint("max min")
def extreme(func: Any, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    largest = func.__name__ == "max"
    if dim is None:  # as `amax`, it shares the gradient between ties
        return reduction(torch.amax if largest else torch.amin, input)
    if isinstance(dim, Tensor):
        return pointwise(func, input, dim)
    values, places = (max_or_min(input, dim, keepdim, func=func, part=part) for part in (0, 1))
    return (torch.return_types.max if largest else torch.return_types.min)((values, places))


@one_step
def max_or_min(input: Tensor, dim: Any, keepdim: bool, *, func: Any, part: int) -> Tensor:
    """The values or the indices of `func(input, dim)`: an operation with one result."""
    return func(input, dim if isinstance(dim, int) else dim[0], keepdim)[part]


@footprint("", max_or_min)
def _part_of_extreme(_: Any, input: Tensor, dim: int, keepdim: bool, **which: Any) -> Step | None:
    step = reduction(partial(max_or_min, **which), input, dim, keepdim)
    if step is not None and which["part"]:
        step.dtype = torch.long
    return step


@footprint("softmax log_softmax softmin cumsum cumprod logcumsumexp")
def along(func: Any, input: Tensor, dim: int, *, dtype: Any = None, **kwargs: Any) -> Step | None:
    if dtype not in (None, input.dtype) or not input.dtype.is_floating_point or "out" in kwargs:
        return None
    (axis,) = axes_of(dim, input.ndim)
    links = [aligned(input.ndim, but=(axis,))]
    return Step([input], input.shape, links, lambda crop: func(crop, axis + 1), work=3)


@footprint("gather")
def gather(func: Any, input: Tensor, dim: int, index: Tensor) -> Step | None:
    (axis,) = axes_of(dim, input.ndim)
    if (*input.shape[:axis], index.shape[axis], *input.shape[axis + 1 :]) != index.shape:
        return None

    def run(*crops: Tensor) -> Tensor:
        values, places = (each(crop, max(map(len, crops))) for crop in crops)
        return values.gather(axis + 1, places)

    links = [aligned(input.ndim, but=(axis,)), aligned(input.ndim)]
    step = Step([input, index], index.shape, links, run)
    step.linear_in = (0,)
    return step


@rule(*spellings("logcumsumexp pdist"))
def with_logarithms(context: Context, func: Func, *_: Any, **__: Any) -> Any:
    """Their backward passes have no finite derivatives at a cotangent of zero."""
    context.require_plain_double_backward(name_of(func))
    return NotImplemented
