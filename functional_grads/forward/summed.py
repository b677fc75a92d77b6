"""A weighted sum of all pixels' rows is one backward pass, if that pass is linear."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.call import AllAtOnce, Backward, Reductions, Routes
from ..engine.chunks import Values
from ..engine.driver import Run
from ..engine.memory import measure
from ..engine.passes import Pass
from ..engine.recompute import pairing
from ..errors import Unsupported
from ..interpreter import DefaultAutogradMode
from ..reduce.totals import Sum
from ..routes.pixels import PixelCall
from .columns import pulled
from .transposed import require_linear


def summed_routes(call: PixelCall, reductions: Reductions, create_graph: bool) -> Routes:
    """One backward pass for each evaluation, where every reduction is a weighted sum of rows."""
    if only_sums(reductions):
        yield Summed(call, create_graph)


def only_sums(reductions: Reductions) -> bool:
    return bool(reductions) and all(isinstance(reduction, Sum) for reduction in reductions)


class Summed(AllAtOnce):
    name = "summed"

    def __init__(self, call: PixelCall, create_graph: bool) -> None:
        self.call, self.create_graph = call, create_graph

    def notes(self) -> list[str]:
        return ["one backward pass for all the pixels of an evaluation"]

    def compute_all(self, run: Run) -> Values:
        call, totals = self.call, Values()
        if call.rows_each(False, self.create_graph) < len(call.samples) or not call.layout.count:
            raise Unsupported("there are more samples than pixels")
        for sample in call.samples:
            forward = call.evaluation(sample, taps=False, create_graph=self.create_graph)
            if forward.context.functions or forward.context.hooks:
                if self.create_graph:
                    raise Unsupported("a custom backward or hook may not be linear")
                require_linear(forward)
            shares = [_share(call, forward, reduction) for reduction in run.reductions]
            pairs = zip(totals, shares, strict=True)
            totals = [list(map(torch.add, a, b)) for a, b in pairs] if totals else shares
            del forward
        return totals

    def plan(self, run: Run) -> tuple[int, int]:
        cost = measure(partial(self.compute_all, run))
        return max(1, run.layout.count), self.call.budget.peak(cost, 1)

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward:
        call, reduction = self.call, run.reductions[place]

        def share(sample: int, inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
            with DefaultAutogradMode():
                forward = Pass(call.with_inputs(inputs), [sample], create_graph=True)
                return pairing(_share(call, forward, reduction), seeds)

        return Backward(values, lambda: (partial(share, sample) for sample in call.samples))


def _share(call: PixelCall, forward: Pass, reduction: Any) -> list[Tensor]:
    """One evaluation's part of the sum, as a matrix for each leaf."""
    if reduction.flat is None:
        weights = torch.ones(sum(map(len, forward.outputs)), device=call.device)
    else:
        weights = torch.cat([reduction.flat[rows] for rows, _ in call.rows_of(forward.samples[0])])
    return [
        (leaf.zeros(1) if grad is None else leaf.matrices(grad[None]))[0].to(leaf.wide, copy=True)
        for leaf, grad in zip(call.leaves, pulled(forward, weights), strict=True)
    ]
