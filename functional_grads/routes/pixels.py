"""The vectorised and factored routes over pixels: one forward pass, and a `vmap` of the backward."""

from __future__ import annotations

import torch
from torch import Tensor

from ..execution.job import Sink
from .passes import Pass
from .problem import Problem
from .samples import Vectorised


def basis(pixels: range, like: Tensor) -> Tensor:
    """Rows `pixels` of the identity matrix of `like`, a vector."""
    seeds = torch.zeros((len(pixels), len(like)), dtype=like.dtype, device=like.device)
    seeds.diagonal(pixels.start).fill_(1)
    return seeds


class AcrossPixels(Vectorised):
    probe_rows = 2

    def __init__(self, problem: Problem, taps: bool, traced: bool = False) -> None:
        super().__init__(problem, taps, traced)
        self._last: Pass | None = None

    def prepare(self) -> None:
        if self._last is None:
            self.forward(0)

    def forward(self, sample: int) -> Pass:
        """The sample's forward pass, which all its chunks share."""
        if self._last is None or self._last.samples[0] != sample:
            self._last = None
            made = Pass(self.problem, [sample], taps=self.taps, rewrite=True, traced=self.traced)
            self._last = self.observe(made)
        return self._last

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.problem.segments(rows):
            for sample in segment.samples:
                first = segment.number(sample, segment.pixels.start)
                fold = sink.open(slice(first, first + len(segment.pixels)))
                seeds = basis(segment.pixels, self.forward(sample).outputs[segment.output])
                self.forward(sample).rows(segment.output, seeds, fold)
