"""The one chunk loop, and the collectors that take a reduction's values from it.

A chunk that fails leaves no trace: writing a row's value again does no harm, and a total takes in
a chunk's share only when the whole chunk is done.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ..errors import is_out_of_memory, mark
from ..interpreter import current
from ..reduce.reduction import Chunk, Index, Reduction
from ..rows import Layout, Rows, assemble
from .options import Settings

T = TypeVar("T")


def chunks(
    rows: range, size: int, work: Callable[[slice], T], settings: Settings, unit: str = "row"
) -> Iterator[tuple[slice, T]]:
    """`for span in spans of rows: yield span, work(span)`, with a progress bar.

    An automatic size is halved after an out-of-memory error and the span is tried again, so
    `work` must leave nothing half done.
    """
    start = rows.start
    wanted = settings.progress if current() is None else bool(settings.progress)
    with Progress(settings.owner, rows.stop, wanted, start, unit) as progress:
        while start < rows.stop:
            span = slice(start, min(start + size, rows.stop))
            try:
                done = [work(span)]
            except (RuntimeError, MemoryError) as error:
                if not (settings.automatic and is_out_of_memory(error) and span.stop - start > 1):
                    raise
                size = (span.stop - start) // 2
                continue
            progress.advance(span.stop - start)
            start = span.stop
            yield span, done.pop()  # no name holds it while the next chunk is made


_PATIENCE = 2.0
"""Seconds of work before a bar appears unasked."""


class Progress:
    """A tqdm bar. With `wanted=None` it appears once the work runs long, if someone can see it."""

    def __init__(
        self, label: str, total: int | None, wanted: bool | None, done: int = 0, unit: str = "row"
    ) -> None:
        self.label, self.total, self.wanted, self.done, self.unit = label, total, wanted, done, unit
        self.bar: Any = None

    def __enter__(self) -> Progress:
        self.began = time.monotonic()
        if self.wanted:
            self._show()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def advance(self, amount: int) -> None:
        self.done += amount
        if self.bar is not None:
            self.bar.update(amount)
        elif self.wanted is None and self.done != self.total:  # noqa: SIM102
            if time.monotonic() - self.began > _PATIENCE and _is_watched():
                self._show()

    def _show(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # a text bar serves as well
            from tqdm.auto import tqdm  # its import takes longer than many calls do

        class Bar(tqdm):
            monitor_interval = 0  # its thread would outlive the call

        self.bar = Bar(
            desc=self.label,
            total=self.total,
            initial=self.done,
            unit=self.unit,
            miniters=1,
            leave=bool(self.wanted),
        )


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


Values = list[list[Tensor]]
"""For each reduction, its values."""


class Fold(Protocol):
    """Some rows on their way to the reductions, a leaf at a time."""

    def add(self, leaf: int, rows: Rows) -> None:
        """Every leaf comes once, in any order, as soon as its rows are known."""

    def close(self) -> None: ...


class Sink(Protocol):
    """Where a route puts its rows."""

    def open(self, index: Index) -> Fold:
        """Begin some rows."""


Fill = Callable[[slice, Sink], None]


def index_of(numbers: Sequence[int]) -> Index:
    """Rising row numbers, as a slice if they have no gaps."""
    if numbers[-1] - numbers[0] + 1 == len(numbers):
        return slice(numbers[0], numbers[-1] + 1)
    return torch.tensor(numbers, device="cpu")


def length(index: Index) -> int:
    return index.stop - index.start if isinstance(index, slice) else len(index)


def shifted(index: Index, by: int) -> Index:
    return slice(index.start + by, index.stop + by) if isinstance(index, slice) else index + by


def numbers_of(index: Index) -> Sequence[int]:
    return range(index.start, index.stop) if isinstance(index, slice) else index.tolist()


class Collector(Protocol):
    """Takes one reduction through the chunks."""

    def begin(self, rows: slice) -> None:
        """A chunk starts, or starts again."""

    def open(self, index: Index) -> Chunk: ...

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None: ...

    def close(self, chunk: Chunk) -> None: ...

    def commit(self) -> None:
        """The chunk is done."""


class Fan:
    """A sink that feeds several collectors from one pass."""

    def __init__(self, collectors: Sequence[Collector]) -> None:
        self.collectors = collectors

    def open(self, index: Index) -> _Folds:
        return _Folds([(collector, collector.open(index)) for collector in self.collectors])


def fill_chunk(fill: Fill, span: slice, collectors: Sequence[Collector]) -> None:
    """Make one chunk's rows and hand them on."""
    for collector in collectors:
        collector.begin(span)
    fill(span, Fan(collectors))
    try:
        for collector in collectors:
            collector.commit()
    except (RuntimeError, MemoryError) as error:  # no smaller chunk may follow: some has been added
        raise mark(RuntimeError("Could not add a chunk to the result."), "final") from error


