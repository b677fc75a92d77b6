"""Receptive fields: following an axis of the input through a trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private, trees
from ..ops import Join, Step, identity
from ..ops.footprints.links import Link, Table
from ..ops.footprints.windows import Interval
from .graph import Node
from .trace import DECLINED, Trace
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
    """

    size: tuple[int, ...]
    stride: tuple[int | float, ...]
    offset: tuple[int, ...]
    made_global_by: tuple[str | None, ...]


class AxisField(NamedTuple):
    """The field along one axis of the input, which ends up as `axis` of the output."""

    axis: int
    size: int
    stride: Fraction
    offset: int
    period: int
    """Outputs this far apart have cones of the same shape."""

    def origin(self, position: int) -> int:
        return self.offset + position * self.stride.numerator // self.stride.denominator


def field_along(nodes: Sequence[Node], root: Node, output: Node, axis: int) -> AxisField | str:
    """The field along one of the input's axes, or the operation that makes it global."""
    axes = follow(nodes, root, axis)
    end = axes[output]
    if isinstance(end, str):
        return end
    fields = {output: [(position, position + 1) for position in range(output.shape[end])]}
    strides = {output: Fraction(1)}
    for node in reversed(nodes):
        for operand, link in links_of(node, axes) if node in fields else ():
            assert link is not None
            read = fields[node] if type(link) is Link else [link.field(*f) for f in fields[node]]
            fields[operand] = _joined(fields[operand], read) if operand in fields else read
            # Paths differ where one resizes to the other's odd size; the plainer one is meant.
            stride = strides[node] * link.ratio
            strides[operand] = min(
                strides.get(operand, stride), stride, key=lambda s: s.denominator
            )
    stride = strides[root]
    starts = [math.floor(position * stride) for position in range(output.shape[end])]
    offset = min(low - start for (low, _), start in zip(fields[root], starts, strict=True))
    stop = max(high - start for (_, high), start in zip(fields[root], starts, strict=True))
    period = math.lcm(*[own.denominator for own in strides.values()])
    return AxisField(end, stop - offset, stride, offset, period)


def _joined(a: list[Interval], b: list[Interval]) -> list[Interval]:
    return [(min(p, r), max(q, s)) for (p, q), (r, s) in zip(a, b, strict=True)]


def links_of(node: Node, axes: dict[Node, int | str]) -> list[tuple[Node, Link | None]]:
    """The operands that still have the followed axis, each with its link."""
    assert node.step is not None
    pairs = zip(node.inputs, node.step.links, strict=True)
    return [(n, links[axis]) for n, links in pairs if isinstance(axis := axes.get(n), int)]


def follow(
    nodes: Sequence[Node], root: Node, axis: int, in_runs: bool = False
) -> dict[Node, int | str]:
    """Which axis of each node the input's `axis` has become, or what made it global.

    An axis that wraps around or is joined to another has no one stride, but can be read `in_runs`.
    """
    axes: dict[Node, int | str] = {root: axis}
    for node in nodes:
        if root.live and not node.live:
            continue
        causes = [cause for n in node.inputs if isinstance(cause := axes.get(n), str)]
        links = [link for _, link in links_of(node, axes)]
        targets = {None if link is None else link.axis for link in links}
        end = targets.pop() if len(targets) == 1 else None
        if causes:
            axes[node] = causes[0]
        elif in_runs and end is not None:
            axes[node] = end
        elif any(isinstance(link, Table) and link.wraps for link in links):
            axes[node] = "circular pad" if node.name == "pad" else node.name
        elif end is None or (isinstance(node.step, Join) and node.step.axis == end and links[1:]):
            axes[node] = node.name
        else:
            axes[node] = end
    return axes


def fields_of(trace: Trace, output: Tensor, axes: Sequence[int]) -> list[AxisField | str] | None:
    """The fields of a traced function's output; None if no gradient reaches the input."""
    end = trace.resolved(output)
    if isinstance(end, Node):
        return [field_along(trace.nodes, trace.root, end, a) for a in axes] if end.live else None
    crossings = trace.crossings([end])
    if not crossings:
        return None
    causes = [follow(trace.nodes, trace.root, axis)[crossings[0].node] for axis in axes]
    operation = crossings[0].operation.removeprefix("Tensor.")
    return [cause if isinstance(cause, str) else operation for cause in causes]


class Unknown(Step):
    """Every output may read every element of every operand. It only ever runs whole."""


class ShapeTrace(Trace):
    """A trace for geometry alone: an unknown operation is asked for its shape, and not run."""

    def unknown_step(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Step | None:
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
    return Unknown(operands, result.shape, links, dtype=result.dtype)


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
