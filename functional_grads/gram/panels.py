"""Inner products between rows that may not all fit in memory.

A *panel* of rows is held, as factors where those are smaller, while the other rows stream past it.
When the panel cannot hold every row, the rows after it are made again for the next one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..engine.chunks import Collector, length, numbers_of, shifted
from ..reduce.pairs import Gram
from ..reduce.reduction import Chunk, Index
from ..rows import Layout, Rows, indices
from ..rows.combined import concatenated

if TYPE_CHECKING:
    from .gram_run import GramRun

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


def first_members(sides: Paired) -> list[int]:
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
