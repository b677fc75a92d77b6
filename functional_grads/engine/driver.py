"""From a call to its result: a route, a chunk size, and the chunks through the reductions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import trees
from ..errors import FaultWarning, Unsupported, meaning_of, warn, why_not
from ..interpreter import DefaultAutogradMode
from ..reduce.reduction import Reduction
from ..rows import Layout, Partition, workspace
from .call import Backward, Call, Route, nested
from .chunks import Accumulator, Collector, Fill, Sink, Values, chunks, fill_chunk, length
from .memory import Budget, Cost, Gauge, Meter, cost_of_rows, with_unseen
from .options import repack
from .passes import Pass, stateless
from .recompute import Part, Witness, pairing

T = TypeVar("T")
_STREAMED_ROWS = 2**16
_LONGEST_MEMO = 256
_DIFFERENTIATED = "the job whose result was last differentiated"


def result(call: Call) -> Any:
    """What a transform returns."""
    if _keeps_graph(call):
        found = _result_with_graph(call)
    else:
        run, values = Run.of(call, call.reductions).differentiable_values()
        call.require_reached()
        found = run.finished(values, None)
    call.rng.commit()
    return found


def _keeps_graph(call: Call) -> bool:
    """A result that is going to be differentiated is best made once, with its graph. The guess is
    that it will be if the function's last one was, and that one's whole graph would have fitted."""
    expected = _DIFFERENTIATED in call.memo and call.memo.pop(_DIFFERENTIATED) == _job(call)
    if not call.autograd_state.grad or _needs_graph(call, call.reductions):
        return False
    if any(reduction.needs_independent_samples for reduction in call.reductions):
        return False  # only rows with no graph are guarded against rounding over a bound
    if call.settings.keeps_graph is not None:
        return call.settings.keeps_graph
    return expected and call.settings.shortcut is None


def _result_with_graph(call: Call) -> Any:
    kept = replace(call, settings=replace(call.settings, chunk_size=None, keeps_graph=True))
    run, values = Run.of(kept, call.reductions, True).differentiable_values()
    call.require_reached()
    memo, job = call.memo, _job(call)
    # Copies, so that the user may change a result in place, as any other.
    values = [[value.clone() for value in own] for own in values]
    for value in chain(*values):
        if value.requires_grad:
            value.register_hook(lambda _: memo.update({_DIFFERENTIATED: job}))
    found = run.finished(values, None)
    return found if call.wants_graph else trees.map_tensors(Tensor.detach, found)


def _graph_fits(call: Call, cost: Cost | None) -> bool:
    count = call.layout.count
    if not call.settings.automatic:
        return call.settings.fixed_size(count) == count
    nbytes = 2 * call.cost_with_graph(cost).peak(count, call.device)
    return nbytes <= call.budget.room_for(nbytes)


def _job(call: Call) -> Hashable:
    reductions = [reduction.signature() for reduction in call.reductions]
    return call.signature(), *reductions, call.settings.memory


def _needs_graph(call: Call, reductions: Sequence[Reduction]) -> bool:
    """Whether another transform, or a reduction's own tensors, must follow the rows."""
    weighted = any(t.requires_grad for own in reductions for t in own.tensors())
    return nested() or (weighted and call.autograd_state.grad)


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
        self._span: slice | None = None
        """Which values were last made differentiable."""
        self._cause: str | None = None
        self._faults: dict[str, str] = {}
        self._sizes: dict[Route, int] = {}

    @staticmethod
    def of(
        call: Call, reductions: Sequence[Reduction], create_graph: bool | None = None, **uses: bool
    ) -> Run:
        """By default, rows have a graph only where one is needed."""
        if create_graph is None:
            create_graph = _needs_graph(call, reductions)
        kind = call.paired_run if any(reduction.paired for reduction in reductions) else Run
        return kind(call, reductions, create_graph, **uses)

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
            self._cause = reason if self.route.explains else self._cause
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
        """A route has worked. Say once if a step down to it costs much."""
        self.report_faults()
        self.call.review()
        owner, cost, memo = self.settings.owner, self.route.warning, self.call.memo
        if cost and self._cause and (key := ("warned", owner, self._cause)) not in memo:
            memo[key] = True
            self.settings.warn(f"{owner} {cost}, because {self._cause}.")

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
        call = self.call
        with stateless(call):
            values = self.values()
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

    def aux_leaves(self, samples: Sequence[int]) -> list[Any]:
        call, aux, taken = self.call, self.call.findings.aux, samples or range(1)
        with self.working():
            for sample in aux.missing(taken):
                Pass(call, [sample], create_graph=self.create_graph)
            leaves = aux.leaves(taken)
            if call.split and not samples:
                leaves = [leaf[:0] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return leaves

    def aux(self, samples: Sequence[int]) -> Any:
        """These samples' aux values. One such as the loss may be trained on, like the result."""
        call, aux, taken = self.call, self.call.findings.aux, samples or range(1)
        leaves = self.aux_leaves(samples)
        places = [n for n in aux.differentiable if isinstance(leaves[n], Tensor)]

        def share(row: int, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
            twin = call.with_inputs(inputs)
            with DefaultAutogradMode():
                Pass(twin, [taken[row]], create_graph=True)
            found = twin.findings.aux.leaves([taken[row]])
            own = [c[row : row + 1] for c in cotangents] if call.split else cotangents
            return pairing([found[place] for place in places], own)

        if places and not self.create_graph and call.wants_graph and call.arguments.count != 0:
            again, tensors = self._again(), [leaves[n] for n in places]

            def remake(inputs: list[Tensor]) -> list[Tensor]:
                found = again(inputs)[0].aux_leaves(samples)
                return [found[place] for place in places]

            parts = [partial(share, n) for n in range(len(taken))]
            found = call.differentiable(tensors, lambda: parts, Witness(tensors, remake))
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
        self._span, found = span, []
        again = self._again()

        def remake(place: int, inputs: list[Tensor]) -> list[Tensor]:
            return again(inputs)[1][place]

        for place, (reduction, own) in enumerate(zip(self.reductions, values, strict=True)):
            way = self.route.backward(self, place, own) or self.backward(reduction, own, span)
            witness = Witness(own, partial(remake, place))
            tensors = self.call.differentiable(way.tensors, way.parts, witness)
            found.append(way.finish(tensors) if way.finish else tensors + own[len(tensors) :])
        return found

    def _again(self) -> Callable[[list[Tensor]], tuple[Run, Values]]:
        """A function of the inputs that repeats the work that gave the last values."""
        call, asked, streams, span = self.call, self.asked, self.streams, self._span

        def again(inputs: list[Tensor]) -> tuple[Run, Values]:
            twin = call.with_inputs(inputs)
            run = Run.of(twin, asked, False, keeps=not streams, streams=streams)
            if span is None or not streams:
                return run, [] if span is None else run.values()
            if (values := run.small_values()) is None:
                collectors = run.collectors(span)
                run.run_through(collectors, range(span.start, span.stop), run.blocks)
                values = [collector.values() for collector in collectors]
            return run, values

        return again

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

        def parts() -> Iterator[Part]:
            if (own := call.backward_parts(span)) is not None:
                yield from own
                return
            yield from (partial(share, rows) for rows in backward_spans(call, cost, span))
            if length(span) == call.layout.count and _graph_fits(call, cost):
                call.memo[_DIFFERENTIATED] = _job(call)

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
        kind = type(route), route.strict, *(r.signature() for r in self.asked)
        key = kind, call.signature()
        if afresh or key not in call.measured:
            # What `fn` closes over may have grown, so a budget that must hold is measured anew.
            trusts = not afresh and self.settings.memory is None
            if not trusts or (cost := call.memo.get(key) or self._cost_by_likeness(kind)) is None:
                if len(call.memo) > _LONGEST_MEMO:
                    call.memo.clear()
                cost = call.memo[key] = self._less_constants(route, self._measured(route))
                if (family := call.family()) is not None:
                    call.memo.setdefault((kind, family[0]), {})[tuple(family[1])] = cost
            call.measured[key] = cost
        route.prepare()
        self.cost = call.full_cost(call.measured[key])
        return self.cost

    def _less_constants(self, route: Route, one: Cost) -> Cost:
        """One row cannot show what all rows share, such as the weights' casts under autocast.
        Where its cost alone would split a CPU's batch, two rows tell."""
        plain = route.probe_rows == route.rows_per_pass == 1 and not one.uneven
        if not (plain and self.settings.automatic and self.settings.memory is None):
            return one
        if self.call.device.type != "cpu" or not 2 <= self.fitting(one) < self.layout.count:
            return one
        two = cost_of_rows(route, self, Meter(), None, 2)
        return (
            one
            if two.uneven
            else one._replace(
                fixed=one.fixed + one.per_row,
                per_row=min(one.per_row, max(2 * two.per_row - one.per_row, two.per_row // 4)),
                largest_per_row=max(2 * two.largest_per_row - one.largest_per_row, 0),
            )
        )

    def _cost_by_likeness(self, kind: Hashable) -> Cost | None:
        """An upper estimate, from a call whose samples were within twice the length of these.
        Attention makes a cost grow with the square of a length."""
        family, sizes = self.call.family() or (None, [])
        for known, cost in self.call.memo.get((kind, family), {}).items():
            ratios = [ours / max(1, theirs) for ours, theirs in zip(sizes, known, strict=True)]
            if all(0.5 <= ratio <= 2 for ratio in ratios):
                return cost.times(max([1.0, *ratios]) ** 2)
        return None

    def _measured(self, route: Route, row: int | None = None) -> Cost:
        meter = self.budget.meter("one row") if self.settings.automatic else Meter()
        try:
            return cost_of_rows(route, self, meter, row, route.probe_rows)
        except MemoryError as error:
            if self.settings.memory is None or meter.main.peak * 1.1 <= self.settings.memory:
                raise
            stopped = MemoryError(*error.args)  # with no traceback to hold the row's tensors
        sample = 0 if row is None else next(self.call.segments(slice(row, row + 1))).samples[0]
        self.budget.require(_row_estimate(self.call, sample), "one row")
        raise stopped

    def _rows_like(self, row: int) -> int:
        """How many rows that cost what this one does fit in a chunk of the current route."""
        route = self.route
        asking, route.rows_like = route.rows_like, None
        try:
            return self._fastest(route, self._measured(route, row))
        finally:
            route.rows_like = asking

    def comparisons(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """For `check`: any values that rows alone do not show, beside the reference's."""
        return []


def _row_estimate(call: Call, sample: int) -> int:
    """The bytes of a row that does not fit, from a pass that counts what it would save for its
    backward pass and keeps none of it. Gradients and factors may take as much again."""
    meter, saved = call.budget.meter("one row"), Gauge()

    def count(tensor: Tensor) -> None:
        for storage in meter.made(tensor):
            if weakref.ref(storage) not in saved.sizes:
                saved.count(storage)
                total.append(storage.nbytes())

    total = [sum(leaf.nbytes for leaf in call.leaves)]
    with meter, torch.autograd.graph.saved_tensors_hooks(count, lambda _: _):
        Pass(call, [sample])
    return with_unseen(2 * (sum(total) + meter.main.peak), call.device)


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
