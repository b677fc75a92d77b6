"""Inner products between rows that may not all fit in memory.

A *panel* of rows is held, as factors where those are smaller, while the other rows stream past it.
When the panel cannot hold every row, the rows after it are made again for the next one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from ..reduce.base import Chunk, Index
from ..rows import Layout, Rows
from .budget import Budget
from .collect import Collector, length, numbers_of, shifted

_Held = tuple[Index, list[Rows]]


class Side(Protocol):
    """One call's rows."""

    budget: Budget

    @property
    def layout(self) -> Layout: ...

    def sweep(self, collectors: Sequence[Collector], rows: range) -> Iterator[slice]: ...

    def room_to_hold(self) -> int: ...


class Panel:
    """A collector that writes the inner products of the held rows with those that pass."""

    def __init__(self, layout: Layout, out: Tensor, start: int, symmetric: bool) -> None:
        self.layout, self.out, self.symmetric = layout, out, symmetric
        self.end = start
        """The held rows are those from `start` to here."""
        self.filling = True
        self.offset = 0
        """The number, among all rows, of the passing call's first."""
        self.held: list[_Held] = []
        self._pending: list[_Held] = []
        self._bytes = self._latest = 0

    def begin(self, rows: slice) -> None:
        self._pending, self._rows = [], shifted(rows, self.offset)

    def open(self, index: Index) -> Chunk:
        return Chunk(self.layout, shifted(index, self.offset), length(index))

    def _partners(self) -> list[_Held]:
        return self.held + self._pending if self.symmetric or not self.filling else []

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        assert isinstance(self._rows, slice)
        last = self._rows.stop == len(self.out) and chunk.count == length(self._rows)
        keep = self.filling and not (self.symmetric and last)
        if keep:
            rows = chunk.pieces["rows", leaf] = rows.compact()
        if self._partners():
            rows = rows.explicit()
        for number, (index, others) in enumerate(self._partners()):
            block = others[leaf].inner(rows)
            if number in chunk.pieces:
                chunk.pieces[number] += block.to(self.out.device)
            elif isinstance(index, slice) and isinstance(chunk.index, slice):
                # All the partners' blocks together may be most of the result, so they grow in it.
                chunk.pieces[number] = self.out[index, chunk.index].copy_(block)
            else:
                chunk.pieces[number] = block.to(self.out)
        if self.filling and self.symmetric:
            chunk.accumulate("own", rows.inner(rows))

    def close(self, chunk: Chunk) -> None:
        for number, (index, _) in enumerate(self._partners()):
            self._write(index, chunk.index, chunk.pieces[number])
            if self.symmetric:
                self._write(chunk.index, index, chunk.pieces[number].T)
        if "own" in chunk.pieces:
            self._write(chunk.index, chunk.index, (chunk.pieces["own"] + chunk.pieces["own"].T) / 2)
        if ("rows", 0) in chunk.pieces:
            leaves = range(len(self.layout.leaves))
            self._pending.append((chunk.index, [chunk.pieces["rows", leaf] for leaf in leaves]))

    def commit(self) -> None:
        if self.filling:
            assert isinstance(self._rows, slice)
            self._latest = sum(rows.nbytes for _, leaves in self._pending for rows in leaves)
            self._bytes += self._latest
            self.held, self._pending, self.end = self.held + self._pending, [], self._rows.stop

    def stop_if_full(self, room: int, last_to_come: bool) -> None:
        """The last chunk of a symmetric product meets no later one, so it is never held."""
        coming = 0 if last_to_come and self.symmetric else self._latest
        self.filling = self.filling and self._bytes + coming <= room

    def _write(self, rows: Index, columns: Index, block: Tensor) -> None:
        if not (isinstance(rows, slice) and isinstance(columns, slice)):
            rows, columns = (torch.tensor(numbers_of(i), device="cpu") for i in (rows, columns))
            rows = rows.unsqueeze(1)
        self.out[rows, columns] = block


def inner_products(
    left: Sequence[Side], right: Sequence[Side] | None = None, also: Sequence[Collector] = ()
) -> Tensor:
    """`rows(left) @ rows(right).T`, or with themselves. `also` share a lone call's first pass."""
    layout, symmetric = left[0].layout, right is None
    starts = [0, *accumulate(side.layout.count for side in left)]
    columns = starts if right is None else [0, *accumulate(r.layout.count for r in right)]
    shape = starts[-1], columns[-1]
    left[0].budget.require_result(shape[0] * shape[1] * layout.wide.itemsize, pairs=True)
    out = torch.empty(shape, dtype=layout.wide, device=layout.device)

    done = room = 0
    while done < len(out) and out.numel():
        panel = Panel(layout, out, done, symmetric)
        for side, first in zip(left, starts, strict=False):
            if not (symmetric or panel.filling):
                break
            panel.offset = first
            rows = range(max(done - first, 0), side.layout.count)
            for span in side.sweep([panel, *also], rows):
                if panel.filling and (left_over := len(out) - first - span.stop):
                    room = room or side.room_to_hold()  # before the panel has taken any of it
                    panel.stop_if_full(room, left_over <= length(span))
                if not (symmetric or panel.filling):
                    break
        panel.filling = False
        for side, first in zip(right or (), columns, strict=False):
            panel.offset = first
            for _ in side.sweep([panel], range(side.layout.count)):
                pass
        done, also = panel.end, ()
    return out
