"""Footprints: an operation as a *step*, which runs on any window of its output.

A *link* says how one axis of an operand lines up with one axis of that output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..rows import Rows
from .windows import (
    Block,
    Interval,
    Selection,
    Span,
    Window,
    count,
    covering,
    fit,
    move,
    sizes,
    solid,
    spanning,
)


@dataclass(frozen=True)
class Link:
    """Output position `i` along `axis` reads operand position `i`."""

    axis: int

    @property
    def ratio(self) -> Fraction:
        """Operand positions for each output position."""
        return Fraction(1)

    def need(self, low: int, high: int) -> Interval:
        """What the outputs in `[low, high)` read. Anything past the edges is padding."""
        return low, high

    def reach(self, low: int, high: int) -> Interval:
        """The outputs that read something in `[low, high)`."""
        return low, high

    def field(self, low: int, high: int) -> Interval:
        """As `need`, had the tensors no edges: the window that a receptive field reports."""
        return self.need(low, high)

    @property
    def keeps_gaps(self) -> bool:
        """Whether the operation can run on a `Selection` of outputs along this axis."""
        return True

    def needed(self, span: Span) -> Span:
        """`need`, for each box of a span."""
        return span

    def reached(self, span: Span, extent: int) -> Span:
        """`reach`, for each box of a span, inside an output of this `extent`."""
        return span


@dataclass(frozen=True)
class Strided(Link):
    """Output `i` reads `span` positions from `i * stride - pad` on."""

    stride: int = 1
    span: int = 1
    pad: int = 0

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.stride)

    def need(self, low: int, high: int) -> Interval:
        return low * self.stride - self.pad, (high - 1) * self.stride - self.pad + self.span

    def reach(self, low: int, high: int) -> Interval:
        return (
            (low + self.pad - self.span) // self.stride + 1,
            (high - 1 + self.pad) // self.stride + 1,
        )

    @property
    def keeps_gaps(self) -> bool:
        return self.stride == self.span == 1

    def needed(self, span: Span) -> Span:
        if type(span) is Selection:
            return Selection(span.positions() - self.pad)
        starts = tuple([start * self.stride - self.pad for start in span.starts])
        return Span(starts, (span.size - 1) * self.stride + self.span)

    def reached(self, span: Span, extent: int) -> Span:
        if type(span) is Selection and self.keeps_gaps:
            return fit(Selection(span.positions() + self.pad), extent)
        return fit(spanning([self.reach(*interval) for interval in span.intervals()]), extent)


@dataclass(frozen=True)
class Spread(Strided):
    """The transpose: operand `i` is written to `span >= stride` outputs from `i * stride - pad`."""

    @property
    def ratio(self) -> Fraction:
        return Fraction(1, self.stride)

    def need(self, low: int, high: int) -> Interval:
        return Strided.reach(self, low, high)

    def reach(self, low: int, high: int) -> Interval:
        return Strided.need(self, low, high)

    @property
    def keeps_gaps(self) -> bool:
        return False

    def needed(self, span: Span) -> Span:
        return spanning([self.need(*interval) for interval in span.intervals()])


@dataclass(frozen=True, eq=False)
class Table(Link):
    """Output `i` is `Σ_k weights[i, k] * operand[taps[i, k]]`, or with no weights the one tap.

    Away from the edges it reads near `(i - pad) * scale`, unless it `wraps` around them or
    jumps about.
    """

    extent: int
    taps: np.ndarray
    weights: np.ndarray | None = None
    scale: Fraction = Fraction(1)
    pad: int = 0
    wraps: bool = False

    @property
    def ratio(self) -> Fraction:
        return self.scale

    def need(self, low: int, high: int) -> Interval:
        taps = self.taps[low:high]
        return int(taps.min()), int(taps.max()) + 1

    def needed(self, span: Span) -> Span:
        return covering(self.taps[span.positions()].reshape(len(span.starts), -1), self.extent)

    def reached(self, span: Span, extent: int) -> Span:
        readers, read = [], np.zeros(self.extent, bool)
        for positions in span.positions():
            read[positions] = True
            readers.append(np.flatnonzero(read[self.taps]) // self.taps.shape[1])
            read[positions] = False
        padded = np.full((len(readers), max(1, *map(len, readers))), -1)
        for row, own in zip(padded, readers, strict=True):
            row[: len(own)] = own
        return covering(padded, extent)

    def field(self, low: int, high: int) -> Interval:
        end = len(self.taps)
        inside = min(max(low, 0), end - 1), max(min(high, end), 1)
        first, last = self.need(*inside)
        if self.pad:
            return min(first, low - self.pad), max(last, high - self.pad)
        beyond = (inside[0] - low) * abs(self.scale), (high - inside[1]) * abs(self.scale)
        before, after = beyond if self.scale > 0 else beyond[::-1]
        return first - max(math.floor(before), 0), last + max(math.floor(after), 0)


Links = tuple[Link | None, ...]
"""One for each axis of an operand. None means that every output may read all of that axis."""

_SAME = tuple(Link(axis) for axis in range(64))


def aligned(ndim: int, *, but: tuple[int, ...] = ()) -> Links:
    """Each axis lines up with the same axis of the output, `but` for some that are read whole."""
    if not but:
        return _SAME[:ndim]
    return tuple(None if axis in but else _SAME[axis] for axis in range(ndim))


def broadcast(shape: Sequence[int], output: Sequence[int]) -> Links:
    """The links of an operand that is broadcast to `output`."""
    pairs = enumerate(shape, len(output) - len(shape))
    return tuple(_SAME[axis] if extent == output[axis] else None for axis, extent in pairs)


# One call of an operation, in a form that runs on any window of its output.

PRODUCTS_PER_ELEMENT = 50
"""Multiply-adds of a dense kernel that take as long as one element of a pointwise operation."""


Tensors = Sequence[Tensor]


class Cut(NamedTuple):
    """A step on one window: the windows that it reads, and the larger one that it then fills."""

    window: Window
    needs: tuple[Window, ...]
    cover: Window


class Step:
    """An operation's footprint, and how to run it on crops.

    Args:
        operands: The tensors that are cut to windows. The trace takes them over.
        shape: The whole output's.
        links: For each operand, how its axes line up with the output's.
        run: The operation on crops, each with a leading axis `P`, that already hold any padding.
        linear: Whether the gradient is the same whatever the operands' values are.
        view: Whether the output may share the first operand's memory.
        fill: What the operation reads past an operand's edges.
        work: The cost of one output element, where a pointwise operation costs 1.
    """

    detaches = False
    linear_in: Container[int] = ()
    """The operands whose gradient does not depend on their own values, as a factor's does not."""
    fresh = False
    """Whether `backward` gives new tensors, which may be written to."""
    unfolds = 0
    """The size of the kernel's own buffer, over that of its output."""
    mixes: tuple[int, ...] | None = None
    """Set where operands and output line up axis for axis: the axes that are read whole."""

    def __init__(
        self,
        operands: Sequence[Tensor],
        shape: Iterable[int],
        links: Sequence[Links],
        run: Callable[..., Tensor] | None = None,
        *,
        dtype: torch.dtype | None = None,
        linear: bool = False,
        view: bool = False,
        fill: float = 0.0,
        work: float = 1.0,
    ) -> None:
        self.operands, self.shape, self.links = operands, torch.Size(shape), links
        self.dtype = operands[0].dtype if dtype is None else dtype
        self.run, self.linear, self.view, self.fill, self.work = run, linear, view, fill, work

    def reach(self, operand: int, window: Window) -> Window:
        """The outputs that read something in a window of an operand."""
        if self._keeps(window):
            return window
        spans = [Span((0,), extent) for extent in self.shape]
        for link, span in zip(self.links[operand], window, strict=True):
            if link is not None:
                spans[link.axis] = link.reached(span, self.shape[link.axis])
        return tuple(spans)

    def cut(self, window: Window, shapes: Sequence[Sequence[int]]) -> Cut:
        """Plan a window of the output, given the operands' whole shapes."""
        if self._keeps(window):
            return Cut(window, (window,) * len(shapes), window)
        cover = [Span((0,), extent) for extent in self.shape]
        needs = []
        for links, shape in zip(self.links, shapes, strict=True):
            need = []
            for link, extent in zip(links, shape, strict=True):
                if link is None:
                    need.append(Span((0,), extent))
                    continue
                span = cover[link.axis] = window[link.axis]
                if type(span) is Selection and not link.keeps_gaps:
                    span = cover[link.axis] = solid(span, self.shape[link.axis])
                span = link.needed(span)
                if type(link) is Spread:
                    cover[link.axis] = spanning([link.reach(*part) for part in span.intervals()])
                need.append(span)
            needs.append(tuple(need))
        return Cut(window, tuple(needs), tuple(cover))

    def reads(self, wanted: Sequence[int]) -> Sequence[int]:
        """The operands whose values the gradients of the `wanted` ones depend on."""
        if self.linear or not wanted:
            return ()
        alone = len(wanted) == 1 and wanted[0] in self.linear_in
        return [place for place in range(len(self.links)) if not (alone and place in wanted)]

    @property
    def takes_complex(self) -> bool:
        """A `backward` that is written out is for real numbers, unless it only moves them."""
        return type(self).backward is Step.backward or (self.linear and self.work == 0)

    def trimmed(self, cut: Cut, window: Window) -> Cut:
        """The cut for a backward pass that wants only `window` of the first operand."""
        return cut

    def _keeps(self, window: Window) -> bool:
        """A short cut for most steps of most networks, which need just the window they make."""
        for axis in self.mixes or ():
            if window[axis].size != self.shape[axis]:
                return False
        return self.mixes is not None

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        """The output on `cut.cover`, from the operands on `cut.needs`."""
        assert self.run is not None
        return self.run(*crops)

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        """The `wanted` operands' gradients on `cut.needs`. A linear step gets no `crops`."""
        if self.linear:
            crops = [grad.new_zeros(()).expand(1, *sizes(need)) for need in cut.needs]
        boxes = max(len(grad), count(cut.window), *map(len, crops))
        crops = [each(crop, boxes) for crop in crops]

        def forward(*operands: Tensor) -> Tensor:
            given = dict(zip(wanted, operands, strict=True))
            return self.forward([given.get(place, crop) for place, crop in enumerate(crops)], cut)

        pull = torch.func.vjp(forward, *[crops[place] for place in wanted])[1]
        return pull(each(grad, boxes), retain_graph=False)

    def overwrite(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        """`backward`, where `grad` may be written to. Fresh pages cost more than arithmetic."""
        return self.backward(grad, crops, cut, wanted)

    def weights(self) -> Sequence[Tensor | None]:
        """The tensors besides the operands that `weight_rows` knows the gradients of."""
        return ()

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Rows | Tensor:
        """Each box's gradient of `weights()[place]`, as factors or as `(P, *weight.shape)`.

        `grad` has a row for each box; `crop` may be one that they share.
        """
        raise NotImplementedError

    def crops(self, blocks: Sequence[Block], cut: Cut) -> list[Tensor]:
        return [move(block, need, self.fill) for block, need in zip(blocks, cut.needs, strict=True)]


def one_step(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a function of ours one operation to a trace, so that it can have a footprint."""

    @wraps(operation)
    def dispatched(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if has_torch_function([input]):
            return handle_torch_function(dispatched, [input], input, *args, **kwargs)
        return operation(input, *args, **kwargs)

    return dispatched


def lifted(crop: Tensor, ndim: int) -> Tensor:
    """A crop with `ndim` axes behind that of the boxes: broadcasting aligns from the right."""
    return crop[(slice(None), *[None] * (ndim + 1 - crop.ndim))] if crop.ndim <= ndim else crop


def each(data: Tensor, boxes: int) -> Tensor:
    """A block's data with a row for each box, shared or not."""
    return data if len(data) == boxes else data.expand(boxes, *data.shape[1:])


def folded(run: Callable[[Tensor], Tensor], data: Tensor, ndim: int) -> Tensor:
    """Run a batched operation on `ndim`-dimensional tensors, with the boxes among its samples."""
    lead = data.ndim - ndim + 1
    if lead == 2 and data.shape[0] == 1:
        return run(data[0]).unsqueeze(0)
    output = run(data.flatten(0, lead - 1))
    return output.unflatten(0, data.shape[:lead])


def per_channel(data: Tensor, axis: int) -> Tensor:
    """`(P, channels)`: the sum over every other axis."""
    return data.sum([other for other in range(1, data.ndim) if other != axis % data.ndim])


def channels_last(images: Tensor) -> Tensor:
    """On a CPU, small windows are pooled and gathered many times faster in this layout."""
    if not images.is_cpu or images.ndim < 4 or images.stride(1) == 1:
        return images
    if images.ndim == 4 and images.shape[1] > 1:  # one operation in place of three
        return images.clone(memory_format=torch.channels_last)
    return images.movedim(1, -1).contiguous().movedim(-1, 1)


def stand_in(tensor: Tensor) -> Tensor:
    """A tensor of the same shape and dtype that takes no memory, to ask torch about shapes."""
    return torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def axes_of(dims: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    """Dimensions as given to torch, counted from the front."""
    axes = range(ndim)
    return (axes[dims],) if isinstance(dims, int) else tuple(axes[dim] for dim in dims)


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    """An option that torch takes once or for each axis."""
    values = tuple(map(int, value)) if isinstance(value, (tuple, list)) else (int(value),)  # type: ignore[arg-type]
    if len(values) not in (1, axes):
        raise ValueError(f"expected 1 or {axes} values")
    return values * (axes // len(values))
