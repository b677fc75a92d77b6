"""Inner products within blocks of rows. A row is held only until its block is whole."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from ..engine.chunks import length
from ..reduce.pairs import Gram
from ..reduce.reduction import Chunk, Index
from ..rows import Layout, Rows, block_products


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
