"""Inner products between the rows of several calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.driver import Run
from ..gram.gram_run import attached_products
from ..gram.panels import inner_products
from ..reduce.pairs import Gram
from ..reduce.reduction import Reduction
from ..rows import Layout
from .batches import Batches


class Pairs:
    """The batches that `gram` keeps: their rows are made again for the blocks between them."""

    def __init__(self, batches: Batches) -> None:
        self.source = batches
        self.batches: list[tuple[Any, Call]] = []
        self.versions: list[tuple[Tensor, int]] = []

    def add(self, batch: Any, call: Call) -> None:
        self.batches.append((batch, call))
        tensors = [t for t in trees.tensors(batch) if not t.is_inference()]
        self.versions += [(tensor, torch_private.version_of(tensor)) for tensor in tensors]

    def require_intact(self) -> None:
        if any(torch_private.version_of(tensor) != seen for tensor, seen in self.versions):
            raise ValueError(
                "over_batches: `batches` has overwritten an earlier batch, which gram() still "
                "needs. Yield a clone of each tensor."
            )

    def result(self, reduction: Reduction, multiply: Callable[..., Tensor] | None = None) -> Any:
        """The inner products of all the ranks' rows. `multiply` takes the place of `products`."""
        multiply = multiply or products
        assert isinstance(reduction, Gram)
        mine, ranks = [call for _, call in self.batches], self.source.ranks
        if ranks.size == 1:
            gram, every = multiply(reduction, mine, None, "over_batches"), mine
        else:
            # Batches are far smaller than their rows, so each rank gets them all.
            own = [(b, call.rng.origin(), call.rng.offset) for b, call in self.batches]
            every = [self._call(*entry) for theirs in ranks.gathered(own) for entry in theirs]
            strip = [multiply(reduction, mine, every, "over_batches").detach()] if mine else []
            strips = ranks.gathered(strip, self.source.device)
            gram = torch.cat([block for theirs in strips for block in theirs], -2)
        if mine and not any(call.findings.reached for call in (*mine, *every)):
            mine[0].require_reached()
        for call in mine[:1]:
            call.rng.commit()
        layouts = [call.layout for call in every]
        gram = gram if reduction.block is not None else in_leaf_order(gram, layouts)
        bound = replace(reduction, metric=None).bind(layouts[0])
        return bound.finish(layouts[0], bound.share(bound.values(gram)))

    def _call(self, batch: Any, origin: Any, offset: int) -> Call:
        """Any rank's call on a batch, with the random draws that it had there."""
        call = self.source.call_on(batch)
        call.rng.follow(origin, offset)
        return call


def products(gram: Gram, left: Sequence[Call], right: Sequence[Call] | None, owner: str) -> Tensor:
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
    runners: list[Any] = [Run.of(call, [gram], keeps=False) for call in calls]
    for runner in runners:
        runner.crosses = True
    with runners[0].working():
        sides = [(runner, runner.grams[0]) for runner in runners]
        _require_same_groups(sides, owner)
        down, across = sides[: len(left)], sides[len(left) :] if right is not None else None
        if not runners[0].create_graph:
            return attached_products(inner_products(down, across), down, across)
        rows = [own.grouped(Run.of(r.call, [own.flat()]).values()[0][0]) for r, own in sides]
        strips = rows[: len(left)], rows[len(left) :] or rows
        return sides[0][1].products(*(torch.cat(strip, 1) for strip in strips))


def _require_same_groups(sides: Sequence[tuple[Run, Gram]], owner: str) -> None:
    def groups(gram: Gram) -> Any:
        if gram.blocks:
            return tuple(map(tuple, gram.blocks.layout.shapes))
        return gram.traces and gram.traces.size

    if len(found := {groups(gram) for _, gram in sides}) > 1:
        raise ValueError(
            f"{owner}: {sides[0][1]} pairs rows that agree along some axes, but the batches have "
            f"the sizes {' and '.join(map(str, found))} there. Pad them to one shape."
        )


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
