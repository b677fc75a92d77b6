"""The Gram matrix: a run whose rows are held until they have met those they are multiplied with."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .engine.call import Backward, Call, Route
from .engine.check import few_rows
from .engine.chunks import (
    Accumulator,
    Collector,
    Fill,
    Values,
    fill_chunk,
    length,
    numbers_of,
    shifted,
)
from .engine.driver import Run, backward_spans, graph_run, with_graph
from .engine.memory import Cost, with_unseen
from .engine.recompute import Part, Witness, pairing, recomputed
from .errors import Unsupported
from .reduce.pairs import Gram, in_blocks
from .reduce.reduction import Chunk, Index, Reduction
from .rows import Layout, Partition, Rows, block_products, indices
from .rows.combined import concatenated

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
            return [inner_products(runs[0], runs[1] if right else None)]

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


# Inner products between rows that may not all fit in memory. A *panel* of rows is held, as factors
# where those are smaller, while the other rows stream past it. When the panel cannot hold every
# row, the rows after it are made again for the next one.

WAY_OUT = "take it block by block with `fg.cross_gram` on fewer rows"


@dataclass
class _Part(Chunk):
    """A fold's rows of one group. Its `index` numbers them among that group's members."""

    group: int = 0
    taken: Tensor | None = None
    """Their places in the fold, unless they are all of it."""
    rows: dict[int, Rows] = field(default_factory=dict)


class Panel:
    """A collector that writes the inner products of the held rows with those that pass.

    Args:
        out: `(matrices, members, members)`.
        rows: The rows still to hold, numbered through all the calls.
    """

    def __init__(self, gram: Gram, out: Tensor, rows: range, symmetric: bool) -> None:
        self.out, self.symmetric, self.count = out, symmetric, rows.stop
        self.adds = gram.traces is not None and gram.blocks is None
        self.whiten = [metric.whitener() for metric in gram.metrics]
        self.end = rows.start
        """The held rows end here."""
        self.filling = True
        self.held = defaultdict[int, list[_Part]](list)
        self._bytes = self._latest = 0

    @staticmethod
    def of_all(gram: Gram, layout: Layout) -> Panel:
        """One that holds all of a call's rows, for a `gram` without blocks."""
        members = gram.extent(layout)[1]
        out = torch.zeros(1, members, members, dtype=layout.wide, device=layout.device)
        panel = Panel(gram, out, range(layout.count), symmetric=True)
        panel.meet(layout, gram, 0, 0)
        return panel

    def values(self) -> list[Tensor]:
        return [self.out[0]]

    def meet(self, layout: Layout, gram: Gram, first_row: int, first_member: int) -> None:
        """Another call's rows come."""
        self.layout, self.gram = layout, gram
        self.first_row, self.first_member = first_row, first_member

    def begin(self, rows: slice) -> None:
        self._rows = slice(rows.start + self.first_row, rows.stop + self.first_row)
        self._pending = defaultdict[int, list[_Part]](list)
        self._terms: list[tuple[Index, Index, Tensor]] = []

    def open(self, index: Index) -> Chunk:
        chunk = Chunk(self.layout, index, length(index))
        chunk.pieces["parts"] = list(self._parts(index))
        return chunk

    def _parts(self, index: Index) -> Iterator[_Part]:
        if not (self.gram.blocks or self.gram.traces):
            yield _Part(self.layout, shifted(index, self.first_member), length(index))
            return
        groups, members = self.gram.locate(index)
        for group in groups.unique().tolist():
            taken = (groups == group).nonzero().squeeze(1)
            own, whole = members[taken] + self.first_member, len(taken) == len(groups)
            yield _Part(self.layout, own, len(own), group=group, taken=None if whole else taken)

    def _partners(self, group: int) -> list[_Part]:
        return self.held[group] + self._pending[group] if self.symmetric or not self.filling else []

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        last = self._rows.stop == self.count and chunk.count == length(self._rows)
        keep = self.filling and not (self.symmetric and last)
        rows = self.whiten[leaf](rows) if self.whiten else rows
        for part in chunk.pieces["parts"]:
            self._step(part, leaf, rows if part.taken is None else rows[part.taken], keep)

    def _step(self, part: _Part, leaf: int, rows: Rows, keep: bool) -> None:
        if keep:
            rows = part.rows[leaf] = rows.compact()
        if partners := self._partners(part.group):
            rows = rows.explicit()
        for number, other in enumerate(partners):
            block = other.rows[leaf].inner(rows)
            if number in part.pieces:
                part.pieces[number] += block.to(self.out.device)
            elif isinstance(other.index, slice) and isinstance(part.index, slice):
                # All the partners' blocks together may be most of the result, so they grow in it.
                part.pieces[number] = self.out[0, other.index, part.index].copy_(block)
            else:
                part.pieces[number] = block.to(self.out)
        if self.filling and self.symmetric:
            part.accumulate("own", rows.inner(rows))

    def close(self, chunk: Chunk) -> None:
        for part in chunk.pieces["parts"]:
            for number, other in enumerate(self._partners(part.group)):
                self._write(part.group, other.index, part.index, part.pieces[number])
                if self.symmetric:
                    self._write(part.group, part.index, other.index, part.pieces[number].T)
            if "own" in part.pieces:
                own = part.pieces["own"]
                self._write(part.group, part.index, part.index, (own + own.T) / 2)
            part.pieces.clear()
            if part.rows:
                self._pending[part.group].append(part)

    def commit(self) -> None:
        for rows, columns, block in self._terms:  # only now: a chunk that fails is made again
            self.out[0, rows, columns] += block
        self._terms = []
        if self.filling:
            parts = [part for own in self._pending.values() for part in own]
            self._latest = sum(rows.nbytes for part in parts for rows in part.rows.values())
            self._bytes, self.end = self._bytes + self._latest, self._rows.stop
            for part in parts:
                self.held[part.group].append(part)

    def stop_if_full(self, room: int, last_to_come: bool) -> None:
        """The last chunk of a symmetric product meets no later one, so it is never held."""
        coming = 0 if last_to_come and self.symmetric else self._latest
        self.filling = self.filling and self._bytes + coming <= room

    def _write(self, group: int, rows: Index, columns: Index, block: Tensor) -> None:
        if not (isinstance(rows, slice) and isinstance(columns, slice)):
            rows, columns = (indices(numbers_of(i), self.out.device) for i in (rows, columns))
            rows = rows.unsqueeze(1)
        if self.adds:
            self._terms.append((rows, columns, block))
        else:
            self.out[group, rows, columns] = block


