"""A metric as a change of coordinates: `rᵀ M s` is the plain inner product of `M^½ r` and `M^½ s`.

One leaf's metric is `M = Q diag(d) Qᵀ`, where `Q = left ⊗ right` is orthogonal. Factors stay
factors under `Q`, and under a `d` that varies along only one axis of the leaf's matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .combined import Bands, Sum, as_outer, tokens_of, unfolded_size
from .dense import Dense, Rows, needs_graph
from .mixed import Mixed
from .outer import Lookup, Outer, Scattered

Change = Callable[[Tensor], Tensor]
"""A symmetric linear map of `(n, height, width)` matrices."""


@dataclass(frozen=True)
class Metric:
    """One leaf's metric, as its eigenvalues `d` and the two sides of its eigenvectors."""

    diagonal: Callable[[], list[Tensor]]
    """Matrices that broadcast to the leaf's, whose product is `d`. They are made when they are
    needed, so that only one leaf's exist at a time."""
    left: Tensor | None = None
    right: Tensor | None = None
    """Eigenvectors as columns, or None for the identity."""
    change: Callable[[int], Change] | None = None
    """Where a matrix factor is differentiated, `Q` is a constant and `M = Q (d + Δ) Qᵀ`. `Δ` is
    zero but has derivatives, and `change(n)` gives it with the first `n` of them."""

    def whitener(self, symmetric: bool = False) -> Callable[[Rows], Rows]:
        """`r ↦ d^½ Qᵀ r`, which has the inner products of `M^½ r`; or, `symmetric`, that itself."""
        scales = list(map(_root, self.diagonal()))

        def whiten(rows: Rows) -> Rows:
            if isinstance(rows, Mixed):
                return Mixed(whiten(rows.few), rows.mix)
            if isinstance(rows, Bands) and not rows.bands:
                return rows
            if self.change is not None and symmetric:
                return Dense(self.times(rows.dense(), 0.5))
            rows = _rotated(rows, self.left, self.right)
            for scale in scales:
                rows = _scaled(rows, scale)
            if self.change is not None:
                return Dense(self._bent(rows.dense()))
            return _rotated(rows, *self._back()) if symmetric else rows

        return whiten

    def scratch(self, rows: Rows) -> int:
        """The elements that one row takes in the new coordinates."""
        if isinstance(rows, Mixed):
            return 1
        if self.left is None and self.right is None:
            return 1 + unfolded_size(rows) + rows.nbytes // max(1, 4 * rows.count)
        tokens = tokens_of(rows)
        factors = math.inf if tokens is None else tokens * (rows.height + rows.width)
        return 1 + unfolded_size(rows) + 2 * int(min(factors, rows.size))

    def times(self, matrices: Tensor, power: float = 1.0) -> Tensor:
        """`M^power` of each of `(n, height, width)`."""
        turned = _product(matrices, self.left, self.right)
        found = self._weighed(turned, power)
        if self.change is not None:
            found = found + (self.change(2)(turned) if power == 1 else self._root_change(turned))
        return _product(found, *self._back())

    def colour(self, matrices: Tensor) -> Tensor:
        """`Q d^½ z`, the whitener's transpose. It gives white noise the covariance `M`."""
        return _product(self._weighed(self._bent(matrices), 0.5), *self._back())

    def _weighed(self, matrices: Tensor, power: float) -> Tensor:
        for part in self.diagonal():
            matrices = matrices * (_root(part) if power == 0.5 else part)
        return matrices

    def _bent(self, x: Tensor) -> Tensor:
        """`(I + A)^½ x` to second order, where `d + Δ = d^½ (I + A) d^½`."""
        if self.change is None:
            return x
        change, scale = self.change(2), self._weighed(x.new_ones(()), 0.5)
        first = change(x / scale) / scale
        return x + first / 2 - change(first / scale) / scale / 8

    def _root_change(self, x: Tensor) -> Tensor:
        """`((d + Δ)^½ − d^½) x` to first order: `∫ exp(−t d^½) Δ exp(−t d^½) x dt` over `t > 0`."""
        assert self.change is not None
        change, scale = self.change(1), self._weighed(x.new_ones(()), 0.5)
        found = torch.zeros_like(x)
        for u in (0.4 * step for step in range(-8, 48)):  # the trapezoid rule, t = exp(u − exp(−u))
            t = math.exp(u - math.exp(-u)) / scale.detach().max()
            decay = torch.exp(-t * scale)
            found = found + 0.4 * t * (1 + math.exp(-u)) * decay * change(decay * x)
        return found

    def _back(self) -> list[Tensor | None]:
        return [None if vectors is None else vectors.T for vectors in (self.left, self.right)]


