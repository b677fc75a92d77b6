"""Reverse mode over pixels: one forward pass, and a `vmap` of the backward pass."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import torch_private
from ..engine import Cost
from ..engine.heap import keep_freed_pages
from ..engine.job import Sink
from ..rows import Layout
from .call import Problem
from .passes import Pass
from .samples import Vectorised

_CPU_CHUNK_BYTES = 3 * 2**23  # about a last-level cache
_FEWEST_ROWS = 8


def basis(pixels: range, like: Tensor) -> Tensor:
    """Rows `pixels` of the identity matrix of `like`, a vector."""
    seeds = torch.zeros((len(pixels), len(like)), dtype=like.dtype, device=like.device)
    seeds.diagonal(pixels.start).fill_(1)
    return seeds


class PixelProblem(Problem):
    """A problem whose number of rows only an evaluation shows. The next route may reuse it."""

    mode: str
    spare: Pass | None = None
    """An evaluation that a route has made and not used."""
    warned = False
    """Whether the user has been told why this is slow."""
    _layout: Layout | None = None

    @property
    def samples(self) -> range:
        return range(self.arguments.count or 1)

    def rows_of(self, sample: int) -> Iterator[tuple[slice, slice]]:
        """For each output, a sample's rows among the job's and among its evaluation's own."""
        first = 0
        for rows, _ in self.layout.groups():
            each = (rows.stop - rows.start) // len(self.samples)
            start = rows.start + sample * each
            yield slice(start, start + each), slice(first, first + each)
            first += each

    def rows_each(self, taps: bool, create_graph: bool) -> int:
        """How many rows one evaluation has."""
        if self._layout is None:
            self.spare = self.evaluation(0, taps, create_graph)
        return self.layout.count // len(self.samples)

    def evaluation(self, sample: int, taps: bool, create_graph: bool) -> Pass:
        spare, self.spare = self.spare, None
        measured = self.settings.memory is not None and torch_private.dispatch_mode_active()
        if spare is not None and spare.samples[0] == sample and not measured:
            factors = any(len(leaf.shape) > 1 for leaf in self.leaves)
            tapped = spare.tape is not None and bool(spare.tape.uses)
            fits = spare.taps == taps or not (factors if taps else tapped)
            if fits and spare.create_graph == create_graph:
                return spare
        del spare
        self.aux.forget([sample])  # the aux values belong to the evaluation that has the rows
        return Pass(self, [sample], taps=taps, vmap_safe=True, create_graph=create_graph)

    def start_afresh(self) -> None:
        self.spare = None

    def with_inputs(self, inputs: list[Tensor]) -> Problem:
        self.start_afresh()
        return super().with_inputs(inputs)


class AcrossPixels(Vectorised):
    probe_rows = 2

    call: PixelProblem

    def __init__(self, call: PixelProblem, taps: bool, create_graph: bool = False) -> None:
        super().__init__(call, taps, create_graph)
        self._last: Pass | None = None

    def fastest_rows(self, cost: Cost) -> int | None:
        if self.call.device.type != "cpu" or self.create_graph:
            return None
        return max(_FEWEST_ROWS, _CPU_CHUNK_BYTES // max(1, cost.per_row))

    def prepare(self) -> None:
        if self._last is None:
            keep_freed_pages()
            self.forward(0)

    def forward(self, sample: int) -> Pass:
        """The sample's forward pass, which all its chunks share."""
        if self._last is None or self._last.samples[0] != sample:
            self._last = None
            self._last = self.observe(self.call.evaluation(sample, self.taps, self.create_graph))
        return self._last

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            for sample in segment.samples:
                first = segment.number(sample, segment.pixels.start)
                fold = sink.open(slice(first, first + len(segment.pixels)))
                seeds = basis(segment.pixels, self.forward(sample).outputs[segment.output])
                self.forward(sample).rows(segment.output, seeds, fold)