Paired = Sequence[tuple["GramRun", Gram]]
"""Calls, each with the reduction bound to it."""


def first_members(sides: Sides) -> list[int]:
    """Where each call's rows start among a group's members, and where the last one's end."""
    return [0, *accumulate(gram.extent(side.layout)[1] for side, gram in sides)]


def inner_products(
    left: Paired, right: Paired | None = None, also: Sequence[Collector] = ()
) -> Tensor:
    """`rows(left) @ rows(right).T`, or with themselves. `also` share a lone call's first pass."""
    (first, gram), symmetric = left[0], right is None
    layout, starts = first.layout, [0, *accumulate(side.layout.count for side, _ in left)]
    down, across = first_members(left), first_members(right or left)
    shape = torch.Size([gram.extent(layout)[0], down[-1], across[-1]])
    first.budget.require_result(shape.numel() * layout.wide.itemsize, WAY_OUT)
    make = torch.zeros if gram.traces else torch.empty
    out = make(shape, dtype=layout.wide, device=layout.device)

    dense = 4 * max(down[-1], across[-1]) * layout.row_bytes
    merges = not (gram.blocks or gram.traces) and dense <= first.budget.room_for(dense)

    def collector(panel: Panel) -> Collector:
        return Merged(panel, layout) if merges else panel

    done = room = 0
    while done < starts[-1] and out.numel():
        panel = Panel(gram, out, range(done, starts[-1]), symmetric)
        for (side, own), start, member in zip(left, starts, down, strict=False):
            if not (symmetric or panel.filling):
                break
            panel.meet(side.layout, own, start, member)
            rows = range(max(done - start, 0), side.layout.count)
            for span in side.sweep([collector(panel), *also], rows):
                if panel.filling and (left_over := starts[-1] - start - span.stop):
                    room = room or side.room_to_hold()  # before the panel has taken any of it
                    panel.stop_if_full(room, left_over <= length(span))
                if not (symmetric or panel.filling):
                    break
        panel.filling = False
        for (side, own), member in zip(right or (), across, strict=False):
            panel.meet(side.layout, own, 0, member)
            for _ in side.sweep([collector(panel)], range(side.layout.count)):
                pass
        done, also = panel.end, ()
    return out if gram.blocks else out[0]


_SMALL, _ENOUGH = 64, 256  # rows


