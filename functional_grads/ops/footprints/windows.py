"""Windows of a tensor, and the one operation that moves data between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Interval = tuple[int, int]

_WORTH_A_MEMCPY = 16


class Span(NamedTuple):
    """Along one axis, `P` intervals of one length. A single start serves all of them."""

    starts: tuple[int, ...]
    size: int

    def intervals(self) -> list[Interval]:
        return [(start, start + self.size) for start in self.starts]


Window = tuple[Span, ...]
"""A span for each axis of a tensor: `P` boxes of one shape, which may reach past its edges."""


class Block(NamedTuple):
    """A tensor's values in a window. `data` is `(P, *sizes)`, or `(1, *sizes)` if all agree."""

    data: Tensor
    window: Window


def whole(shape: Iterable[int]) -> Window:
    return tuple(Span((0,), extent) for extent in shape)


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


def fit(span: Span, extent: int) -> Span:
    """A span inside `[0, extent)` that holds all of `span` that lies there."""
    starts, size = span
    if min(starts) >= 0 and max(starts) + size <= extent:
        return span
    size = max(max([min(start + size, extent) - max(start, 0) for start in starts]), 0)
    return Span(_shared([min(max(start, 0), extent - size) for start in starts]), size)


def union(a: Window | None, b: Window, shape: Sequence[int]) -> Window:
    """Box by box, the smallest window that holds both."""
    if a is None or a == b:
        return b
    return tuple(
        x if x == y else fit(spanning([(min(p, r), max(q, s)) for p, q, r, s in _pairs(x, y)]), n)
        for x, y, n in zip(a, b, shape, strict=True)
    )


def overlap(a: Window, b: Window, shape: Sequence[int]) -> Window:
    """Box by box, the smallest window that holds what the two have in common."""
    if a == b:
        return a
    return tuple(
        x if x == y else fit(spanning([(max(p, r), min(q, s)) for p, q, r, s in _pairs(x, y)]), n)
        for x, y, n in zip(a, b, shape, strict=True)
    )


def hull(window: Window) -> Window:
    """One box around all of a window's."""
    return tuple(Span((min(starts),), max(starts) - min(starts) + size) for starts, size in window)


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


def indices(values: Sequence[object], device: torch.device) -> Tensor:
    """Integers as a tensor on `device`, sent without waiting for it."""
    return torch.tensor(values, dtype=torch.long, device="cpu").to(device, non_blocking=True)


def inside(block: Block, window: Window) -> Tensor | None:
    """The commonest move, as one view: a single box that lies within a single box."""
    index = [slice(None)]
    for (old, extent), (new, size) in zip(block.window, window, strict=True):
        first = new[0] - old[0]
        if len(old) + len(new) > 2 or first < 0 or first + size > extent:
            return None
        index.append(slice(first, first + size))
    return block.data[tuple(index)]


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
    outer, run = [axis for axis in order if shape[axis] > 1], 1
    while outer and strides[outer[-1]] == run:
        run *= shape[outer.pop()]
    if data.is_cpu and run >= _WORTH_A_MEMCPY:
        last = max(firsts) + sum((shape[axis] - 1) * strides[axis] for axis in outer)
        for axis in outer:
            offsets = offsets[..., None] + torch.arange(shape[axis], device="cpu") * strides[axis]
        picked = data.as_strided((last + 1, run), (1, 1)).index_select(0, offsets.flatten())
    else:
        lengths, steps = [shape[axis] for axis in order], [strides[axis] for axis in order]
        picked = data.as_strided((max(firsts) + 1, *lengths), (1, *steps))[offsets]
    picked = picked.reshape(boxes, *[shape[axis] for axis in order])
    return picked.permute(0, *[order.index(axis) + 1 for axis in range(1, data.ndim)])


def _shared(starts: list[int]) -> tuple[int, ...]:
    return (starts[0],) if starts.count(starts[0]) == len(starts) else tuple(starts)


def _pairs(a: Span, b: Span) -> list[tuple[int, int, int, int]]:
    """The two spans' intervals side by side."""
    (xs, m), (ys, n) = a, b
    if len(xs) != len(ys):
        xs, ys = (xs * len(ys), ys) if len(xs) == 1 else (xs, ys * len(xs))
    return [(x, x + m, y, y + n) for x, y in zip(xs, ys, strict=True)]
