"""A slice, transpose or cast of a weight is still that weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_private, trees
from ...rows import Window
from ..context import Context
from ..registry import rule
from .tape import Weight

_METHODS = "t transpose swapaxes permute movedim reshape flatten unflatten squeeze unsqueeze "
_METHODS += "chunk split tensor_split narrow select unbind"
_VIEWS = [getattr(owner, name) for name in _METHODS.split() for owner in (Tensor, torch)]
_VIEWS += [Tensor.view, Tensor.__getitem__, Tensor.T.__get__, Tensor.mT.__get__]  # type: ignore[attr-defined]
_COPIES: list[Any] = [
    Tensor.to,
    Tensor.contiguous,
    Tensor.float,
    Tensor.half,
    Tensor.bfloat16,
    Tensor.double,
]


def _weight(context: Context, args: Any, kwargs: Any) -> Weight | None:
    weight = context.tape.weight(args[0]) if context.tape is not None and args else None
    level = context.batch.level if context.batch else None
    if weight is None or not torch.is_grad_enabled() or torch_private.transform_level() != level:
        return None
    others = trees.flatten((args[1:], kwargs))[0]
    bounds = [b for s in others if isinstance(s, slice) for b in (s.start, s.stop, s.step)]
    return None if any(isinstance(other, Tensor) for other in others + bounds) else weight


@rule(*_VIEWS, first=True)
def view(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weight = _weight(context, args, kwargs)
    if weight is None or weight.leaf is None or context.tape is None:
        return NotImplemented
    if any(isinstance(option, torch.dtype) for option in (*args, *kwargs.values())):
        return NotImplemented  # `view(dtype)` has no gradient
    whole = context.tape.values[weight.leaf]
    if not whole.is_contiguous() or torch_private.storage_id(
        weight.value
    ) != torch_private.storage_id(whole):
        return NotImplemented
    result, values = func(*args, **kwargs), func(weight.value, *args[1:], **kwargs)
    for tensor, value in zip(trees.tensors(result), trees.tensors(values), strict=True):
        if (
            torch_private.storage_id(value) == torch_private.storage_id(whole)
            and value.dtype == whole.dtype
        ):
            offset = value.storage_offset() - whole.storage_offset()
            window = Window(tuple(value.shape), value.stride(), int(offset))
            context.tape.track(tensor, Weight(weight.leaf, value, window))
    return result


@rule(*_COPIES, first=True)
def copy(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weight = _weight(context, args, kwargs)
    if weight is None or context.tape is None:
        return NotImplemented
    value = func(weight.value, *args[1:], **kwargs)
    if value is weight.value:
        return args[0]
    if value.device != weight.value.device or not value.is_floating_point():
        return NotImplemented
    # A view of the copy, for each sample: copying the expanded weight would cost a row each.
    result = _Copied.of(context, args[0], value)
    context.tape.track(result, weight._replace(value=value))
    context.freeze([value], "a cast of a weight")
    return result


class _Copied(torch.autograd.Function):
    """`value`, which is a copy of `source`, standing for it in the graph."""

    is_ours = True

    @staticmethod
    def of(context: Context, source: Tensor, value: Tensor) -> Tensor:
        if (batch := context.batch) is None:
            return _Copied.apply(source, [value])
        physical = batch.unwrap(source)
        with torch_private.OneLevelDown():
            return batch.wrap(_Copied.apply(physical, [value.expand(physical.shape)]))

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: list[Tensor]) -> Tensor:
        ctx.dtype = source.dtype
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.to(ctx.dtype), None
