"""From a call to its result: a route, a chunk size, and the chunks through the reductions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import FaultWarning, Unsupported, meaning_of, warn, why_not
from ..interpreter import DefaultAutogradMode
from ..reduce.reduction import Reduction
from ..rows import Layout, Partition, workspace
from .budget import Budget
from .call import Call
from .chunks import chunks
from .collect import Accumulator, Collector, Fill, Sink, Values, fill_chunk, length
from .meter import Cost, Meter, cost_of_rows
from .options import repack
from .passes import Pass
from .recompute import Part, nested, pairing
from .route import Backward, Route

T = TypeVar("T")
_STREAMED_ROWS = 2**16
_LONGEST_MEMO = 64


def result(call: Call) -> Any:
    """What a transform returns."""
    run, values = Run.of(call, call.reductions).differentiable_values()
    call.require_reached()
    found = run.finished(values, None)
    call.rng.commit()
    return found


def stream(call: Call) -> Iterator[tuple[slice, Any]]:
    """The result of each chunk in turn."""
    return Run.of(call, call.reductions, keeps=False, streams=True).stream()


class Run:
    """Takes a call's rows through some reductions, by the first route that can make them.

    Args:
        create_graph: Keep the graph of the values, so that they can be differentiated.
        keeps: Whether the values of all the rows are to be held at once.
        streams: Whether each chunk's values are handed out in turn.
    """

    def __init__(
        self,
        call: Call,
        reductions: Sequence[Reduction],
        create_graph: bool = False,
        *,
        keeps: bool = True,
        streams: bool = False,
    ) -> None:
        self.call, self.settings, self.budget = call, call.settings, call.budget
        self.asked, self.create_graph = reductions, create_graph
        self.keeps, self.streams = keeps, streams
        first = [] if self.settings.shortcut is None else [self.settings.shortcut(call)]
        self._rest = chain(first, call.routes(reductions, create_graph))
        self.route: Route = next(self._rest)
        self.steps: list[tuple[str, str]] = []
        """Each route that could not run, and why."""
        self.cost: Cost | None = None
        self._faults: dict[str, str] = {}
        self._sizes: dict[Route, int] = {}

    @staticmethod
    def of(
        call: Call, reductions: Sequence[Reduction], create_graph: bool | None = None, **uses: bool
    ) -> Run:
        """By default, rows have a graph only if a transform or a reduction's tensors need it."""
        if create_graph is None:
            weighted = any(t.requires_grad for own in reductions for t in own.tensors())
            create_graph = nested() or (weighted and call.autograd_state.grad)
        return (call.run_class(reductions) or Run)(call, reductions, create_graph, **uses)

    @property
    def layout(self) -> Layout:
        return self.call.layout

    @property
    def blocks(self) -> Partition | None:
        """The blocks of rows that a stream's spans count, if they do not count rows."""
        return None

    @cached_property
    def reductions(self) -> list[Reduction]:
        """The reductions, bound to this call."""
        layout = self.layout
        with torch.set_grad_enabled(self.create_graph and torch.is_grad_enabled()):
            return [reduction.bind(layout) for reduction in self.asked]

    @contextmanager
    def working(self) -> Iterator[None]:
        """The switches that routes and reductions run under."""
        token = workspace.set(self.budget.workspace)
        try:
            with DefaultAutogradMode(self.call.autograd_state.grad or not self.create_graph):
                yield
        finally:
            workspace.reset(token)

    # Stepping down

    @contextmanager
    def attempt(self) -> Iterator[Route]:
        """The current route. If it cannot run, the next takes its place and the block ends.

        The last route's errors surface as they are, so the user's own do too.
        """
        try:
            yield self.route
        except (Exception, Unsupported) as error:
            if (reason := why_not(error)) is None:
                raise
            if (following := next(self._rest, None)) is None:
                if isinstance(error, Unsupported):
                    self.call.refuse(RuntimeError, f"{reason}, which cannot be done here.")
                raise
            strict = self.route.strict and not isinstance(error, Unsupported)
            if strict or meaning_of(error) == "fault":
                self._faults[reason] = self.route.name
            else:
                self._faults.pop(reason, None)
            self.steps.append((self.route.name, reason))
            self.route = following

    def first(self, work: Callable[[Route], T]) -> T:
        """`work` of the first route that can do it."""
        with self.working():
            while True:
                with self.attempt() as route:
                    return work(route)

    def report_faults(self) -> None:
        """A route has worked, so what stopped the others was no slip of the user's."""
        while self._faults:
            reason, name = self._faults.popitem()
            warn(
                f"{self.settings.owner}: the {name} route failed, because {reason}. A slower route "
                "gave the result. This is a fault in functional_grads; please report it.",
                FaultWarning,
            )

    def _report_steps(self) -> None:
        """Say once that a step down costs much."""
        self.report_faults()
        owner, cost, memo = self.settings.owner, self.route.warning, self.call.memo
        steps = self.steps[self.settings.shortcut is not None :]  # that has its own warning
        if cost and steps and (key := ("warned", owner, steps[-1][1])) not in memo:
            memo[key] = True
            self.settings.warn(f"{owner} {cost}, because {steps[-1][1]}.")

    # Values

    def values(self) -> Values:
        """Each reduction's values for all the rows."""

        def start(route: Route) -> Values | None:
            if (found := route.compute_all(self)) is None:
                self.size(route)
                self.require_room()
            return found

        if (found := self.first(start)) is None:
            with self.working():
                return self.values_of(slice(0, self.layout.count))
        self._report_steps()
        return found

    def small_values(self) -> Values | None:
        """Every row's values, if they are small and a route has them for less than rows cost."""

        def compute(route: Route) -> Values | None:
            nbytes = 8 * self.result_bytes() * all(r.exact for r in self.asked)
            found = route.compute_all(self) if nbytes <= self.budget.room_for(nbytes) else None
            if found is None:
                route.prepare()  # one that cannot run gives way to the next
            return found

        large = any(r.writes_rows or not self.in_slices(r) for r in self.asked)
        return None if large else self.first(compute)

    def in_slices(self, reduction: Reduction) -> bool:
        """Whether a chunk's values are a slice of those for all the rows."""
        return reduction.kind == "rows"

    def values_of(self, span: slice) -> Values:
        """Each reduction's values for a span of rows."""
        collectors = self.collectors(span)
        self.run_through(collectors, range(span.start, span.stop))
        return [collector.values() for collector in collectors]

    def collectors(self, span: slice) -> list[Any]:
        """Where each reduction's values for a span go."""
        return [Accumulator(r, self.layout, span, self.create_graph) for r in self.reductions]

    def run_through(
        self, collectors: Sequence[Collector], rows: range, blocks: Partition | None = None
    ) -> None:
        for _ in self.sweep(collectors, rows, blocks):
            pass

    def sweep(
        self,
        collectors: Sequence[Collector] | Callable[[slice], Sequence[Collector]],
        rows: range,
        blocks: Partition | None = None,
    ) -> Iterator[slice]:
        """Make `rows` chunk by chunk, and yield each chunk's span once the collectors have it.

        With `blocks`, `rows` and the spans count those. If a route cannot go on, the next takes
        over at that chunk.
        """

        def fill(span: slice, sink: Sink) -> None:
            if blocks is None:
                return route.fill(span, sink)
            numbers = blocks.numbers[span].flatten().tolist()
            for start in range(0, len(numbers), size):
                route.fill_some(numbers[start : start + size], sink)

        def work(span: slice) -> None:
            with self.working():
                fill_chunk(fill, span, collectors(span) if callable(collectors) else collectors)

        each, unit = (1, self.call.unit) if blocks is None else (blocks.size, "block")
        while rows and each:
            with self.attempt() as route:
                with self.working():
                    size = self.size(route)
                for span, _ in chunks(rows, max(1, size // each), work, self.settings, unit):
                    rows = range(span.stop, rows.stop)
                    self._report_steps()
                    yield span

    def collect(self, fill: Fill, size: int, span: slice | None = None) -> Values:
        """For `compute_all`: the values of the rows that `fill` makes, `size` at a time."""
        span = span or slice(0, self.layout.count)
        collectors = self.collectors(span)
        work = partial(fill_chunk, fill, collectors=collectors)
        for _ in chunks(range(span.start, span.stop), size, work, self.settings, self.call.unit):
            pass
        return [collector.values() for collector in collectors]

    def at_once(self, fill: Fill) -> Values:
        """For `compute_all`: the values of rows that `fill` makes as one chunk, in any order."""
        collectors = self.collectors(span := slice(0, self.layout.count))
        fill_chunk(fill, span, collectors)
        return [collector.values() for collector in collectors]

    # Results

    def differentiable_values(self) -> tuple[Run, Values]:
        """The values, differentiable where they should be, and the run that made them."""
        call, values = self.call, self.values()
        if not self.create_graph and any(value.requires_grad for own in values for value in own):
            # A reduction's own function closes over something that requires grad.
            if call.autograd_state.grad:
                return Run.of(call, self.asked, True).differentiable_values()
            values = [[value.detach() for value in own] for own in values]
        return self, self.attached(values, slice(0, self.layout.count))

    def finished(self, values: Values, span: slice | None) -> Any:
        """What the user gets for a stream's `span`, or for all the rows."""
        call = self.call
        with self.working():
            pairs = zip(self.reductions, values, strict=True)
            found = repack(call.reduce, [call.finish(self.finish(*p, span), span) for p in pairs])
        return (found, self.aux(self._samples_in(span))) if call.has_aux else found

    def finish(self, reduction: Reduction, values: list[Tensor], span: slice | None) -> Any:
        return reduction.finish(self.layout.flat(length(span)) if span else self.layout, values)

    def _samples_in(self, span: slice | None) -> Sequence[int]:
        if span is None:
            return range(self.call.arguments.count or 0)
        if self.blocks is not None:
            numbers = self.blocks.numbers[span]
            span = slice(int(numbers.min()), int(numbers.max()) + 1)
        return sorted({sample for part in self.call.segments(span) for sample in part.samples})

    def aux(self, samples: Sequence[int]) -> Any:
        """These samples' aux values. One such as the loss may be trained on, like the result."""
        call, aux, taken = self.call, self.call.findings.aux, samples or range(1)
        with self.working():
            for sample in aux.missing(taken):
                Pass(call, [sample], create_graph=self.create_graph)
            leaves = aux.leaves(taken)
            if call.split and not samples:
                leaves = [leaf[:0] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        places = [n for n in aux.differentiable if isinstance(leaves[n], Tensor)]

        def share(row: int, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
            twin = call.with_inputs(inputs)
            with DefaultAutogradMode():
                Pass(twin, [taken[row]], create_graph=True)
            found = twin.findings.aux.leaves([taken[row]])
            own = [c[row : row + 1] for c in cotangents] if call.split else cotangents
            return pairing([found[place] for place in places], own)

        if places and not self.create_graph and call.wants_graph and call.arguments.count != 0:
            found = call.differentiable(
                [leaves[n] for n in places], lambda: (partial(share, n) for n in range(len(taken)))
            )
            by_place = dict(zip(places, found, strict=True))
            leaves = [by_place.get(place, leaf) for place, leaf in enumerate(leaves)]
        assert aux.spec is not None
        return aux.spec.unflatten(leaves)

    def stream(self) -> Iterator[tuple[slice, Any]]:
        call, values = self.call, self.small_values()
        for span, part in self._chunk_by_chunk() if values is None else self._sliced(values):
            last = span.stop == (self.blocks or self.layout).count
            call.require_reached(finished=values is not None or last)
            call.rng.commit()
            found = [self.finished(part, span)]
            part.clear()
            if call.split:
                call.findings.aux.forget(self._samples_in(span)[:-1])
            yield span, found.pop()  # no name holds it while the next chunk is made

    def _chunk_by_chunk(self) -> Iterator[tuple[slice, Values]]:
        current: list[Any] = []

        def collectors(span: slice) -> list[Any]:
            current[:] = self.collectors(span)
            return current

        self.first(self.size)
        for span in self.sweep(collectors, range((self.blocks or self.layout).count), self.blocks):
            yield span, self.attached([current.pop(0).values() for _ in self.reductions], span)

    def _sliced(self, values: Values) -> Iterator[tuple[slice, Values]]:
        blocks, settings = self.blocks, self.settings
        count = (blocks or self.layout).count
        pairs = list(zip(self.reductions, self.attached(values, slice(0, count)), strict=True))
        size = _STREAMED_ROWS if settings.automatic else settings.fixed_size(self.layout.count)
        size = max(1, size // max(1, blocks.size)) if blocks else size
        for start in range(0, count, size):
            span = slice(start, min(start + size, count))
            yield span, [reduction.select(own, span) for reduction, own in pairs]

    # Derivatives of a result

    def attached(self, values: Values, span: slice) -> Values:
        """The `values` for `span`, with a backward pass that makes them again part by part."""
        if self.create_graph or not self.call.wants_graph:
            return values
        found = []
        for place, (reduction, own) in enumerate(zip(self.reductions, values, strict=True)):
            way = self.route.backward(self, place, own) or self.backward(reduction, own, span)
            tensors = self.call.differentiable(way.tensors, way.parts, verify=reduction.exact)
            found.append(way.finish(tensors) if way.finish else tensors + own[len(tensors) :])
        return found

    def backward(self, reduction: Reduction, values: list[Tensor], span: slice) -> Backward:
        """A chunk of rows at a time. The parts outlive the run, and must not keep its route."""
        call, cost = self.call, self.cost
        carrying, pinned = reduction.additive(values), reduction.pinned(values)

        def share(rows: slice, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
            found = with_graph(call.with_inputs(inputs), pinned, rows)[:carrying]
            if pinned.kind == "rows":
                own = slice(rows.start - span.start, rows.stop - span.start)
                cotangents = pinned.select(cotangents, own)
            return pairing(found, cotangents)

        def parts() -> Iterable[Part]:
            own = call.backward_parts(span)
            return own or (partial(share, rows) for rows in backward_spans(call, cost, span))

        return Backward(values[:carrying], parts)

    # Memory

    def result_bytes(self) -> int:
        return sum(reduction.result_bytes(self.layout) for reduction in self.reductions)

    def require_room(self) -> None:
        """Refuse a result that would not fit in memory."""
        if self.keeps:
            self.budget.require_result(self.result_bytes())

    def size(self, route: Route) -> int:
        """Rows in a chunk of this route."""
        if route not in self._sizes:
            if not self.settings.automatic:
                route.prepare()
                self._sizes[route] = self.settings.fixed_size(self.layout.count)
            elif (own := route.own_size(self)) is not None:
                self._sizes[route] = own
            else:
                cost = self.cost_of(route)
                self._sizes[route] = self._fastest(route, cost)
                if cost.uneven and self.settings.memory is not None:
                    route.rows_like = partial(Run._rows_like, weakref.proxy(self))
        return self._sizes[route]

    def _fastest(self, route: Route, cost: Cost) -> int:
        count = self.layout.count
        if self.streams and count:  # the caller still has one chunk while the next is made
            cost = cost._replace(per_row=cost.per_row + 2 * self.result_bytes() // count)
        size = self.fitting(cost)
        size = min(size, route.fastest_rows(cost) or size)
        return size - size % route.rows_per_pass if route.rows_per_pass < size < count else size

    def fitting(self, cost: Cost) -> int:
        """How many rows of this cost go in a chunk."""
        return self.budget.size(self.layout.count, cost)

    def peak(self, route: Route) -> int:
        """An upper estimate of the bytes that the run takes, above inputs and result."""
        size = self.size(route)
        return self.budget.peak(self.cost_of(route), size, alone=size >= self.layout.count)

    def cost_of(self, route: Route, afresh: bool = False) -> Cost:
        call = self.call
        if self.create_graph:
            route.prepare()
            return call.cost_with_graph(self.cost)
        key = type(route), route.strict, call.signature(), *(r.signature() for r in self.asked)
        # What `fn` closes over may have grown, so a budget that must hold is measured each time.
        doubtful = self.settings.memory is not None and key not in call.measured
        if afresh or doubtful or (cost := call.memo.get(key)) is None:
            call.measured.add(key)
            if len(call.memo) > _LONGEST_MEMO:
                call.memo.clear()
            cost = call.memo[key] = cost_of_rows(route, self, self._meter())
        route.prepare()
        self.cost = call.full_cost(cost)
        return self.cost

    def _meter(self) -> Meter:
        return self.budget.meter("one row") if self.settings.automatic else Meter()

    def _rows_like(self, row: int) -> int:
        """How many rows that cost what this one does fit in a chunk of the current route."""
        route = self.route
        asking, route.rows_like = route.rows_like, None
        try:
            return self._fastest(route, cost_of_rows(route, self, self._meter(), row))
        finally:
            route.rows_like = asking

    def comparisons(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """For `check`: any values that rows alone do not show, beside the reference's."""
        return []


def backward_spans(call: Call, cost: Cost | None, span: slice) -> Iterator[slice]:
    """The chunks of a result's backward pass. Their size follows from what is free by then."""
    settings, cost = call.settings, call.cost_with_graph(cost)
    size = Budget(replace(settings, memory=None), call.device).size(length(span), cost)
    if settings.automatic and settings.memory:
        size = max(1, min(size, settings.memory // 2 // max(1, cost.peak(1, call.device))))
    return (slice(n, min(n + size, span.stop)) for n in range(span.start, span.stop, size))


def graph_run(call: Call, bound: Reduction) -> Run:
    """A run of one bound reduction that keeps its graph, and so has no use for chunks."""
    settings = replace(call.settings, chunk_size=None, memory=None, progress=False)
    run = Run(replace(call, settings=settings), [bound], create_graph=True)
    run.reductions = [bound]
    return run


def with_graph(call: Call, bound: Reduction, rows: slice) -> list[Tensor]:
    run = graph_run(call, bound)
    with run.working():
        return run.values_of(rows)[0]
