"""Any rows that are sums of outer products, as one pair of factors."""

from __future__ import annotations

import torch

from .base import Dense, Rows
from .combined import Sum
from .conv import Convolved
from .lookup import Lookup
from .outer import Outer


def tokens_of(rows: Rows) -> int | None:
    """How many outer products a row is, or None if it is not held as such."""
    if isinstance(rows, Sum):
        counts = [tokens_of(term) for term in rows.terms]
        return None if None in counts else sum(filter(None, counts))
    if isinstance(rows, Convolved):
        return rows.tokens if rows.geometry.groups == 1 else None
    return rows.tokens if isinstance(rows, (Outer, Lookup)) else None


def unfolded_size(rows: Rows) -> int:
    """The elements for each row that `as_outer` copies out of a convolution's input."""
    if isinstance(rows, Sum):
        return sum(map(unfolded_size, rows.terms))
    return rows.unfolded_size if isinstance(rows, Convolved) else 0


def as_outer(rows: Rows) -> Outer | None:
    if tokens_of(rows) is None:
        return None
    if isinstance(rows, Convolved):
        return rows.unfolded()
    if isinstance(rows, Lookup):
        index, right = rows.factors()
        left = right.new_zeros(*index.shape, rows.height)
        return Outer(left.scatter_(2, index.unsqueeze(2).long(), 1), right)
    if isinstance(rows, Sum):
        terms = [outer.factors() for outer in map(as_outer, rows.terms) if outer is not None]
        left, right = (torch.cat(side, 1) for side in zip(*terms, strict=True))
        return Outer(left, right)
    assert isinstance(rows, Outer)
    return rows


def concatenated(parts: list[Rows]) -> Rows:
    """Several folds' rows of one leaf as one: factors if theirs are alike, and otherwise dense."""
    first = parts[0]
    if all(type(part) is type(first) and tokens_of(part) == tokens_of(first) for part in parts):
        factors = [part.factors() for part in parts if isinstance(part, (Outer, Lookup))]
        if factors and sum(side[0].numel() for side in factors[0]) <= first.size:
            left, right = (torch.cat(side) for side in zip(*factors, strict=True))
            return (
                Lookup(left, right, first.height)
                if isinstance(first, Lookup)
                else Outer(left, right)
            )
    return Dense(torch.cat([part.dense() for part in parts]))
