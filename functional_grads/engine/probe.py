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
    per_row, largest, sink = 0, 0, _Sink(meter, layout, reductions)
    for rows, _ in layout.groups():
        if count := min(route.probe_rows, length(rows)):
            meter.main.peak, meter.main.largest = meter.main.live, 0
            with meter:
                route.fill(slice(rows.start, rows.start + count), sink)
            per_row = max(per_row, (meter.main.peak - shared) // count)
            largest = max(largest, meter.main.largest // count // route.rows_per_pass)

    fixed, scratch = max(shared, preparing - per_row), max(0, meter.side.peak - sink.share)
    if route.rows_per_pass > 1:
        fixed, per_row = fixed + per_row, per_row // route.rows_per_pass
    # A chunk's values, a leaf's share of them and that share's parts exist side by side.
    values = [r.result_bytes(layout) for r in reductions if r.kind == "rows" and not r.writes_rows]
    per_row, growing = per_row + 3 * sum(values) // max(layout.count, 1), scratch
    if sink.held_per_row:  # inner products also make bands of dense rows, a workspace at a time
        per_row, growing = per_row + sink.explicit_per_row, max(scratch, layout.row_bytes)
    return Cost(fixed + scratch, per_row, growing, sink.share, sink.held_per_row, largest)


class _Sink:
    """Runs the reductions on the meter's side gauge, since their memory is not a cost per row."""

    def __init__(self, meter: Meter, layout: Layout, reductions: Sequence[Reduction]) -> None:
        self.meter, self.layout, self.reductions = meter, layout, reductions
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
                if reduction.kind == "pairs":
                    self._weigh(rows)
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
                if reduction.kind == "total":
                    kept += reduction.close(chunk)
                elif reduction.calls_the_user:
                    self.held += [rows[:1].densified() for rows in self.held for _ in range(2)]
        self.share = sum(value.nbytes for value in kept)
        self.chunks, self.held = [], []
