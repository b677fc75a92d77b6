"""What `over_batches` keeps from each batch, and how the ranks' shares become one result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine import driver
from ..engine.call import Call
from ..engine.distributed import Ranks, without_derivatives
from ..reduce.base import Reduction
from ..reduce.option import repack
from ..reduce.totals import Sum
from .merging import Total, in_leaf_order, joined, joined_aux, products


class Gathering:
    def __init__(
        self,
        reductions: list[Reduction],
        has_aux: bool,
        ranks: Ranks | None,
        call_on: Callable[[Any], Call],
    ) -> None:
        self.reductions, self.has_aux, self.ranks, self.call_on = (
            reductions,
            has_aux,
            ranks,
            call_on,
        )
        self.kept: list[Any] = [Total(r) if r.kind == "total" else [] for r in reductions]
        self.aux: list[Any] = []
        self.paired: list[tuple[Any, Call]] = []
        """For `gram`, the batches are kept: their rows are made again for the blocks between."""
        self.versions: list[tuple[Tensor, int]] = []
        self.last: Call | None = None
        self.reached, self.rows = False, 0
        self.depends_on: list[Tensor] = []

    def add(self, batch: Any, call: Call) -> None:
        self.last, pairs = call, zip(call.reductions, self.kept, strict=True)
        own = [(reduction, kept) for reduction, kept in pairs if reduction.kind != "pairs"]
        if len(own) < len(self.reductions):
            self.paired.append((batch, call))
            tensors = [t for t in trees.tensors(batch) if not t.is_inference()]
            self.versions += [(tensor, torch_private.version_of(tensor)) for tensor in tensors]
        runner = driver.runner_for(call, [reduction for reduction, _ in own])
        if own:
            runner, values = driver.values_of(runner)
            for bound, (_, kept), part in zip(runner.reductions, own, values, strict=True):
                if isinstance(kept, Total):
                    kept.add(part, call.layout.count)
                else:
                    kept.append(call.finish(bound.finish(call.layout, part), None))
        if self.has_aux:
            self.aux.append(_copied(driver.aux_of(runner, range(call.arguments.count or 0))))
        if own:
            call.require_reached(finished=False)
        self.reached, self.rows = (
            self.reached or call.findings.reached,
            self.rows + call.layout.count,
        )
        if self.ranks is not None and call.wants_graph and not self.depends_on:
            tensors = [*call.findings.closed.values(), *call.inputs]
            self.depends_on = [tensor for tensor in dict.fromkeys(tensors) if tensor.requires_grad]

    def result(self) -> Any:
        ranks = self.ranks
        if ranks is None:
            self._require_complete()
            return self._finished(self._gram() if self.paired else None)

        ranks.together(self._require_complete if self.last else lambda: None)
        working = list(ranks.gathered(self.last is not None))
        if not any(working):
            self._require_complete()
        gram = self._gram() if any(r.kind == "pairs" for r in self.reductions) else None
        for place, kept in enumerate(self.kept):
            if isinstance(kept, Total):
                own, _ = ranks.together(partial(_share_of, kept))
                total = self.kept[place] = Total(kept.reduction)
                for share in ranks.gathered(own):  # in one order, so all ranks round alike
                    ranks.together(partial(total.add, *share))
            else:
                self.kept[place] = [part for parts in ranks.gathered(kept) for part in parts]
        self.aux = [part for parts in ranks.gathered(self.aux) for part in parts]
        (result,), _ = ranks.together(lambda: [self.last and self._finished(gram)])
        if not all(working):  # a rank with no batch does not know the result's structure
            result = ranks.sent_by(working.index(True), result)
        return without_derivatives(result, self.depends_on)

    def _require_complete(self) -> None:
        if self.last is None:
            raise ValueError(
                "over_batches: `batches` is empty. If it is a generator, an earlier call has used "
                "it up; pass a list or a DataLoader."
            )
        if not (self.reached or self.paired):
            self.last.require_reached()
        if any(torch_private.version_of(tensor) != seen for tensor, seen in self.versions):
            raise ValueError(
                "over_batches: `batches` has overwritten an earlier batch, which gram() still "
                "needs. Yield a clone of each tensor."
            )
        for reduction in self.reductions:
            if isinstance(reduction, Sum):
                reduction.require_length(self.last.layout, self.rows)

    def _finished(self, gram: Tensor | None) -> Any:
        last = self.last
        assert last is not None

        def finish(reduction: Reduction, kept: Any) -> Any:
            if isinstance(kept, Total):
                return kept.result(last.layout)
            return gram if reduction.kind == "pairs" else last.join(kept, joined)

        result = repack(last.reduce, list(map(finish, self.reductions, self.kept)))
        return (result, joined_aux(self.aux)) if self.has_aux else result

    def _gram(self) -> Tensor:
        mine, ranks = [call for _, call in self.paired], self.ranks
        if ranks is None:
            gram, every = products(mine, None, "over_batches"), mine
        else:
            # Batches are far smaller than their rows, so each rank gets them all.
            own = [(b, c.rng.origin(), c.rng.offset) for b, c in self.paired]
            batches = [entry for entries in ranks.gathered(own) for entry in entries]

            def block() -> list[Tensor]:
                every.extend(self._call_with_rng(*entry) for entry in batches)
                return [products(mine, every, "over_batches").detach()] if mine else []

            every = []
            blocks, _ = ranks.together(block)
            blocks = [block for blocks in ranks.gathered(blocks) for block in blocks]
            (gram,), _ = ranks.together(lambda: [torch.cat(blocks)])
        if mine and not any(call.findings.reached for call in (*mine, *every)):
            mine[0].require_reached()
        for call in mine[:1]:
            call.rng.commit()
        return in_leaf_order(gram, [call.layout for call in every])

    def _call_with_rng(self, batch: Any, origin: Any, offset: int) -> Call:
        call = self.call_on(batch)
        call.rng.follow(origin, offset)
        return call


def _share_of(total: Total) -> tuple[list[Tensor], int]:
    return [value.detach().clone() for value in total.values], total.count


def _copied(aux: Any) -> Any:
    """It may be a view of a batch, whose tensors a loader may fill again."""
    return trees.map_tensors(Tensor.clone, aux)
