"""Rows that are sums over tokens, whose inner products need no dense row."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor

from .base import Rows
from .pieces import workspace


class OverTokens(Rows):
    """`row = Σ_t left_t right_tᵀ`."""

    tokens: int
    one_hot = False
    """Whether each `left_t` is one-hot, and held as its index."""

    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """`left` and `right`, each with a first axis of `count`."""

    def explicit_inner(self, other: Rows) -> Tensor:
        if isinstance(other, type(self)) and _cheaper_by_tokens(self, other):
            return _by_tokens(self, other)
        return super().explicit_inner(other)


def _cheaper_by_tokens(a: OverTokens, b: OverTokens) -> bool:
    same, left = a is b, 0 if a.one_hot else a.height
    by_tokens = a.count * b.count * a.tokens * b.tokens * (left + a.width + 16)
    making = (a.count * (a.tokens + 8) + (0 if same else b.count * (b.tokens + 8))) * bool(left)
    return by_tokens * (0.6 if same else 1) < (making + a.count * b.count) * a.size


def _by_tokens(a: OverTokens, b: OverTokens) -> Tensor:
    """`⟨Σ_s g_s a_sᵀ, Σ_t h_t b_tᵀ⟩ = Σ_st (g_s·h_t)(a_s·b_t)`, a block of rows at a time."""
    (a_left, a_right), (b_left, b_right) = a.factors(), b.factors()
    out = a_right.new_empty(a.count, b.count)
    side = max(1, math.isqrt(workspace.get() // 16))  # tokens on each side of a block
    for rows in _blocks(a, side):
        for columns in _blocks(b, side):
            if a is b and columns.start < rows.start:
                out[rows, columns] = out[columns, rows].T
                continue
            terms = a_right[rows].flatten(0, 1) @ b_right[columns].flatten(0, 1).T
            if a.one_hot:
                terms *= a_left[rows].reshape(-1, 1) == b_left[columns].reshape(1, -1)
            else:
                terms *= a_left[rows].flatten(0, 1) @ b_left[columns].flatten(0, 1).T
            terms = terms.view(-1, a.tokens, columns.stop - columns.start, b.tokens)
            out[rows, columns] = terms.sum(1).sum(2)
    if a is b and a.tokens > 1:  # `squares` guards against cancellation
        torch.diagonal(out).copy_(a.squares())
    return out


def _blocks(rows: OverTokens, side: int) -> list[slice]:
    step = max(1, side // rows.tokens)
    return [slice(start, min(start + step, rows.count)) for start in range(0, rows.count, step)]
