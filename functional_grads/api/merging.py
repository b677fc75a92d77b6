"""Putting together what a transform gives for several batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..engine.attach import attached_products
from ..engine.call import Call
from ..engine.driver import runner_for
from ..engine.panels import inner_products
from ..engine.recompute import nested
from ..engine.runner import real_rows
from ..reduce.base import Reduction
from ..reduce.pairs import Gram
from ..reduce.whole import Flat
from ..rows import Layout, is_traced


def joined(parts: list[Any]) -> Any:
    """The batches' trees, joined leaf by leaf on axis 0. It empties `parts` as it goes."""
    flattened = [trees.flatten(part) for part in parts]
    parts.clear()
    spec = flattened[0][1]
    if any(other.num_leaves != spec.num_leaves for _, other in flattened):
        raise ValueError("over_batches: the batches gave results of different structures.")
    leaves = [_join([own.pop(0) for own, _ in flattened]) for _ in range(spec.num_leaves)]
    return spec.unflatten(leaves)


def _join(column: list[Any]) -> Any:
    if not all(isinstance(part, Tensor) for part in column):
        return None if all(part is None for part in column) else column
    if len(shapes := {tuple(part.shape[1:]) for part in column}) > 1:
        raise ValueError(
            f"over_batches: the batches' rows have different shapes, {sorted(shapes)[:2]}, so they "
            "cannot be joined. Pad the batches to one shape, pass a `reduce=` that gives every row "
            "the same, or take them one by one with fg.stream(fg.over_batches(...))."
        )
    if not column[0].dim():
        return torch.stack(column)
    if any(is_traced(part) or part.dtype != column[0].dtype for part in column) or nested():
        return torch.cat(column)
    # Each part goes once it is copied. A host gives the result its pages only as they are written.
    lengths = [len(part) for part in column]
    out = column[0].new_empty(sum(lengths), *column[0].shape[1:])
    for place in out.split(lengths):
        place.copy_(column.pop(0))
    return out


def joined_aux(parts: list[Any]) -> Any:
    """As `joined`, but a leaf that does not join becomes a list with an entry for each sample."""
    spec, leaves = trees.flatten(parts[0])[1], []
    for column in zip(*(spec.flatten_up_to(part) for part in parts), strict=True):
        try:
            leaves.append(_join(list(column)))
        except ValueError:
            leaves.append([entry for part in column for entry in part])
    return spec.unflatten(leaves)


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
            values = self.reduction.merge(self.values, self.count, values, count)
        self.values, self.count = values or self.values, self.count + count

    def result(self, layout: Layout) -> Any:
        return self.reduction.finish(replace(layout.flat(self.count), offset=None), self.values)


def products(left: Sequence[Call], right: Sequence[Call] | None, owner: str) -> Tensor:
    """The inner products of two lists of calls' rows, or of one list's with themselves."""
    calls = [*left, *(right or ())]
    orders = {tuple(trees.paths(call.layout_of([]).template)) for call in calls}
    if len(orders) > len(set(map(frozenset, orders))):
        raise ValueError(
            f"{owner}: the differentiated dicts have the same keys in different orders. Put them "
            "in one order, as in {name: other[name] for name in params}."
        )
    shapes = {tuple(leaf.shape for leaf in call.leaves) for call in calls}
    if len(shapes) > 1:
        a, b = ([tuple(shape) for shape in own[:4]] for own in list(shapes)[:2])
        raise ValueError(
            f"{owner}: some rows have leaves of the shapes {a} and others {b}, so they have no "
            "inner product. Differentiate the same parameters on both sides."
        )
    runners = [runner_for(call, [Gram()], keeps=False) for call in calls]
    down, across = runners[: len(left)], runners[len(left) :] if right is not None else None
    with runners[0].working():
        if runners[0].create_graph:
            rows = [real_rows(runner_for(call, [Flat()]).values()[0][0]) for call in calls]
            out = torch.cat(rows[: len(left)]) @ torch.cat(rows[len(left) :] or rows).T
        else:
            out = attached_products(inner_products(down, across), down, across or down)
    return out


def in_leaf_order(gram: Tensor, layouts: Sequence[Layout]) -> Tensor:
    """Rows come batch by batch; where `fn` has several outputs, they belong output by output."""
    if len(layouts[0].shapes) == 1:
        return gram
    firsts = [0, *accumulate(layout.count for layout in layouts)]
    runs = [
        [range(first + rows.start, first + rows.stop) for rows, _ in layout.groups()]
        for first, layout in zip(firsts, layouts, strict=False)
    ]
    order = [row for output in zip(*runs, strict=True) for run in output for row in run]
    return gram[order][:, order]
