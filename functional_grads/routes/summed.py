"""A weighted sum of all pixels' rows is one backward pass, if that pass is linear."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine import Cost, Meter, recomputed
from ..engine.job import Route, Sink
from ..engine.recompute import pairing
from ..engine.runner import Runner
from ..errors import Unsupported
from ..interpreter import Neutral
from .forward.jacobian import Transposed, pulled
from .passes import Pass
from .pixels import PixelProblem


class Summed(Route):
    name = "summed"

    def __init__(self, call: PixelProblem, create_graph: bool) -> None:
        self.call, self.create_graph = call, create_graph
        self._values: list[list[Tensor]] | None = None

    def notes(self) -> list[str]:
        return ["one backward pass for all the pixels of an evaluation"]

    def whole(self, runner: Runner) -> list[list[Tensor]]:
        call, totals = self.call, list[list[Tensor]]()
        if call.rows_each(False, self.create_graph) < len(call.samples) or not call.layout.count:
            raise Unsupported("there are more samples than pixels")
        for sample in call.samples:
            forward = call.evaluation(sample, taps=False, create_graph=self.create_graph)
            if forward.context.functions or forward.context.hooks:
                if self.create_graph:
                    raise Unsupported("a custom backward or hook may not be linear")
                Transposed(forward, lenient=False, pulls=False)  # its guard raises if it is not
            shares = [_share(forward, reduction) for reduction in runner.reductions]
            pairs = zip(totals, shares, strict=True)
            totals = [list(map(torch.add, a, b)) for a, b in pairs] if totals else shares
            del forward
        self._values = totals
        return totals

    def sizing(self, runner: Runner) -> tuple[int, int]:
        with Meter() as meter:
            self.whole(runner)
        return max(1, runner.layout.count), Cost(meter.main.peak, 0).peak(1, self.call.device)

    def attach(self, runner: Runner) -> list[list[Tensor]] | None:
        if self._values is None:
            return None
        call, closed = self.call, list(self.call.closed.values())

        def share(reduction: Any, sample: int, inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
            with Neutral():
                forward = Pass(call.with_inputs(inputs), [sample], create_graph=True)
                return pairing(_share(forward, reduction), seeds)

        def parts(reduction: Any) -> Iterator[Any]:
            return (partial(share, reduction, sample) for sample in call.samples)

        return [
            recomputed(
                values, call.inputs, closed, partial(parts, reduction), [call.autograd_state]
            )
            for reduction, values in zip(runner.reductions, self._values, strict=True)
        ]

    def prepare(self) -> None:
        raise Unsupported("a sum in one pass makes no rows")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()


def _share(forward: Pass, reduction: Any) -> list[Tensor]:
    """One evaluation's part of the sum, as a matrix for each leaf."""
    call: Any = forward.call
    if reduction.flat is None:
        weights = torch.ones(sum(map(len, forward.outputs)), device=call.device)
    else:
        weights = torch.cat([reduction.flat[rows] for rows, _ in call.rows_of(forward.samples[0])])
    return [
        (leaf.zeros(1) if grad is None else leaf.matrices(grad[None]))[0].to(leaf.wide, copy=True)
        for leaf, grad in zip(call.leaves, pulled(forward, weights), strict=True)
    ]
