"""Many rows that are combinations of a few others. What is linear in a row is done on the few."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .combined import Bands, Sum, assemble
from .conv import Convolved
from .dense import Dense, Linear, Rows, indices, joined
from .outer import Lookup, Outer

CANCELLATION = 64.0
"""A squared norm this many times smaller than its terms' is computed again, from its own row."""


class Mixed(Rows):
    """`row_i = Σ_s mix[i, s] few_s`, where `few` are rows of one forward pass."""

    def __init__(self, few: Rows, mix: Tensor) -> None:
        self.few, self.mix = few, mix
        self.count, self.height, self.width = len(mix), few.height, few.width

    def __getitem__(self, rows: slice | Tensor) -> Mixed:
        return Mixed(self.few, self.mix[rows])

    def tensors(self) -> list[Tensor]:
        return [*self.few.tensors(), self.mix]

    @property
    def scratch(self) -> int:
        return self.few.scratch + self.few.nbytes // (4 * self.few.count)

    def compact(self) -> Rows:
        return self

    def formed(self) -> Rows:
        """These rows in the form of `few`, which share their layer's input: only gradients mix."""
        few = self.few
        if isinstance(few, Sum):
            return Sum([Mixed(term, self.mix).formed() for term in few.uses])
        if isinstance(few, Bands):
            return few.mapped(lambda band: Mixed(band, self.mix).formed(), self.count)
        if isinstance(few, Outer) and len(few.right) == 1:
            return Outer(self.of(few.left), few.right)
        if isinstance(few, Convolved) and len(few.input) == 1:
            return Convolved(self.of(few.grad), few.input, few.geometry)
        if isinstance(few, Lookup) and few.index.stride(0) == 0:
            return Lookup(few.index[:1].expand(self.count, -1), self.of(few.right), self.height)
        return Dense(self.of(few.dense()))

    def of(self, values: Tensor) -> Tensor:
        """Values that are linear in a row, from the same values of `few`."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        return torch.tensordot(self.mix.to(values.device, dtype), values.to(dtype), 1)

    def fewest(self) -> Rows:
        """At most as many rows as the few, with the same `Σ row rowᵀ`."""
        mix = self.mix if self.count <= self.few.count else torch.linalg.qr(self.mix, mode="r").R
        return Mixed(self.few, mix).formed()

    def dense(self) -> Tensor:
        return self.formed().dense()

    def linear(self, measure: Linear, start: int = 0) -> Tensor:
        return self.of(self.few.linear(measure, start))

    def weighted(self, weights: Tensor) -> Tensor:
        return self.few.weighted(weights.to(self.mix) @ self.mix)

    def terms(self) -> Tensor:
        return Mixed(self.few, self.mix.square()).of(self.few.terms_or_squares())

    def squares(self) -> Tensor:
        gram = self.few.inner(self.few)
        mix = self.mix.to(gram)
        squares = torch.linalg.vecdot(mix @ gram, mix)
        doubtful = (squares * CANCELLATION < mix.square() @ gram.diagonal()).nonzero().squeeze(1)
        if len(doubtful):
            squares[doubtful] = Rows.squares(self[doubtful])
        return squares

    def explicit_inner(self, other: Rows) -> Tensor:
        if not isinstance(other, Mixed):
            return super().explicit_inner(other)
        products = self.of(other.of(self.few.inner(other.few).T).T)
        if other is self:
            products.diagonal().copy_(self.squares())
        return products


# Rows that are each the sum of some samples' rows. A sum over samples is one more sum over tokens,
# so a group's factors are its samples', end to end.


class Bucket(NamedTuple):
    """Groups of one size, whose samples lie side by side."""

    samples: slice
    size: int
    groups: list[int]


class Grouping:
    """Samples lined up group by group, the small groups first, so that views join their factors."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.order = sorted(range(len(sizes)), key=sizes.__getitem__)
        """The groups, in the order of their samples."""
        self.buckets: list[Bucket] = []
        self.members: dict[int, range] = {}
        """For each group, its samples' places."""
        end = 0
        for size, alike in groupby(self.order, sizes.__getitem__):
            start, groups = end, list(alike)
            for group in groups:
                self.members[group], end = range(end, end + size), end + size
            self.buckets.append(Bucket(slice(start, end), size, groups))

    @cached_property
    def group_of(self) -> Tensor:
        """For each sample, its group."""
        return indices([g for g in self.order for _ in self.members[g]], self.device)

    @cached_property
    def places(self) -> Tensor:
        """For each group, its place in `order`."""
        return indices(self.order, self.device).argsort()

    def added(self, values: Tensor) -> Tensor:
        """`(samples, ...) -> (groups, ...)`."""
        out = values.new_zeros(len(self.sizes), *values.shape[1:])
        return out.index_add(0, self.group_of.to(values.device), values)

    def in_order(self, parts: list[Tensor]) -> Tensor:
        """The buckets' values for each group, as one tensor."""
        return joined(parts)[self.places.to(parts[0].device)]


