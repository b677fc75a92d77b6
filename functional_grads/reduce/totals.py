"""Sums over all the rows: of the rows, of their squares, and of their outer products."""

from __future__ import annotations

import builtins
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import trees
from ..rows import Layout, Leaf, Rows, moved, needs_graph, side_moments, spans
from ..rows.dense import joined, product, total, workspace
from .metric import Kronecker
from .reduction import Chunk, Reduction, require_count


class Total(Reduction):
    """The base of the reductions whose chunks' values add up."""

    kind = "total"
    sums: ClassVar[int] = 1
    """How many row-sized sums it keeps."""

    def result_bytes(self, layout: Layout) -> int:
        sizes = (leaf.height * leaf.width * leaf.wide.itemsize for leaf in layout.leaves)
        return self.sums * builtins.sum(sizes)

    def shares(self, chunk: Chunk, leaf: int, rows: Rows) -> Iterator[tuple[int, Any]]:
        """`step`, for a caller that takes each leaf's share away as soon as there is one."""
        self.step(chunk, leaf, rows)
        yield leaf, chunk.pieces.pop(leaf)

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[leaf] for leaf in range(len(chunk.layout.leaves))]

    def merge(self, a: list[Tensor], rows_a: int, b: list[Tensor], rows_b: int) -> list[Tensor]:
        pairs = zip(a, b, strict=True)
        return [x + y if needs_graph(x) or needs_graph(y) else x.add_(y) for x, y in pairs]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return layout.tree([leaf.restore(v) for leaf, v in zip(layout.leaves, values, strict=True)])


def _ones(chunk: Chunk, leaf: int) -> Tensor:
    spec = chunk.layout.leaves[leaf]
    return torch.ones(chunk.count, dtype=spec.wide, device=spec.device)


@dataclass(frozen=True, repr=False, eq=False)
class Weighted(Total):
    """The base of the sums that take a weight for each row."""

    name: ClassVar[str]
    weights: Any
    flat: Tensor | None = None
    """Once bound: a weight for each of the call's rows."""

    def __repr__(self) -> str:
        return f"{self.name}({'' if self.weights is None else 'weights=...'})"

    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.weights)

    def bind(self, layout: Layout) -> Reduction:
        if self.weights is None:
            return self
        flat = self._all_weights(layout)
        if layout.offset is not None:
            flat = flat[layout.offset : layout.offset + layout.count]
        if len(flat) != layout.count:
            raise self._mismatch(layout)
        return replace(self, flat=flat)

    def require_length(self, layout: Layout, rows: int) -> None:
        """After the last batch: every weight must have had its row."""
        if self.weights is not None and len(self._all_weights(layout)) != rows:
            raise self._mismatch(layout.flat(rows))

    def _all_weights(self, layout: Layout) -> Tensor:
        if not self.tensors() and not isinstance(self.weights, Mapping):
            numbers = torch.as_tensor(self.weights, dtype=layout.wide, device="cpu")
            return moved(numbers, layout.device).flatten()
        if isinstance(self.weights, Tensor):
            parts = [self.weights]
            alone = layout.offset is None
            if alone and self.weights.dim() != 1 and [self.weights.shape] != list(layout.shapes):
                raise self._mismatch(layout)
        else:
            outputs = layout.by_output([torch.empty(s, device="meta") for s in layout.shapes])
            given = trees.mirror(self.weights, outputs, "weights")
            places = zip(given, trees.flatten(outputs)[0], strict=True)
            parts = [part for part, output in places if output is not None]
            if not all(isinstance(part, Tensor) for part in parts):
                raise ValueError(
                    f"{self.name}: `weights` is a {type(self.weights).__name__} that does not hold "
                    "one tensor for each output of `fn`. Pass a tensor with one weight for each "
                    "row; to weigh the leaves, scale the result."
                )
        return torch.cat([moved(part.flatten(), layout.device, layout.wide) for part in parts])

    def _mismatch(self, layout: Layout) -> ValueError:
        arrived = [tuple(t.shape) for t in self.tensors()] or f"{len(self.weights)} numbers"
        return ValueError(
            f"{self.name}: `weights` has {arrived}, but the rows have the shape "
            f"{[tuple(shape) for shape in layout.shapes]}. Pass one weight for each row."
        )

    def weights_of(self, chunk: Chunk) -> Tensor | None:
        """The weights of a chunk's rows, or None if all are 1."""
        if self.flat is None or not len(self.flat):
            return None
        index = chunk.index
        return self.flat[index if isinstance(index, slice) else moved(index, self.flat.device)]


class Sum(Weighted):
    name = "sum"

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        weights = self.weights_of(chunk)
        chunk.pieces[leaf] = rows.weighted(_ones(chunk, leaf) if weights is None else weights)


