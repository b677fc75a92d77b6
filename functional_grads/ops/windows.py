"""Windows of a tensor, and the one operation that moves data between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..indexing import Interval

_DENSE_ENOUGH = 1.5
"""Positions are taken as one interval if that is no more than this many times as long."""


class Span(NamedTuple):
    """Along one axis, `P` intervals of one length. A single start serves all of them."""

    starts: tuple[int, ...]
    size: int

    def intervals(self) -> list[Interval]:
        return [(start, start + self.size) for start in self.starts]

    def positions(self) -> np.ndarray:
        """`(P, size)`, rising along each row."""
        return np.add.outer(self.starts, np.arange(self.size))


class Selection(Span):
    """A span with gaps: any `size` positions for each box.

    That is what a box becomes when its axes are merged, as an image's are into tokens. A block
    holds the selected positions side by side, so an operation that treats all positions of an axis
    alike need not know of the gaps.
    """

    _positions: np.ndarray

    def __new__(cls, positions: np.ndarray) -> Selection:
        if len(positions) > 1 and (positions == positions[0]).all():
            positions = positions[:1]
        self = super().__new__(cls, tuple(positions[:, 0].tolist()), positions.shape[1])
        self._positions = positions
        return self

    def intervals(self) -> list[Interval]:
        """The interval around each box's positions."""
        return list(zip(self.starts, (self._positions[:, -1] + 1).tolist(), strict=True))

    def positions(self) -> np.ndarray:
        return self._positions

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is Selection and np.array_equal(self._positions, other._positions)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = Span.__hash__


Window = tuple[Span, ...]
"""A span for each axis of a tensor: `P` boxes of one shape, which may reach past its edges."""


class Block(NamedTuple):
    """A tensor's values in a window. `data` is `(P, *sizes)`, or `(1, *sizes)` if all agree."""

    data: Tensor
    window: Window


def whole(shape: Iterable[int]) -> Window:
    return tuple(Span((0,), extent) for extent in shape)


def box(bounds: Iterable[Interval]) -> Window:
    return tuple(Span((low,), high - low) for low, high in bounds)


def dense(tensor: Tensor) -> Block:
    return Block(tensor.unsqueeze(0), whole(tensor.shape))


def sizes(window: Window) -> list[int]:
    return [span.size for span in window]


def count(window: Window) -> int:
    """`P`, the number of boxes."""
    for starts, _ in window:
        if len(starts) > 1:
            return len(starts)
    return 1


def volume(window: Window) -> int:
    """The elements in one box."""
    elements = 1
    for _, size in window:
        elements *= size
    return elements


def spanning(intervals: Sequence[Interval]) -> Span:
    """The shortest span that holds each of the intervals."""
    if len(intervals) == 1:
        ((low, high),) = intervals
        return Span((low,), max(high - low, 0))
    size = max(max([high - low for low, high in intervals]), 0)
    return Span(_shared([low for low, _ in intervals]), size)


