"""Small leaves of one shape, reduced together: an operation for them all, and not for each."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from .base import Rows
from .outer import Outer
from .pieces import widened
from .products import product, unrounded
from .sketch import Sketch


class Alike:
    """The rows of several leaves, one leaf's after another's. `alike[n]` are those of leaf `n`."""

    def __init__(self, rows: Rows, leaves: int) -> None:
        self.rows, self.leaves, self.count = rows.explicit(), leaves, rows.count // leaves
        self.norms: dict[Any, Tensor] = {}
        self.sums: dict[Any, Tensor] = {}
        self.weights: Tensor | None = None
        """The last that were asked for. If a second leaf has the same, all the sums are made."""

    def __getitem__(self, place: int) -> Member:
        return Member(self, place)

    def take(self, made: dict[Any, Tensor], place: int, make: Callable[[], Tensor]) -> Tensor:
        """A leaf's value is given out once, since whoever takes it may write to it."""
        exact = unrounded.get()
        if (exact, place) not in made:
            made.update(((exact, n), value) for n, value in enumerate(make().unbind()))
        return made.pop((exact, place))

    def squares(self) -> Tensor:
        return self.rows.squares().view(self.leaves, self.count)

    def weighted(self) -> Tensor:
        """`(leaves, height, width)`."""
        rows, leaves, count = self.rows, self.leaves, self.count
        assert self.weights is not None
        if not isinstance(rows, Outer):
            values = rows.dense().reshape(leaves, count, -1)
            return product(self.weights.to(values), values).view(leaves, rows.height, rows.width)
        left = widened(rows.left).reshape(leaves, count, -1)
        left = (left * self.weights.to(left).unsqueeze(1)).view(leaves, -1, rows.height)
        return product(left.mT, rows.right.reshape(leaves, -1, rows.width))


class Member(Rows):
    """One leaf of an `Alike`. Besides `squares` and `weighted`, its `plain` rows do the work."""

    def __init__(self, alike: Alike, place: int) -> None:
        self.alike, self.place = alike, place
        self.count, self.height, self.width = alike.count, alike.rows.height, alike.rows.width

    @cached_property
    def plain(self) -> Rows:
        return self.alike.rows[self.place * self.count : (self.place + 1) * self.count]

    def squares(self) -> Tensor:
        return self.alike.take(self.alike.norms, self.place, self.alike.squares)

    def weighted(self, weights: Tensor) -> Tensor:
        alike = self.alike
        if weights is not alike.weights:
            alike.weights, alike.sums = weights, {}
            return self.plain.weighted(weights)
        return alike.take(alike.sums, self.place, alike.weighted)

    def compact(self) -> Rows:
        return self

    def explicit(self) -> Rows:
        return self.plain

    def __getitem__(self, rows: slice | Tensor) -> Rows:
        return self.plain[rows]

    def tensors(self) -> list[Tensor]:
        return self.plain.tensors()

    def dense(self) -> Tensor:
        return self.plain.dense()

    def write(self, out: Tensor) -> None:
        self.plain.write(out)

    def dot(self, matrix: Tensor) -> Tensor:
        return self.plain.dot(matrix)

    def sketch(self, sketch: Sketch) -> Tensor:
        return self.plain.sketch(sketch)
