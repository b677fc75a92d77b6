"""Running a call: a route, a chunk size, and the chunks through the reductions."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch

from ..errors import Unsupported
from ..gram.blocks import Blocks
from ..gram.panels import Panel, inner_products
from ..interpreter import DefaultAutogradMode
from ..reduce.pairs import Gram
from ..reduce.reduction import Reduction
from ..rows import Layout, Partition, workspace
from .budget import Cost
from .call import Call
from .chunks import chunks
from .collect import Accumulator, Collector, fill_chunk
from .fallback import Fallback
from .meter import Meter
from .probe import cost_of_rows
from .route import Fill, Route, Sink, Values

_HELD_BESIDE_A_FIXED_CHUNK = 2**28
_CHUNK_SHARE = 0.4  # of the budget, beside rows that are held
_SMALL_BLOCK = 256
_LONGEST_MEMO = 64


class Runner:
    """Takes a call's rows through some reductions.

    Args:
        create_graph: Keep the graph of the values, so that they can be differentiated.
        keeps: Whether the values of all the rows are to be held at once.
        streams: Whether each chunk's values are handed out in turn.
        crosses: Whether the rows are to be multiplied with those of other calls.
    """

    def __init__(
        self,
        call: Call,
        reductions: Sequence[Reduction],
        create_graph: bool = False,
        *,
        keeps: bool = True,
        streams: bool = False,
        crosses: bool = False,
    ) -> None:
        self.call, self.settings, self.budget = call, call.settings, call.budget
        self.asked, self.create_graph = reductions, create_graph
        self.keeps, self.streams, self.crosses = keeps, streams, crosses
        self.pairs = any(reduction.paired for reduction in reductions)
        self.fallback = Fallback(call, call.routes(reductions, create_graph))
        self.cost: Cost | None = None
        self._sizes: dict[Route, int] = {}

    @property
    def layout(self) -> Layout:
        return self.call.layout

    @cached_property
    def reductions(self) -> list[Reduction]:
        """The reductions, bound to this call."""
        layout = self.layout
        with torch.set_grad_enabled(self.create_graph and torch.is_grad_enabled()):
            return [reduction.bind(layout) for reduction in self.asked]

    @property
    def grams(self) -> list[Gram]:
        return [reduction for reduction in self.reductions if isinstance(reduction, Gram)]

    @contextmanager
    def working(self) -> Iterator[None]:
        """The switches that routes and reductions run under."""
        token = workspace.set(self.budget.workspace)
        try:
            with DefaultAutogradMode(self.call.autograd_state.grad or not self.create_graph):
                yield
        finally:
            workspace.reset(token)

    # Values

    def values(self) -> Values:
        """Each reduction's values for all the rows."""

        def start(route: Route) -> Values | None:
            if (whole := route.compute_all(self)) is None:
                self.size(route)
                self.require_room()
            return whole

        with self.working():
            if (whole := self.fallback.first(start)) is None:
                return self.values_of(slice(0, self.layout.count))
        self.fallback.warn()
        return whole

    def values_of(self, span: slice) -> Values:
        """Each reduction's values for a span of rows; inner products only for all of them."""
        taken = self.reductions
        if self.create_graph:  # inner products then come from flat rows
            taken = [r.flat() if isinstance(r, Gram) else r for r in taken]
        collectors = self.accumulators(span, [r for r in taken if not r.paired])
        if any(reduction.paired for reduction in taken):
            products = self._products(collectors)
        else:
            self.run_through(collectors, range(span.start, span.stop))
        found = [products.pop(0) if r.paired else collectors.pop(0).values() for r in taken]
        for place, gram in enumerate(self.reductions):
            if isinstance(gram, Gram) and self.create_graph:
                rows = gram.grouped(found[place][0])
                found[place] = gram.values(gram.products(rows, rows))
        return found

    def _products(self, also: Sequence[Collector]) -> Values:
        """Blocks along one axis share a pass over the rows, and `also` share the first pass."""
        found: dict[Gram, list[torch.Tensor]] = {}
        for gram in self.grams:
            if gram in found:
                continue
            if gram.blocks and self.by_blocks(gram, self.cost):
                span, alike = slice(0, gram.blocks.count), self.grams
                own = {g: Blocks(g, self.layout, span) for g in alike if g.block == gram.block}
                self.run_through([*own.values(), *also], range(span.stop), gram.blocks)
                found |= {g: collector.values() for g, collector in own.items()}
            else:
                found[gram] = gram.values(inner_products([(self, gram)], also=also))
            also = ()
        return [found[gram] for gram in self.grams]

    def by_blocks(self, gram: Gram, cost: Cost | None) -> bool:
        """Whether chunks hold whole blocks. Those of all samples, or too large, go in panels."""
        if gram.blocks is None or self.crosses:
            return False
        held = int(gram.blocks.size * (cost.held_per_row if cost else 0) / _CHUNK_SHARE)
        of_samples = self.call.split and 0 in gram.blocks.axes
        return self.streams or not (of_samples or held > self.budget.room_for(held))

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
            with self.fallback.attempt() as route:
                with self.working():
                    size = self.size(route)
                for span, _ in chunks(rows, max(1, size // each), work, self.settings, unit):
                    rows = range(span.stop, rows.stop)
                    self.fallback.warn()
                    yield span

    def collect(self, fill: Fill, size: int, span: slice | None = None) -> Values:
        if self.pairs:
            raise Unsupported("inner products need the rows in another order")
        span = span or slice(0, self.layout.count)
        collectors = self.accumulators(span, self.reductions)
        work = partial(fill_chunk, fill, collectors=collectors)
        for _ in chunks(range(span.start, span.stop), size, work, self.settings, self.call.unit):
            pass
        return [collector.values() for collector in collectors]

    def at_once(self, fill: Fill) -> Values:
        layout, span = self.layout, slice(0, self.layout.count)

        def collector(reduction: Reduction) -> Accumulator | Blocks | Panel:
            if not isinstance(reduction, Gram):
                return Accumulator(reduction, layout, span, self.create_graph)
            if reduction.blocks:
                return Blocks(reduction, layout, slice(0, reduction.blocks.count))
            return Panel.of_all(reduction, layout)

        collectors = list(map(collector, self.reductions))
        fill_chunk(fill, span, collectors)
        return [own.values() for own in collectors]

    def accumulators(self, span: slice, reductions: Sequence[Reduction]) -> list[Accumulator]:
        return [Accumulator(r, self.layout, span, self.create_graph) for r in reductions]

    # Memory

    def result_bytes(self) -> int:
        return sum(reduction.result_bytes(self.layout) for reduction in self.reductions)

    def require_room(self) -> None:
        if self.keeps:
            self.budget.require_result(self.result_bytes(), self.pairs)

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
                self._sizes[route] = self._fitting(route, cost)
                if cost.uneven and self.settings.memory is not None:
                    route.rows_like = partial(Runner.rows_like, weakref.proxy(self))
        return self._sizes[route]

    def _fitting(self, route: Route, cost: Cost) -> int:
        count = self.layout.count
        if self.streams and count:  # the caller still has one chunk while the next is made
            cost = cost._replace(per_row=cost.per_row + 2 * self.result_bytes() // count)
        panels = self.in_panels(cost)
        size = self.budget.size(count, self._holding(cost), share=_CHUNK_SHARE if panels else 1.0)
        size = min(size, route.fastest_rows(cost) or size)
        if panels and size > _SMALL_BLOCK:  # a few square blocks of products exist at once
            elements = self.budget.total() // 32 // self.layout.wide.itemsize
            size = min(size, max(_SMALL_BLOCK, math.isqrt(elements)))
        return size - size % route.rows_per_pass if route.rows_per_pass < size < count else size

    def in_panels(self, cost: Cost | None) -> bool:
        return self.pairs and not all(self.by_blocks(gram, cost) for gram in self.grams)

    def _holding(self, cost: Cost) -> Cost:
        """With what inner products hold beside a chunk, other than a panel's rows."""
        fixed, per_row = cost.fixed, cost.per_row
        for gram in self.grams if self.pairs else ():
            if gram.blocks and self.by_blocks(gram, cost):  # rows wait for the rest of their block
                fixed += gram.blocks.size * cost.held_per_row
                per_row += cost.held_per_row
            else:  # the metric's scales, and the terms of a trace
                fixed += self.layout.row_bytes * bool(gram.metrics)
                per_row += 0 if gram.holds else cost.held_per_row
                per_row += gram.traces.count * self.layout.wide.itemsize if gram.traces else 0
        return cost._replace(fixed=fixed, per_row=per_row)

    def cost_of(self, route: Route, afresh: bool = False) -> Cost:
        call = self.call
        if self.create_graph:
            route.prepare()
            return call.cost_with_graph(self.cost)
        key = type(route), route.name, call.signature(), *(r.signature() for r in self.asked)
        # What `fn` closes over may have grown, so a budget that must hold is measured each time.
        doubtful = self.settings.memory is not None and key not in call.measured
        if afresh or doubtful or (cost := call.memo.get(key)) is None:
            call.measured.add(key)
            if len(call.memo) > _LONGEST_MEMO:
                call.memo.clear()
            cost = call.memo[key] = cost_of_rows(route, self, self._meter())
        route.prepare()
        self.cost = cost
        return cost

    def _meter(self) -> Meter:
        return self.budget.meter("one row") if self.settings.automatic else Meter()

    def rows_like(self, row: int) -> int:
        """How many rows that cost what this one does fit in a chunk of the current route."""
        route = self.fallback.route
        asking, route.rows_like = route.rows_like, None
        try:
            return self._fitting(route, cost_of_rows(route, self, self._meter(), row))
        finally:
            route.rows_like = asking

    def chunk_peak(self, route: Route) -> int:
        size = self.size(route)
        return self.budget.peak(
            self._holding(self.cost_of(route)), size, alone=size >= self.layout.count
        )

    def room_to_hold(self) -> int:
        """The bytes of rows that a panel may hold."""
        if not self.settings.automatic and self.settings.memory is None:
            return _HELD_BESIDE_A_FIXED_CHUNK
        with self.working():
            return self.budget.room_beside(self.chunk_peak(self.fallback.route))
