"""Rows that are zero but for a few lines, as an embedding's are, or for a few elements."""

from __future__ import annotations

import torch
from torch import Tensor

from .dense import Dense, Rows, widened
from .layout import Leaf
from .outer import OverTokens


class Lookup(OverTokens):
    """`row = Σ_t onehot(index_t) right_tᵀ`, from `(count, T)` and `(count, T, width)`."""

    one_hot = True

    def __init__(self, index: Tensor, right: Tensor, height: int) -> None:
        self.index, self.right, self.height = index, right, height
        self.count, self.tokens, self.width = right.shape

    def __getitem__(self, rows: slice | Tensor) -> Lookup:
        return Lookup(self.index[rows], self.right[rows], self.height)

    def tensors(self) -> list[Tensor]:
        return [self.index, self.right]

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.index, widened(self.right)

    def dense(self) -> Tensor:
        return self.band(slice(0, self.height))

    def band(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self.height)
        right = widened(self.right)
        out = right.new_zeros(self.count, stop - start, self.width)
        if stop - start < self.height:
            outside = (self.index < start) | (self.index >= stop)
            right = right.masked_fill(outside.unsqueeze(-1), 0)
        return _add_at(out, (self.index - start).clamp(0, stop - start - 1), right)

    def write(self, out: Tensor) -> None:
        self.add_to(out.zero_())

    def add_to(self, out: Tensor) -> None:
        merged = self if out.element_size() >= 4 else self.merged()
        _add_at(out, merged.index, merged.right.to(out.dtype))

    def merged(self) -> Lookup:
        """The same rows with one token for each line that they touch, in rising order. The places
        that this frees repeat the first line, with zeros."""
        entries, order = self.index.sort(1)
        ranks = (entries.diff(dim=1, prepend=entries[:, :1]) != 0).cumsum(1)
        places = torch.empty_like(ranks).scatter_(1, order, ranks)
        right = widened(self.right)
        index = entries[:, :1].expand_as(entries).scatter(1, ranks, entries)
        return Lookup(index, _add_at(right.new_zeros(right.shape), places, right), self.height)

    def spare(self) -> Tensor:
        """`(count, T)`: which places of `merged` rows hold no line of their own."""
        return self.index.diff(dim=1, prepend=self.index[:, :1] - 1) <= 0

    def squares(self) -> Tensor:
        return self.merged().right.square_().sum((1, 2))

    def dots(self, matrices: Tensor) -> Tensor:
        def of(part: Lookup) -> Tensor:
            index, right = part.factors()
            return (matrices[:, index].to(right.dtype) * right).sum((2, 3)).T

        return self.per_row(of, 2 * len(matrices) * self.tokens * self.width)

    def weighted(self, weights: Tensor) -> Tensor:
        right = widened(self.right)
        scaled = (right * weights.to(right).view(-1, 1, 1)).flatten(0, 1)
        return right.new_zeros(self.height, self.width).index_add_(0, self.index.flatten(), scaled)

    def terms(self) -> Tensor:
        return Dense(self.right).squares()

    def spread(self, mean: Tensor) -> Tensor:
        merged = self.merged()
        index, right = merged.index.flatten(), merged.right.flatten(0, 1)
        real = ~merged.spare().flatten()
        touched = mean.new_zeros(self.height).index_add_(0, index, real.to(mean.dtype))
        spread = mean.square().mul_((self.count - touched).unsqueeze(1))
        return spread.index_add_(0, index, (right - mean[index]).square_() * real.unsqueeze(1))


def _add_at(out: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return out.scatter_add_(1, index.unsqueeze(-1).expand_as(values), values)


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
