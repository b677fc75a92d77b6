"""Factors that keep their graph, so that the gradient of a norm or a product needs no dense row."""

from __future__ import annotations

from torch import Tensor

from .combined import as_outer
from .dense import Dense, Rows
from .outer import Outer


def differentiable(rows: Rows) -> Rows:
    """The same rows in a form whose reductions autograd can follow."""
    if isinstance(rows, Dense):
        return rows
    outer = as_outer(rows)
    return Dense(rows.band(slice(None))) if outer is None else Factors(*outer.factors())


class Factors(Rows):
    """`Σ_t left_t right_tᵀ` as `Outer` has it, in plain operations that write nothing in place."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right
        (self.count, self.tokens, self.height), self.width = left.shape, right.shape[2]

    def __getitem__(self, rows: slice | Tensor) -> Factors:
        return Factors(self.left[rows], self.right[rows])

    def tensors(self) -> list[Tensor]:
        return [self.left, self.right]

    def dense(self) -> Tensor:
        return self.left.mT @ self.right

    def squares(self) -> Tensor:
        if self.tokens * (self.height + self.width) > self.size or self.left.is_mps:
            return self.dense().square().sum((1, 2))
        # ‖Σ_t g_t a_tᵀ‖² = Σ_st (g_s·g_t)(a_s·a_t), in float64 since its terms may cancel
        left, right = (side @ side.mT for side in (self.left.double(), self.right.double()))
        return (left * right).sum((1, 2)).clamp_min(0).to(self.left.dtype)

    def dots(self, matrices: Tensor) -> Tensor:
        if len(matrices) > 1 and self.tokens > 1:
            return Dense(self.dense()).dots(matrices)
        moved = self.right @ matrices.to(self.right.dtype).flatten(0, 1).T
        return (moved.unflatten(2, matrices.shape[:2]) * self.left.unsqueeze(2)).sum((1, 3))

    def terms(self) -> Tensor | None:
        return Outer(self.left.detach(), self.right.detach()).terms()

    def weighted(self, weights: Tensor) -> Tensor:
        left = self.left * weights.to(self.left).view(-1, 1, 1)
        return left.flatten(0, 1).T @ self.right.flatten(0, 1)
