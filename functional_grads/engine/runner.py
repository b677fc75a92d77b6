"""Running a job: a route, a chunk size, and the chunks through the reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ..interpreter import Neutral
from ..reduce.base import Reduction
from ..reduce.whole import Flat
from ..rows import Layout, workspace
from .budget import Cost, refuse_if_too_large, with_unseen
from .chunks import chunks
from .collect import Collector, Fan, Values
from .fallback import Fallback
from .free_memory import free_bytes
from .job import Job, Route
from .panels import inner_products
from .probe import measure
from .rehearsal import rehearsed

_HELD_BESIDE_A_FIXED_CHUNK = 2**28
_SMALL_BLOCK = 256


class Runner:
    """A `traced` runner keeps the graph of what it computes."""

    def __init__(
        self, job: Job, reductions: Sequence[Reduction], create_graph: bool = False
    ) -> None:
        self.job, self.settings, self.asked, self.create_graph = (
            job,
            job.settings,
            reductions,
            create_graph,
        )
        self.fallback = Fallback(
            job.routes(reductions, create_graph), self.settings.owner, job.memo
        )
        self.cost: Cost | None = None
        self.keeps_rows = False
        """Whether each chunk has a result of its own, which then counts against the budget."""
        self._sizes: dict[Route, int] = {}

    @property
    def layout(self) -> Layout:
        return self.job.layout

    @cached_property
    def reductions(self) -> list[Reduction]:
        """The reductions, bound to this job."""
        try:
            return [reduction.bind(self.layout) for reduction in self.asked]
        except (ValueError, TypeError) as error:
            raise error from None

    @contextmanager
    def working(self) -> Iterator[None]:
        """The switches that routes and reductions run under."""
        token = workspace.set(self.settings.workspace(self.job.device))
        try:
            with Neutral(self.job.autograd_state.grad or not self.create_graph):
                yield
        finally:
            workspace.reset(token)

    def values(self) -> list[list[Tensor]]:
        """Each reduction's values for all the rows."""
        with self.working():
            whole = self.fallback.climb(self._start)
            if whole is not None:
                return whole
            return self.values_of(slice(0, self.layout.count))

    def _start(self, route: Route) -> list[list[Tensor]] | None:
        if (whole := route.whole(self)) is None:
            self.size(route, before_probe=self.require_room)
            self.require_room()
        return whole

    def require_room(self) -> None:
        nbytes = sum(reduction.result_bytes(self.layout) for reduction in self.reductions)
        refuse_if_too_large(self.settings.owner, nbytes, self.layout.device)

    def values_of(self, span: slice) -> list[list[Tensor]]:
        """Each reduction's values for a span of rows; pairs only for all of them."""
        pairs = any(reduction.kind == "pairs" for reduction in self.reductions)
        own = [reduction for reduction in self.reductions if reduction.kind != "pairs"]
        if pairs and self.create_graph:
            own.append(Flat())
        collectors = [Values(reduction, self.layout, span, self.create_graph) for reduction in own]
        if pairs and not self.create_graph:
            gram = inner_products([self], also=collectors)
        else:
            for _ in self.sweep(collectors, range(span.start, span.stop)):
                pass
        found = [collector.values() for collector in collectors]
        if pairs and self.create_graph:
            rows = real_rows(found.pop()[0])
            gram = rows @ rows.T
        return [[gram] if r.kind == "pairs" else found.pop(0) for r in self.reductions]

    def sweep(
        self, collectors: Sequence[Collector] | Callable[[slice], Sequence[Collector]], rows: range
    ) -> Iterator[slice]:
        """Make `rows` chunk by chunk, and yield each chunk's span once the collectors have it."""

        def work(span: slice) -> None:
            with self.working():
                chosen = collectors(span) if callable(collectors) else collectors
                for collector in chosen:
                    collector.begin(span)
                self.fallback.route.fill(span, Fan(chosen))
                try:
                    for collector in chosen:
                        collector.commit()
                except Exception as error:  # it cannot be done again: some of it has been added
                    raise RuntimeError("Could not add a chunk to the result.") from error

        while rows:
            with self.fallback.rung() as route:
                with self.working():
                    size = self.size(route)
                for span, _ in chunks(rows, size, work, self.settings):
                    rows = range(span.stop, rows.stop)
                    if route.warning and self.layout.count > 1:
                        final_warning(self.fallback, route.warning)
                    yield span

    def size(self, route: Route, before_probe: Callable[[], None] = lambda: None) -> int:
        """Rows in a chunk of this route."""
        if route not in self._sizes:
            if self.settings.automatic:
                cost = self.cost_of(route, before_probe)
                if self.keeps_rows and self.layout.count:
                    results = sum(r.result_bytes(self.layout) for r in self.reductions)
                    # The caller still has one chunk while the next is made.
                    cost = cost._replace(per_row=cost.per_row + 2 * results // self.layout.count)
                pairs = any(r.kind == "pairs" for r in self.asked)
                share = 0.4 if pairs else 1.0
                size = self.settings.size(self.layout.count, cost, self.job.device, share)
                size = min(size, route.fastest_rows(cost) or size)
                if pairs and size > _SMALL_BLOCK:
                    size = min(size, self._widest_block())
                if size < self.layout.count and size > route.rows_per_pass:
                    size -= size % route.rows_per_pass
            else:
                route.prepare()
                size = self.settings.fixed_size(self.layout.count)
            self._sizes[route] = size
        return self._sizes[route]

    def _widest_block(self) -> int:
        """A few square blocks of a chunk's products exist at once."""
        elements = self.settings.budget(self.job.device) // 32 // self.layout.wide.itemsize
        return max(_SMALL_BLOCK, math.isqrt(elements))

    def cost_of(
        self, route: Route, before_probe: Callable[[], None] = lambda: None, afresh: bool = False
    ) -> Cost:
        if self.create_graph:
            route.prepare()
            return self.job.traced_cost(self.cost)

        def job_parts() -> tuple[Layout, Sequence[Reduction]]:
            before_probe()
            return self.layout, self.reductions

        key = type(route), route.name, self.job.signature(), tuple(map(type, self.asked))
        # What `fn` closes over may have grown, so a budget that must hold is measured each time.
        doubtful = self.settings.memory is not None and key not in self.job.measured
        if afresh or doubtful or key not in self.job.memo:
            self.job.measured.add(key)
            if len(self.job.memo) > 64:
                self.job.memo.clear()
            self.job.memo[key] = measure(route, job_parts)
        route.prepare()
        self.cost = self.job.memo[key]
        return self.job.memo[key]

    def peak_bytes(self, route: Route) -> int:
        """A chunk's peak and the rows held beside it, as they follow from a row's cost."""
        self.cost_of(route, afresh=True)
        return self._chunk_peak(route) + with_unseen(self._held_bytes(route), self.job.device)

    def _held_bytes(self, route: Route, but_chunks: int = 0) -> int:
        size, each = self.size(route), self.cost_of(route).held_per_row
        held = min((self.layout.count - 1) // size * size * each, self.room_to_hold())
        return max(0, held - but_chunks * size * each)

    def rehearsed(self, derived: int) -> int:
        """The peak of the first chunks, where they can be run for nothing; or else `derived`."""
        route, layout, kinds = self.fallback.route, self.layout, {r.kind for r in self.asked}
        result = sum(reduction.result_bytes(layout) for reduction in self.reductions)
        harmless = route.rehearses and not any(r.calls_the_user for r in self.asked)
        if not harmless or derived + result > free_bytes(self.job.device) // 2:
            return derived
        with self.working():
            later = self._held_bytes(route, 2) if "pairs" in kinds else route.piles_up()
        self.job.start_afresh()
        again = Runner(self.job, self.asked)
        return rehearsed(
            again.values, self.job.device, 1 if kinds == {"rows"} else 2, result, later
        )

    def _chunk_peak(self, route: Route) -> int:
        cost, size, device = self.cost_of(route), self.size(route), self.job.device
        return cost.peak(size, device, self.settings.workspace(device), size >= self.layout.count)

    def room_to_hold(self) -> int:
        """The bytes of rows that a panel may hold."""
        if not self.settings.automatic and self.settings.memory is None:
            return _HELD_BESIDE_A_FIXED_CHUNK
        with self.working():
            return self.settings.room_beside(self._chunk_peak(self.fallback.route), self.job.device)


def final_warning(fallback: Fallback[Route], cost: str) -> None:
    try:
        fallback.warn(cost)
    except Warning as error:  # the user has turned warnings into errors
        raise error from None


def real_rows(flat: Tensor) -> Tensor:
    """Flat rows as real numbers, in float32 or better."""
    flat = torch.view_as_real(flat).flatten(1) if flat.is_complex() else flat
    return flat.to(torch.promote_types(flat.dtype, torch.float32))
