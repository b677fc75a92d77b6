"""Operations that only move elements: permutes, reshapes, slices and concatenation."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import rows, torch_private, trees
from .footprints.links import Link, Links, Spread, Strided, aligned
from .footprints.step import Cut, Step, axes_of, each, stand_in
from .footprints.windows import Window, sizes, whole
from .registry import footprint, functions, rule_for_weights
from .rule_context import Context
from .taps.tape import Weight, known_weight

_VIEWS = functions(
    "t T mT transpose swapaxes permute movedim view reshape flatten unflatten squeeze unsqueeze "
    "__getitem__ chunk split tensor_split narrow select unbind"
)


@rule_for_weights(*_VIEWS)
def view_of_weight(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        return crops[0].permute(0, *[axis + 1 for axis in self.order])

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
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


class _Reshape(Step):
    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        return crops[0].reshape(len(crops[0]), *sizes(cut.cover))

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        return [grad.reshape(len(grad), *sizes(cut.needs[0]))]


@footprint("view reshape flatten unflatten squeeze unsqueeze ravel")
def reshape(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Step | None:
    """An axis keeps its link if it keeps its length and the number of elements before it."""
    result = func(stand_in(input), *args, **kwargs)
    if result.dtype != input.dtype:
        return None
    free = list(enumerate(_places(result.shape)))
    links: list[Link | None] = []
    for place in _places(input.shape):
        match = next((entry for entry in free if entry[1] == place), None)
        links.append(None if match is None else Link(match[0]))
        if match is not None:
            free.remove(match)
    return _Reshape([input], result.shape, [tuple(links)], linear=True, view=True, work=0)


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(shape, itertools.accumulate(shape, operator.mul), strict=True))


@footprint("view_as reshape_as expand_as")
def as_other(func: Any, input: Tensor, other: Tensor) -> Tensor:
    return getattr(input, func.__name__.removesuffix("_as"))(other.shape)


class _Expand(Step):
    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        (crop,) = crops
        while crop.ndim <= len(self.shape):
            crop = crop.unsqueeze(1)
        return crop.expand(len(crop), *sizes(cut.cover))


@footprint("expand broadcast_to")
def expand(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Step:
    shape = func(stand_in(input), *args, **kwargs).shape
    links = tuple(
        Link(axis) if extent == shape[axis] else None
        for axis, extent in enumerate(input.shape, len(shape) - input.ndim)
    )
    return _Expand([input], shape, [links], linear=True, view=True, work=0)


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

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        steps = [link.stride if isinstance(link, Strided) else 1 for link in self.links[0]]
        return crops[0][(slice(None), *[slice(None, None, step) for step in steps])]


@footprint("__getitem__")
def index(func: Any, input: Tensor, key: Any) -> Step | Tensor | None:
    parts = list(key) if isinstance(key, tuple) else [key]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return None
    shape = stand_in(input)[key].shape
    parts = [part for part in parts if part is not None]
    place = parts.index(...) if ... in parts else len(parts)
    parts[place : place + 1] = []
    parts[place:place] = [slice(None)] * (input.ndim - len(parts))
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

    def cut(self, window: Window, shapes: Sequence[Sequence[int]]) -> Cut:
        cut = super().cut(window, shapes)
        if not self._is_whole(cut):
            return cut
        needs = [
            (*need[: self.axis], *whole([shape[self.axis]]), *need[self.axis + 1 :])
            for need, shape in zip(cut.needs, shapes, strict=True)
        ]
        return cut._replace(needs=tuple(needs))

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        if self._is_whole(cut):
            boxes = max(map(len, crops))
            return torch.cat([each(crop, boxes) for crop in crops], self.axis + 1)
        return sum(crops[1:], crops[0])

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        if not self._is_whole(cut):
            return [grad] * len(wanted)
        parts = grad.split([need[self.axis].size for need in cut.needs], self.axis + 1)
        return [parts[place] for place in wanted]

    def _is_whole(self, cut: Cut) -> bool:
        return cut.window[self.axis].size == self.shape[self.axis]


@footprint("cat concat concatenate")
def cat(func: Any, tensors: Sequence[Tensor], dim: int = 0, *, axis: Any = None) -> Step | None:
    first = tensors[0]
    (axis,) = axes_of(dim if axis is None else axis, first.ndim)
    links: list[Links] = []
    start, same = 0, aligned(first.ndim)
    for tensor in tensors:
        others = [n for place, n in enumerate(tensor.shape) if place != axis]
        if others != [*first.shape[:axis], *first.shape[axis + 1 :]] or tensor.dtype != first.dtype:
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
