"""A few numbers for each row: its norm, its inner products with trees, a random projection."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from .. import torch_private, trees
from ..errors import warn
from ..parameter_names import out_of_order
from ..rows import Layout, Rows, Sketch, moved, needs_graph, root
from .metric import Measured
from .reduction import Chunk, Reduction, require_count

_last_batch: WeakKeyDictionary[Dot, tuple[Any, int, list[Tensor]]] = WeakKeyDictionary()
"""For `M @ tree`: what it was made from, the offset of the last batch that took it, and itself."""
_sketch = lru_cache(maxsize=1024)(Sketch.draw)
_warned: WeakSet[Project] = WeakSet()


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
        return list(map(root, super().close(chunk)))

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

    @property
    def queries(self) -> int:
        if not self.stacked:
            return 1
        return next((len(leaf) for leaf in trees.tensors(self.tree) if leaf.dim()), 0)

    def signature(self) -> Hashable:
        return Dot, self.queries

    def bind(self, layout: Layout) -> Dot:
        given = layout.like_a_row(self.tree, "tree", (self.queries,) if self.stacked else ())
        matrices = [
            leaf.matrices(moved(value if self.stacked else value[None], leaf.device))
            for leaf, value in zip(layout.leaves, given, strict=True)
        ]
        if self.metric is not None:
            matrices = self._through_metric(layout, matrices)
        return replace(self, matrices=tuple(matrices))

    def _through_metric(self, layout: Layout, matrices: list[Tensor]) -> list[Tensor]:
        """`M @ tree`. It can cost more than a batch's rows, so one data set's batches share it."""
        tensors, offset = self.tensors(), layout.offset
        versions = [(id(t), t.is_inference() or torch_private.version_of(t)) for t in tensors]
        key = trees.paths(layout.template), [(m.shape, m.device) for m in matrices], versions
        last_key, last_offset, found = _last_batch.pop(self, (None, 0, []))
        if not offset or offset < last_offset or key != last_key:  # a new pass over the data
            found.clear()
            parts = zip(super().bind(layout).metrics, matrices, layout.leaves, strict=True)
            found = [metric.times(own.to(leaf.wide)) for metric, own, leaf in parts]
        if offset is not None and not any(map(needs_graph, tensors)):
            _last_batch[self] = key, offset, found
        return found

    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.tree) + super().tensors()

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * self.queries * layout.wide.itemsize if self.stacked else 0

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        matrices = self.matrices[leaf]
        chunk.accumulate(0, rows.linear(lambda band, span: band.dots(matrices[:, span])))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0] if self.stacked else chunk.pieces[0].squeeze(1)]


@dataclass(frozen=True, repr=False, eq=False)
class Project(Measured):
    dim: int
    seed: int

    def __repr__(self) -> str:
        return self.spelled("project", str(self.dim), f"seed={self.seed}")

    def bind(self, layout: Layout) -> Project:
        if self not in _warned and (name := out_of_order(layout.template)) is not None:
            _warned.add(self)
            warn(
                f"project: {name!r} comes in another order than in the model, so this projection "
                "cannot be compared with one of make_pure's own `params`. To restore the order, "
                "pass {name: params[name] for name in original}."
            )
        return super().bind(layout)

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * self.dim * layout.wide.itemsize

    def sketch(self, layout: Layout, leaf: int) -> Sketch:
        spec = layout.leaves[leaf]
        return _sketch(spec.height, spec.width, self.dim, f"{self.seed} {leaf}", spec.device)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        sketch = self.sketch(chunk.layout, leaf)
        chunk.accumulate(0, self.measured(leaf, rows, sketch, symmetric=True))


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


def project(dim: int, seed: int = 0, *, metric: Any = None) -> Reduction:
    """A random projection of each row, `row @ P`, that keeps inner products in expectation.

    The result is `(*R, dim)`. `P` is a TensorSketch, which is never built. It depends only on
    `dim`, `seed` and the leaves' order and shapes, so projections from different calls, chunk
    sizes, routes and devices can be compared. A cosine is off by about `dim ** -0.5`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(300, 1))
        >>> fg.per_sample_grad(f, reduce=fg.reduce.project(16))(params, torch.randn(5, 300)).shape
        torch.Size([5, 16])

    Args:
        dim: The length of a projected row. Powers of two are fastest.
        seed: Which projection.
        metric: `M`, as in `norm`. It projects `M^½ @ row`, so products estimate `r_i @ M @ r_j`.
    """
    dim, seed = require_count(dim, "dim", "project"), require_count(seed, "seed", "project", 0)
    return Project(dim, seed, metric=metric)
