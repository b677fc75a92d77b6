"""Rows, and what every form of them can do by making a few dense rows at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from einops import rearrange
from torch import Tensor

from .arithmetic import joined, needs_graph, product, spans, total, widened
from .sketch import Sketch


class Rows(ABC):
    """`count` gradients of a leaf, each seen as a real `(height, width)` matrix.

    Results are in float32 or better. Only `Dense` is differentiable.
    """

    count: int
    height: int
    width: int

    @abstractmethod
    def __getitem__(self, rows: slice | Tensor) -> Rows: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """`(count, height, width)`. It may share memory with the rows: do not write to it."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """What holding on to these rows keeps alive."""

    @property
    def size(self) -> int:
        return self.height * self.width

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors())

    @property
    def scratch(self) -> int:
        """The elements that making one dense row takes."""
        return self.size

    def parts(self, elements_each: int) -> Iterator[tuple[slice, Rows]]:
        for span in spans(self.count, elements_each):
            yield span, self if span == slice(0, self.count) else self[span]

    def per_row(self, measure: Callable[[Rows], Tensor], elements_each: int) -> Tensor:
        return joined([measure(part) for _, part in self.parts(elements_each)])

    def densified(self) -> Dense:
        out = self.tensors()[-1]
        out = out.new_empty((self.count, self.height, self.width), dtype=widened(out[:0]).dtype)
        self.write(out)
        return Dense(out)

    def compact(self) -> Rows:
        """The form to hold, if the rows are to be used again."""
        return self.densified() if 4 * self.count * self.size <= self.nbytes else self

    def write(self, out: Tensor) -> None:
        """Fill `out`, which is `(count, height, width)`."""
        for span, part in self.parts(self.scratch):
            out[span] = part.dense()

    def band(self, span: slice) -> Tensor:
        """`dense()[:, span]`."""
        return self.per_row(lambda part: part.dense()[:, span].clone(), self.scratch)

    def squares(self) -> Tensor:
        """`(count,)`: each row's squared norm."""
        return self.per_row(lambda part: Dense(part.dense()).squares(), self.scratch)

    def dot(self, matrix: Tensor) -> Tensor:
        """`(count,)`: each row's inner product with a `(height, width)` matrix."""
        return self.per_row(lambda part: Dense(part.dense()).dot(matrix), self.scratch)

    def sketch(self, sketch: Sketch) -> Tensor:
        """`(count, sketch.dim)`."""
        return self.per_row(lambda part: sketch.of_dense(part.dense()), self.scratch + self.size)

    def weighted(self, weights: Tensor) -> Tensor:
        """`(height, width)`: the sum of the rows, each times its weight."""
        parts = self.parts(self.scratch)
        return total(Dense(part.dense()).weighted(weights[span]) for span, part in parts)

    def spread(self, mean: Tensor) -> Tensor:
        """`(height, width)`: `Σ (row - mean)²`, element by element."""
        parts = self.parts(self.scratch + self.size)
        return total(_sum_of_squares(part.dense() - mean) for _, part in parts)

    def inner(self, other: Rows) -> Tensor:
        """`(count, other.count)`: every pair's inner product."""
        own = self.explicit()
        return own.explicit_inner(own if other is self else other.explicit())

    def explicit_inner(self, other: Rows) -> Tensor:
        """`inner` of two `explicit` forms, from dense bands unless a form knows a cheaper way."""

        def of_band(span: slice) -> Tensor:
            band = self.band(span)
            return _products(band, band if other is self else other.band(span))

        count = self.count + (0 if other is self else other.count)
        return total(map(of_band, spans(self.height, count * self.width)))

    def explicit(self) -> Rows:
        """A form whose `band` is cheap."""
        return self


def _products(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T` of flattened rows. A few long rows go in pieces, which threads share better."""
    x, y = x.flatten(1), y.flatten(1)
    if len(x) * len(y) > 2**14 or x.shape[1] < 2**12 or x.shape[1] % 8:
        return x @ y.T
    x, y = (rearrange(rows, "n (piece k) -> piece n k", piece=8) for rows in (x, y))
    return torch.bmm(x, y.mT).sum(0)


def _sum_of_squares(rows: Tensor) -> Tensor:
    squares = rows.square() if needs_graph(rows) else rows.square_()
    return squares[0] if len(rows) == 1 else squares.sum(0)


class Dense(Rows):
    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.count, self.height, self.width = values.shape

    def __getitem__(self, rows: slice | Tensor) -> Rows:
        return Dense(self.values[rows])

    def dense(self) -> Tensor:
        return widened(self.values)

    def tensors(self) -> list[Tensor]:
        return [self.values]

    def compact(self) -> Rows:
        return self

    def write(self, out: Tensor) -> None:
        out.copy_(self.values)

    def band(self, span: slice) -> Tensor:
        return widened(self.values[:, span])

    def explicit_inner(self, other: Rows) -> Tensor:
        if isinstance(other, Dense):
            return _products(self.dense(), other.dense())
        return super().explicit_inner(other)

    def squares(self) -> Tensor:
        values = self.dense()
        if self.size <= 2**12 or needs_graph(values):
            return values.square().sum((1, 2))
        # In two stages: the kernel adds one element after another, which loses digits.
        if values.is_contiguous() and self.size % 256 == 0:
            values = values.view(self.count, -1, 256)
        elif not 32 <= self.width <= 2**13:
            return self.per_row(lambda part: part.dense().square().sum((1, 2)), self.size)
        return torch.linalg.vector_norm(values, dim=2).square_().sum(1)

    def dot(self, matrix: Tensor) -> Tensor:
        values = self.dense().flatten(1)
        return values @ matrix.flatten().to(values.dtype)

    def weighted(self, weights: Tensor) -> Tensor:
        values = self.dense().flatten(1)
        return product(weights.to(values), values).view(self.height, self.width)
