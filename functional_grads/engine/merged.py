"""Many small folds as a few large ones, since a panel's work grows with the pairs of folds."""

from __future__ import annotations

import torch

from ..reduce.base import Chunk, Index
from ..rows import Layout, Rows
from ..rows.factors import concatenated
from .collect import Collector, length, numbers_of

_SMALL, _ENOUGH = 64, 256  # rows


class Merged:
    """A collector that hands another one its small folds together. Their rows may become dense."""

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
