"""Inner products between two sets of rows of one leaf."""

from __future__ import annotations

import math

import torch
from einops import rearrange
from torch import Tensor

from .base import Dense, Rows, spans, total, widened, workspace
from .combined import Bands
from .lookup import Lookup
from .outer import Outer


def inner(a: Rows, b: Rows) -> Tensor:
    """`(a.count, b.count)`, from factors or from dense bands, whichever costs less."""
    same = a is b
    a = a.explicit()
    b = a if same else b.explicit()
    if isinstance(a, Bands) and isinstance(b, Bands):  # noqa: SIM102
        if [span for span, _ in a.bands] == [span for span, _ in b.bands]:
            pairs = [inner(x, y) for (_, x), (_, y) in zip(a.bands, b.bands, strict=True)]
            return sum(pairs, a.like.new_zeros(a.count, b.count))
    if isinstance(a, Dense) and isinstance(b, Dense):
        return _products(a.dense(), b.dense())
    if isinstance(a, (Outer, Lookup)) and isinstance(b, (Outer, Lookup)) and type(a) is type(b):
        left = a.height if isinstance(a, Outer) else 0
        by_tokens = a.count * b.count * a.tokens * b.tokens * (left + a.width + 16)
        making = (a.count * (a.tokens + 8) + (0 if same else b.count * (b.tokens + 8))) * bool(left)
        if by_tokens * (0.6 if same else 1) < (making + a.count * b.count) * a.size:
            return _by_tokens(a, b)

    def of_band(span: slice) -> Tensor:
        x = a.band(span)
        return _products(x, x if same else b.band(span))

    return total(map(of_band, spans(a.height, (a.count + (0 if same else b.count)) * a.width)))


def _products(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T` of flattened rows. A few long rows go in pieces, which threads share better."""
    x, y = x.flatten(1), y.flatten(1)
    if len(x) * len(y) > 2**14 or x.shape[1] < 2**12 or x.shape[1] % 8:
        return x @ y.T
    x, y = (rearrange(rows, "n (piece k) -> piece n k", piece=8) for rows in (x, y))
    return torch.bmm(x, y.mT).sum(0)


def _by_tokens(a: Outer | Lookup, b: Outer | Lookup) -> Tensor:
    """`⟨Σ_s g_s a_sᵀ, Σ_t h_t b_tᵀ⟩ = Σ_st (g_s·h_t)(a_s·b_t)`, a block of rows at a time."""
    (a_left, a_right), (b_left, b_right) = _tokens(a), _tokens(b)
    out = a_right.new_empty(a.count, b.count)
    side = max(1, math.isqrt(workspace.get() // 16))  # tokens on each side of a block
    for rows in _blocks(a, side):
        for columns in _blocks(b, side):
            if a is b and columns.start < rows.start:
                out[rows, columns] = out[columns, rows].T
                continue
            terms = a_right[rows].flatten(0, 1) @ b_right[columns].flatten(0, 1).T
            if isinstance(a, Lookup):
                terms *= a_left[rows].reshape(-1, 1) == b_left[columns].reshape(1, -1)
            else:
                terms *= a_left[rows].flatten(0, 1) @ b_left[columns].flatten(0, 1).T
            terms = terms.view(-1, a.tokens, columns.stop - columns.start, b.tokens)
            out[rows, columns] = terms.sum(1).sum(2)
    if a is b and a.tokens > 1:  # `squares` guards against cancellation
        torch.diagonal(out).copy_(a.squares())
    return out


def _tokens(rows: Outer | Lookup) -> tuple[Tensor, Tensor]:
    return rows.factors() if isinstance(rows, Outer) else (rows.index, widened(rows.right))


def _blocks(rows: Outer | Lookup, side: int) -> list[slice]:
    step = max(1, side // rows.tokens)
    return [slice(start, min(start + step, rows.count)) for start in range(0, rows.count, step)]
