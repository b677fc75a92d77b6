"""A weighted sum of all pixels' rows is one backward pass, if that pass is linear."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..execution import Cost, Meter, recomputed
from ..execution.job import Route, Sink
from ..execution.recompute import pairing
from ..execution.runner import Runner
from ..sandbox import Neutral
from ..signals import Unsupported
from .forward.jacobian import Transposed, pulled
from .passes import Pass
from .pixels import PixelProblem


class Summed(Route):
    name = "summed"

    def __init__(self, problem: PixelProblem, traced: bool) -> None:
        self.problem, self.traced = problem, traced
        self._values: list[list[Tensor]] | None = None

    def notes(self) -> list[str]:
        return ["one backward pass for all the pixels of an evaluation"]

    def whole(self, runner: Runner) -> list[list[Tensor]]:
        problem, totals = self.problem, list[list[Tensor]]()
        if problem.rows_each(False, self.traced) < len(problem.samples) or not problem.layout.count:
            raise Unsupported("there are more samples than pixels")
        for sample in problem.samples:
            forward = problem.evaluation(sample, taps=False, traced=self.traced)
            if forward.box.functions or forward.box.hooks:
                if self.traced:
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
        return max(1, runner.layout.count), Cost(meter.main.peak, 0).peak(1, self.problem.device)

    def attach(self, runner: Runner) -> list[list[Tensor]] | None:
        if self._values is None:
            return None
        problem, closed = self.problem, list(self.problem.closed.values())

        def share(reduction: Any, sample: int, inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
            with Neutral():
                forward = Pass(problem.with_inputs(inputs), [sample], traced=True)
                return pairing(_share(forward, reduction), seeds)

        def parts(reduction: Any) -> Iterator[Any]:
            return (partial(share, reduction, sample) for sample in problem.samples)

        return [
            recomputed(values, problem.inputs, closed, partial(parts, reduction), [problem.ambient])
            for reduction, values in zip(runner.reductions, self._values, strict=True)
        ]

    def prepare(self) -> None:
        raise Unsupported("a sum in one pass makes no rows")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()


def _share(forward: Pass, reduction: Any) -> list[Tensor]:
    """One evaluation's part of the sum, as a matrix for each leaf."""
    problem: Any = forward.problem
    if reduction.flat is None:
        weights = torch.ones(sum(map(len, forward.outputs)), device=problem.device)
    else:
        weights = torch.cat(
            [reduction.flat[rows] for rows, _ in problem.rows_of(forward.samples[0])]
        )
    return [
        (leaf.zeros(1) if grad is None else leaf.matrices(grad[None]))[0].to(leaf.wide, copy=True)
        for leaf, grad in zip(problem.leaves, pulled(forward, weights), strict=True)
    ]
