"""Operations that write or pick by index, which `vmap` would run slowly, wrongly or not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import trees
from .registry import Context, in_place_forms, rule, spellings

_THROUGH_A_COPY = in_place_forms(
    "clamp clip lerp renorm tril triu cumsum addcmul addcdiv addmm baddbmm "
    "scatter scatter_reduce index_copy masked_scatter"
)


@rule(*_THROUGH_A_COPY)
def through_a_copy(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if context.own_batch() is None or not args:
        return NotImplemented
    target, *rest = args
    # The clone is what a backward pass reads, since the target is about to be overwritten.
    result = context.run(_THROUGH_A_COPY[func], target.clone(), *rest, **kwargs)
    return context.run(Tensor.copy_, target, result)


@rule(*spellings("select_scatter"))
def select_scatter(
    context: Context, func: Callable[..., Any], input: Tensor, src: Tensor, dim: int, index: int
) -> Any:
    """Its rule scatters many copies of `src` to one place, and each would get the gradient."""
    if not context.vmap_safe or input.select(dim, index).shape != src.shape:
        return NotImplemented
    dim, index = dim % input.dim(), index % input.shape[dim]
    return torch.slice_scatter(input, src.unsqueeze(dim), dim, index, index + 1)


@rule(*spellings("masked_select"))
def masked_select(
    context: Context, func: Callable[..., Any], input: Tensor, mask: Tensor, **options: Any
) -> Any:
    """The rule of its backward pass cannot broadcast the input."""
    if not context.vmap_safe or context.batch is not None:
        return NotImplemented
    return func(*torch.broadcast_tensors(input, mask), **options)


@rule(*spellings("index_fill"))
def index_fill(
    context: Context, func: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Its rule writes each sample's value into the tensor that they share."""
    batch = context.own_batch()
    if batch is None or not any(map(batch.holds, trees.operands((input, args, kwargs)))):
        return NotImplemented
    return context.run(Tensor.index_fill_, batch.spread(input), *args, **kwargs)
