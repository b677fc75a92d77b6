"""A call of a transform that makes rows: `per_sample_grad` or `pixel_jacobian`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..engine import nested, recomputed
from ..engine.attach import attached, wants_graph
from ..engine.collect import Collector, Fan, Values, length
from ..engine.job import Route
from ..engine.recompute import pairing
from ..engine.runner import Runner
from ..interpreter import Neutral
from ..reduce.base import Reduction, repack, unpack
from ..reduce.whole import Whole
from ..routes.call import Problem
from ..routes.loop import Loop
from ..routes.passes import Pass
from ..rows import Layout
from .base import Call
from .reports import Check, HalfPrecision, Plan, relative_error, tolerance_for

_CHECKED_ROWS = 3
_EXPLAINED_ROWS = 8


class RowCall(Call):
    def __init__(self, problem: Problem, reduce: Any) -> None:
        self.problem, self.reduce = problem, reduce
        self.asked = unpack(reduce, problem.settings.owner)
        problem.independent = any(r.needs_independent_samples for r in self.asked)

    def runner(self, reductions: Sequence[Reduction] | None = None) -> Runner:
        reductions = self.asked if reductions is None else reductions
        weighted = any(t.requires_grad for reduction in reductions for t in reduction.tensors())
        return Runner(
            self.problem, reductions, nested() or (weighted and self.problem.autograd_state.grad)
        )

    def values(self, runner: Runner) -> tuple[Runner, list[list[Tensor]]]:
        """Each reduction's values, differentiable where they should be, and the runner used."""
        values = runner.values()
        if not runner.create_graph and any(value.requires_grad for own in values for value in own):
            # A reduction's own function closes over something that requires grad.
            if self.problem.autograd_state.grad:
                return self.values(Runner(self.problem, runner.asked, create_graph=True))
            values = [[value.detach() for value in own] for own in values]
        return runner, attached(runner, values, slice(0, runner.layout.count))

    def run(self) -> Any:
        runner, values = self.values(self.runner())
        self.problem.require_reached(finished=True)
        result = self.result(
            runner, runner.layout, values, range(self.problem.arguments.count or 0)
        )
        self.problem.rng.commit()
        return result

    def result(
        self, runner: Runner, layout: Layout, values: list[list[Tensor]], samples: range
    ) -> Any:
        with runner.working():
            pairs = zip(runner.reductions, values, strict=True)
            result = repack(
                self.reduce, [reduction.finish(layout, own) for reduction, own in pairs]
            )
        return (result, self.aux(runner, samples)) if self.problem.has_aux else result

    def aux(self, runner: Runner, samples: range) -> Any:
        problem, taken = self.problem, samples or range(1)
        with runner.working():
            for sample in problem.aux.missing(taken):
                Pass(problem, [sample], create_graph=runner.create_graph)
            leaves = problem.aux.leaves(taken)
            if problem.split and not samples:
                leaves = [leaf[:0] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if not runner.create_graph and wants_graph(problem):
            leaves = _differentiable_aux(problem, leaves, taken)
        assert problem.aux.spec is not None
        return problem.aux.spec.unflatten(leaves)

    def stream(self) -> Iterator[tuple[slice, Any]]:
        if any(reduction.kind == "pairs" for reduction in self.asked):
            raise ValueError(
                "stream: `gram()` has no value for a chunk on its own. Call the transform, or take "
                "blocks of it with fg.cross_gram."
            )
        return self._stream(self.runner())

    def _stream(self, runner: Runner) -> Iterator[tuple[slice, Any]]:
        problem, current = self.problem, list[Values]()

        def collectors(span: slice) -> Sequence[Collector]:
            current[:] = [
                Values(r, runner.layout, span, runner.create_graph) for r in runner.reductions
            ]
            return current

        runner.keeps_rows = True
        with runner.working():
            runner.fallback.climb(runner.size)
        for span in runner.sweep(collectors, range(runner.layout.count)):
            problem.require_reached(finished=span.stop == runner.layout.count)
            problem.rng.commit()
            segments = list(problem.segments(span))
            samples = range(
                min(s.samples[0] for s in segments), max(s.samples.stop for s in segments)
            )
            values = attached(runner, [collector.values() for collector in current], span)
            chunk = [self.result(runner, runner.layout.flat(length(span)), values, samples)]
            del values, current[:]
            if problem.split:
                problem.aux.forget(samples[:-1])
            yield span, chunk.pop()

    def plan(self) -> Plan:
        runner = Runner(self.problem, self.asked)

        def try_out(route: Route) -> tuple[int, int]:
            if (sizing := route.sizing(runner)) is not None:
                return sizing
            peak, size = runner.peak_bytes(route), runner.size(route)
            if rows := min(size, _EXPLAINED_ROWS, runner.layout.count):
                route.fill(slice(0, rows), Fan([]))
            return size, peak

        with runner.working():
            size, peak = runner.fallback.climb(try_out)
        self.problem.require_reached(finished=False)
        route = runner.fallback.route
        why = "\n".join(route.notes() + runner.fallback.reasons())
        return Plan(route.label, size, runner.rehearsed(peak), why)

    def check(self) -> Check:
        problem = self.problem
        exact = [r for r in self.asked if r.exact and not r.writes_rows and r.kind != "pairs"]
        runner = Runner(problem, [Whole(), *exact])
        runner.fallback = Runner(problem, self.asked).fallback

        def sampled(route: Route) -> list[list[Tensor]]:
            route.prepare()
            found = []
            for span in few_rows(runner.layout):
                collectors = [Values(r, runner.layout, span, False) for r in runner.reductions]
                route.fill(span, Fan(collectors))
                for collector in collectors:
                    collector.commit()
                found += [collector.values() for collector in collectors]
            return found

        with runner.working():
            ours = runner.fallback.climb(sampled)
            with HalfPrecision() as used:
                theirs = sampled(Loop(problem))
        problem.require_reached(finished=True)
        error = max(map(relative_error, ours, theirs), default=0.0)
        dtypes = [leaf.dtype for leaf in problem.leaves] + list(used.dtypes)
        tolerance, rows = tolerance_for(dtypes), sum(map(length, few_rows(runner.layout)))
        return Check(error, tolerance, runner.fallback.route.label, rows, self.adds_up(tolerance))

    def adds_up(self, tolerance: float) -> bool | None:
        return None


def few_rows(layout: Layout) -> list[slice]:
    """The first rows of each output, and some from the middle and the end."""
    spans = []
    for own, _ in layout.groups():
        done = own.start
        for start in (own.start, (own.start + own.stop) // 2, own.stop - _CHECKED_ROWS):
            start = max(start, done)
            if (done := min(start + _CHECKED_ROWS, own.stop)) > start:
                spans.append(slice(start, done))
    return spans


def _differentiable_aux(problem: Problem, leaves: list[Any], samples: range) -> list[Any]:
    """An aux value such as the loss may be trained on too, so it must not lose its gradient."""
    places = [place for place in problem.aux.differentiable if isinstance(leaves[place], Tensor)]

    def share(sample: int, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        twin = problem.with_inputs(inputs)
        with Neutral():
            Pass(twin, [sample], create_graph=True, differentiates=False)
        found = twin.aux.leaves([sample])
        if problem.split:
            row = slice(sample - samples.start, sample - samples.start + 1)
            cotangents = [cotangent[row] for cotangent in cotangents]
        return pairing([found[place] for place in places], cotangents)

    if not places or problem.arguments.count == 0:
        return leaves
    values = recomputed(
        [leaves[place] for place in places],
        problem.inputs,
        list(problem.closed.values()),
        lambda: (partial(share, sample) for sample in samples),
        [problem.autograd_state],
    )
    by_place = dict(zip(places, values, strict=True))
    return [by_place.get(place, leaf) for place, leaf in enumerate(leaves)]