class _Folds:
    def __init__(self, pairs: list[tuple[Collector, Chunk]]) -> None:
        self.pairs = pairs

    def add(self, leaf: int, rows: Rows) -> None:
        try:
            rows = rows.compact() if len(self.pairs) > 1 else rows  # made once for them all
            for collector, chunk in self.pairs:
                collector.step(chunk, leaf, rows)
        except Exception as error:  # a reduction would fail on another route's rows too
            mark(error, "final")
            raise

    def close(self) -> None:
        try:
            while self.pairs:
                collector, chunk = self.pairs.pop()
                collector.close(chunk)
        except Exception as error:
            mark(error, "final")
            raise


class Accumulator:
    """Collects a reduction over a span of a call's rows."""

    def __init__(
        self, reduction: Reduction, layout: Layout, span: slice, create_graph: bool
    ) -> None:
        self.reduction, self.layout, self.span = reduction, layout, span
        self.step = reduction.step
        self.is_total = reduction.kind == "total"
        in_place = not (create_graph or self.is_total)
        self.out = reduction.allocate(layout, length(span)) if in_place else None
        self.joins = create_graph or (reduction.writes_rows and self.out is None)
        """Whether the chunks' values are kept until the end, and not written into one result."""
        self.direct = self.out is not None
        self._done: list[tuple[Index, list[Tensor]]] = []
        self._pending: list[tuple[Index, list[Tensor]]] = []

    def begin(self, rows: slice) -> None:
        self._pending = []

    def open(self, index: Index) -> Chunk:
        out = self.out if self.direct else None
        return Chunk(self.layout, index, length(index), out, shifted(index, -self.span.start))

    def close(self, chunk: Chunk) -> None:
        values = self.reduction.close(chunk)
        if self.is_total:
            self._pending = self._merged([*self._pending, (slice(0, chunk.count), values)])
        elif self.joins:
            self._pending.append((chunk.place, values))
        elif not self.direct:
            count = length(self.span)
            if chunk.count == count and isinstance(chunk.place, slice):
                self.out = values
                return
            if self.out is None:
                self.out = [value.new_empty((count, *value.shape[1:])) for value in values]
            for out, value in zip(self.out, values, strict=True):
                out[chunk.place] = value

    def commit(self) -> None:
        self._done, self._pending = self._done + self._pending, []
        if self.is_total:
            self._done = self._merged(self._done)

    def _merged(self, shares: list[tuple[Index, list[Tensor]]]) -> list[tuple[Index, list[Tensor]]]:
        if len(shares) < 2:
            return shares
        (rows_a, a), (rows_b, b) = shares
        count_a, count_b = length(rows_a), length(rows_b)
        return [(slice(0, count_a + count_b), self.reduction.merge(a, count_a, b, count_b))]

    def values(self) -> list[Tensor]:
        if self.out is not None:
            return self.out
        if not self._done:
            return self._of_no_rows()
        if len(self._done) == 1 and isinstance(self._done[0][0], slice):
            return self._done[0][1]
        places, parts = zip(*self._done, strict=True)
        numbers = [number for place in places for number in numbers_of(place)]
        return self.reduction.join(parts, sorted(range(len(numbers)), key=numbers.__getitem__))

    def _of_no_rows(self) -> list[Tensor]:
        """One row of zeros shows the values' shapes."""
        chunk = Chunk(self.layout, slice(0, 1), 1)
        for number, leaf in enumerate(self.layout.leaves):
            self.step(chunk, number, assemble([], leaf.zeros(1)))
        values = self.reduction.close(chunk)
        return values if self.is_total else [value[:0] for value in values]