def covering(positions: np.ndarray, extent: int) -> Span:
    """A span inside `[0, extent)` that holds, for each row, the `positions` that lie there."""
    rows = np.sort(np.where(positions < 0, extent, positions), 1)
    kept = rows < extent
    kept[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    counts = kept.sum(1)
    if not (size := int(counts.max())):
        return Span((0,), 0)
    lows = np.where(counts > 0, rows[:, 0], rows[:, 0].min())
    longest = int((np.where(kept, rows, -1).max(1) + 1 - lows).max())
    if longest <= _DENSE_ENOUGH * size:
        return Span(_shared(np.minimum(lows, extent - longest).tolist()), longest)
    if counts.min() == size:
        return Selection(rows[kept].reshape(-1, size))
    filled = []  # all boxes have one size, so the smaller take in some neighbours
    for row, own, low in zip(rows, kept, np.minimum(lows, extent - size), strict=True):
        spare = np.setdiff1d(np.arange(low, low + size), row[own], assume_unique=True)
        filled.append(np.union1d(row[own], spare[: size - own.sum()]))
    return Selection(np.stack(filled))


def solid(span: Span, extent: int) -> Span:
    """The span without its gaps."""
    return fit(spanning(span.intervals()), extent) if type(span) is Selection else span


def fit(span: Span, extent: int) -> Span:
    """A span inside `[0, extent)` that holds all of `span` that lies there."""
    if type(span) is Selection:
        positions = span.positions()
        outside = positions[:, 0].min() < 0 or positions[:, -1].max() >= extent
        return covering(positions, extent) if outside else span
    starts, size = span
    if min(starts) >= 0 and max(starts) + size <= extent:
        return span
    size = max(max([min(start + size, extent) - max(start, 0) for start in starts]), 0)
    return Span(_shared([min(max(start, 0), extent - size) for start in starts]), size)


def union(a: Window | None, b: Window, shape: Sequence[int]) -> Window:
    """Box by box, the smallest window that holds both."""
    return b if a is None or a == b else tuple(map(_either, a, b, shape))


def _either(a: Span, b: Span, extent: int) -> Span:
    if a == b:
        return a
    if type(a) is type(b) is Span:
        joined = fit(spanning([(min(p, r), max(q, s)) for p, q, r, s in _pairs(a, b)]), extent)
        if joined.size <= _DENSE_ENOUGH * (a.size + b.size):
            return joined
    elif extent in (a.size, b.size):
        return Span((0,), extent)
    boxes = max(len(a.starts), len(b.starts))
    both = [np.broadcast_to(span.positions(), (boxes, span.size)) for span in (a, b)]
    return covering(np.concatenate(both, 1), extent)


def overlap(a: Window, b: Window, shape: Sequence[int]) -> Window:
    """Box by box, the smallest window that holds what the two have in common."""
    return a if a == b else tuple(map(_common, a, b, shape))


def _common(a: Span, b: Span, extent: int) -> Span:
    if a == b:
        return a
    if type(a) is type(b) is Span:
        return fit(spanning([(max(p, r), min(q, s)) for p, q, r, s in _pairs(a, b)]), extent)
    a, b = (a, b) if type(a) is Selection else (b, a)
    if b == ((0,), extent):
        return fit(a, extent)
    return covering(np.where(places(a.positions(), b) < 0, -1, a.positions()), extent)


def places(positions: np.ndarray, span: Span) -> np.ndarray:
    """Where each box's `positions` are in a block over `span`; -1 for those that are not."""
    if type(span) is Span:
        found = positions - np.array(span.starts)[:, None]
        return np.where((found >= 0) & (found < span.size), found, -1)
    held, boxes = span.positions(), max(len(positions), len(span.starts))
    asked = np.broadcast_to(positions, (boxes, positions.shape[1]))
    found = np.stack([held[n % len(held)].searchsorted(row) for n, row in enumerate(asked)])
    found = np.minimum(found, span.size - 1)
    return np.where(np.take_along_axis(held, found, 1) == asked, found, -1)


def hull(window: Window) -> Window:
    """One box around all of a window's."""
    return tuple(
        Span((min(span.starts),), max(span.starts) - min(span.starts) + span.size)
        if type(span) is Span
        else Selection(np.unique(span.positions())[None])
        for span in window
    )


def around(boxes: Sequence[Window]) -> Window:
    """One box around several single boxes."""
    return tuple(
        spanning([(min(s.starts[0] for s in spans), max(s.starts[0] + s.size for s in spans))])
        for spans in zip(*boxes, strict=True)
    )


def slices(box: Window) -> tuple[slice, ...]:
    """A single box as an index."""
    return tuple(slice(start, start + size) for (start,), size in box)


def move(block: Block, window: Window, fill: float = 0.0) -> Tensor:
    """The block's values in another window, and `fill` wherever it has none.

    Cropping, padding and gathering patches are all this one shift, and so are their adjoints.
    """
    data = block.data
    if window == block.window:
        return data
    if (part := inside(block, window)) is not None:
        return part
    if Selection in map(type, (*block.window, *window)):
        return _select(block, window, fill)
    shifts = [
        Span(_shared([to - start for start, _, to, _ in _pairs(old, new)]), new.size)
        for old, new in zip(block.window, window, strict=True)
    ]
    if count(window) > 1 and len(data) == 1:
        # Scattered boxes first come out of the shared tensor, so that it is never padded whole.
        inner = tuple(map(fit, shifts, data.shape[1:]))
        if inner != tuple(shifts) and 0 < count(inner) * volume(inner) < volume(hull(inner)):
            return move(Block(_shift(data, inner, fill), inner), tuple(shifts), fill)
    return _shift(data, shifts, fill)


def indices(values: Sequence[object] | np.ndarray, device: torch.device) -> Tensor:
    """Integers as a tensor on `device`, sent without waiting for it."""
    return torch.tensor(values, dtype=torch.long, device="cpu").to(device, non_blocking=True)


def inside(block: Block, window: Window) -> Tensor | None:
    """The commonest move, as one view: a single box that lies within a single box."""
    index = [slice(None)]
    for old, new in zip(block.window, window, strict=True):
        first = new.starts[0] - old.starts[0]
        if len(old.starts) + len(new.starts) > 2 or first < 0 or first + new.size > old.size:
            return None
        if not (type(old) is type(new) is Span or old == new):
            return None
        index.append(slice(first, first + new.size))
    return block.data[tuple(index)]


def along(values: np.ndarray, axis: int, like: Tensor) -> Tensor:
    """`(P, size)` numbers as a tensor that broadcasts along one axis of a block's data."""
    shape = [len(values), *[-1 if other == axis else 1 for other in range(like.ndim - 1)]]
    return torch.tensor(values, device="cpu").to(like.device, non_blocking=True).reshape(shape)


def take(data: Tensor, axis: int, places: np.ndarray) -> Tensor:
    """Along one axis of a block's data, each box's `places`."""
    index = along(places, axis, data)
    if len(places) == 1:  # `index_select` would first copy an expanded tensor whole
        return data[(slice(None),) * (axis + 1) + (index.flatten(),)]
    data = data.expand(len(places), *data.shape[1:])
    shape = (*data.shape[: axis + 1], -1, *data.shape[axis + 2 :])
    return data.gather(axis + 1, index.expand(shape))


def _select(block: Block, window: Window, fill: float) -> Tensor:
    """`move` where spans have gaps: one axis at a time, first the one that shrinks most."""
    data, old = block
    if not data.numel():
        return data.new_full((1, *sizes(window)), fill)
    axes = [axis for axis, span in enumerate(window) if span != old[axis]]
    for axis in sorted(axes, key=lambda axis: window[axis].size / old[axis].size):
        found = places(window[axis].positions(), old[axis])
        data = take(data, axis, np.maximum(found, 0))
        if found.min() < 0:
            data = data.masked_fill(along(found < 0, axis, data), fill)
    return data


def _shift(data: Tensor, shifts: Sequence[Span], fill: float) -> Tensor:
    padding: list[int] = []
    scattered: dict[int, Span] = {}
    for axis, (starts, size) in enumerate(shifts, 1):
        low, high, extent = min(starts), max(starts) + size, data.shape[axis]
        first, last = max(low, 0), min(high, extent)
        if last <= first:
            return data.new_full((1, *sizes(tuple(shifts))), fill)
        if last - first < extent:
            data = data.narrow(axis, first, last - first)
        if padding or first > low or last < high:
            padding = [first - low, high - last, *padding]
        if len(starts) > 1:
            scattered[axis] = Span(tuple([start - low for start in starts]), size)
    if padding:
        # Without the leading axis, an image keeps its memory format.
        if data.ndim > 2 and len(padding) <= 2 * (data.ndim - 2):
            padded = F.pad(data.flatten(0, 1), padding, value=fill)
            data = padded.unflatten(0, data.shape[:2])
        else:
            data = F.pad(data, padding, value=fill)
    return _gather(data, scattered) if scattered else data


def _gather(data: Tensor, scattered: dict[int, Span]) -> Tensor:
    """Row `p` of the result is row `p` of `data`, from each span's `p`-th start on."""
    strides, boxes = data.stride(), len(next(iter(scattered.values())).starts)
    shape = [scattered[a].size if a in scattered else n for a, n in enumerate(data.shape)]
    firsts = [row * strides[0] for row in range(boxes)] if len(data) > 1 else [0] * boxes
    for axis, (starts, _) in scattered.items():
        firsts = [
            first + start * strides[axis] for first, start in zip(firsts, starts, strict=True)
        ]
    offsets = indices(firsts, data.device)
    # Axes go in memory order, so that the copy moves the longest runs and keeps the format.
    order = sorted(range(1, data.ndim), key=strides.__getitem__, reverse=True)
    lengths, steps = [shape[axis] for axis in order], [strides[axis] for axis in order]
    outer, run = [axis for axis in order if shape[axis] > 1], 1
    while outer and strides[outer[-1]] == run:
        run *= shape[outer.pop()]
    if data.is_cpu and run >= 16:  # `index_select` copies whole runs; indexing goes one by one
        last = max(firsts) + sum((shape[axis] - 1) * strides[axis] for axis in outer)
        for axis in outer:
            offsets = offsets[..., None] + torch.arange(shape[axis], device="cpu") * strides[axis]
        runs = data.as_strided((last + 1, run), (1, 1))
        picked = runs.index_select(0, offsets.flatten()).view(boxes, *lengths)
    else:
        picked = data.as_strided((max(firsts) + 1, *lengths), (1, *steps))[offsets]
    return picked.permute(0, *[order.index(axis) + 1 for axis in range(1, data.ndim)])


def _shared(starts: list[int]) -> tuple[int, ...]:
    return (starts[0],) if starts.count(starts[0]) == len(starts) else tuple(starts)


def _pairs(a: Span, b: Span) -> list[tuple[int, int, int, int]]:
    """The two spans' intervals side by side."""
    (xs, m), (ys, n) = a, b
    if len(xs) != len(ys):
        xs, ys = (xs * len(ys), ys) if len(xs) == 1 else (xs, ys * len(xs))
    return [(x, x + m, y, y + n) for x, y in zip(xs, ys, strict=True)]