class Merged:
    """A collector that hands a panel its small folds together, since a panel's work grows with
    the pairs of folds. Their rows may become dense."""

    def __init__(self, collector: Collector, layout: Layout) -> None:
        self.collector, self.layout = collector, layout

    def begin(self, rows: slice) -> None:
        self._least, self._waiting = min(_SMALL, length(rows)), list[Chunk]()
        self.collector.begin(rows)

    def open(self, index: Index) -> Chunk:
        if length(index) >= self._least:
            return self.collector.open(index)
        return Chunk(self.layout, index, length(index))

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        if chunk.count >= self._least:
            return self.collector.step(chunk, leaf, rows)
        chunk.pieces[leaf] = rows.compact()

    def close(self, chunk: Chunk) -> None:
        if chunk.count >= self._least:
            return self.collector.close(chunk)
        self._waiting.append(chunk)
        if sum(own.count for own in self._waiting) >= _ENOUGH:
            self._hand_on()

    def commit(self) -> None:
        self._hand_on()
        self.collector.commit()

    def _hand_on(self) -> None:
        folds, self._waiting = self._waiting, []
        if numbers := [number for fold in folds for number in numbers_of(fold.index)]:
            chunk = self.collector.open(torch.tensor(numbers, device="cpu"))
            for leaf in range(len(self.layout.leaves)):
                self.collector.step(chunk, leaf, concatenated([f.pieces.pop(leaf) for f in folds]))
            self.collector.close(chunk)


# Inner products within blocks of rows. A row is held only until its block is whole.


@dataclass(eq=False)
class _Piece:
    """Some rows of one fold."""

    count: int
    leaves: dict[int, Rows] = field(default_factory=dict)


@dataclass
class _Fold(Chunk):
    whole: list[int] = field(default_factory=list)
    """The blocks that this fold completes."""
    earlier: list[_Piece] = field(default_factory=list)
    places: Tensor | None = None
    """`(whole, K)`: their rows' numbers, through the earlier pieces and then this fold."""
    unfinished: list[int] = field(default_factory=list)
    """The fold's rows whose blocks are not whole yet."""
    kept: _Piece | None = None
    """Where those rows wait."""


class Blocks:
    """A collector of the blocks in `span`. Each chunk holds whole blocks, in any folds."""

    def __init__(self, gram: Gram, layout: Layout, span: slice) -> None:
        assert gram.blocks is not None
        self.gram, self.partition, self.layout, self.first = gram, gram.blocks, layout, span.start
        shape = length(span), gram.blocks.size, gram.blocks.size
        self.out = torch.empty(shape, dtype=layout.wide, device=layout.device)

    def begin(self, rows: slice) -> None:
        self._waiting = defaultdict[int, dict[int, tuple[_Piece, int]]](dict)
        """By block and member, where a row is."""

    def open(self, index: Index) -> Chunk:
        fold, size, waiting = (
            _Fold(self.layout, index, length(index)),
            self.partition.size,
            self._waiting,
        )
        blocks, members = (own.tolist() for own in self.partition.locate(index))
        passing = _Piece(fold.count)
        for row, (block, member) in enumerate(zip(blocks, members, strict=True)):
            waiting[block][member] = passing, row
        fold.whole = [block for block in dict.fromkeys(blocks) if len(waiting[block]) == size]
        found = [own[member] for own in map(waiting.pop, fold.whole) for member in range(size)]
        fold.earlier = [p for p in dict.fromkeys(piece for piece, _ in found) if p is not passing]
        pieces = [*fold.earlier, passing]
        starts = dict(zip(pieces, [0, *accumulate(p.count for p in pieces)], strict=False))
        places = [starts[piece] + row for piece, row in found]
        fold.places = torch.tensor(places, dtype=torch.long, device="cpu").view(-1, size)
        fold.unfinished = [row for row, block in enumerate(blocks) if block in waiting]
        fold.kept = _Piece(len(fold.unfinished))
        for place, row in enumerate(fold.unfinished):
            waiting[blocks[row]][members[row]] = fold.kept, place
        return fold

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        assert isinstance(chunk, _Fold) and chunk.places is not None and chunk.kept is not None
        if chunk.whole:
            pieces, metrics = [piece.leaves[leaf] for piece in chunk.earlier], self.gram.metrics
            found = block_products(
                [*pieces, rows], chunk.places, metrics[leaf] if metrics else None
            )
            chunk.accumulate(0, found)
        if chunk.unfinished:
            rows = rows[torch.tensor(chunk.unfinished, device="cpu")] if chunk.whole else rows
            chunk.kept.leaves[leaf] = rows.compact()

    def close(self, chunk: Chunk) -> None:
        assert isinstance(chunk, _Fold)
        if chunk.whole:
            found = chunk.pieces[0]
            self.out[torch.tensor(chunk.whole, device="cpu") - self.first] = (found + found.mT) / 2

    def commit(self) -> None:
        assert not self._waiting

    def values(self) -> list[Tensor]:
        return self.gram.values(self.out)
