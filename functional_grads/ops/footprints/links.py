"""How one axis of an operand lines up with one axis of an operation's output."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from .windows import Interval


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


@dataclass(frozen=True, eq=False)
class Table(Link):
    """Output `i` is `Σ_k weights[i][k] * operand[taps[i][k]]`, or with no weights the one tap.

    Away from the edges it reads near `(i - pad) * scale`, unless it `wraps` around them.
    """

    extent: int
    taps: tuple[tuple[int, ...], ...]
    weights: tuple[tuple[float, ...], ...] | None = None
    scale: Fraction = Fraction(1)
    pad: int = 0
    wraps: bool = False

    @property
    def ratio(self) -> Fraction:
        return self.scale

    def need(self, low: int, high: int) -> Interval:
        first, last = self._read
        return min(first[low:high]), max(last[low:high]) + 1

    def reach(self, low: int, high: int) -> Interval:
        first, last = self._readers
        return min(first[low:high]), max(last[low:high]) + 1

    def field(self, low: int, high: int) -> Interval:
        end = len(self.taps)
        inside = min(max(low, 0), end - 1), max(min(high, end), 1)
        first, last = self.need(*inside)
        if self.pad:
            return min(first, low - self.pad), max(last, high - self.pad)
        beyond = (inside[0] - low) * abs(self.scale), (high - inside[1]) * abs(self.scale)
        before, after = beyond if self.scale > 0 else beyond[::-1]
        return first - max(math.floor(before), 0), last + max(math.floor(after), 0)

    @cached_property
    def _read(self) -> tuple[list[int], list[int]]:
        return [min(taps) for taps in self.taps], [max(taps) for taps in self.taps]

    @cached_property
    def _readers(self) -> tuple[list[int], list[int]]:
        first, last = [len(self.taps)] * self.extent, [-1] * self.extent
        for position, taps in enumerate(self.taps):
            for tap in taps:
                first[tap], last[tap] = min(first[tap], position), position
        return first, last


Links = tuple[Link | None, ...]
"""One for each axis of an operand. None means that every output may read all of that axis."""

_SAME = tuple(Link(axis) for axis in range(64))


def aligned(ndim: int, *, but: tuple[int, ...] = ()) -> Links:
    """Each axis lines up with the same axis of the output, `but` for some that are read whole."""
    if not but:
        return _SAME[:ndim]
    return tuple(None if axis in but else _SAME[axis] for axis in range(ndim))
