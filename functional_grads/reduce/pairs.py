"""Inner products between rows. `gram_run.py` holds the rows that they need."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..rows import Layout, Partition, Rows
from .metric import Measured
from .reduction import Chunk, Reduction


@dataclass(frozen=True, repr=False, eq=False)
class Gram(Measured):
    """Each row is a *member* of one *group*, and only rows of one group are multiplied.

    With `block`, the groups are the blocks, and the value is `(blocks, K, K)`. With `trace`, the
    rows that agree along that axis are a group, and the value is the sum of the groups' matrices.
    """

    paired = True
    block: int | None = None
    trace: int | None = None
    blocks: Partition | None = None
    traces: Partition | None = None
    """Once bound: the rows along each of the two axes."""

    def __repr__(self) -> str:
        axes = {"block": self.block, "trace": self.trace}
        return self.spelled("gram", *(f"{k}={v}" for k, v in axes.items() if v is not None))

    @property
    def kind(self) -> Any:  # type: ignore[override]
        return "total" if self.trace == 0 else "rows" if self.block else "pairs"

    @property
    def holds(self) -> bool:  # type: ignore[override]
        return not self.block

    def signature(self) -> Hashable:
        return super().signature(), self.block, self.trace

    def bind(self, layout: Layout) -> Gram:
        owner = repr(self).partition("(")[0]
        blocks, traces = (
            None if axis is None else Partition(layout, axis, f"{owner}: `{name}`")
            for name, axis in (("block", self.block), ("trace", self.trace))
        )
        if traces and (len(layout.shapes) > 1 or (blocks and blocks.axes == traces.axes)):
            raise ValueError(
                f"{self}: `trace` takes an axis of one output, and not the axis of `block`. Choose "
                "one output with `pixels=`, or another axis."
            )
        for axis, own in ((self.block, blocks), (self.trace, traces)):
            if own and axis and 0 in own.axes and layout.offset is not None:
                raise ValueError(f"{self}: {axis} is the axis of the batches. Pass it as 0.")
        return replace(super().bind(layout), blocks=blocks, traces=traces)

    def extent(self, layout: Layout) -> tuple[int, int]:
        """How many matrices the value has, and the members that each has from these rows."""
        if self.blocks:
            return self.blocks.count, self.blocks.size
        return 1, (self.traces or layout).count

    def locate(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Some rows' groups, and their places in those."""
        if self.blocks:
            return self.blocks.locate(rows)
        if self.traces:
            return self.traces.locate(rows)[::-1]
        rows = (
            torch.arange(rows.start, rows.stop, device="cpu") if isinstance(rows, slice) else rows
        )
        return torch.zeros_like(rows), rows

    def result_bytes(self, layout: Layout) -> int:
        matrices, members = self.extent(layout)
        return matrices * members**2 * layout.wide.itemsize

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        rows = self.whitened(leaf, rows)
        chunk.accumulate(0, rows.inner(rows))

    def grouped(self, flat: Tensor) -> Tensor:
        """All of a call's `(N, size)` rows as `(groups, members, size)`."""
        if self.blocks:
            return flat[self.blocks.numbers]
        return flat[self.traces.numbers.T] if self.traces else flat[None]

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        """The value, from `grouped` rows."""
        return left @ right.mT if self.blocks else torch.einsum("gip,gjp->ij", left, right)

    def flat(self) -> Whitened:
        """The bound reduction that gives the rows for `grouped`."""
        return Whitened(metric=self.metric, metrics=self.metrics)

    def values(self, products: Tensor) -> list[Tensor]:
        """Its values, given the exact products."""
        return [products]

    def share(self, values: list[Tensor]) -> list[Tensor]:
        """A whole call's values, summed along `trace`, as other calls' add to them."""
        if not (self.blocks and self.traces):
            return values
        (shape,), (block,), (trace,) = self.blocks.layout.shapes, self.blocks.axes, self.traces.axes
        return [values[0].reshape(*shape, *values[0].shape[1:]).sum(trace - (trace > block))]

    def merge(self, a: list[Tensor], rows_a: int, b: list[Tensor], rows_b: int) -> list[Tensor]:
        return [a[0] + b[0]]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        if self.blocks and self.trace is None:
            return self.finish_blocks(self.blocks.layout, values)
        return values[0]

    def finish_blocks(self, layout: Layout, values: list[Tensor]) -> Any:
        """What the user gets, for a layout with one row for each block."""
        return Reduction.finish(self, layout, values)


@dataclass(frozen=True, repr=False, eq=False)
class Whitened(Measured):
    """Flat real rows in a metric's coordinates, for products that must keep their graph."""

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces[leaf] = self.whitened(leaf, rows).dense().flatten(1).to(chunk.layout.device)

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [torch.cat(super().close(chunk), 1)]


def in_blocks(reduction: Reduction) -> bool:
    """Whether it has a value for each block of rows."""
    return isinstance(reduction, Gram) and reduction.block is not None


def require_axis(axis: Any, name: str, owner: str) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"{owner}: `{name}` is {axis!r}. Pass one axis of the rows' shape.")
    return int(axis)


def gram(*, metric: Any = None, block: int | None = None, trace: int | None = None) -> Reduction:
    """Every pair of rows' inner product, `rows @ M @ rows.T`: without a metric, the empirical NTK.

    The result is `(N, N)`. For rows of the shape `(B, K, H, W)`, `block=1` gives `(B, H, W, K, K)`:
    each pixel's covariance `J M Jᵀ`. For the shape `(B, K)`, `trace=1` gives `(B, B)`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=fg.reduce.gram())(x)
        tensor([[25.,  4.],
                [ 4.,  1.]])
        >>> f, params = fg.make_pure(torch.nn.Conv2d(3, 2, 3))
        >>> blocks = fg.pixel_jacobian(f, reduce=fg.reduce.gram(block=1))
        >>> blocks(params, torch.randn(1, 3, 8, 8)).shape
        torch.Size([1, 6, 6, 2, 2])

    Args:
        metric: `M`, as in `norm`.
        block: An axis of the rows' shape. It keeps only the pairs that differ along that axis
            alone, and puts them on the result's last two axes.
        trace: An axis of the rows' shape. It keeps only the pairs that agree along that axis, and
            sums over it.
    """
    block = None if block is None else require_axis(block, "block", "gram")
    trace = None if trace is None else require_axis(trace, "trace", "gram")
    return Gram(block, trace, metric=metric)
