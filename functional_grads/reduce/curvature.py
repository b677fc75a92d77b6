"""The rows' second moment, as a Kronecker product for each leaf."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..rows import Layout, Leaf, Rows, needs_graph, side_moments
from .metric import Kronecker
from .reduction import Chunk, Reduction, require_count
from .totals import Total


@dataclass(frozen=True, repr=False)
class Curvature(Total):
    """`kronecker()`. Its values are every leaf's `Σ G Gᵀ`, then every leaf's `Σ Gᵀ G`."""

    max_side: int

    def __repr__(self) -> str:
        return f"kronecker(max_side={self.max_side})"

    def signature(self) -> Hashable:
        return self

    def _whole(self, leaf: Leaf) -> tuple[bool, bool]:
        return leaf.height <= self.max_side, leaf.width <= self.max_side

    def result_bytes(self, layout: Layout) -> int:
        return sum(
            side ** (1 + whole) * leaf.wide.itemsize
            for leaf in layout.leaves
            for side, whole in zip((leaf.height, leaf.width), self._whole(leaf), strict=True)
        )

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces[leaf] = side_moments(rows, self._whole(chunk.layout.leaves[leaf]))

    def close(self, chunk: Chunk) -> list[Tensor]:
        leaves = range(len(chunk.layout.leaves))
        return [chunk.pieces[leaf][side] for side in (0, 1) for leaf in leaves]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        pairs, leaves = [], len(layout.leaves)
        for left, right in zip(values[:leaves], values[leaves:], strict=True):
            trace = (left if left.dim() == 1 else left.diagonal()).sum()
            trace = torch.where(trace == 0, 1, trace)  # a leaf with no gradient has zero factors
            pairs.append((_divided(left, layout.count), _divided(right, trace)))
        return Kronecker(layout.tree(pairs))


def _divided(total: Tensor, by: Tensor | int) -> Tensor:
    return total / by if needs_graph(total) else total.div_(by)


def kronecker(max_side: int = 4096) -> Reduction:
    """The rows' second moment (a Fisher matrix) as `left ⊗ right` for each leaf. With each row's
    leaf as a matrix `G` of shape `(shape[0], rest)`:

        left = mean(G @ G.T for G in rows)
        right = mean(G.T @ G for G in rows) / left.trace()

    The result is an `fg.Kronecker`. It needs no knowledge of layers, so it holds for any model.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> x = torch.randn(9, 3)
        >>> curvature = fg.per_sample_grad(f, reduce=fg.reduce.kronecker())(params, x)
        >>> [tuple(factor.shape) for factor in curvature.factors["weight"]]
        [(1, 1), (3, 3)]

    Args:
        max_side: A side that is longer keeps only its diagonal, as a vector.
    """
    return Curvature(require_count(max_side, "max_side", "kronecker", 0))
