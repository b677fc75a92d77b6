"""A run whose reductions multiply rows with each other, so that rows wait for their partners."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, product
from typing import Any, NamedTuple

from torch import Tensor

from ..engine.call import Call
from ..engine.check import few_rows
from ..engine.chunks import Accumulator, Collector, Fill, Values, fill_chunk, length
from ..engine.driver import Run, backward_spans, graph_run, with_graph
from ..engine.memory import Cost, with_unseen
from ..engine.recompute import Part, Witness, pairing, recomputed
from ..engine.route import Backward, Route
from ..errors import Unsupported
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Reduction
from ..rows import Partition
from .blocks import Blocks
from .panels import WAY_OUT, Panel, first_members, inner_products

_HELD_BESIDE_A_FIXED_CHUNK = 2**28
_CHUNK_SHARE = 0.4  # of the budget, beside rows that are held
_SMALL_CHUNK = 256
_LARGEST_CHECKED_BLOCK = 64  # rows, each of which takes a backward pass of the loop


class GramRun(Run):
    """Small blocks are made whole within a chunk. Any other product holds a panel of rows."""

    crosses = False
    """Whether the rows are to be multiplied with those of other calls."""

    @property
    def grams(self) -> list[Gram]:
        return [reduction for reduction in self.reductions if isinstance(reduction, Gram)]

    @property
    def blocks(self) -> Partition | None:
        return self.grams[0].blocks

    # Values

    def in_slices(self, reduction: Reduction) -> bool:
        return super().in_slices(reduction) or in_blocks(reduction)

    def values_of(self, span: slice) -> Values:
        """Inner products are only for all the rows. With a graph, they come from flat rows."""
        taken = [r.flat() if isinstance(r, Gram) else r for r in self.reductions]
        if not self.create_graph:
            taken = [r for r in self.reductions if not r.paired]
        plain = [Accumulator(r, self.layout, span, self.create_graph) for r in taken]
        if not self.create_graph:
            products = self._products(plain)
            return [products[r] if r.paired else plain.pop(0).values() for r in self.reductions]
        self.run_through(plain, range(span.start, span.stop))
        found = [collector.values() for collector in plain]
        for place, gram in enumerate(self.reductions):
            if isinstance(gram, Gram):
                rows = gram.grouped(found[place][0])
                found[place] = gram.values(gram.products(rows, rows))
        return found

    def _products(self, also: Sequence[Collector]) -> dict[Reduction, list[Tensor]]:
        """Blocks along one axis share a pass over the rows, and `also` share the first pass."""
        found: dict[Reduction, list[Tensor]] = {}
        for gram in self.grams:
            if gram in found:
                continue
            if gram.blocks and self._by_blocks(gram, self.cost):
                span, alike = slice(0, gram.blocks.count), self.grams
                own = {g: Blocks(g, self.layout, span) for g in alike if g.block == gram.block}
                self.run_through([*own.values(), *also], range(span.stop), gram.blocks)
                found.update({g: collector.values() for g, collector in own.items()})
            else:
                found[gram] = gram.values(inner_products([(self, gram)], also=also))
            also = ()
        return found

    def _by_blocks(self, gram: Gram, cost: Cost | None) -> bool:
        """Whether chunks hold whole blocks. Those of all samples, or too large, go in panels."""
        if gram.blocks is None or self.crosses:
            return False
        held = int(gram.blocks.size * (cost.held_per_row if cost else 0) / _CHUNK_SHARE)
        of_samples = self.call.split and 0 in gram.blocks.axes
        return self.streams or not (of_samples or held > self.budget.room_for(held))

    def _in_panels(self, cost: Cost | None) -> bool:
        return not all(self._by_blocks(gram, cost) for gram in self.grams)

    def differentiable_values(self) -> tuple[Run, Values]:
        """With each trace taken, so that other calls' values add to these."""
        run, values = super().differentiable_values()
        pairs = zip(run.reductions, values, strict=True)
        if run is self:
            values = [r.share(own) if isinstance(r, Gram) else own for r, own in pairs]
        return run, values

    def collect(self, fill: Fill, size: int, span: slice | None = None) -> Values:
        raise Unsupported("inner products need the rows in another order")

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

    # Streams, whose spans count blocks

    def stream(self) -> Iterator[tuple[slice, Any]]:
        grams = [reduction for reduction in self.asked if isinstance(reduction, Gram)]
        for gram in grams:
            across = gram.kind == "pairs" and self.call.offset is not None
            if gram.block is None or gram.trace is not None or across:
                raise ValueError(
                    f"stream: `{gram}` has no value for a chunk on its own. Call the transform, or "
                    "take blocks of it with fg.cross_gram."
                )
        if len({getattr(reduction, "block", None) for reduction in self.asked}) > 1:
            raise ValueError(
                f"stream: a chunk of `{grams[0]}` is some blocks, which the other reductions do "
                "not share. Stream it alone; its diagonal holds the squared norms."
            )
        return super().stream()

    def collectors(self, span: slice) -> list[Any]:
        return [Blocks(gram, self.layout, span) for gram in self.grams]

    def finish(self, reduction: Reduction, values: list[Tensor], span: slice | None) -> Any:
        if span and isinstance(reduction, Gram):
            return reduction.finish_blocks(self.layout.flat(length(span)), values)
        return super().finish(reduction, values, span)

    # Derivatives of a result

    def backward(self, reduction: Reduction, values: list[Tensor], span: slice) -> Backward:
        if not isinstance(gram := reduction, Gram):
            return super().backward(reduction, values, span)
        if (blocks := gram.blocks) is None:
            return Backward(values[:1], _product_parts([(self, gram)], [(self, gram)]))
        call, cost, size, flat = self.call, self.cost, max(1, blocks.size), gram.flat()
        first, count = span.start if self.streams else 0, len(values[0])

        def share(rows: slice, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
            own = slice(-(-rows.start // size), -(-rows.stop // size))  # blocks that start there
            if own.start == own.stop:
                return cotangents[0].new_zeros(())
            twin = graph_run(call.with_inputs(inputs), flat)
            with twin.working():
                collectors = twin.collectors(slice(0, twin.layout.count))
                twin.run_through(collectors, range(own.start, own.stop), blocks)
            numbers = blocks.numbers[own]
            found = collectors[0].values()[0]
            found = found[numbers.flatten().argsort().argsort().view_as(numbers)]
            weights = cotangents[0][own.start - first : own.stop - first]
            return pairing([found @ found.mT], [weights])

        def parts() -> Iterator[Part]:
            rows = slice(first * size, (first + count) * size)
            return (partial(share, own) for own in backward_spans(call, cost, rows))

        return Backward(values[:1], parts)

    # Memory

    def require_room(self) -> None:
        if self.keeps:
            self.budget.require_result(self.result_bytes(), WAY_OUT)

    def fitting(self, cost: Cost) -> int:
        panels, count = self._in_panels(cost), self.layout.count
        size = self.budget.size(count, self._holding(cost), share=_CHUNK_SHARE if panels else 1.0)
        if panels and size > _SMALL_CHUNK:  # a few square blocks of products exist at once
            elements = self.budget.total() // 32 // self.layout.wide.itemsize
            size = min(size, max(_SMALL_CHUNK, math.isqrt(elements)))
        return size

    def _holding(self, cost: Cost) -> Cost:
        """A chunk's cost with what inner products hold beside it, other than a panel's rows."""
        fixed, per_row = cost.fixed, cost.per_row
        for gram in self.grams:
            if gram.blocks and self._by_blocks(gram, cost):  # rows wait for the rest of their block
                fixed += gram.blocks.size * cost.held_per_row
                per_row += cost.held_per_row
            else:  # the metric's scales, and the terms of a trace
                fixed += self.layout.row_bytes * bool(gram.metrics)
                per_row += 0 if gram.holds else cost.held_per_row
                per_row += gram.traces.count * self.layout.wide.itemsize if gram.traces else 0
        return cost._replace(fixed=fixed, per_row=per_row)

    def _chunk_peak(self, route: Route) -> int:
        size, cost = self.size(route), self._holding(self.cost_of(route))
        return self.budget.peak(cost, size, alone=size >= self.layout.count)

    def peak(self, route: Route) -> int:
        size, each = self.size(route), self.cost_of(route).held_per_row * self._in_panels(self.cost)
        held = min((self.layout.count - 1) // size * size * each, self.room_to_hold())
        return self._chunk_peak(route) + with_unseen(max(0, held), self.call.device)

    def room_to_hold(self) -> int:
        """The bytes of rows that a panel may hold."""
        if not self.settings.automatic and self.settings.memory is None:
            return _HELD_BESIDE_A_FIXED_CHUNK
        with self.working():
            return self.budget.room_beside(self._chunk_peak(self.route))

    def comparisons(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """A few blocks, by the route that makes those. An estimate's are compared exactly."""
        call, pairs = self.call, []
        for asked in (r for r in self.asked if isinstance(r, Gram) and in_blocks(r)):
            run = GramRun(call, [Gram(asked.block, metric=asked.metric)], keeps=False, streams=True)
            gram, blocks = run.grams[0], run.blocks
            if blocks is None or blocks.size > _LARGEST_CHECKED_BLOCK:
                continue
            values = run.small_values() if asked.exact else None
            reference = replace(call, settings=replace(call.settings, memory=None)).reference()
            for own in few_rows(blocks.layout):
                span, numbers = slice(own.start, own.start + 1), blocks.numbers[own.start].tolist()
                ours, theirs = (Blocks(gram, call.layout, span) for _ in range(2))
                if values is None:
                    run.run_through([ours], range(span.start, span.stop), blocks)
                with run.working():
                    reference.prepare()
                    fill_chunk(lambda _, sink: reference.fill_some(numbers, sink), span, [theirs])  # noqa: B023
                found = ours.values() if values is None else [values[0][0][span]]
                pairs.append((found, theirs.values()))
            if asked.exact:
                self.route = run.route
        return pairs


class _Strip(NamedTuple):
    """Some of a call's rows, with their groups and their places among those groups' members."""

    call: Call
    gram: Gram
    rows: slice
    groups: Tensor
    members: Tensor


Sides = Sequence[tuple[Run, Gram]]


def attached_products(products: Tensor, left: Sides, right: Sides | None) -> Tensor:
    """`rows(left) @ rows(right).T` for the rows of several calls, differentiable if they are."""
    calls = list(dict.fromkeys(run.call for run, _ in (*left, *(right or ()))))
    if not any(call.wants_graph for call in calls):
        return products
    inputs = [tensor for call in calls for tensor in call.inputs]
    closed = list({key: t for call in calls for key, t in call.findings.closed.items()}.values())
    parts, states = _product_parts(left, right or left), [call.autograd_state for call in calls]
    sides = [[(run.call, run.asked, gram) for run, gram in side] for side in (left, right) if side]

    def remake(given: list[Tensor]) -> list[Tensor]:
        own = iter(given)
        twins = {call: call.with_inputs([next(own) for _ in call.inputs]) for call in calls}
        runs = [
            [(GramRun(twins[call], asked, keeps=False), gram) for call, asked, gram in side]
            for side in sides
        ]
        for run, _ in chain(*runs):
            run.crosses = True
        with runs[0][0][0].working():
            return [inner_products(*runs)]

    return recomputed([products], inputs, closed, parts, states, Witness([products], remake))[0]


def _product_parts(left: Sides, right: Sides) -> Callable[[], Iterator[Part]]:
    """A part for each pair of strips. Its inputs are those of all the calls, in their order."""
    calls = list(dict.fromkeys(run.call for run, _ in (*left, *right)))
    starts = dict(zip(calls, [0, *accumulate(len(call.inputs) for call in calls)], strict=False))
    sides = [
        [(r.call, r.cost, gram, n) for (r, gram), n in zip(side, first_members(side), strict=False)]
        for side in (left, right)
    ]

    def strips(side: list[tuple[Call, Cost | None, Gram, int]]) -> Iterator[_Strip]:
        for call, cost, gram, first in side:
            for rows in backward_spans(call, cost, slice(0, call.layout.count)):
                groups, members = gram.locate(rows)
                yield _Strip(call, gram, rows, groups, members + first)

    def share(a: _Strip, b: _Strip, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        def flat(strip: _Strip) -> Tensor:
            twin = strip.call.with_inputs(inputs[starts[strip.call] :][: len(strip.call.inputs)])
            return with_graph(twin, strip.gram.flat(), strip.rows)[0]

        matrix = (a.groups[:, None],) if a.gram.blocks else ()
        weights = cotangents[0][(*matrix, a.members[:, None], b.members)]
        paired = (a.groups[:, None] == b.groups).to(weights.device)
        return pairing([flat(a) @ flat(b).T], [weights * paired])

    def parts() -> Iterator[Part]:
        return (partial(share, a, b) for a, b in product(*map(strips, sides)))

    return parts
