"""Reductions that take whole rows: as a tree, flat, in shapes of their own, or to a function."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..rows import Dense, Layout, Leaf, Rows
from .reduction import Chunk, Reduction


class Whole(Reduction):
    """`reduce=None`: the rows, as a tree."""

    writes_rows = True

    def __repr__(self) -> str:
        return "None"

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * layout.row_bytes

    def allocate(self, layout: Layout, count: int) -> list[Tensor] | None:
        return [_empty((count, *leaf.shape), leaf.dtype, leaf.device) for leaf in layout.leaves]

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        spec = chunk.layout.leaves[leaf]
        if chunk.out is None:
            chunk.pieces[leaf] = spec.restore(rows.dense()).to(spec.dtype)
        else:
            _write(chunk, spec, chunk.out[leaf], rows)

    def close(self, chunk: Chunk) -> list[Tensor]:
        return chunk.out or super().close(chunk)

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return layout.per_row(values, layout.tree)


class Flat(Whole):
    """`flat()`: the rows, with their leaves side by side in one matrix."""

    def __repr__(self) -> str:
        return "flat()"

    def allocate(self, layout: Layout, count: int) -> list[Tensor] | None:
        dtype = functools.reduce(torch.promote_types, {leaf.dtype for leaf in layout.leaves})
        return [_empty((count, layout.starts[-1]), dtype, layout.device)]

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        if chunk.out is None:
            return super().step(chunk, leaf, rows)
        spec, starts, (out,) = chunk.layout.leaves[leaf], chunk.layout.starts, chunk.out
        columns = out[:, starts[leaf] : starts[leaf + 1]].view(len(out), *spec.shape)
        _write(chunk, spec, columns, rows)

    def close(self, chunk: Chunk) -> list[Tensor]:
        if chunk.out is not None:
            return chunk.out
        parts = zip(super().close(chunk), chunk.layout.leaves, strict=True)
        flat = [part.reshape(chunk.count, leaf.shape.numel()) for part, leaf in parts]
        return [torch.cat([part.to(chunk.layout.device) for part in flat], 1)]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return Reduction.finish(self, layout, values)


class Item(Dense):
    """One row of one leaf, in a shape of its own."""

    def __init__(self, tensor: Tensor) -> None:
        self.values, self.count = tensor, 1


@dataclass(frozen=True)
class Ragged(Reduction):
    """Rows that differ in shape, as patches do, from chunks of one `Item` for each leaf. The values
    are the first row's leaves, then the second's, and so on."""

    writes_rows = True
    leaves: int

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        (chunk.pieces[leaf],) = rows.tensors()

    def select(self, values: Sequence[Tensor], rows: slice) -> list[Tensor]:
        return list(values[rows.start * self.leaves : rows.stop * self.leaves])

    def join(self, parts: Sequence[list[Tensor]], order: list[int]) -> list[Tensor]:
        return [value for place in order for value in parts[place]]

    def finish(self, layout: Layout, values: list[Tensor]) -> list[Any]:
        return [layout.tree(self.select(values, slice(n, n + 1))) for n in range(layout.count)]


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in huge pages where Linux gives them on request, as NumPy asks too. On a CPU,
    writing whole rows is mostly the cost of fresh pages."""
    out = torch.empty(shape, dtype=dtype, device=device)
    real = torch_private.transform_level() is None and not torch_private.dispatch_mode_active()
    if real and out.is_cpu and out.nbytes >= 2**22 and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        length = ctypes.c_size_t((out.nbytes - skipped) & -mmap.PAGESIZE)
        start = ctypes.c_void_p(out.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return out


def _write(chunk: Chunk, leaf: Leaf, out: Tensor, rows: Rows) -> None:
    place = chunk.place
    if isinstance(place, slice) and not out.is_complex() and out.device == leaf.device:
        return rows.write(out[place].view(rows.count, leaf.height, leaf.width))
    if isinstance(place, slice):
        place = torch.arange(place.start, place.stop, device="cpu")
    for span, part in rows.parts(rows.scratch):
        out[place[span]] = leaf.restore(part.dense()).to(out)


def flat() -> Reduction:
    """Each row as one vector: `torch.cat([leaf.flatten() for leaf in row])`.

    The result is `(*R, n_params)`, in the order of `params`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> fg.per_sample_grad(f, reduce=fg.reduce.flat())(params, torch.randn(5, 3)).shape
        torch.Size([5, 4])
    """
    return Flat()


# Any function of a row.


@dataclass(repr=False, eq=False)
class Map(Reduction):
    holds = True
    fn: Callable[[Any], Any]
    spec: trees.Spec | None = None
    """Once it has run: the structure of `fn`'s result."""

    def __repr__(self) -> str:
        return f"map({getattr(self.fn, '__name__', self.fn)})"

    def bind(self, layout: Layout) -> Reduction:
        return replace(self)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces[leaf] = rows.compact()

    def close(self, chunk: Chunk) -> list[Tensor]:
        layout, results = chunk.layout, []
        for number in range(chunk.count):
            row = [
                leaf.restore(chunk.pieces[place][number : number + 1].dense()[0])
                for place, leaf in enumerate(layout.leaves)
            ]
            own = [t.to(leaf.dtype, copy=True) for t, leaf in zip(row, layout.leaves, strict=True)]
            parts, self.spec = trees.flatten(self.fn(layout.tree(own)))
            # A copy: a slice of the row would keep all of it alive.
            results.append([_as_tensor(part, layout.device).clone() for part in parts])
        return [torch.stack(column) for column in zip(*results, strict=True)]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        assert self.spec is not None
        return layout.per_row(values, self.spec.unflatten)


def _as_tensor(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    double = type(value) is float and device.type != "mps"  # which has no float64
    return torch.tensor(value, dtype=torch.float64 if double else None, device=device)


def map(fn: Callable[[Any], Any]) -> Reduction:
    """`torch.stack([fn(row) for row in rows])`, with one dense row alive at a time.

    `fn` gets a tree like the differentiated argument, and returns a tensor or a tree of them.
    Each comes back as `(*R, *shape)`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, -4.0], [0.0, 1.0]])
        >>> largest = fg.reduce.map(lambda row: row.abs().max())
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=largest)(x)
        tensor([4., 1.])

    Args:
        fn: Any Python function of one row.
    """
    if not callable(fn):
        raise TypeError(f"map: `fn` is a {type(fn).__name__}. Pass a function of one row.")
    return Map(fn)
