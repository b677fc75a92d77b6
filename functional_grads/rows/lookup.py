"""The gradients of an embedding table, of which each row touches a few entries."""

from __future__ import annotations

import torch
from torch import Tensor

from .arithmetic import widened
from .outer import OverTokens
from .sketch import Sketch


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
        """The same rows with each entry's tokens summed. Spare places repeat the first entry, with
        zeros."""
        entries, order = self.index.sort(1)
        ranks = (entries.diff(dim=1, prepend=entries[:, :1]) != 0).cumsum(1)
        places = torch.empty_like(ranks).scatter_(1, order, ranks)
        right = widened(self.right)
        index = entries[:, :1].expand_as(entries).scatter(1, ranks, entries)
        return Lookup(index, _add_at(right.new_zeros(right.shape), places, right), self.height)

    def spare(self) -> Tensor:
        """`(count, T)`, of merged rows. Their entries rise, and a spare place's does not."""
        return self.index.diff(dim=1, prepend=self.index[:, :1] - 1) <= 0

    def squares(self) -> Tensor:
        return self.merged().right.square_().sum((1, 2))

    def dot(self, matrix: Tensor) -> Tensor:
        right = widened(self.right)
        return (matrix[self.index].to(right.dtype) * right).sum((1, 2))

    def weighted(self, weights: Tensor) -> Tensor:
        right = widened(self.right)
        scaled = (right * weights.to(right).view(-1, 1, 1)).flatten(0, 1)
        return right.new_zeros(self.height, self.width).index_add_(0, self.index.flatten(), scaled)

    def spread(self, mean: Tensor) -> Tensor:
        merged = self.merged()
        index, right = merged.index.flatten(), merged.right.flatten(0, 1)
        real = ~merged.spare().flatten()
        touched = mean.new_zeros(self.height).index_add_(0, index, real.to(mean.dtype))
        spread = mean.square().mul_((self.count - touched).unsqueeze(1))
        return spread.index_add_(0, index, (right - mean[index]).square_() * real.unsqueeze(1))

    def sketch(self, sketch: Sketch) -> Tensor:
        def of(part: Lookup) -> Tensor:
            return sketch.of_entries(part.index, widened(part.right))

        return self.per_row(of, 4 * self.tokens * self.width)  # type: ignore[arg-type]


def _add_at(out: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return out.scatter_add_(1, index.unsqueeze(-1).expand_as(values), values)
