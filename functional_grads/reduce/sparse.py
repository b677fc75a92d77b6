"""The rows' entries that are not zero."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Dense, Layout, Leaf, Lookup, Rows, Scattered
from ..rows.combined import Bands
from ..rows.mixed import Grouped
from .reduction import Chunk, Reduction
from .whole import Flat


class Sparse(Reduction):
    """`sparse()`. Its values are the entries, row after row; their columns; each row's count."""

    writes_rows = True

    def __repr__(self) -> str:
        return "sparse()"

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        layout = chunk.layout
        first = layout.starts[leaf]
        chunk.pieces[leaf] = [
            (entries.to(layout.device), (columns + first).to(layout.device), own.to(layout.device))
            for entries, columns, own in _nonzeros(rows, layout.leaves[leaf])
        ]

    def close(self, chunk: Chunk) -> list[Tensor]:
        leaves = chunk.layout.leaves
        parts = [part for leaf in range(len(leaves)) for part in chunk.pieces.pop(leaf)]
        entries, columns, rows = map(torch.cat, zip(*parts, strict=True))
        if len(leaves) > 1 or not (rows.diff() >= 0).all():
            order = rows.argsort(stable=True)
            entries, columns = entries[order], columns[order]
        dtype = functools.reduce(torch.promote_types, {leaf.dtype for leaf in leaves})
        return [entries.to(dtype), columns, rows.bincount(minlength=chunk.count)]

    def select(self, values: Sequence[Tensor], rows: slice) -> list[Tensor]:
        entries, columns, counts = values
        own = slice(int(counts[: rows.start].sum()), int(counts[: rows.stop].sum()))
        return [entries[own], columns[own], counts[rows]]

    def join(self, parts: Sequence[list[Tensor]], order: list[int]) -> list[Tensor]:
        """Each part is written straight to its rows' places, so no third copy is made."""
        counts = torch.cat([part[2] for part in parts])
        places = torch.tensor(order, device=counts.device)
        counts, starts = counts[places], torch.empty_like(counts)
        starts[places] = _starts(counts)[:-1]
        entries, columns = (value.new_empty(int(counts.sum())) for value in parts[0][:2])
        for part, own in zip(parts, starts.split([len(part[2]) for part in parts]), strict=True):
            places = (own - _starts(part[2])[:-1]).repeat_interleave(part[2])
            places += torch.arange(len(places), device=places.device)
            entries[places], columns[places] = part[0], part[1]
        return [entries, columns, counts]

    def entries(self, values: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The row and the column of each of `values[0]`."""
        return torch.repeat_interleave(values[2]).cpu(), values[1]

    def additive(self, values: list[Tensor]) -> int:
        return 1

    def pinned(self, values: list[Tensor]) -> Reduction:
        return _Stored(values[1], values[2])

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        width = layout.starts[-1]
        parts = [self.select(values, rows) for rows, _ in layout.groups()]
        return layout.by_output([_matrix(part[0], part[1], part[2], width) for part in parts])


@dataclass(repr=False, eq=False)
class _Stored(Flat):
    """A backward pass makes flat rows, and weighs only the entries that the result has stored."""

    columns: Tensor
    counts: Tensor
    width: int = 0

    def close(self, chunk: Chunk) -> list[Tensor]:
        (flat,) = super().close(chunk)
        self.width = flat.shape[1]
        return [flat]

    def select(self, values: Sequence[Tensor], rows: slice) -> list[Tensor]:
        weights, columns, counts = Sparse().select([*values, self.columns, self.counts], rows)
        blank = weights.new_zeros(len(counts), self.width)
        return [blank.index_put((torch.repeat_interleave(counts), columns), weights)]


def _nonzeros(rows: Rows, leaf: Leaf) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The entries that are not zero, with their columns and rows, a few rows at a time."""
    rows = rows.plain
    if isinstance(rows, Lookup):
        merged, across = rows.merged(), torch.arange(rows.width, device=rows.index.device)
        columns = merged.index.unsqueeze(2) * rows.width + across
        rows = Scattered(merged.right.flatten(1), columns.flatten(1), leaf)
    if isinstance(rows, Scattered):
        found = rows.values.nonzero(as_tuple=True)
        yield rows.values[found], rows.columns[found], found[0]
    elif isinstance(rows, Bands) and not leaf.dtype.is_complex:
        for span, band in rows.bands or [(slice(0, 0), Dense(rows.like[:, :0]))]:
            for entries, columns, own in _nonzeros(band, leaf):
                yield entries, columns + span.start * rows.width, own
    elif isinstance(rows, Grouped):
        for (*_, groups), bucket in zip(rows.grouping.buckets, rows.buckets(), strict=True):
            for entries, columns, own in _nonzeros(bucket, leaf):
                yield entries, columns, own.new_tensor(groups)[own]
    else:
        for span, part in rows.parts(rows.scratch + 6 * rows.size):
            flat = leaf.restore(part.dense()) if leaf.dtype.is_complex else part.dense()
            flat = flat.reshape(part.count, flat.shape[1:].numel())
            found = flat.nonzero(as_tuple=True)
            yield flat[found], found[1], found[0] + span.start


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _matrix(entries: Tensor, columns: Tensor, counts: Tensor, width: int) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        shape = len(counts), width
        return torch.sparse_csr_tensor(
            _starts(counts), columns, entries, shape, device=entries.device, check_invariants=False
        )


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """`torch.cat` for CSR matrices of one width, which torch does not have."""
    parts = [(m.values(), m.col_indices(), m.crow_indices().diff()) for m in matrices]
    entries, columns, counts = map(torch.cat, zip(*parts, strict=True))
    return _matrix(entries, columns, counts, matrices[0].shape[1])


def sparse() -> Reduction:
    """`flat()` without its zeros: `flat.reshape(N, -1).to_sparse_csr()`.

    The result is a `torch.sparse_csr` matrix of shape `(N, n_inputs)`, and the dense one is never
    held. For the input of a local network, pixels whose fields do not overlap share a backward
    pass, so the number of passes does not depend on the image's size.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([1.0, 2.0, 3.0])
        >>> matrix = fg.pixel_jacobian(lambda x: x[1:] * x[:-1], reduce=fg.reduce.sparse())(x)
        >>> matrix.values(), matrix.col_indices()
        (tensor([2., 1., 3., 2.]), tensor([0, 1, 1, 2]))
    """
    return Sparse()
