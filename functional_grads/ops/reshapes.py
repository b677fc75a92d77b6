"""Operations that only move elements: permutes, reshapes, slices and concatenation."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import rows, torch_private, trees
from . import windows as w
from .registry import Context, Func, footprint, functions, rule_for_weights
from .steps import (
    Cut,
    Link,
    Links,
    Spread,
    Step,
    Strided,
    Tensors,
    aligned,
    axes_of,
    broadcast,
    each,
    lifted,
    stand_in,
)
from .taps import Weight, known_weight
from .windows import Block, Selection, Span, Window, sizes, whole

_MOST_POSITIONS = 2**21
"""A window with more positions than this, in axes that are split or merged, takes them whole."""
_VIEWS = functions(
    "t T mT transpose swapaxes permute movedim view reshape flatten unflatten squeeze unsqueeze "
    "__getitem__ chunk split tensor_split narrow select unbind"
)


@rule_for_weights(*_VIEWS)
def view_of_weight(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    """A slice or a transpose of a weight is still that weight, and its uses have factors."""
    weight = known_weight(context, args, kwargs)
    if weight is None or weight.leaf is None:
        return NotImplemented
    if any(isinstance(option, torch.dtype) for option in (*args, *kwargs.values())):
        return NotImplemented  # `view(dtype)` has no gradient
    leaf = context.tape.values[weight.leaf]
    storage = torch_private.storage_id(leaf)
    if not leaf.is_contiguous() or torch_private.storage_id(weight.value) != storage:
        return NotImplemented
    result, values = func(*args, **kwargs), func(weight.value, *args[1:], **kwargs)
    for tensor, value in zip(trees.operands(result), trees.operands(values), strict=True):
        if torch_private.storage_id(value) == storage and value.dtype == leaf.dtype:
            offset = value.storage_offset() - leaf.storage_offset()
            window = rows.Window(tuple(value.shape), value.stride(), int(offset))
            context.tape.track(tensor, Weight(weight.leaf, value, window))
    return result


class _Permute(Step):
    order: list[int]

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        return crops[0].permute(0, *[axis + 1 for axis in self.order])

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        return [grad.permute(0, *[self.order.index(axis) + 1 for axis in range(grad.ndim - 1)])]


@footprint("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def permute(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Step:
    labelled = torch.empty((), device="cpu").expand(tuple(range(input.ndim)))
    order = list(func(labelled, *args, **kwargs).shape)
    links = tuple(Link(order.index(axis)) for axis in range(input.ndim))
    shape = [input.shape[axis] for axis in order]
    step = _Permute([input], shape, [links], linear=True, view=True, work=0)
    step.order = order
    return step


class Reshape(Step):
    """Splits and merges axes. A window keeps its positions in the flattened tensor.

    Axes that are left alone have links. The others form *groups*: some neighbouring axes of the
    operand, and the axes of the output that hold the same elements.
    """

    def __init__(self, input: Tensor, shape: torch.Size) -> None:
        free, links = list(enumerate(_places(shape))), list[Link | None]()
        for place in _places(input.shape):  # an axis is left alone if it keeps its place
            match = next((entry for entry in free if entry[1] == place), None)
            links.append(None if match is None else Link(match[0]))
            if match is not None:
                free.remove(match)
        super().__init__([input], shape, [tuple(links)], linear=True, view=True, work=0)
        self.source = input.shape
        ends = {end for _, end in _places(self.source)} & {end for _, end in _places(shape)}
        bounds = list(itertools.pairwise(sorted({1, *ends})))
        self.groups = [
            [
                [a for a, (n, end) in enumerate(own) if n > 1 and low < end <= high]
                for low, high in bounds
            ]
            for own in (_places(self.source), _places(shape))
        ]
        """For the operand and for the output, the axes of each group."""

    def reach(self, operand: int, window: Window) -> Window:
        return _regrouped(window, self.source, self.groups[0], self.shape, self.groups[1])

    def cut(self, window: Window, shapes: Sequence[Sequence[int]]) -> Cut:
        cover = list(window)
        for axes in self.groups[1]:
            if _is_vast(window, axes):
                for axis in axes:
                    cover[axis] = Span((0,), self.shape[axis])
        need = _regrouped(tuple(cover), self.shape, self.groups[1], self.source, self.groups[0])
        return Cut(window, (need,), tuple(cover))

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        return _moved(crops[0], self._flat(cut), cut.cover)

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        return [_moved(grad, self._flat(cut)[::-1], cut.needs[0])]

    def _flat(self, cut: Cut) -> list[Window]:
        """The operand's window and the output's, each with one span for each group."""
        sides = zip((cut.needs[0], cut.cover), (self.source, self.shape), self.groups, strict=True)
        return [tuple(_merged(own, shape, axes) for axes in groups) for own, shape, groups in sides]


def _moved(data: Tensor, flat: Sequence[Window], window: Window) -> Tensor:
    """From a block over the first flat window, one over the second, in the shape of `window`."""
    old, new = flat
    if old != new:
        data = w.move(Block(data.reshape(len(data), *sizes(old)), old), new)
    return data.reshape(len(data), *sizes(window))


def _is_vast(window: Window, axes: Sequence[int]) -> bool:
    return math.prod(window[axis].size for axis in axes) > _MOST_POSITIONS


def _merged(window: Window, shape: Sequence[int], axes: Sequence[int]) -> Span:
    """A window's positions in some neighbouring axes, were those flattened into one."""
    span = window[axes[0]]
    for axis in axes[1:]:
        inner, extent = window[axis], shape[axis]
        if type(span) is Span and inner.size == extent:
            span = Span(tuple([start * extent for start in span.starts]), span.size * extent)
        else:
            flat = span.positions()[:, :, None] * extent + inner.positions()[:, None]
            span = Selection(flat.reshape(len(flat), -1))
    return span


