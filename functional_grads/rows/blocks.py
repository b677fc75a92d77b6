"""Inner products within many small blocks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .base import Rows
from .factors import as_outer, tokens_of, unfolded_size
from .lookup import Lookup
from .metric import Metric
from .pieces import joined, spans, total


def block_products(pieces: Sequence[Rows], places: Tensor, metric: Metric | None) -> Tensor:
    """`(n, K, K)`. `places`, `(n, K)`, numbers each block's rows through the pieces end to end."""
    size, starts = places.shape[1], [0, *accumulate(piece.count for piece in pieces)]
    whiten = (lambda rows: rows) if metric is None else metric.whitener()
    each = max(_scratch(piece, size, metric) for piece in pieces)

    def of(span: slice) -> Tensor:
        wanted = places[span].flatten()
        if len(pieces) == 1:
            return _products([whiten(_taken(pieces[0], wanted))], None, size)
        wanted, order = wanted.sort()
        ends = torch.searchsorted(wanted, torch.tensor(starts, device="cpu")).tolist()
        parts = [
            whiten(_taken(piece, wanted[low:high] - start))
            for piece, start, low, high in zip(pieces, starts, ends, ends[1:], strict=False)
            if low < high
        ]
        return _products(parts, order.argsort(), size)

    return joined([of(span) for span in spans(len(places), size * each)])


def _taken(rows: Rows, numbers: Tensor) -> Rows:
    first = int(numbers[0])
    in_a_run = numbers.tolist() == list(range(first, first + len(numbers)))
    return rows[slice(first, first + len(numbers)) if in_a_run else numbers]


def _scratch(rows: Rows, size: int, metric: Metric | None) -> int:
    """The elements that one row takes on its way into its block."""
    tokens, own = tokens_of(rows), rows.scratch
    if tokens is not None and _cheaper_by_tokens(rows, tokens, size):
        sides = rows.width + (0 if isinstance(rows, Lookup) else rows.height)
        own = unfolded_size(rows) + tokens * (sides + 2 * size * tokens)
    return own if metric is None else max(own, metric.scratch(rows))


def _cheaper_by_tokens(rows: Rows, tokens: int, size: int) -> bool:
    one_hot = isinstance(rows, Lookup)
    sides = rows.width + 16 + (0 if one_hot else rows.height)
    return (size + 1) * tokens**2 * sides < (size + 8 + tokens * (not one_hot)) * rows.size


def _products(parts: list[Rows], order: Tensor | None, size: int) -> Tensor:
    """`order` puts the parts' rows block by block."""

    def lined_up(values: Sequence[Tensor]) -> Tensor:
        whole = joined(list(values))
        return (whole if order is None else whole[order]).unflatten(0, (-1, size))

    def gram(values: Tensor) -> Tensor:
        return values @ values.mT

    first, tokens = parts[0], tokens_of(parts[0])
    alike = all(type(part) is type(first) and tokens_of(part) == tokens for part in parts)
    if tokens is not None and alike and _cheaper_by_tokens(first, tokens, size):
        # ⟨Σ_s g_s a_sᵀ, Σ_t h_t b_tᵀ⟩ = Σ_st (g_s·h_t)(a_s·b_t)
        forms = [part if isinstance(part, Lookup) else as_outer(part) for part in parts]
        factors = [form.factors() for form in forms if form is not None]
        left, right = (lined_up(side).flatten(1, 2) for side in zip(*factors, strict=True))
        same = left.unsqueeze(2) == left.unsqueeze(1) if left.dim() == 2 else gram(left)
        terms = gram(right).mul_(same).view(len(left), size, tokens, size, tokens)
        out = terms.sum(2).sum(3)
        if tokens > 1:  # `squares` guards against cancellation
            squares = lined_up([form.squares() for form in forms if form is not None])
            out.diagonal(dim1=1, dim2=2).copy_(squares)
        return out
    bands = list(spans(first.height, sum(part.count for part in parts) * first.width))
    if len(bands) < 2:
        return gram(lined_up([part.dense() for part in parts]).flatten(2))
    parts = [part.explicit() for part in parts]
    return total(gram(lined_up([part.band(band) for part in parts]).flatten(2)) for band in bands)
