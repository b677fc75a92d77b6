"""How one axis of an operand lines up with one axis of an operation's output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from .windows import Interval, Selection, Span, covering, fit, spanning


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
