"""The second moments of the two sides of rows: `Σ G Gᵀ` and `Σ Gᵀ G`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .base import Rows
from .factors import as_outer, tokens_of, unfolded_size
from .lookup import Lookup
from .mixed import Mixed
from .outer import Outer
from .pieces import needs_graph, workspace
from .symmetric import symmetric_product

_CANCELLATION = 64.0
"""Rows whose squares are this many times smaller than their terms' are made dense first."""
_WORKSPACES = 4
"""Each few rows add to two whole matrices, so more of them go at once than elsewhere."""


def side_moments(rows: Rows, whole: tuple[bool, bool]) -> list[Tensor]:
    """`(height, height)` and `(width, width)`; of a side that is not `whole`, the diagonal."""
    rows = rows.fewest() if isinstance(rows, Mixed) else rows
    tokens = tokens_of(rows)
    if isinstance(rows, Lookup) and not whole[0]:
        return _of_entries(rows.merged(), whole[1])
    factored = tokens is not None and _cheaper_as_factors(rows, tokens, whole)
    each = rows.scratch + rows.size
    if tokens is not None and factored:
        each = unfolded_size(rows) + tokens * (2 * (rows.height + rows.width) + 2 * tokens)
    room = _WORKSPACES if workspace.get() >= 2**23 else 1

    def of(part: Rows) -> list[Tensor]:
        outer = as_outer(part) if factored else None
        return _of_dense(part.dense(), whole) if outer is None else _of_factors(outer, whole)

    return _summed(of(part) for _, part in rows.parts(each // room))


def _summed(shares: Iterator[list[Tensor]]) -> list[Tensor]:
    sums = next(shares)
    for own in shares:
        sums = [a + b if needs_graph(b) else a.add_(b) for a, b in zip(sums, own, strict=True)]
    return sums


def _cheaper_as_factors(rows: Rows, tokens: int, whole: tuple[bool, bool]) -> bool:
    """Multiply-adds for one row. A symmetric product takes about 0.6 of a full one's."""
    height, width = rows.height, rows.width
    down, across = 0.6 * height * whole[0], 0.6 * width * whole[1]
    dense = rows.size * (tokens + 16 + down + across)
    return tokens * (2 * tokens * (height + width) + height * down + width * across) < dense


def _moment(x: Tensor, y: Tensor, whole: bool) -> Tensor:
    """`Σ_nt x_nt y_ntᵀ`, which is known to be symmetric, or its diagonal."""
    x, y = x.flatten(0, 1), y.flatten(0, 1)
    return symmetric_product(x.T, y.T) if whole else torch.linalg.vecdot(x, y, dim=0)


def _of_dense(values: Tensor, whole: tuple[bool, bool]) -> list[Tensor]:
    columns = values.mT.contiguous() if whole[0] else values.mT
    return [_moment(columns, columns, whole[0]), _moment(values, values, whole[1])]


def _of_factors(rows: Outer, whole: tuple[bool, bool]) -> list[Tensor]:
    # For G = gᵀ a:  G Gᵀ = gᵀ (a aᵀ) g  and  Gᵀ G = aᵀ (g gᵀ) a.
    left, right = rows.factors()
    left, right = left.contiguous(), (right[:1] if rows.shares else right).contiguous()
    lefts, rights = left @ left.mT, right @ right.mT
    if rows.tokens > 1:
        terms = lefts * rights
        if terms.sum() * _CANCELLATION < terms.diagonal(dim1=1, dim2=2).sum():
            return _summed(_of_dense(part.dense(), whole) for _, part in rows.parts(2 * rows.size))
    lefts = lefts.sum(0, keepdim=True) if rows.shares else lefts
    mix = torch.mul if rows.tokens == 1 else torch.matmul
    return [_moment(left, mix(rights, left), whole[0]), _moment(right, mix(lefts, right), whole[1])]


def _of_entries(rows: Lookup, whole: bool) -> list[Tensor]:
    """From rows in which no entry comes twice."""
    index, right = rows.factors()
    squares = right.square().sum(2).flatten()
    down = right.new_zeros(rows.height).index_add_(0, index.flatten(), squares)
    return [down, _moment(right, right, whole)]
