"""What a row costs: a route makes one or two under a meter, and they are thrown away."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..reduce.base import Chunk, Index, Reduction
from ..rows import Layout, Rows
from .budget import Cost
from .collect import length
from .job import Route
from .meter import Meter


def measure(route: Route, job_parts: Callable[[], tuple[Layout, Sequence[Reduction]]]) -> Cost:
    """`job_parts` is asked once the route has prepared, since that may be what finds the layout."""
    with Meter() as meter:
        route.prepare()
    shared, preparing = meter.main.live, meter.main.peak
    layout, reductions = job_parts()
    per_row = 0
    for rows, _ in layout.groups():
        if count := min(route.probe_rows, length(rows)):
            meter.main.peak = meter.main.live
            with meter:
                route.fill(slice(rows.start, rows.start + count), _Sink(meter, layout, reductions))
            per_row = max(per_row, (meter.main.peak - shared) // count)

    fixed, scratch = max(shared, preparing - per_row), meter.side.peak
    if route.rows_per_pass > 1:
        fixed, per_row = fixed + per_row, per_row // route.rows_per_pass
    if any(reduction.kind == "pairs" for reduction in reductions):
        # Inner products take one leaf of the whole chunk at a time, whatever the workspace.
        return Cost(fixed, per_row + 2 * scratch // route.probe_rows, layout.row_bytes)
    return Cost(fixed + scratch, per_row, scratch)


class _Sink:
    """Runs the reductions on the meter's side gauge, since their memory is not a cost per row."""

    def __init__(self, meter: Meter, layout: Layout, reductions: Sequence[Reduction]) -> None:
        self.meter, self.layout, self.reductions = meter, layout, reductions

    def open(self, index: Index) -> _Sink:
        self.chunks = [Chunk(self.layout, index, length(index)) for _ in self.reductions]
        self.held: list[Any] = []
        return self

    def add(self, leaf: int, rows: Rows) -> None:
        if any(reduction.holds for reduction in self.reductions):
            self.held.append(rows)
        with self.meter.aside():
            for reduction, chunk in zip(self.reductions, self.chunks, strict=True):
                if reduction.writes_rows:
                    rows.dense()
                else:
                    reduction.step(chunk, leaf, rows)

    def close(self) -> None:
        with self.meter.aside():
            for reduction, chunk in zip(self.reductions, self.chunks, strict=True):
                if reduction.kind == "total":
                    reduction.close(chunk)
                elif reduction.holds and reduction.kind == "rows":  # spare the user's function
                    self.held += [rows[:1].densified() for rows in self.held for _ in range(2)]
        self.chunks, self.held = [], []
