"""Following an axis of the input through a trace, while axes are split, merged and permuted.

A position along the followed axis is a number whose *digits* lie in the axes of each node. In an
image's tokens, the row is the high digit of the token's number. In windows of 7, the row divided by
7 is a digit of the window's number, and the remainder one of the token's. A reshape only moves
digits. An operation that mixes a low digit, as attention in windows does, makes the position
coarser; one that mixes the highest makes the axis global.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..ops import Join, Reshape, Step
from ..ops.footprints.links import Link, Spread, Strided, Table
from .nodes import Node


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
    kept = []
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
