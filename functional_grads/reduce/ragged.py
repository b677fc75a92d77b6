"""Rows that differ in shape, as patches do. They are kept as they come."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..rows import Dense, Layout, Rows
from .reduction import Chunk, Reduction


class Item(Dense):
    """One row of one leaf, in a shape of its own."""

    def __init__(self, tensor: Tensor) -> None:
        self.values, self.count = tensor, 1


@dataclass(frozen=True)
class Ragged(Reduction):
    """Its values are the first row's leaves, then the second's, and so on. A fold has one row."""

    ragged = writes_rows = True
    leaves: int

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        (chunk.pieces[leaf],) = rows.tensors()

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[leaf] for leaf in range(self.leaves)]

    def select(self, values: Sequence[Tensor], rows: slice) -> list[Tensor]:
        return list(values[rows.start * self.leaves : rows.stop * self.leaves])

    def join(self, parts: Sequence[list[Tensor]], order: list[int]) -> list[Tensor]:
        return [value for place in order for value in parts[place]]

    def finish(self, layout: Layout, values: list[Tensor]) -> list[Any]:
        return [layout.tree(self.select(values, slice(n, n + 1))) for n in range(layout.count)]