def _regrouped(
    window: Window,
    old: Sequence[int],
    old_groups: Sequence[Sequence[int]],
    new: Sequence[int],
    new_groups: Sequence[Sequence[int]],
) -> Window:
    """The smallest window of the shape `new` that holds a window of the shape `old`."""
    spans = list(whole(new))
    for before, after in zip(old_groups, new_groups, strict=True):
        if len(before) == len(after) == 1:
            spans[after[0]] = window[before[0]]
        elif any(window[a].size < old[a] for a in before) and not _is_vast(window, before):
            flat = _merged(window, old, before).positions()
            for axis in reversed(after):
                flat, own = np.divmod(flat, new[axis])
                spans[axis] = w.covering(own, new[axis])
    return tuple(spans)


@footprint("view reshape flatten unflatten squeeze unsqueeze ravel")
def reshape(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Step | None:
    result = func(stand_in(input), *args, **kwargs)
    return Reshape(input, result.shape) if result.dtype == input.dtype else None


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Each axis's length, and the product of the lengths up to its own."""
    return list(zip(shape, itertools.accumulate(shape, operator.mul), strict=True))


@footprint("view_as reshape_as expand_as")
def as_other(func: Any, input: Tensor, other: Tensor) -> Tensor:
    return getattr(input, func.__name__.removesuffix("_as"))(other.shape)


class _Expand(Step):
    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        return lifted(crops[0], len(self.shape)).expand(len(crops[0]), *sizes(cut.cover))


@footprint("expand broadcast_to")
def expand(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Step:
    shape = func(stand_in(input), *args, **kwargs).shape
    return _Expand([input], shape, [broadcast(input.shape, shape)], linear=True, view=True, work=0)


@footprint("repeat")
def repeat(func: Any, input: Tensor, *repeats: Any) -> Step | None:
    times = tuple(repeats[0]) if isinstance(repeats[0], (tuple, list)) else repeats
    if len(times) != input.ndim:
        return None
    shape = [extent * n for extent, n in zip(input.shape, times, strict=True)]
    links = aligned(input.ndim, but=tuple(axis for axis, n in enumerate(times) if n != 1))
    return Step([input], shape, [links], lambda crop: crop.repeat(1, *times), linear=True)


class Shift(Step):
    """Slices and constant padding: the links do all the work but for skipping positions."""

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        steps = [link.stride if isinstance(link, Strided) else 1 for link in self.links[0]]
        return crops[0][(slice(None), *[slice(None, None, step) for step in steps])]


def spelled_out(key: Any, ndim: int) -> list[Any]:
    """An index of integers and slices, with one for each axis and no None."""
    parts = [part for part in (key if isinstance(key, tuple) else [key]) if part is not None]
    place = parts.index(...) if ... in parts else len(parts)
    parts[place : place + 1] = []
    parts[place:place] = [slice(None)] * (ndim - len(parts))
    return parts


def is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice)


def sliced(input: Tensor, key: Any) -> Step | Tensor:
    """The footprint of an index whose parts are all basic."""
    shape, parts = stand_in(input)[key].shape, spelled_out(key, input.ndim)
    slices = [slice(p, p + 1 or None) if isinstance(p, int) else p for p in parts]
    ranges = [range(extent)[part] for extent, part in zip(input.shape, slices, strict=True)]
    if tuple(map(len, ranges)) != shape:  # integers drop axes, and None adds them
        return input[tuple(slices)].view(shape)
    links = tuple(
        Link(axis) if picked == range(extent) else Strided(axis, picked.step, 1, -picked.start)
        for axis, (picked, extent) in enumerate(zip(ranges, input.shape, strict=True))
    )
    return Shift([input], shape, [links], linear=True, view=True, work=0)


def _along(input: Tensor, dim: int, part: int | slice) -> Tensor:
    return input[(slice(None),) * axes_of(dim, input.ndim)[0] + (part,)]


@footprint("narrow")
def narrow(func: Any, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    start = func(torch.arange(input.shape[dim], device="cpu"), 0, start, length).storage_offset()
    return _along(input, dim, slice(start, start + length))


@footprint("select")
def select(func: Any, input: Tensor, dim: int, index: int) -> Tensor:
    return _along(input, dim, index)


@footprint("unbind")
def unbind(func: Any, input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(_along(input, dim, position) for position in range(input.shape[dim]))


@footprint("chunk split split_with_sizes")
def split(func: Any, input: Tensor, pieces: Any, dim: int = 0) -> tuple[Tensor, ...]:
    lengths = [part.shape[dim] for part in func(stand_in(input), pieces, dim)]
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return tuple(_along(input, dim, slice(*edge)) for edge in edges)


class Join(Step):
    """Each operand is read with zeros around it, so on a window they add up to the output."""

    axis: int
    takes_complex = True

    def cut(self, window: Window, shapes: Sequence[Sequence[int]]) -> Cut:
        cut = super().cut(window, shapes)
        if not self._is_whole(cut):
            return cut
        needs = [
            (*need[: self.axis], *whole([shape[self.axis]]), *need[self.axis + 1 :])
            for need, shape in zip(cut.needs, shapes, strict=True)
        ]
        return cut._replace(needs=tuple(needs))

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        if self._is_whole(cut):
            boxes = max(map(len, crops))
            return torch.cat([each(crop, boxes) for crop in crops], self.axis + 1)
        return sum(crops[1:], crops[0])

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        if not self._is_whole(cut):
            return [grad] * len(wanted)
        parts = grad.split([need[self.axis].size for need in cut.needs], self.axis + 1)
        return [parts[place] for place in wanted]

    def _is_whole(self, cut: Cut) -> bool:
        return cut.window[self.axis].size == self.shape[self.axis]


@footprint("cat concat concatenate")
def cat(func: Any, tensors: Sequence[Tensor], dim: int = 0, *, axis: Any = None) -> Any:
    first, dtypes = tensors[0], {tensor.dtype for tensor in tensors}
    (axis,) = axes_of(dim if axis is None else axis, first.ndim)
    if len(dtypes) > 1:  # as under CUDA's autocast, where resizing gives float32
        return torch.cat(
            [tensor.to(reduce(torch.promote_types, dtypes)) for tensor in tensors], axis
        )
    links: list[Links] = []
    start, same = 0, aligned(first.ndim)
    for tensor in tensors:
        others = [n for place, n in enumerate(tensor.shape) if place != axis]
        if others != [*first.shape[:axis], *first.shape[axis + 1 :]]:
            return None
        links.append((*same[:axis], Strided(axis, pad=start), *same[axis + 1 :]))
        start += tensor.shape[axis]
    shape = (*first.shape[:axis], start, *first.shape[axis + 1 :])
    step = Join(list(tensors), shape, links, linear=True)
    step.axis = axis
    return step


@footprint("stack")
def stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@footprint("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(func: Any, input: Tensor, factor: int) -> Step | None:
    *lead, channels, height, width = input.shape
    kind: type[Strided]
    if func is torch.pixel_shuffle:
        kind, shape = Spread, (channels // factor**2, height * factor, width * factor)
    else:
        kind, shape = Strided, (channels * factor**2, height // factor, width // factor)
    if math.prod(shape) != channels * height * width:
        return None
    spatial = [kind(len(lead) + axis, factor, factor) for axis in (1, 2)]
    links = (*aligned(len(lead)), None, *spatial)
    return Step([input], (*lead, *shape), [links], lambda crop: func(crop, factor), linear=True)


@footprint("real imag conj view_as_real")
def part_of_complex(func: Any, input: Tensor) -> Step | None:
    if not input.dtype.is_complex:
        return None
    one = func(torch.empty((), dtype=input.dtype, device="cpu"))
    shape, links = (*input.shape, *one.shape), [aligned(input.ndim)]
    return Step([input], shape, links, lambda x: func(x.resolve_conj()), dtype=one.dtype, view=True)
