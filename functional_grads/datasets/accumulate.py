"""What `over_batches` keeps from each batch, and how the ranks' shares become one result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import trees
from ..engine.call import Call
from ..engine.driver import Run
from ..engine.options import repack
from ..reduce.totals import Sum
from ..routes.groups import Seen
from ..sharding.ranks import without_derivatives
from .batches import Batches
from .inner_products import Pairs
from .merging import PerSample, Total, joined, picked, require_alike

T = TypeVar("T")


class Gathering:
    def __init__(self, batches: Batches) -> None:
        self.batches, self.ranks = batches, batches.ranks
        self.reductions = reductions = batches.reductions
        self.has_aux = has_aux = batches.transform._options.get("has_aux", False)
        self.totals = [Total(reduction) for reduction in reductions if reduction.kind == "total"]
        self.paired = [reduction for reduction in reductions if reduction.kind == "pairs"]
        self.pairs = Pairs(self.ranks, batches.call_on)
        self.parts: list[list[Any]] = [[] for r in reductions if r.kind == "rows"] + [[]] * has_aux
        """For each reduction with a value for each row, and then for aux: a tree for each batch."""
        self.last: Call | None = None
        self.reached, self.rows = False, 0
        self.shapes: list[torch.Size] | None = None
        """Of one row of each tensor in `parts`, aux aside."""
        self.order: Tensor | None = None
        """With `groups` whose ids do not ascend as they come: the order in which they do."""
        self.depends_on: list[Tensor] = []

    def add(self, batch: Any, call: Call) -> None:
        parts, shares = self.evaluate(call)
        self.keep(batch, call, shares)
        for kept, part in zip(self.parts, parts, strict=True):
            kept.append(part)
        if self.ranks is not None and call.wants_graph and not self.depends_on:
            tensors = [*call.findings.closed.values(), *call.inputs]
            self.depends_on = [tensor for tensor in dict.fromkeys(tensors) if tensor.requires_grad]

    def evaluate(self, call: Call) -> tuple[list[Any], list[list[Tensor]]]:
        """A batch's entry for each of `parts`, and its share of each of `totals`."""
        self._require_rising_ids()
        own = [reduction for reduction in call.reductions if reduction.kind != "pairs"]
        runner, parts, shares = Run.of(call, own), [], []
        if own:
            runner, values = runner.differentiable_values()
            for bound, value in zip(runner.reductions, values, strict=True):
                if bound.kind == "total":
                    shares.append(value)
                else:
                    parts.append(bound.finish(call.layout, value))
        shapes = [tensor.shape[1:] for tensor in trees.tensors(parts)]
        for pair in zip(self.shapes or shapes, shapes, strict=False):
            require_alike(pair)  # now, and not after the last batch
        self.shapes = shapes
        if self.has_aux:
            parts.append(_aux_of(runner))
        if own:
            call.require_reached(finished=False)
        return parts, shares

    def keep(self, batch: Any, call: Call, shares: list[list[Tensor]]) -> None:
        """Take in all of a batch but its rows."""
        for total, share in zip(self.totals, shares, strict=True):
            total.add(share, call.layout.count)
        if self.paired:
            self.pairs.add(batch, call)
        self.last, self.rows = call, self.rows + call.layout.count
        self.reached |= call.findings.reached

    def result(self) -> Any:
        working, grams = self.merge()
        ranks = self.ranks
        if ranks is not None:
            self.parts = [[p for own in ranks.gathered(kept) for p in own] for kept in self.parts]
        result = self.together(lambda: self.last and self.finished(self._joined(), grams))
        if ranks is None:
            return result
        if not all(working):  # a rank with no batch does not know the result's structure
            result = ranks.sent_by(working.index(True), result)
        return without_derivatives(result, self.depends_on)

    def together(self, work: Callable[[], T]) -> T:
        """`work()`. If it fails on one rank, all raise."""
        return work() if self.ranks is None else self.ranks.together(lambda: [work()])[0][0]

    def merge(self) -> tuple[list[bool], list[Any]]:
        """Make the totals all the ranks'. Gives which had a batch, and the values of `paired`."""
        ranks, mine = self.ranks, self.last is not None
        working = [mine] if ranks is None else list(ranks.gathered(mine))
        if not any(working):
            raise ValueError(
                "over_batches: `batches` is empty. If it is a generator, an earlier call has used "
                "it up; pass a list or a DataLoader."
            )
        self.together(self._require_complete)
        self._order_groups()
        grams = [self.gram(number) for number in range(len(self.paired))]
        if ranks is not None:
            for place, kept in enumerate(self.totals):
                own = self.together(partial(_share_of, kept))
                total = self.totals[place] = Total(kept.reduction)
                for share in ranks.gathered(own):  # in one order, so all ranks round alike
                    self.together(partial(total.add, *share))
        return working, grams

    def gram(self, number: int) -> Any:
        return self.pairs.result(self.paired[number])

    def finished(
        self, rows: list[Any], grams: list[Any], reorder: Callable[[Tensor, Tensor], Any] = picked
    ) -> Any:
        """The result, from one tree for each of `parts` and a value for each of `paired`."""
        last, order = self.last, self.order
        assert last is not None
        aux = rows.pop() if self.has_aux else None
        if order is not None:
            rows = trees.map_tensors(lambda tensor: reorder(tensor, order), rows)
            grams = trees.map_tensors(lambda gram: gram[..., order, :][..., order], grams)
        by_kind = {
            "rows": (last.finish(tree, None) for tree in rows),
            "total": (total.result(last.layout) for total in self.totals),
            "pairs": iter(grams),
        }
        result = repack(last.reduce, [next(by_kind[r.kind]) for r in self.reductions])
        return (result, aux) if self.has_aux else result

    def is_aux(self, place: int) -> bool:
        return self.has_aux and place == len(self.parts) - 1

    def _joined(self) -> list[Any]:
        return [joined(kept, self.is_aux(place)) for place, kept in enumerate(self.parts)]

    def _require_rising_ids(self) -> None:
        """The weights of a sum are handed out as the rows come."""
        weighted = any(isinstance(r, Sum) and r.weights is not None for r in self.reductions)
        if weighted and self.batches.ids and (torch.cat(self.batches.ids).diff() < 0).any():
            raise ValueError(
                "over_batches: sum(weights) has a weight for each group in the order of their ids, "
                "but the ids do not ascend from batch to batch. Sort the data by `groups`."
            )

    def _order_groups(self) -> None:
        if self.batches.transform._options.get("groups") is None:
            return
        own, seen = torch.cat(self.batches.ids) if self.batches.ids else None, Seen()
        every = [own] if self.ranks is None else list(self.ranks.gathered(own))
        for ids in every:
            seen.add(ids, "another rank")
        ids = torch.cat([own for own in every if own is not None])
        self.order = ids.argsort() if (ids.diff() < 0).any() else None

    def _require_complete(self) -> None:
        if self.last is None:
            return
        if not (self.reached or self.paired):
            self.last.require_reached()
        self.pairs.require_intact()
        for reduction in self.reductions:
            if isinstance(reduction, Sum):
                reduction.require_length(self.last.layout, self.rows)


def _share_of(total: Total) -> tuple[list[Tensor], int]:
    return [value.detach().clone() for value in total.values], total.count


def _aux_of(runner: Run) -> Any:
    """A copy: it may be a view of a batch, whose tensors a loader may fill again."""
    call = runner.call
    aux = trees.map_tensors(Tensor.clone, runner.aux(range(call.arguments.count or 0)))
    if not call.split or (spec := call.findings.aux.spec) is None:
        return aux
    return spec.unflatten([PerSample(v) if type(v) is list else v for v in spec.flatten_up_to(aux)])
