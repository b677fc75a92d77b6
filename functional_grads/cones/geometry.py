"""Receptive fields, read off a trace that runs on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private, trees
from ..ops import Join, Reshape, Step, identity
from ..ops.steps import Link, Spread, Strided, Table
from ..ops.windows import Interval
from .cone import Node
from .trace import DECLINED, Trace, Traced, is_global

# Following an axis of the input through a trace, while axes are split, merged and permuted. A
# position along the followed axis is a number whose *digits* lie in the axes of each node. In an
# image's tokens, the row is the high digit of the token's number. In windows of 7, the row divided
# by 7 is a digit of the window's number, and the remainder one of the token's. A reshape only moves
# digits. An operation that mixes a low digit, as attention in windows does, makes the position
# coarser; one that mixes the highest makes the axis global.


class Digit(NamedTuple):
    """`index // stride % extent`, of the index along one `axis` of a node."""

    axis: int
    stride: int
    extent: int


Digits = tuple[Digit, ...]
"""A position, from its highest digit to its lowest."""
Chain = list[tuple[Link, int]]
"""The links from an operand's positions to a node's, each with the number of positions it gives."""


class Cause(NamedTuple):
    """The operation at which an axis was lost."""

    operation: str
    known: bool = True
    """Whether it is known to be global. If not, it only has no footprint."""
    order: int = 0
    """Its place in the trace."""

    def __str__(self) -> str:
        return f"`{self.operation}` " + ("makes `fn` global" if self.known else "has no footprint")


class Unknown(Step):
    """Every output may read every element of every operand. It only ever runs whole."""

    is_global = False


class Path:
    """Where one axis of the input is in each node that depends on it.

    Args:
        in_runs: Follow the axis also where it wraps around or is joined to another. It then has no
            one stride, but each output still reads a run of it.
    """

    def __init__(self, root: Node, axis: int, in_runs: bool = False) -> None:
        self.root, self.axis, self.in_runs = root, axis, in_runs
        self.places: dict[Node, Digits | Cause] = {root: (Digit(axis, 1, root.shape[axis]),)}
        self.chains: dict[Node, list[tuple[Node, Chain]]] = {}
        """For each node that still has the axis, the operands that it has it from."""
        self._seen = 0

    def follow(self, nodes: Sequence[Node]) -> Path:
        """Take in the nodes that a trace has added since the last call."""
        for node in nodes[self._seen :]:
            if (node.live or not self.root.live) and not self.places.keys().isdisjoint(node.inputs):
                self.places[node] = self.place_in(node)
            self._seen += 1
        return self

    def place_in(self, node: Node) -> Digits | Cause:
        """The axis in the node that comes next, of which some operand has it."""
        step, found = node.step, list[tuple[Node, Digits, Chain]]()
        assert step is not None
        lost = Cause(node.name, not isinstance(step, Unknown) or step.is_global, self._seen)
        known = [self.places.get(operand) for operand in node.inputs]
        if causes := [place for place in known if isinstance(place, Cause)]:
            return causes[0]
        for operand, place, links in zip(node.inputs, known, step.links, strict=True):
            if place is not None:
                assert not isinstance(place, Cause)
                found.append((operand, *_through(step, links, operand.shape, place)))
        if not (finest := _agreed([digits for _, digits, _ in found])):
            return lost
        for _, digits, chain in found:
            if not self.in_runs and any(type(link) is Table and link.wraps for link, _ in chain):
                return lost._replace(operation="circular pad") if node.name == "pad" else lost
            chain += _rescaled(count(digits), count(finest))
        if (
            not self.in_runs
            and isinstance(step, Join)
            and step.axis == finest[0].axis
            and found[1:]
        ):
            return lost
        self.chains[node] = [(operand, chain) for operand, _, chain in found]
        return finest


class End(NamedTuple):
    """A followed axis in the output: its digits there, and a last chain that leads to them."""

    path: Path
    digits: Digits
    chain: Chain

    def positions(self, along: Sequence[Tensor]) -> Tensor:
        """The position of each of some elements, given their index along every axis."""
        found = along[0] * 0
        for axis, stride, extent in self.digits:
            found = found * extent + along[axis] // stride % extent
        return found


def ends_of(
    nodes: Sequence[Node], root: Node, output: Node, in_runs: bool = False
) -> list[End | Cause]:
    """For each axis of the input, where it is in `output`, or what made it global.

    An axis that has one of the output's to itself is counted in that one's positions. Axes that
    were flattened into one keep the positions that they had before.
    """
    paths = [Path(root, axis, in_runs).follow(nodes) for axis in range(len(root.shape))]
    places = [path.places[output] for path in paths]
    tops = [own[0] for own in places if not isinstance(own, Cause)]
    shared = [top.axis for top in tops if top.extent > 1]
    alone = {top.axis for top in tops if shared.count(top.axis) <= (top.extent > 1)}
    ends: list[End | Cause] = []
    for path, place in zip(paths, places, strict=True):
        if isinstance(place, Cause):
            ends.append(place)
        elif place[0].axis in alone and _is_highest(place[0], output.shape):
            ends.append(End(path, *_widened(place, output.shape)))
        elif place[0].axis in alone and not in_runs:
            ends.append(Cause("reshape"))
        else:
            kept = next((n for n, own in enumerate(place) if n and own.axis in alone), len(place))
            ends.append(End(path, place[:kept], _rescaled(count(place), count(place[:kept]))))
    return ends


def count(digits: Digits) -> int:
    """How many positions the digits tell apart."""
    return math.prod([digit.extent for digit in digits]) if digits else 0


def _through(
    step: Step, links: Sequence[Link | None], shape: Sequence[int], digits: Digits
) -> tuple[Digits, Chain]:
    """The leading digits that survive a step from an operand of this `shape`, and their chain."""
    top, first = digits[0], links[digits[0].axis]
    if first is not None and type(first) is not Link and _is_highest(top, shape):
        extent = step.shape[first.axis]
        return (Digit(first.axis, 1, extent),), [*_widened(digits, shape)[1], (first, extent)]
    kept: list[Digit] = []
    for digit in digits:
        if type(link := links[digit.axis]) is Link:
            parts = [digit._replace(axis=link.axis)]
        else:
            parts = _reshaped(digit, shape, step.shape) if isinstance(step, Reshape) else []
        for part in parts:
            if kept and kept[-1][:2] == (part.axis, part.stride * part.extent):
                part = part._replace(extent=kept.pop().extent * part.extent)
            kept.append(part)
        if count(tuple(parts)) < digit.extent:
            break
    return tuple(kept), _rescaled(count(digits), count(tuple(kept))) if kept else []


def _reshaped(digit: Digit, old: Sequence[int], new: Sequence[int]) -> list[Digit]:
    """A digit's parts in another shape, as far as its axes divide them evenly."""
    low = digit.stride * math.prod(old[digit.axis + 1 :])  # in the flattened tensor
    high, parts = low * digit.extent, []
    for axis, extent in enumerate(new):
        stride = math.prod(new[axis + 1 :])
        start, stop = max(low, stride), min(high, stride * extent)
        if start < stop:
            if start % stride or start % low or stop % start or stride * extent % stop:
                break
            parts.append(Digit(axis, start // stride, stop // start))
    return parts


def _agreed(positions: Sequence[Digits]) -> Digits:
    """The finest position with which each of several agrees, as far as that one goes.

    In a product of queries and keys, the low digit of one is a row and that of the other a column.
    """
    finest = max(positions, key=count)
    while finest and all(positions):
        totals = [min(count(own), count(finest)) for own in positions]
        pairs = zip(positions, totals, strict=True)
        if all(() != _leading(own, total) == _leading(finest, total) for own, total in pairs):
            return finest
        finest = finest[:-1]
    return ()


def _is_highest(digit: Digit, shape: Sequence[int]) -> bool:
    return digit.stride * digit.extent == shape[digit.axis]


def _widened(digits: Digits, shape: Sequence[int]) -> tuple[Digits, Chain]:
    """The position as the whole of the axis whose highest digit is its own."""
    axis, _, extent = digits[0]
    chain = _rescaled(count(digits), extent) + _rescaled(extent, shape[axis])
    return (Digit(axis, 1, shape[axis]),), chain


def _leading(digits: Digits, total: int) -> Digits:
    """The highest part of a position that tells `total` positions apart, if there is one."""
    kept: list[Digit] = []
    for axis, stride, extent in digits:
        if extent % total == 0:
            return (*kept, Digit(axis, stride * extent // total, total))
        if total % extent:
            break
        kept.append(Digit(axis, stride, extent))
        total //= extent
    return ()


def _rescaled(old: int, new: int) -> Chain:
    """From `old` positions to `new` ones, where one number divides the other."""
    if old == new:
        return []
    factor = max(old, new) // min(old, new)
    return [((Strided if old > new else Spread)(0, factor, factor), new)]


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
        if not end.live or (ends := ends_of(trace.nodes, trace.root, end)) is None:
            return None
        return [own if isinstance(own, Cause) else field_along(own, end) for own in ends]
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