class OuterSum(Weighted):
    """`outer_sum()`. It holds a chunk's rows as they come, and makes a few flat ones at a time."""

    name, holds = "outer_sum", True

    def result_bytes(self, layout: Layout) -> int:
        side = builtins.sum(leaf.height * leaf.width for leaf in layout.leaves)
        return side**2 * layout.wide.itemsize

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces[leaf] = rows.compact()

    def close(self, chunk: Chunk) -> list[Tensor]:
        layout, weights = chunk.layout, self.weights_of(chunk)
        leaves = [chunk.pieces.pop(leaf) for leaf in range(len(layout.leaves))]

        def of(span: slice) -> Tensor:
            flat = joined([rows[span].dense().flatten(1).to(layout.device) for rows in leaves], 1)
            flat = flat.to(layout.wide)
            return product(flat.T if weights is None else flat.T * weights[span], flat)

        # Each part adds to the whole result, so it may be about as large as that.
        each = builtins.sum(rows.scratch + 2 * rows.size for rows in leaves)
        side = builtins.sum(rows.size for rows in leaves)
        return [total(map(of, spans(chunk.count, min(each, workspace.get() // max(side, 1)))))]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return values[0]


class Moments(NamedTuple):
    """Statistics of the rows, element by element. Each is a tree shaped like one row."""

    mean: Any
    second: Any
    variance: Any


class MomentsOf(Total):
    """`moments()`. Its values are every leaf's `Σ row`, then `Σ row²`, then `Σ (row - mean)²`."""

    sums = 3

    def __repr__(self) -> str:
        return "moments()"

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        rows = rows.compact()
        summed = rows.weighted(_ones(chunk, leaf))
        mean = summed / chunk.count
        spread = rows.spread(mean)
        chunk.pieces[leaf] = summed, torch.addcmul(spread, summed, mean), spread.detach()

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [value for kind in zip(*super().close(chunk), strict=True) for value in kind]

    def additive(self, values: list[Tensor]) -> int:
        return len(values) // 3 * 2

    def merge(self, a: list[Tensor], rows_a: int, b: list[Tensor], rows_b: int) -> list[Tensor]:
        if not rows_a or not rows_b:
            return a if rows_a else b
        b, spreads = list(b), self.additive(a)
        for leaf in range(len(a) // 3):  # Chan's rule, which subtracts means and never squares
            gap = (a[leaf] / rows_a - b[leaf] / rows_b).detach()
            share = rows_a * rows_b / (rows_a + rows_b)
            b[spreads + leaf] = torch.addcmul(b[spreads + leaf], gap, gap, value=share)
        return super().merge(a, rows_a, b, rows_b)

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        leaves, means, seconds, variances = len(layout.leaves), [], [], []
        for number, leaf in enumerate(layout.leaves):
            mean, second, variance = (
                value / layout.count if needs_graph(value) else value.div_(layout.count)
                for value in values[number::leaves]
            )
            if needs_graph(second):  # the stable value, with the plain formula's derivatives
                plain = second - mean.square()
                variance = variance + (plain - plain.detach())
            means.append(leaf.restore(mean))
            seconds.append(_magnitude(leaf.restore(second)))
            variances.append(_magnitude(leaf.restore(variance)))
        return Moments(*map(layout.tree, (means, seconds, variances)))


def _magnitude(squares: Tensor) -> Tensor:
    return squares.real + squares.imag if squares.is_complex() else squares


def sum(weights: Any = None) -> Reduction:
    """`sum(weight * row for weight, row in zip(weights, rows))`, at the cost of one backward pass.

    The result is a tree shaped like one row.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> total = fg.reduce.sum(torch.tensor([1.0, 10.0]))
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=total)(x)
        tensor([ 3., 14.])

    Args:
        weights: One for each row, of shape `R` or `(N,)`; or a tree of them that mirrors the
            outputs. None weighs every row by 1.
    """
    return Sum(weights)


def outer_sum(weights: Any = None) -> Reduction:
    """`sum(weight * torch.outer(row, row) for weight, row in zip(weights, flat_rows))`.

    The result is `(n_params, n_params)`, in the order of `flat()`: `JᵀJ` for a Jacobian, or `N`
    times the Fisher matrix for gradients of losses. The rows are never held all at once.

    Examples:
        >>> import torch, functional_grads as fg
        >>> t = torch.tensor([0.0, 1.0, 2.0])
        >>> normal = fg.pixel_jacobian(lambda p: p[0] + p[1] * t, reduce=fg.reduce.outer_sum())
        >>> normal(torch.zeros(2))
        tensor([[3., 3.],
                [3., 5.]])

    Args:
        weights: One for each row, as in `sum`.
    """
    return OuterSum(weights)


def moments() -> Reduction:
    """The rows' `.mean`, their mean square `.second` (the Fisher diagonal), and `.variance`.

    Each is a tree shaped like one row. The variance divides by `N`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [1.0, 4.0]])
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=fg.reduce.moments())(x)
        Moments(mean=tensor([2., 4.]), second=tensor([ 5., 16.]), variance=tensor([1., 0.]))
    """
    return MomentsOf()


# The rows' second moment, as a Kronecker product for each leaf.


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
        return builtins.sum(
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
