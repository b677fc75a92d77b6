"""A number for each row: its norm, or its inner product with a tree."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..rows import Layout, Rows, is_traced
from .base import Chunk, Reduction


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as `torch.norm`'s is."""
    if not is_traced(squares):
        return squares.sqrt()
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())


@dataclass(frozen=True, repr=False)
class Norm(Reduction):
    per_leaf: bool

    def __repr__(self) -> str:
        return "norm(per_leaf=True)" if self.per_leaf else "norm()"

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        if self.per_leaf:
            chunk.pieces[leaf] = rows.squares()
        else:
            chunk.accumulate(0, rows.squares())

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [root(chunk.pieces[key]) for key in range(len(chunk.pieces))]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return layout.per_row(values, layout.tree if self.per_leaf else lambda parts: parts[0])


@dataclass(frozen=True, repr=False, eq=False)
class Dot(Reduction):
    tree: Any
    matrices: tuple[Tensor, ...] = ()
    """Once bound: each leaf of the tree as a `(height, width)` matrix."""

    def __repr__(self) -> str:
        return "dot(...)"

    def bind(self, layout: Layout) -> Reduction:
        pairs = zip(layout.leaves, layout.like_a_row(self.tree, "tree"), strict=True)
        matrices = [leaf.matrices(value.to(leaf.device)[None])[0] for leaf, value in pairs]
        return replace(self, matrices=tuple(matrices))

    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.tree)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.accumulate(0, rows.dot(self.matrices[leaf]))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0]]


def norm(per_leaf: bool = False) -> Reduction:
    """Each row's Euclidean norm: `sum(leaf.square().sum() for leaf in row).sqrt()`.

    The result has the shape `R`. With `per_leaf` it is a tree of such tensors, one for each leaf.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=fg.reduce.norm())(x)
        tensor([5., 1.])

    Args:
        per_leaf: Whether to keep the leaves apart.
    """
    if not isinstance(per_leaf, bool):
        raise TypeError(
            f"norm: `per_leaf` is {per_leaf!r}. Pass True or False; the norm is always Euclidean."
        )
    return Norm(per_leaf)


def dot(tree: Any) -> Reduction:
    """Each row's inner product with a tree: `sum((row[k] * tree[k]).sum() for k in row)`.

    The result has the shape `R`. Complex leaves count as pairs of real numbers.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> along = fg.reduce.dot(torch.tensor([1.0, 2.0]))
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=along)(x)
        tensor([11.,  2.])

    Args:
        tree: A tree with a row's structure and shapes, such as `params`.
    """
    return Dot(tree)
