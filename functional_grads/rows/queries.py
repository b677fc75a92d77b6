"""Each row's inner products with many matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from .base import Dense, Rows
from .combined import Bands, Sum
from .lookup import Lookup
from .mixed import Mixed
from .outer import Outer
from .pieces import spans, total


def dots(rows: Rows, matrices: Tensor) -> Tensor:
    """`(count, Q)` from `(Q, height, width)`."""
    queries = len(matrices)
    if queries == 1:
        return rows.dot(matrices[0]).unsqueeze(1)
    if isinstance(rows, Mixed):
        return rows.of(dots(rows.few, matrices))
    if isinstance(rows, Sum):
        return total(dots(term, matrices) for term in rows.terms)
    if isinstance(rows, Bands):
        parts = [dots(band, matrices[:, span]) for span, band in rows.bands]
        return sum(parts, rows.like.new_zeros(rows.count, queries))

    def of_dense(values: Tensor, span: slice = slice(None)) -> Tensor:
        return values.flatten(1) @ matrices[:, span].flatten(1).T.to(values.dtype)

    def of_entries(part: Rows) -> Tensor:
        assert isinstance(part, Lookup)
        index, right = part.factors()
        return torch.einsum("qntw,ntw->nq", matrices[:, index].to(right.dtype), right)

    if isinstance(rows, Dense):
        return of_dense(rows.dense())
    if isinstance(rows, Lookup):
        return rows.per_row(of_entries, 2 * queries * rows.tokens * rows.width)
    # A dense row is made once for all the queries; factors would meet each with every token.
    if isinstance(rows, Outer) and rows.height:  # a band at a time, to read the queries once
        bands = spans(rows.height, rows.count * rows.width)
        return total(of_dense(rows.band(span), span) for span in bands)
    return rows.per_row(lambda part: of_dense(part.dense()), rows.scratch)
