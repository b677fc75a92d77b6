"""Operations on a tensor's storage, which `vmap` would get wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import Unsupported
from ..ops.registry import name_of, rule, spellings
from .context import Context


@rule(Tensor.stride)
def stride(context: Context, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    context.reads_strides = True
    return NotImplemented


@rule(*spellings("as_strided as_strided_ as_strided_copy"))
def as_strided(
    context: Context, func: Callable[..., Any], input: Tensor, *_: Any, **__: Any
) -> Any:
    """It goes by storage, so each sample needs a stretch of that to itself. Batching and taps may
    also change a layout, which only a function that asks for the strides will notice."""
    if (batch := context.batch) is None:
        if context.tape is not None and not (context.reads_strides or input.is_contiguous()):
            raise Unsupported(f"`fn` gives `{name_of(func)}` fixed strides")
        return NotImplemented
    if batch.count > 1 and 0 in torch_private.innermost(input).stride():
        raise Unsupported(f"`fn` calls `{name_of(func)}` on a weight")
    if batch.holds(input):
        physical = batch.unwrap(input).detach()
        pairs = zip(physical.shape[1:], physical.stride()[1:], strict=True)
        if batch.count > 1 and physical.stride(0) <= sum((n - 1) * step for n, step in pairs):
            raise Unsupported(f"`fn` calls `{name_of(func)}` where samples are interleaved")
        if not (context.reads_strides or physical[0].is_contiguous()):
            raise Unsupported(f"`fn` gives `{name_of(func)}` fixed strides")
    return NotImplemented


@rule(Tensor.detach_, torch.detach_)
def detach_(context: Context, func: Callable[..., Any], tensor: Tensor) -> Any:
    batch = context.own_batch()
    if torch_private.level_of(tensor) > 1:
        # In place, only the innermost transform would stop.
        context.redirect(tensor, tensor.detach())
    if batch is None or not batch.holds(tensor):
        return NotImplemented
    physical, _ = torch_private.split_batch_axis(tensor, batch.level)
    with torch_private.OneLevelDown():
        physical.detach_()
    return tensor


@rule(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(context: Context, func: Callable[..., Any], tensor: Tensor, value: Tensor) -> Any:
    batch = context.batch
    if batch is None or not (batch.holds(tensor) or batch.holds(value)):
        return NotImplemented
    if batch is not context.own_batch() or (tensor.shape, tensor.dtype) != (
        value.shape,
        value.dtype,
    ):
        raise Unsupported("`fn` gives `Tensor.data` another shape or dtype")
    if not batch.holds(tensor):
        context.mutation.spread(tensor, "Tensor.data")
    physical, axis = torch_private.split_batch_axis(tensor, batch.level)
    assert axis is not None
    values = batch.unwrap(value.detach()).movedim(0, axis)
    with torch_private.OneLevelDown():
        if torch_private.transform_level() is not None:
            raise Unsupported("`fn` sets `Tensor.data` inside another transform")
        if not values.is_set_to(physical):  # as after `tensor.data *= mask`
            physical.data = torch.empty_like(physical).copy_(values)
    return None
