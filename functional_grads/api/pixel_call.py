"""A call of `pixel_jacobian`. Some of its routes make no rows, so they stream and check apart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..engine.attach import attached
from ..engine.collect import Fan, Values
from ..engine.job import Route
from ..engine.runner import Runner
from ..routes.loop import Loop
from .reports import Check, relative_error
from .row_call import RowCall, few_rows

_STREAMED_ROWS = 2**16


class PixelCall(RowCall):
    def _at_once(self, runner: Runner) -> list[list[Tensor]] | None:
        """The values, if they are small and a route has them for less than the rows would cost."""
        problem = self.problem

        def whole(route: Route) -> list[list[Tensor]] | None:
            nbytes = sum(reduction.result_bytes(runner.layout) for reduction in runner.reductions)
            fits = nbytes <= problem.settings.budget(problem.device) // 8
            if not fits or (values := route.whole(runner)) is None:
                route.prepare()  # one that cannot run gives way to the next
                return None
            return values

        if any(reduction.writes_rows or reduction.kind == "pairs" for reduction in self.asked):
            return None
        with runner.working():
            return runner.fallback.climb(whole)

    def _stream(self, runner: Runner) -> Iterator[tuple[slice, Any]]:
        problem = self.problem
        by_row = all(reduction.kind == "rows" for reduction in self.asked)
        if not by_row or (values := self._at_once(runner)) is None:
            yield from super()._stream(runner)
            return
        count, settings = runner.layout.count, problem.settings
        problem.require_reached(finished=True)
        problem.rng.commit()
        values = attached(runner, values, slice(0, count))
        size = _STREAMED_ROWS if settings.automatic else settings.fixed_size(count)
        for start in range(0, count, size):
            span = slice(start, min(start + size, count))
            samples = [sample for segment in problem.segments(span) for sample in segment.samples]
            part = [[value[span] for value in own] for own in values]
            layout, taken = (
                runner.layout.flat(span.stop - start),
                range(min(samples), max(samples) + 1),
            )
            yield span, self.result(runner, layout, part, taken)

    def check(self) -> Check:
        report, runner = super().check(), Runner(self.problem, self.asked)
        comparable = all(reduction.exact and reduction.kind == "rows" for reduction in self.asked)
        if not comparable or (values := self._at_once(runner)) is None:
            return report
        error, loop = report.max_error, Loop(self.problem)
        with runner.working():
            for span in few_rows(runner.layout):
                collectors = [Values(r, runner.layout, span, False) for r in runner.reductions]
                loop.fill(span, Fan(collectors))
                for own, collector in zip(values, collectors, strict=True):
                    ours = [value[span] for value in own]
                    error = max(error, relative_error(ours, collector.values()))
        return replace(report, max_error=error, route=runner.fallback.route.label)
