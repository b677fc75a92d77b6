"""Copies, casts and constants. A cast of a weight is still that weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from .footprints.links import aligned
from .footprints.step import Cut, Step
from .pointwise import identity, is_plain, probe
from .registry import Context, footprint, functions, rule_for_weights
from .taps.function import Function
from .taps.tape import known_weight


@rule_for_weights(*functions("to contiguous float half bfloat16 double"))
def cast_of_weight(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weight = known_weight(context, args, kwargs)
    if weight is None:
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


class _Copied(Function):
    """`value`, which is a copy of `source`, standing for it in the graph."""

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


@footprint("clone contiguous")
def copy(func: Any, input: Tensor, memory_format: Any = None) -> Step:
    return identity(input, view=func is Tensor.contiguous)


@footprint("detach data")
def detach(func: Any, input: Tensor) -> Step:
    step = identity(input, view=True)
    step.detaches = True
    return step


class _Cast(Step):
    source: torch.dtype

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        return [grad.to(self.source)]


@footprint("to type type_as float double half bfloat16 bool int long cpu cuda")
def cast(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    others = [probe(arg, 0) if isinstance(arg, Tensor) else arg for arg in args]
    if is_plain(input):  # only its dtype and device come from the traced tensor
        return func(input, *others, **kwargs)
    empty = probe(input, input.ndim - 1)
    result = func(empty, *others, **kwargs)
    if not isinstance(result, Tensor):  # `x.type()` names the type
        return result
    if result.device != empty.device or any(isinstance(arg, Tensor) for arg in kwargs.values()):
        return None
    if any(isinstance(arg, Tensor) for arg in args):
        return input.to(result.dtype, copy=result is not empty)
    if result is empty and "memory_format" not in kwargs:
        return input
    dtype, links = result.dtype, [aligned(input.ndim)]
    step = _Cast([input], input.shape, links, lambda crop: crop.to(dtype), dtype=dtype, linear=True)
    step.source, step.view = input.dtype, dtype == input.dtype
    return step


@footprint("new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like full_like")
def constant(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "memory_format" in kwargs:  # the caller cares for the layout, which only a real run has
        return None
    blank = torch.empty((), dtype=input.dtype, device=input.device).expand(input.shape)
    return None if is_plain(input) else func(blank, *args, **kwargs)


def as_autocast(arguments: Any, dtype: torch.dtype) -> Any:
    """An operation's arguments as autocast hands them to a kernel that it runs in `dtype`."""
    kept = lambda t: not t.is_floating_point() or t.dtype == torch.float64  # noqa: E731
    return trees.map_operands(lambda t: t if kept(t) else t.to(dtype), arguments)


def autocasts(tensor: Tensor) -> bool:
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