def _root(values: Tensor) -> Tensor:
    """`d^½`. Under a graph a zero is raised a hair, to keep the derivative of `d^½ d^½`."""
    if needs_graph(values):
        values = values + (values == 0).to(values.dtype) * torch.finfo(values.dtype).tiny ** 0.5
    return values.sqrt()


def _product(matrices: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """`leftᵀ G right` for each `G`."""
    if right is not None:
        matrices = matrices @ right.to(matrices.dtype)
    if left is not None and matrices.shape[2] == 1:
        return (matrices.squeeze(2) @ left.to(matrices.dtype)).unsqueeze(2)
    return matrices if left is None else left.T.to(matrices.dtype) @ matrices


def _rotated(rows: Rows, left: Tensor | None, right: Tensor | None) -> Rows:
    """Each side is turned before the sum over the tokens or after it, whichever costs less."""
    if left is None and right is None:
        return rows
    if isinstance(rows, Lookup):
        entries = _product(rows.factors()[1], None, right)
        if left is None:
            return Lookup(rows.index, entries, rows.height)
        return Outer(left[rows.index].to(entries.dtype), entries)
    if isinstance(rows, Sum) and all(isinstance(term, (Outer, Lookup)) for term in rows.uses):
        rows = Sum([_rotated(term, left, right) for term in rows.uses])
        return rows if left is None else as_outer(rows) or rows
    if (outer := as_outer(rows)) is None:
        return Dense(_product(rows.dense(), left, right))
    down, across = outer.factors()
    across = across[:1] if outer.shares else across
    if left is not None and outer.tokens <= outer.width:
        down, left = _product(down, None, left), None
    if right is not None and len(across) * outer.tokens <= outer.count * outer.height:
        across, right = _product(across, None, right), None
    outer = Outer(down, across)
    return outer if left is None and right is None else Dense(_product(outer.dense(), left, right))


def _scaled(rows: Rows, scale: Tensor) -> Rows:
    by_row, by_column = scale.shape[0] > 1, scale.shape[1] > 1
    if isinstance(rows, Dense):
        return Dense(rows.dense() * scale)
    if isinstance(rows, Lookup):
        own = scale[rows.index] if by_row else scale
        return Lookup(rows.index, rows.factors()[1] * own, rows.height)
    if isinstance(rows, Scattered):
        lines, columns = rows.columns // rows.width, rows.columns % rows.width
        own = scale.expand(rows.height, rows.width)[lines, columns]
        return Scattered(rows.values * own, rows.columns, rows.leaf)
    if isinstance(rows, Bands):
        bands = [(span, _scaled(b, scale[span] if by_row else scale)) for span, b in rows.bands]
        return Bands(bands, rows.like)
    if isinstance(rows, Sum) and not (by_row and by_column):
        return Sum([_scaled(term, scale) for term in rows.uses])
    if isinstance(rows, Sum) or (outer := as_outer(rows)) is None:
        return Scaled(rows, scale)
    if by_row and by_column:
        return Scaled(outer, scale)
    if by_column:
        return Outer(outer.left, outer.right * scale)
    return Outer(outer.left * scale.T, outer.right, outer.shared)


class Scaled(Rows):
    """Other rows times one matrix, element by element. They stay as small as they were."""

    def __init__(self, rows: Rows, scale: Tensor) -> None:
        self.rows, self.scale = rows, scale.expand(rows.height, -1)
        self.count, self.height, self.width = rows.count, rows.height, rows.width

    def __getitem__(self, rows: slice | Tensor) -> Scaled:
        return Scaled(self.rows[rows], self.scale)

    def tensors(self) -> list[Tensor]:
        return self.rows.tensors()

    @property
    def scratch(self) -> int:
        return self.rows.scratch + (0 if isinstance(self.rows, Outer) else self.size)

    def dense(self) -> Tensor:
        if isinstance(self.rows, Outer):
            return self.band(slice(None))
        return self.rows.dense() * self.scale

    def band(self, span: slice) -> Tensor:
        band, scale = self.rows.band(span), self.scale[span]
        return band.mul_(scale) if isinstance(self.rows, Outer) else band * scale

    def explicit(self) -> Rows:
        return Scaled(self.rows.explicit(), self.scale)

    def squares(self) -> Tensor:
        if not (isinstance(self.rows, Outer) and self.rows.tokens == 1):
            return super().squares()
        # Σ_ij (s_ij g_i a_j)² = (g²)ᵀ s² a²
        left, right = (factor.squeeze(1).square() for factor in self.rows.factors())
        return torch.linalg.vecdot(left @ self.scale.square().to(left.dtype), right)
