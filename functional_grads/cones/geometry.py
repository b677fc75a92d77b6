"""Receptive fields, read off a trace that runs on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private, trees
from ..ops import Step, identity
from ..ops.footprints.windows import Interval
from .axes import Cause, Chain, Digit, End, Path, Unknown, count, ends_of
from .nodes import Node
from .trace import DECLINED, Trace, is_global
from .traced import Traced


@dataclass(frozen=True)
class ReceptiveField:
    """Along each spatial axis, output `i` depends on `size` inputs from `offset + ⌊i·stride⌋` on.

    Attributes:
        size: The field's length, in input positions.
        stride: How far it moves for each output position: a fraction after upsampling.
        offset: Where the first output's field starts: negative in the padding.
        made_global_by: The operation that made the axis global, or None. A global axis has the
            input's whole length as its size, and a stride and offset of zero.
        unknown: The operation with no footprint at which the axis was lost, or None. The size is
            then the input's whole length too, but only as a bound: the field may be small.
    """

    size: tuple[int, ...]
    stride: tuple[int | float, ...]
    offset: tuple[int, ...]
    made_global_by: tuple[str | None, ...]
    unknown: tuple[str | None, ...] = ()


class AxisField(NamedTuple):
    """The field along one axis of the input."""

    axis: int | None
    """The axis of the output that it ends up as; None if it was flattened with others."""
    size: int
    stride: Fraction
    offset: int
    period: int
    """Outputs this far apart have cones of the same shape."""

    def origin(self, position: int) -> int:
        return self.offset + position * self.stride.numerator // self.stride.denominator


def field_along(end: End, output: Node) -> AxisField:
    """The widest field of the output's positions, had the tensors no edges."""
    path, positions = end.path, range(count(end.digits))
    fields: dict[Node, list[Interval]] = {}
    strides: dict[Node, Fraction] = {}
    periods = set[int]()

    def pull(operand: Node, chain: Chain, read: list[Interval], stride: Fraction) -> None:
        for link, _ in reversed(chain):
            read, stride = [link.field(*interval) for interval in read], stride * link.ratio
            if link is not chain[0][0]:
                periods.add(stride.denominator)
        fields[operand] = _joined(fields[operand], read) if operand in fields else read
        # Paths differ where one resizes to the other's odd size; the plainer one is meant.
        strides[operand] = min(strides.get(operand, stride), stride, key=lambda s: s.denominator)

    pull(output, end.chain, [(position, position + 1) for position in positions], Fraction(1))
    for node, operands in reversed(path.chains.items()):
        for operand, chain in operands if node in fields else ():
            pull(operand, chain, fields[node], strides[node])
    stride, field = strides[path.root], fields[path.root]
    starts = [position * stride.numerator // stride.denominator for position in positions]
    offset = min(low - start for (low, _), start in zip(field, starts, strict=True))
    stop = max(high - start for (_, high), start in zip(field, starts, strict=True))
    period = math.lcm(*periods, *[own.denominator for own in strides.values()])
    axis = end.digits[0].axis
    whole = end.digits == (Digit(axis, 1, output.shape[axis]),)
    return AxisField(axis if whole else None, stop - offset, stride, offset, period)


def _joined(a: list[Interval], b: list[Interval]) -> list[Interval]:
    return [(min(p, r), max(q, s)) for (p, q), (r, s) in zip(a, b, strict=True)]


def fields_of(trace: Trace, output: Tensor) -> list[AxisField | Cause] | None:
    """The field along each axis of a traced function's input; None if no gradient reaches it."""
    end = trace.resolved(output)
    if isinstance(end, Node):
        ends = ends_of(trace.nodes, trace.root, end) if end.live else None
        return ends and [own if isinstance(own, Cause) else field_along(own, end) for own in ends]
    if not (crossings := trace.crossings([end])):
        return None
    node, _, operation, is_known = crossings[0]
    paths = [Path(trace.root, axis).follow(trace.nodes) for axis in range(len(trace.root.shape))]
    places = [path.places[node] for path in paths]
    return [own if isinstance(own, Cause) else Cause(operation, is_known) for own in places]


class ShapeTrace(Trace):
    """A trace for geometry alone: an unknown operation is asked for its shape, and not run."""

    def unknown_step(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Step | None:
        if self.autocasts():  # the meta device would give the wrong dtype
            return None
        with torch_private.outside_transforms():
            return _unknown(func, args, kwargs)


def _unknown(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Step | None:
    def blank(tensor: Tensor) -> Tensor:
        live = type(tensor) is Traced and tensor.requires_grad
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=live)

    operands = trees.operands((args, kwargs))
    args, kwargs = trees.map_operands(blank, (args, kwargs))
    try:
        result = func(*args, **kwargs)
    except DECLINED:  # it needs real values
        return None
    storages = map(torch_private.storage_id, trees.operands((args, kwargs)))
    if type(result) is not Tensor or not result.requires_grad:
        return None
    if torch_private.storage_id(result) in storages:
        return None
    links = [(None,) * operand.ndim for operand in operands]
    step = Unknown(operands, result.shape, links, dtype=result.dtype)
    step.is_global = is_global(func, args, kwargs)
    return step


class ForwardTrace(ShapeTrace):
    """Geometry from what the forward pass reads, for functions whose backward we cannot see."""

    def met_function(self, name: str) -> None:
        pass

    def check_context(self, func: Callable[..., Any]) -> None:
        pass

    def tracks_gradients(self) -> bool:
        return True

    def carries_gradients(self, dtype: torch.dtype) -> bool:
        return True

    def step_for(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.register_hook:
            return torch.zeros((), requires_grad=True).register_hook(args[1])
        if func is Tensor.retain_grad:
            return args[0]
        return super().step_for(func, args, kwargs)

    def bypassed(self, func: Any, args: Any) -> Any:
        """A custom function that returns its input gets a view of it from autograd."""
        if func is not torch.ops.aten.view.default or tuple(args[1]) != args[0].shape:
            return super().bypassed(func, args)
        step = identity(args[0], view=True)
        return self.record(step, Tensor.view, args, {}, [args[0]])
