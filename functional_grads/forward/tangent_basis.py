"""What each reduction needs of the Jacobian's columns: `J V`, or the sums of its rows' squares."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..reduce.estimate import GramEstimate, NormEstimate
from ..reduce.measures import Dot, Norm, Project
from ..reduce.metric import Measured
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Index, Reduction
from ..reduce.whole import Flat, Whole
from ..rows import Layout, Leaf, Metric, Partition, root, spans
from .adjoints import Tangent

ESTIMATES = (NormEstimate, GramEstimate)


class TangentBasis(NamedTuple):
    """The tangents `V` that one of a reduction's values needs, and how `J V` becomes it."""

    columns: int
    tangents: Callable[[slice], list[Tangent]]
    """Some columns of `V`."""
    dtype: torch.dtype
    finish: Callable[[Tensor], Tensor]
    """From `(rows, columns)`, or from `(rows,)` if it is `squared`, to one of the values."""
    squared: bool = False
    blocks: Partition | None = None
    """Where the squares are those of blocks of rows, `(blocks, K, K)`."""

    def squares(self, rows: list[tuple[slice, slice]]) -> Squares:
        return Squares(rows) if self.blocks is None else BlockProducts(rows, self.blocks)


def probes_of(reduction: Reduction, leaves: Sequence[Leaf]) -> int:
    """How many random columns it takes; none, if all the columns are no more."""
    probes = reduction.probes if isinstance(reduction, ESTIMATES) else 0
    return probes if probes < size_of(leaves) else 0


def columns_needed(reductions: Sequence[Reduction], leaves: Sequence[Leaf]) -> tuple[int, bool]:
    """How many columns the reductions take, and whether that is by their own bases.

    Otherwise it is all of them, to make rows.
    """
    everything, total = size_of(leaves), 0
    for reduction in reductions:
        if isinstance(reduction, Dot):
            total += reduction.queries
        elif isinstance(reduction, Project):
            total += reduction.dim
        elif probes := probes_of(reduction, leaves):
            total += probes
        elif isinstance(reduction, Flat) and any(leaf.dtype.is_complex for leaf in leaves):
            return everything, False
        elif isinstance(reduction, (Whole, Norm, NormEstimate)) or in_blocks(reduction):
            total += everything
        else:
            return everything, False
    return min(total, everything), 0 < total <= everything


def bases_of(reduction: Reduction, layout: Layout) -> list[TangentBasis]:
    """One for each of a bound reduction's values; for an estimate, of its plain form's value."""
    leaves, wide = layout.leaves, layout.wide
    metrics = reduction.metrics if isinstance(reduction, Measured) else ()
    like, every = torch.empty((), dtype=wide, device=layout.device), range(len(leaves))

    def of_basis(which: Sequence[int], dtype: torch.dtype, finish: Callable) -> TangentBasis:
        size = size_of([leaves[leaf] for leaf in which])

        def tangents(span: slice) -> list[Tangent]:
            return as_tangents(basis(span, size, like), leaves, which, metrics)

        return TangentBasis(size, tangents, dtype, finish, finish is root)

    def from_matrices(matrices: Sequence[Tensor]) -> list[Tangent]:
        pairs = zip(leaves, matrices, strict=True)
        return [leaf.restore(matrix.to(leaf.dtype.to_real())) for leaf, matrix in pairs]

    if isinstance(reduction, Dot):
        matrices, stacked = reduction.matrices, reduction.stacked

        def queries(span: slice) -> list[Tangent]:
            return from_matrices([own[span] for own in matrices])

        return [
            TangentBasis(reduction.queries, queries, wide, lambda m: m if stacked else m.squeeze(1))
        ]
    if isinstance(reduction, Project):
        sketches = [reduction.sketch(layout, leaf) for leaf in every]

        def buckets(span: slice) -> list[Tangent]:
            columns = [sketch.columns(span, wide) for sketch in sketches]
            rooted = [metric.times(own, 0.5) for metric, own in zip(metrics, columns, strict=False)]
            return from_matrices(rooted or columns)

        return [TangentBasis(reduction.dim, buckets, wide, lambda matrix: matrix)]
    blocks = reduction.blocks if isinstance(reduction, Gram) else None
    finish = root if blocks is None else lambda products: products
    if isinstance(reduction, ESTIMATES) and probes_of(reduction, leaves):
        signs, scale = Signs(reduction.seed, like), reduction.probes**-0.5

        def probes(span: slice) -> list[Tangent]:
            return as_tangents(
                signs("plain", span, size_of(leaves)) * scale, leaves, every, metrics
            )

        return [TangentBasis(reduction.probes, probes, wide, finish, True, blocks)]
    if blocks is not None:
        return [of_basis(every, wide, finish)._replace(squared=True, blocks=blocks)]
    if isinstance(reduction, (Norm, NormEstimate)):
        apart = isinstance(reduction, Norm) and reduction.per_leaf
        groups = [[leaf] for leaf in every] if apart else [list(every)]
        return [of_basis(group, wide, root) for group in groups]
    if isinstance(reduction, Flat):
        (empty,) = reduction.allocate(layout, 0) or []
        return [of_basis(every, empty.dtype, lambda matrix: matrix)]
    return [
        of_basis([number], leaf.dtype.to_real(), partial(_shaped, leaf))
        for number, leaf in enumerate(leaves)
    ]


def _shaped(leaf: Leaf, matrix: Tensor) -> Tensor:
    return leaf.restore(matrix.reshape(len(matrix), leaf.height, leaf.width)).to(leaf.device)