def grouped(samples: Rows, grouping: Grouping) -> Rows:
    """The groups' rows, from their samples' in the order that `grouping` gives."""
    samples = samples.plain
    if len(grouping.buckets) == 1:
        return _summed(samples, grouping.buckets[0].size)
    if isinstance(samples, Dense):
        return Dense(grouping.added(samples.dense()))
    if isinstance(samples, Bands):
        return samples.mapped(lambda band: grouped(band, grouping), len(grouping.sizes))
    return Grouped(samples, grouping)


def _summed(rows: Rows, size: int) -> Rows:
    """The sum of each `size` rows in turn, in the form that they have."""

    def end_to_end(factor: Tensor) -> Tensor:
        factor = factor.expand(rows.count, *factor.shape[1:])
        return factor.unflatten(0, (rows.count // size, size)).flatten(1, 2)

    if size == 1:
        return rows
    if isinstance(rows, Outer):
        return Outer(end_to_end(rows.left), end_to_end(rows.right))
    if isinstance(rows, Lookup):
        return Lookup(end_to_end(rows.index), end_to_end(rows.right), rows.height)
    if isinstance(rows, Convolved):
        return Convolved(end_to_end(rows.grad), end_to_end(rows.input), rows.geometry)
    if isinstance(rows, Sum):
        return Sum([_summed(term, size) for term in rows.uses])
    if isinstance(rows, Bands):
        return rows.mapped(lambda band: _summed(band, size), rows.count // size)
    return Dense(rows.dense().unflatten(0, (rows.count // size, size)).sum(1))


def plus(a: Rows, b: Rows, like: Tensor) -> Rows:
    """The sum of two parts of one row, as factors for as long as those are much smaller."""
    if not a.nbytes or not b.nbytes:
        return a if a.nbytes else b
    if a.nbytes + b.nbytes >= 2 * a.size:
        return Dense(a.dense() + b.dense())
    return assemble([(a, None), (b, None)], like)


class Grouped(Rows):
    """The rows of groups of several sizes, held as their samples' rows."""

    def __init__(self, samples: Rows, grouping: Grouping) -> None:
        self.samples, self.grouping = samples, grouping
        self.count, self.height, self.width = len(grouping.sizes), samples.height, samples.width

    def buckets(self) -> Iterator[Rows]:
        """The groups of each size, in the form that their samples have."""
        return (_summed(self.samples[own], size) for own, size, _ in self.grouping.buckets)

    def __getitem__(self, rows: slice | Tensor) -> Rows:
        groups = range(self.count)[rows] if isinstance(rows, slice) else rows.tolist()
        members = [self.grouping.members[group] for group in groups]
        if len(members) == 1:
            return _summed(self.samples[members[0].start : members[0].stop], len(members[0]))
        part = Grouping(list(map(len, members)), self.grouping.device)
        places = [place for group in part.order for place in members[group]]
        return grouped(self.samples[indices(places, self.tensors()[-1].device)], part)

    def tensors(self) -> list[Tensor]:
        return self.samples.tensors()

    def dense(self) -> Tensor:
        return self.densified().values

    def write(self, out: Tensor) -> None:
        for (*_, groups), rows in zip(self.grouping.buckets, self.buckets(), strict=True):
            if groups[-1] - groups[0] + 1 == len(groups):
                rows.write(out[groups[0] : groups[-1] + 1])
                continue
            for span, part in rows.parts(rows.scratch):
                out[indices(groups[span], out.device)] = part.dense().to(out.dtype)

    def band(self, span: slice) -> Tensor:
        return self.grouping.in_order([rows.band(span) for rows in self.buckets()])

    def squares(self) -> Tensor:
        return self.grouping.in_order([rows.squares() for rows in self.buckets()])

    def linear(self, measure: Linear, start: int = 0) -> Tensor:
        return self.grouping.in_order([rows.linear(measure, start) for rows in self.buckets()])

    def weighted(self, weights: Tensor) -> Tensor:
        return self.samples.weighted(weights[self.grouping.group_of.to(weights.device)])

    def terms(self) -> Tensor:
        return self.grouping.added(self.samples.terms_or_squares())

    def explicit(self) -> Rows:
        return grouped(self.samples.explicit(), self.grouping)

    def explicit_inner(self, other: Rows) -> Tensor:
        if not isinstance(other, Grouped):
            return super().explicit_inner(other)
        pairs = self.grouping.added(self.samples.explicit_inner(other.samples))
        pairs = other.grouping.added(pairs.T).T
        if other is self:  # `squares` guards against samples that cancel
            torch.diagonal(pairs).copy_(self.squares())
        return pairs
