"""A number for each row: its norm, or its inner product with a tree."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from .. import torch_private, trees
from ..rows import Layout, Rows, dots, needs_graph, root
from .metric import Measured
from .reduction import Chunk, Reduction

_last_batch: WeakKeyDictionary[Dot, tuple[Any, list[Tensor]]] = WeakKeyDictionary()


@dataclass(frozen=True, repr=False, eq=False)
class Norm(Measured):
    per_leaf: bool

    def __repr__(self) -> str:
        return self.spelled("norm", "per_leaf=True" * self.per_leaf)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        if self.per_leaf:
            chunk.pieces[leaf] = self.squares(leaf, rows)
        else:
            chunk.accumulate(0, self.squares(leaf, rows))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [root(chunk.pieces[key]) for key in range(len(chunk.pieces))]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return layout.per_row(values, layout.tree if self.per_leaf else lambda parts: parts[0])


@dataclass(frozen=True, repr=False, eq=False)
class Dot(Measured):
    tree: Any
    stacked: bool = False
    matrices: tuple[Tensor, ...] = ()
    """Once bound: each leaf of the metric times the tree, as `(queries, height, width)`."""

    def __repr__(self) -> str:
        return self.spelled("dot", "...", "stacked=True" * self.stacked)

    @cached_property
    def queries(self) -> int:
        lengths = (len(leaf) for leaf in trees.tensors(self.tree) if leaf.dim())
        return next(lengths, 0) if self.stacked else 1

    def signature(self) -> Hashable:
        return Dot, self.queries

    def bind(self, layout: Layout) -> Dot:
        given = layout.like_a_row(self.tree, "tree", (self.queries,) if self.stacked else ())
        matrices = [
            leaf.matrices((value if self.stacked else value[None]).to(leaf.device))
            for leaf, value in zip(layout.leaves, given, strict=True)
        ]
        if self.metric is not None:
            matrices = self._through_metric(layout, matrices)
        return replace(self, matrices=tuple(matrices))

    def _through_metric(self, layout: Layout, matrices: list[Tensor]) -> list[Tensor]:
        """It can cost more than a batch's rows, so later batches take the first one's."""
        tensors = self.tensors()
        versions = [torch_private.version_of(t) for t in tensors if not t.is_inference()]
        key = trees.paths(layout.template), [(m.shape, m.device) for m in matrices], versions
        if layout.offset and self in _last_batch and _last_batch[self][0] == key:
            return _last_batch[self][1]
        _last_batch.pop(self, None)
        parts = zip(super().bind(layout).metrics, matrices, layout.leaves, strict=True)
        matrices = [metric.times(own.to(leaf.wide)) for metric, own, leaf in parts]
        if layout.offset is not None and not any(map(needs_graph, tensors)):
            _last_batch[self] = key, matrices
        return matrices

    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.tree) + super().tensors()

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * self.queries * layout.wide.itemsize if self.stacked else 0

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        matrices = self.matrices[leaf]
        chunk.accumulate(0, dots(rows, matrices) if self.stacked else rows.dot(matrices[0]))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0]]


def norm(per_leaf: bool = False, *, metric: Any = None) -> Reduction:
    """Each row's Euclidean norm: `sum(leaf.square().sum() for leaf in row).sqrt()`.

    The result has the shape `R`. With `per_leaf` it is a tree of such tensors, one for each leaf.
    With a metric it is `sqrt(row @ M @ row)`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=fg.reduce.norm())(x)
        tensor([5., 1.])

    Args:
        per_leaf: Whether to keep the leaves apart.
        metric: `M`: a tree of non-negative numbers or tensors for a diagonal, or an `fg.Kronecker`.
    """
    if not isinstance(per_leaf, bool):
        raise TypeError(
            f"norm: `per_leaf` is {per_leaf!r}. Pass True or False; a metric goes in `metric=`."
        )
    return Norm(per_leaf, metric=metric)


def dot(tree: Any, *, stacked: bool = False, metric: Any = None) -> Reduction:
    """Each row's inner product with a tree: `sum((row[k] * tree[k]).sum() for k in row)`.

    The result has the shape `R`, or `(*R, Q)` for `Q` stacked trees. With a metric it is
    `row @ M @ tree`. Complex leaves count as pairs of real numbers.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> along = fg.reduce.dot(torch.tensor([1.0, 2.0]))
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=along)(x)
        tensor([11.,  2.])

    Args:
        tree: A tree with a row's structure and shapes, such as `params`.
        stacked: Whether each leaf is `(Q, *shape)`, as the rows of `per_sample_grad` are.
        metric: `M`: a tree of non-negative numbers or tensors for a diagonal, or an `fg.Kronecker`.
    """
    if not isinstance(stacked, bool):
        raise TypeError(f"dot: `stacked` is {stacked!r}. Pass True or False.")
    return Dot(tree, stacked, metric=metric)
