"""Rows made of several uses of one weight, or of uses of its views. `assemble` builds them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .conv import Convolved
from .dense import Dense, Linear, Rows, joined, product, total
from .outer import Lookup, Outer


class Window(NamedTuple):
    """A strided view of a contiguous leaf."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Sum(Rows):
    """The sum of rows in different forms, as the uses of a tied weight give."""

    def __init__(self, uses: list[Rows]) -> None:
        self.uses = uses
        self.count, self.height, self.width = uses[0].count, uses[0].height, uses[0].width

    def __getitem__(self, rows: slice | Tensor) -> Sum:
        return Sum([term[rows] for term in self.uses])

    def tensors(self) -> list[Tensor]:
        return [tensor for term in self.uses for tensor in term.tensors()]

    @property
    def scratch(self) -> int:
        return self.size + max(term.scratch for term in self.uses)

    def dense(self) -> Tensor:
        return self.densified().values

    def write(self, out: Tensor) -> None:
        if out.element_size() < 4:  # round once, after the sum
            return super().write(out)
        first, *others = sorted(self.uses, key=lambda term: isinstance(term, Lookup))
        first.write(out)
        for term in others:
            if isinstance(term, Lookup):
                term.add_to(out)
            else:
                for span, part in term.parts(term.scratch):
                    out[span] += part.dense()

    def band(self, span: slice) -> Tensor:
        first, *others = (term.band(span) for term in self.uses)
        return sum(others, first)

    def explicit(self) -> Rows:
        return Sum([term.explicit() for term in self.uses])

    def squares(self) -> Tensor:
        kinds = {type(term): term for term in self.uses}
        table, head = kinds.get(Lookup), kinds.get(Outer)
        if not (len(self.uses) == 2 and isinstance(table, Lookup) and isinstance(head, Outer)):
            return super().squares()
        scratch = head.tokens * (self.height + table.tokens) + 2 * table.tokens * self.width
        return self.per_row(_tied_squares, scratch)

    def linear(self, measure: Linear, start: int = 0) -> Tensor:
        return total(term.linear(measure, start) for term in self.uses)

    def weighted(self, weights: Tensor) -> Tensor:
        return total(term.weighted(weights) for term in self.uses)

    def terms(self) -> Tensor:
        return total(term.terms_or_squares() for term in self.uses)


def _tied_squares(rows: Sum) -> Tensor:
    """The squared norms of an embedding tied to a linear head. The few lines that the lookup
    touches are made densely, so no cross term can cancel."""
    table, head = sorted(rows.uses, key=lambda term: isinstance(term, Outer))
    assert isinstance(table, Lookup) and isinstance(head, Outer)
    table = table.merged()
    entries = table.index.unsqueeze(1).expand(-1, head.tokens, -1)
    picked = head.left.gather(2, entries).masked_fill_(table.spare().unsqueeze(1), 0)
    touched = Dense(product(picked.mT, head.right).add_(table.right))
    return touched.squares() + Outer(head.left.scatter(2, entries, 0), head.right).squares()


class Bands(Rows):
    """Rows in separate bands of the matrix's lines, as packed projections give, and zeros."""

    def __init__(self, bands: list[tuple[slice, Rows]], like: Tensor) -> None:
        """`like` is an expanded zero with the dense rows' shape, dtype and device."""
        self.bands, self.like = bands, like
        self.count, self.height, self.width = like.shape

    def mapped(self, change: Callable[[Rows], Rows], count: int) -> Bands:
        """`change` of each band, which gives `count` rows."""
        like = self.like.as_strided((count, self.height, self.width), (0, 0, 0))
        return Bands([(span, change(band)) for span, band in self.bands], like)

    def __getitem__(self, rows: slice | Tensor) -> Bands:
        count = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        return self.mapped(lambda band: band[rows], count)

    def tensors(self) -> list[Tensor]:
        return [tensor for _, band in self.bands for tensor in band.tensors()]

    def compact(self) -> Rows:
        return self.mapped(lambda band: band.compact(), self.count)

    def explicit(self) -> Rows:
        return self.mapped(lambda band: band.explicit(), self.count)

    def densified(self) -> Dense:
        return Dense(self.band(slice(None)))

    def dense(self) -> Tensor:
        return self.band(slice(None)) if self.bands else self.like

    def write(self, out: Tensor) -> None:
        if sum(band.height for _, band in self.bands) < self.height:
            out.zero_()
        for span, band in self.bands:
            band.write(out[:, span])

    def band(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self.height)
        out = self.like.new_zeros(self.count, stop - start, self.width)
        for own, band in self.bands:
            low, high = max(start, own.start), min(stop, own.stop)
            if low < high:
                inside = slice(low - own.start, high - own.start)
                out[:, low - start : high - start] = band.band(inside)
        return out

    def explicit_inner(self, other: Rows) -> Tensor:
        own = [span for span, _ in self.bands]
        if not isinstance(other, Bands) or own != [span for span, _ in other.bands]:
            return super().explicit_inner(other)
        pairs = zip(self.bands, other.bands, strict=True)
        zeros = self.like.new_zeros(self.count, other.count)
        return sum((a.inner(b) for (_, a), (_, b) in pairs), zeros)

    def squares(self) -> Tensor:
        return sum((band.squares() for _, band in self.bands), self.like.new_zeros(self.count))

    def linear(self, measure: Linear, start: int = 0) -> Tensor:
        bands = self.bands or [(slice(0, 0), Dense(self.like[:, :0]))]
        return total(band.linear(measure, start + span.start) for span, band in bands)

    def weighted(self, weights: Tensor) -> Tensor:
        out = self.like.new_zeros(self.height, self.width)
        for span, band in self.bands:
            out[span] = band.weighted(weights)
        return out

    def terms(self) -> Tensor | None:
        found = [terms for _, band in self.bands if (terms := band.terms()) is not None]
        return total(iter(found)) if found else None


