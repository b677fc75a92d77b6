"""Rows that are zero outside a few entries."""

from __future__ import annotations

from torch import Tensor

from .arithmetic import widened
from .dense import Rows
from .layout import Leaf


class Scattered(Rows):
    """Row `n` of the flattened leaf has `values[n]` at `columns[n]`; both are `(count, entries)`.

    Among the values that are not zero, a row's columns rise.
    """

    def __init__(self, values: Tensor, columns: Tensor, leaf: Leaf) -> None:
        self.values, self.columns, self.leaf = values, columns, leaf
        self.count, self.height, self.width = len(values), leaf.height, leaf.width

    def __getitem__(self, rows: slice | Tensor) -> Scattered:
        return Scattered(self.values[rows], self.columns[rows], self.leaf)

    def tensors(self) -> list[Tensor]:
        return [self.columns, self.values]

    def dense(self) -> Tensor:
        values = widened(self.values)
        flat = values.new_zeros(self.count, self.size).scatter_add(1, self.columns, values)
        return flat.view(self.count, self.height, self.width)

    def squares(self) -> Tensor:
        return widened(self.values).square().sum(1)
