"""The vectorised and factored routes over samples: many forward passes side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch

from ..engine.collect import index_of
from ..engine.job import Route, Sink
from ..errors import Disagreement
from .call import Problem
from .passes import Pass


class Vectorised(Route):
    """What the routes under `vmap` have in common: they learn from each pass what to report."""

    def __init__(self, call: Problem, taps: bool, create_graph: bool = False) -> None:
        self.call, self.taps, self.create_graph = call, taps, create_graph
        self.name = "factored" if taps else "vectorised"
        self._tapped: set[int] = set()
        self._dense: set[int] = set()
        self._looped: set[str] = set()
        self._splits: set[str] = set()

    def observe(self, forward: Pass) -> Pass:
        self._looped |= forward.context.looped
        if forward.tape is not None:
            self._tapped |= forward.tape.uses.keys()
            self._dense |= forward.dense
        return forward

    @property
    def label(self) -> str:
        return "factored" if self._tapped else "vectorised"

    def notes(self) -> list[str]:
        notes = []
        if self._tapped:
            factored, leaves = len(self._tapped - self._dense), len(self.call.leaves)
            notes.append(f"{factored} of {leaves} leaves come from factors alone")
        else:
            notes.append("dense rows under vmap: no leaf is the weight of a known operation")
        if self._looped:
            notes.append(f"run for each sample in turn: {', '.join(sorted(self._looped))}")
        if self._splits:
            notes.append(f"chunks split where samples differ at: {', '.join(sorted(self._splits))}")
        return notes


class AcrossSamples(Vectorised):
    """One `vmap` of `fn` for a chunk of samples, and one plain backward pass for each pixel."""

    def prepare(self) -> None:
        shapes = self.call.layout.shapes
        self.rows_per_pass = max(1, min((shape[1:].numel() for shape in shapes), default=1))

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            for forward in self.passes(segment.samples):
                output = forward.outputs[segment.output]
                for pixel in segment.pixels:
                    if segment.per_sample == 1:
                        seeds = torch.ones_like(output)
                    else:
                        seeds = torch.zeros_like(output)
                        seeds[:, pixel].fill_(1)
                    first = segment.number(0, pixel)
                    index = index_of([first + s * segment.per_sample for s in forward.samples])
                    keep = pixel != segment.pixels[-1]
                    forward.rows(segment.output, seeds, sink.open(index), keep)
                del forward, output

    def passes(self, samples: Sequence[int]) -> Iterator[Pass]:
        """Forward passes that cover `samples`, split wherever they disagree on a branch."""
        waiting = [samples]
        while waiting:
            group = waiting.pop()
            try:
                found = [
                    Pass(
                        self.call, group, batch=True, taps=self.taps, create_graph=self.create_graph
                    )
                ]
            except Disagreement as disagreement:
                self._splits.add(disagreement.operation)
                agreeing: dict[Hashable, list[int]] = defaultdict(list)
                for sample, key in zip(group, disagreement.keys, strict=True):
                    agreeing[key].append(sample)
                waiting += reversed(agreeing.values())
            else:
                yield self.observe(found.pop())
