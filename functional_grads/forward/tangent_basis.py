"""What each reduction needs of the Jacobian's columns: `J V`, or the sums of its rows' squares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..reduce.estimate import GramEstimate, NormEstimate
from ..reduce.measures import Dot, Norm, Project
from ..reduce.metric import Measured
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Reduction
from ..reduce.whole import Flat, Whole
from ..rows import Layout, Leaf, Partition, root
from .adjoints import Tangent
from .probes import Signs, as_tangents, basis, size_of
from .squares import BlockProducts, Squares


class TangentBasis(NamedTuple):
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


ESTIMATES = (NormEstimate, GramEstimate)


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
