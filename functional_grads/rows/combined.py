"""Rows made of several uses of one weight."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .base import Dense, Rows
from .lookup import Lookup
from .outer import Outer
from .pieces import total
from .products import product
from .sketch import Sketch


class Window(NamedTuple):
    """A strided view of a contiguous leaf."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Sum(Rows):
    """Uses that overlap, as those of a tied weight do."""

    def __init__(self, terms: list[Rows]) -> None:
        self.terms = terms
        self.count, self.height, self.width = terms[0].count, terms[0].height, terms[0].width

    def __getitem__(self, rows: slice | Tensor) -> Sum:
        return Sum([term[rows] for term in self.terms])

    def tensors(self) -> list[Tensor]:
        return [tensor for term in self.terms for tensor in term.tensors()]

    @property
    def scratch(self) -> int:
        return self.size + max(term.scratch for term in self.terms)

    def dense(self) -> Tensor:
        return self.densified().values

    def write(self, out: Tensor) -> None:
        if out.element_size() < 4:  # round once, after the sum
            return super().write(out)
        first, *others = sorted(self.terms, key=lambda term: isinstance(term, Lookup))
        first.write(out)
        for term in others:
            if isinstance(term, Lookup):
                term.add_to(out)
            else:
                for span, part in term.parts(term.scratch):
                    out[span] += part.dense()

    def band(self, span: slice) -> Tensor:
        first, *others = (term.band(span) for term in self.terms)
        return sum(others, first)

    def explicit(self) -> Rows:
        return Sum([term.explicit() for term in self.terms])

    def squares(self) -> Tensor:
        kinds = {type(term): term for term in self.terms}
        table, head = kinds.get(Lookup), kinds.get(Outer)
        if not (len(self.terms) == 2 and isinstance(table, Lookup) and isinstance(head, Outer)):
            return super().squares()
        scratch = head.tokens * (self.height + table.tokens) + 2 * table.tokens * self.width
        return self.per_row(_tied_squares, scratch)  # type: ignore[arg-type]

    def dot(self, matrix: Tensor) -> Tensor:
        return total(term.dot(matrix) for term in self.terms)

    def weighted(self, weights: Tensor) -> Tensor:
        return total(term.weighted(weights) for term in self.terms)

    def sketch(self, sketch: Sketch) -> Tensor:
        return total(term.sketch(sketch) for term in self.terms)


def _tied_squares(rows: Sum) -> Tensor:
    """The few entries that the lookup touches are made densely, so no cross term can cancel."""
    table, head = sorted(rows.terms, key=lambda term: isinstance(term, Outer))
    assert isinstance(table, Lookup) and isinstance(head, Outer)
    table = table.merged()
    entries = table.index.unsqueeze(1).expand(-1, head.tokens, -1)
    picked = head.left.gather(2, entries).masked_fill_(table.spare().unsqueeze(1), 0)
    touched = Dense(product(picked.mT, head.right).add_(table.right))
    return touched.squares() + Outer(head.left.scatter(2, entries, 0), head.right).squares()


class Bands(Rows):
    """Uses of separate bands of the matrix, as packed projections make, and zeros elsewhere."""

    def __init__(self, bands: list[tuple[slice, Rows]], like: Tensor) -> None:
        """`like` is an expanded zero with the dense rows' shape, dtype and device."""
        self.bands, self.like = bands, like
        self.count, self.height, self.width = like.shape

    def __getitem__(self, rows: slice | Tensor) -> Bands:
        like = self.like[rows if isinstance(rows, slice) else slice(len(rows))]
        return Bands([(span, band[rows]) for span, band in self.bands], like)

    def tensors(self) -> list[Tensor]:
        return [tensor for _, band in self.bands for tensor in band.tensors()]

    def compact(self) -> Rows:
        return Bands([(span, band.compact()) for span, band in self.bands], self.like)

    def explicit(self) -> Rows:
        return Bands([(span, band.explicit()) for span, band in self.bands], self.like)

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
        return self._per_row_sum([a.inner(b) for (_, a), (_, b) in pairs], other.count)

    def _per_row_sum(self, parts: list[Tensor], *shape: int) -> Tensor:
        return sum(parts, self.like.new_zeros(self.count, *shape))

    def squares(self) -> Tensor:
        return self._per_row_sum([band.squares() for _, band in self.bands])

    def dot(self, matrix: Tensor) -> Tensor:
        return self._per_row_sum([band.dot(matrix[span]) for span, band in self.bands])

    def sketch(self, sketch: Sketch) -> Tensor:
        parts = [band.sketch(sketch.band(span)) for span, band in self.bands]
        return self._per_row_sum(parts, sketch.dim)

    def weighted(self, weights: Tensor) -> Tensor:
        out = self.like.new_zeros(self.height, self.width)
        for span, band in self.bands:
            out[span] = band.weighted(weights)
        return out

    def spread(self, mean: Tensor) -> Tensor:
        out = mean.square() * self.count
        for span, band in self.bands:
            out[span] = band.spread(mean[span])
        return out


class Strided(Rows):
    """A use of any other view of the leaf. It has dense rows only."""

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
        out = torch.zeros(
            (self.count, self.height, self.width), dtype=values.dtype, device=values.device
        )
        shape, stride, offset = self.window
        view = out.as_strided((self.count, *shape), (self.size, *stride), offset)
        view.copy_(values.reshape(view.shape))
        return out
