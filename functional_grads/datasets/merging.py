"""Putting together what a transform gives for several batches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..engine.recompute import nested
from ..reduce.reduction import Reduction
from ..reduce.sparse import stacked
from ..rows import Layout, needs_graph


class PerSample(list[Any]):
    """An aux value that did not stack, with an entry for each sample. To `trees` it is a leaf."""


def joined(parts: list[Any], ragged: bool = False) -> Any:
    """The batches' trees, joined leaf by leaf on axis 0. It empties `parts` as it goes."""
    spec = trees.flatten(parts[0])[1]
    try:
        flattened = [spec.flatten_up_to(part) for part in parts]
    except ValueError as error:
        raise ValueError(
            f"over_batches: the batches gave results of different structures: {error}"
        ) from None
    parts.clear()
    columns = ([own.pop(0) for own in flattened] for _ in range(spec.num_leaves))
    return spec.unflatten([join(column, ragged) for column in columns])


def join(column: list[Any], ragged: bool = False) -> Any:
    """One leaf of every batch. Where `ragged` allows, rows of different shapes make a list."""
    if all(part is None for part in column):
        return None
    if any(isinstance(part, PerSample) for part in column):
        return [entry for part in column if part is not None for entry in part]
    if not all(isinstance(part, Tensor) for part in column):
        return column
    shapes = {part.shape[1:] for part in column}
    if ragged and len(shapes) > 1:
        return [entry for part in column for entry in part]
    require_alike(shapes)
    if not column[0].dim():
        return torch.stack(column)
    if column[0].layout == torch.sparse_csr:
        return stacked(column)
    if any(needs_graph(part) or part.dtype != column[0].dtype for part in column) or nested():
        return torch.cat(column)
    # Each part goes once it is copied. A host gives the result its pages only as they are written.
    lengths = [len(part) for part in column]
    out = column[0].new_empty(sum(lengths), *column[0].shape[1:])
    for place in out.split(lengths):
        place.copy_(column.pop(0))
    return out


def require_alike(shapes: Iterable[torch.Size]) -> None:
    if len(found := sorted(set(map(tuple, shapes)))) > 1:
        raise ValueError(
            f"over_batches: the batches' rows have different shapes, {found[:2]}, so they "
            "cannot be joined. Pad the batches to one shape, pass a `reduce=` that gives every row "
            "the same, or take them one by one with fg.stream(fg.over_batches(...))."
        )


def picked(rows: Tensor, order: Tensor) -> Tensor:
    """`rows[order]`, of a sparse matrix too."""
    order = order.to(rows.device)
    if rows.layout == torch.sparse_csr:
        return rows.to_sparse_coo().index_select(0, order).to_sparse_csr()
    return rows[order]


class Total:
    """A running total of one reduction."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.count = reduction, 0
        self.values: list[Tensor] = []

    def add(self, values: list[Tensor], count: int) -> None:
        if self.values and values:
            if [v.shape for v in values] != [v.shape for v in self.values]:
                raise ValueError(
                    f"over_batches: the batches' rows have different shapes, so {self.reduction} "
                    "cannot add them up. Pad the batches to one shape."
                )
            # Those from a store are on the CPU.
            own = [old.to(new.device) for old, new in zip(self.values, values, strict=True)]
            values = self.reduction.merge(own, self.count, values, count)
        self.values, self.count = values or self.values, self.count + count

    def result(self, layout: Layout) -> Any:
        return self.reduction.finish(replace(layout.flat(self.count), offset=None), self.values)
