"""What a row costs: a route makes one or two under a meter, and they are thrown away."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ..reduce.pairs import Gram
from ..reduce.reduction import Chunk, Index, Reduction
from ..rows import Layout, Rows
from .budget import Cost
from .collect import length
from .meter import Meter
from .route import Route, Run

Trials = Callable[[], Iterable[tuple[int, Callable[[], Any]]]]
"""Pieces of work, each with the number of rows that it makes."""


def measure(prepare: Callable[[], Any], trials: Trials = list, meter: Meter | None = None) -> Cost:
    """The cost of work whose chunks share what `prepare` leaves. `trials` is asked after that."""
    meter = meter or Meter()
    with meter:
        prepare()
    gauge = meter.main
    shared, preparing, per_row, largest = gauge.live, gauge.peak, 0, 0
    for count, work in trials():
        gauge.peak, gauge.largest = gauge.live, 0
        with meter:
            work()
        per_row = max(per_row, (gauge.peak - shared) // count)
        largest = max(largest, gauge.largest // count)
    return Cost(max(shared, preparing - per_row), per_row, largest_per_row=largest)


def cost_of_rows(route: Route, run: Run, meter: Meter, first: int | None = None) -> Cost:
    """What a route's rows cost with their reductions: each output's first ones, or row `first`."""
    sink = _Sink(meter)

    def trials() -> Iterable[tuple[int, Callable[[], Any]]]:
        run.require_room()
        sink.layout, sink.reductions = run.layout, run.reductions
        groups = [rows for rows, _ in run.layout.groups()]
        for rows in groups if first is None else [slice(first, first + 1)]:
            if count := min(route.probe_rows, length(rows)):
                yield count, partial(route.fill, slice(rows.start, rows.start + count), sink)

    fixed, per_row, *_, largest, _ = measure(route.prepare, trials, meter)
    layout, scratch = run.layout, max(0, meter.side.peak - sink.share)
    if route.rows_per_pass > 1:
        fixed, per_row = fixed + per_row, per_row // route.rows_per_pass
    # A chunk's values, a leaf's share of them and that share's parts exist side by side.
    small = [r for r in run.reductions if r.kind == "rows" and not r.writes_rows]
    per_row += 3 * sum(r.result_bytes(layout) for r in small) // max(layout.count, 1)
    growing = scratch
    if sink.held_per_row:  # inner products also make bands of dense rows, a workspace at a time
        per_row, growing = per_row + sink.explicit_per_row, max(scratch, layout.row_bytes)
    largest //= route.rows_per_pass
    return Cost(
        fixed + scratch, per_row, growing, sink.share, sink.held_per_row, largest, route.uneven
    )


class _Sink:
    """Runs the reductions on the meter's side gauge, since their memory is not a cost per row."""

    layout: Layout
    reductions: Sequence[Reduction]

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.share = self.held_per_row = self.explicit_per_row = 0

    def open(self, index: Index) -> _Sink:
        self.chunks = [Chunk(self.layout, index, length(index)) for _ in self.reductions]
        self.held: list[Rows] = []
        self.held_per_row = 0
        return self

    def add(self, leaf: int, rows: Rows) -> None:
        if any(reduction.holds for reduction in self.reductions):
            self.held.append(rows)
        for reduction, chunk in zip(self.reductions, self.chunks, strict=True):
            with self.meter.aside(counted=False):
                out = (
                    self.layout.leaves[leaf].zeros(rows.count).clone()
                    if reduction.writes_rows
                    else None
                )
                if isinstance(reduction, Gram):
                    self._weigh(reduction.whitened(leaf, rows))
            with self.meter.aside():
                reduction.step(chunk, leaf, rows) if out is None else rows.write(out)

    def _weigh(self, rows: Rows) -> None:
        """Inner products take one leaf of a whole chunk at a time, whatever the workspace."""
        held = rows.compact()
        self.held_per_row += held.nbytes // rows.count
        if (explicit := held.explicit()) is not rows:
            self.explicit_per_row = max(self.explicit_per_row, 2 * explicit.nbytes // rows.count)

    def close(self) -> None:
        with self.meter.aside():
            kept: list[Any] = []
            for reduction, chunk in zip(self.reductions, self.chunks, strict=True):
                if reduction.kind == "total" and not reduction.paired:
                    kept += reduction.close(chunk)
                elif reduction.calls_the_user:
                    self.held += [rows[:1].densified() for rows in self.held for _ in range(2)]
        self.share = sum(value.nbytes for value in kept)
        self.chunks, self.held = [], []