def size_of(leaves: Sequence[Leaf]) -> int:
    """How many real numbers they hold."""
    return sum(leaf.height * leaf.width for leaf in leaves)


def as_tangents(
    flat: Tensor, leaves: Sequence[Leaf], which: Sequence[int], metrics: Sequence[Metric] = ()
) -> list[Tangent]:
    """Real `(k, size)` vectors, dealt out to some of the leaves, from a metric's coordinates."""
    tangents: list[Tangent] = [None] * len(leaves)
    parts = flat.split([size_of([leaves[place]]) for place in which], 1)
    for place, part in zip(which, parts, strict=True):
        leaf = leaves[place]
        part = part.to(leaf.device).view(len(flat), leaf.height, leaf.width)
        part = metrics[place].colour(part) if metrics else part
        tangents[place] = leaf.restore(part.to(leaf.dtype.to_real()))
    return tangents


class Signs:
    """Vectors of ±1. Each has its own seed, so that all chunk sizes and devices agree."""

    def __init__(self, seed: int, like: Tensor) -> None:
        self.seed, self.device = seed, like.device
        bits = torch.arange(256, device=like.device)[:, None] >> torch.arange(8, device=like.device)
        self._of_byte = (1 - 2 * (bits & 1)).to(like.dtype)

    def __call__(self, name: str, span: slice, size: int) -> Tensor:
        """`(len(span), size)`: some vectors of the sequence `name`."""
        shape = span.stop - span.start, size // 64 + 1
        with torch_private.outside_transforms():
            words = torch.empty(shape, dtype=torch.long, device="cpu")
            for row, number in zip(words, range(span.start, span.stop), strict=True):
                seed = random.Random(f"{self.seed} {name} {number}").getrandbits(63)
                row.random_(-(2**63), None, generator=torch.Generator("cpu").manual_seed(seed))
            octets = words.view(torch.uint8).to(self.device).flatten().int()
        return self._of_byte.index_select(0, octets).view(len(words), -1)[:, :size]


def basis(span: slice, size: int, like: Tensor) -> Tensor:
    """`eye(size)[span]`."""
    rows = like.new_zeros(span.stop - span.start, size)
    rows.diagonal(span.start).fill_(1)
    return rows


class Squares:
    """Sums each row's squares over columns, for one evaluation.

    `rows` pairs spans of the call's rows with the evaluation's own.
    """

    least = 1
    """How many columns are worth adding at once."""

    def __init__(self, rows: list[tuple[slice, slice]]) -> None:
        self.shape: tuple[int, ...] = (sum(own.stop - own.start for _, own in rows),)
        self.place: Index = rows[0][0] if len(rows) == 1 else _index(_numbers(rows))
        """Where its sums belong among the call's."""

    def of(self, columns: Tensor) -> Tensor:
        """The sums over `(k, rows)` columns."""
        return columns.square().sum(0)

    def add(self, total: Tensor, columns: Tensor) -> None:
        total += self.of(columns)

    def put(self, out: Tensor, sums: Tensor) -> Tensor:
        """A new `out` with the sums in their place: a transform's tensors cannot be written in."""
        if isinstance(self.place, slice):
            return torch.cat([out[: self.place.start], sums, out[self.place.stop :]])
        return out.index_put((self.place.to(out.device),), sums)

    @contextmanager
    def within(self, out: Tensor) -> Iterator[Tensor]:
        """The sums' part of `out`, to write in."""
        yield (own := out[self.place])
        if isinstance(self.place, Tensor):
            out[self.place] = own

    def spread(self, mean: Tensor, probes: int) -> Tensor:
        """The standard error of a mean over that many probes."""
        # A Gaussian's variance bounds that of signs; few probes also misjudge their own error.
        return self._deviation(mean) * (probes**-0.5 * (1 + 4 / probes))

    def _deviation(self, mean: Tensor) -> Tensor:
        return mean * 2**0.5


class BlockProducts(Squares):
    """Sums the products within each block of rows over columns."""

    def __init__(self, rows: list[tuple[slice, slice]], partition: Partition) -> None:
        blocks, self.members = partition.among(rows)
        self.shape, self.place = (*self.members.shape, partition.size), _index(blocks)
        self.least = min(32, 2 * partition.size)

    def of(self, columns: Tensor) -> Tensor:
        rows = columns.T[self.members]
        return rows @ rows.mT

    def add(self, total: Tensor, columns: Tensor) -> None:
        for span in spans(len(total), 8 * total.shape[1] * max(len(columns), total.shape[1])):
            members = self.members[span].to(columns.device)
            rows = (
                columns.index_select(1, members.flatten()).T.contiguous().view(*members.shape, -1)
            )
            total[span].baddbmm_(rows, rows.mT)

    def _deviation(self, mean: Tensor) -> Tensor:
        # Var(x y) = C_xx C_yy + C_xy²
        norms = mean.diagonal(dim1=1, dim2=2).sqrt()
        return torch.hypot(norms.unsqueeze(2) * norms.unsqueeze(1), mean)


def _numbers(rows: list[tuple[slice, slice]]) -> Tensor:
    return torch.cat([torch.arange(own.start, own.stop, device="cpu") for own, _ in rows])


def _index(numbers: Tensor) -> Index:
    """Rising numbers, as a slice if they have no gaps."""
    first, last = (int(numbers[0]), int(numbers[-1])) if len(numbers) else (0, -1)
    return slice(first, last + 1) if last - first + 1 == len(numbers) else numbers
