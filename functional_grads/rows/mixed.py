"""Many rows that are combinations of a few others. What is linear in a row is done on the few."""

from __future__ import annotations

import torch
from torch import Tensor

from .combined import Bands, Sum
from .conv import Convolved
from .dense import Dense, Linear, Rows
from .lookup import Lookup
from .outer import Outer

CANCELLATION = 64.0
"""A squared norm this many times smaller than its terms' is computed again, from its own row."""


class Mixed(Rows):
    """`row_i = Σ_s mix[i, s] few_s`, where `few` are rows of one forward pass."""

    def __init__(self, few: Rows, mix: Tensor) -> None:
        self.few, self.mix = few, mix
        self.count, self.height, self.width = len(mix), few.height, few.width

    def __getitem__(self, rows: slice | Tensor) -> Mixed:
        return Mixed(self.few, self.mix[rows])

    def tensors(self) -> list[Tensor]:
        return [*self.few.tensors(), self.mix]

    @property
    def scratch(self) -> int:
        return self.few.scratch + self.few.nbytes // (4 * self.few.count)

    def compact(self) -> Rows:
        return self

    def formed(self) -> Rows:
        """These rows in the form of `few`, which share their layer's input: only gradients mix."""
        few = self.few
        if isinstance(few, Sum):
            return Sum([Mixed(term, self.mix).formed() for term in few.uses])
        if isinstance(few, Bands):
            return few.mapped(lambda band: Mixed(band, self.mix).formed(), self.count)
        if isinstance(few, Outer) and len(few.right) == 1:
            return Outer(self.of(few.left), few.right)
        if isinstance(few, Convolved) and len(few.input) == 1:
            return Convolved(self.of(few.grad), few.input, few.geometry)
        if isinstance(few, Lookup) and few.index.stride(0) == 0:
            return Lookup(few.index[:1].expand(self.count, -1), self.of(few.right), self.height)
        return Dense(self.of(few.dense()))

    def of(self, values: Tensor) -> Tensor:
        """Values that are linear in a row, from the same values of `few`."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        return torch.tensordot(self.mix.to(values.device, dtype), values.to(dtype), 1)

    def fewest(self) -> Rows:
        """At most as many rows as the few, with the same `Σ row rowᵀ`."""
        mix = self.mix if self.count <= self.few.count else torch.linalg.qr(self.mix, mode="r").R
        return Mixed(self.few, mix).formed()

    def dense(self) -> Tensor:
        return self.formed().dense()

    def linear(self, measure: Linear, start: int = 0) -> Tensor:
        return self.of(self.few.linear(measure, start))

    def weighted(self, weights: Tensor) -> Tensor:
        return self.few.weighted(weights.to(self.mix) @ self.mix)

    def terms(self) -> Tensor:
        return Mixed(self.few, self.mix.square()).of(self.few.terms_or_squares())

    def squares(self) -> Tensor:
        gram = self.few.inner(self.few)
        mix = self.mix.to(gram)
        squares = torch.linalg.vecdot(mix @ gram, mix)
        doubtful = (squares * CANCELLATION < mix.square() @ gram.diagonal()).nonzero().squeeze(1)
        if len(doubtful):
            squares[doubtful] = Rows.squares(self[doubtful])
        return squares

    def explicit_inner(self, other: Rows) -> Tensor:
        if not isinstance(other, Mixed):
            return super().explicit_inner(other)
        products = self.of(other.of(self.few.inner(other.few).T).T)
        if other is self:
            products.diagonal().copy_(self.squares())
        return products