class Strided(Rows):
    """Rows of a view that is no band of the leaf, placed in dense rows of zeros."""

    def __init__(self, rows: Rows, window: Window, height: int, width: int) -> None:
        self.rows, self.window = rows, window
        self.count, self.height, self.width = rows.count, height, width

    def __getitem__(self, rows: slice | Tensor) -> Strided:
        return Strided(self.rows[rows], self.window, self.height, self.width)

    def tensors(self) -> list[Tensor]:
        return self.rows.tensors()

    @property
    def scratch(self) -> int:
        return self.size + self.rows.scratch

    def explicit(self) -> Rows:
        return self.densified()

    def dense(self) -> Tensor:
        values = self.rows.dense()
        out = values.new_zeros(self.count, self.height, self.width)
        shape, stride, offset = self.window
        view = out.as_strided((self.count, *shape), (self.size, *stride), offset)
        view.copy_(values.reshape(view.shape))
        return out


def assemble(uses: list[tuple[Rows, Window | None]], like: Tensor) -> Rows:
    """The sum of the uses' rows. `like` is an expanded zero in the dense rows' shape."""
    _, height, width = like.shape
    by_band: dict[tuple[int, int], list[Rows]] = defaultdict(list)
    for rows, window in uses:
        start, placed = (0, rows) if window is None else _place(rows, window, height, width)
        by_band[start, start + placed.height].append(placed)
    bands = [(slice(*band), _added(terms)) for band, terms in sorted(by_band.items())]
    if len(bands) == 1 and bands[0][1].height == height:
        return bands[0][1]
    if all(first.stop <= second.start for (first, _), (second, _) in pairwise(bands)):
        return Bands(bands, like)
    return Sum(
        [rows if rows.height == height else Bands([(span, rows)], like) for span, rows in bands]
    )


def _place(rows: Rows, window: Window, height: int, width: int) -> tuple[int, Rows]:
    """The rows of a view as a band of the leaf's matrix, and where that band starts."""
    start, misaligned = divmod(window.offset, width)
    if not misaligned:
        if _is_contiguous(window.shape, window.stride):
            if rows.width == width:
                return start, rows
            if isinstance(rows, Dense) and rows.size % width == 0:
                return start, Dense(rows.values.reshape(rows.count, -1, width))
        flipped = _is_contiguous(window.shape[::-1], window.stride[::-1])
        if flipped and isinstance(rows, Outer) and rows.height == width:
            return start, rows.transposed()
    return 0, Strided(rows, window, height, width)


def _is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    return all(n == 1 or stride[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def _added(terms: list[Rows]) -> Rows:
    """Uses of one kind become one use with more tokens, which has their cross terms."""
    if len(terms) == 1:
        return terms[0]
    merged = [term for term in terms if not isinstance(term, (Outer, Lookup, Dense))]
    if outers := [term for term in terms if isinstance(term, Outer)]:
        rows = max(len(term.right) for term in outers)
        rights = joined([term.right.expand(rows, -1, -1) for term in outers], 1)
        merged.append(Outer(joined([term.left for term in outers], 1), rights))
    if lookups := [term for term in terms if isinstance(term, Lookup)]:
        index = joined([term.index for term in lookups], 1)
        merged.append(Lookup(index, joined([t.right for t in lookups], 1), terms[0].height))
    if dense := [term.dense() for term in terms if isinstance(term, Dense)]:
        merged.append(Dense(sum(dense[1:], dense[0])))
    return merged[0] if len(merged) == 1 else Sum(merged)


def tokens_of(rows: Rows) -> int | None:
    """How many outer products a row is, or None if it is not held as such."""
    if isinstance(rows, Sum):
        counts = [tokens_of(term) for term in rows.uses]
        return None if None in counts else sum(filter(None, counts))
    if isinstance(rows, Convolved):
        return rows.tokens if rows.geometry.groups == 1 else None
    return rows.tokens if isinstance(rows, (Outer, Lookup)) else None


def unfolded_size(rows: Rows) -> int:
    """The elements for each row that `as_outer` copies out of a convolution's input."""
    if isinstance(rows, Sum):
        return sum(map(unfolded_size, rows.uses))
    return rows.unfolded_size if isinstance(rows, Convolved) else 0


def as_outer(rows: Rows) -> Outer | None:
    """The rows as one pair of factors, if they are held as sums of outer products."""
    if tokens_of(rows) is None:
        return None
    if isinstance(rows, Convolved):
        return rows.unfolded()
    if isinstance(rows, Lookup):
        index, right = rows.factors()
        left = right.new_zeros(*index.shape, rows.height)
        return Outer(left.scatter_(2, index.unsqueeze(2).long(), 1), right)
    if isinstance(rows, Sum):
        terms = [outer.factors() for outer in map(as_outer, rows.uses) if outer is not None]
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
            return Outer(left, right) if left.dim() == 3 else Lookup(left, right, first.height)
    return Dense(torch.cat([part.dense() for part in parts]))


# Factors that keep their graph, so that the gradient of a norm or a product needs no dense row.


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
