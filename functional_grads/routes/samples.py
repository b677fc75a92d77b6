"""Rows across samples: a chunk goes under one `vmap`, and is split where its samples disagree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from ..engine.call import Segment
from ..engine.collect import Sink, index_of
from ..engine.passes import Pass
from ..errors import Disagreement
from .factored import Vectorised, fold_rows
from .loop import Loop

_FEW_TRIES, _SAMPLES_FOR_A_TRY, _LARGE_GROUP = 6, 4, 8
"""Each split throws a pass away. After so many, only a large group is worth another `vmap`."""


_ALONE, _CALLS_ALONE = "calls left whose samples run one at a time", 32
"""After so many calls, `vmap` is tried again: the data may have changed."""


class AcrossSamples(Vectorised):
    """One `vmap` of `fn` for a chunk of samples, and one backward pass for each pixel."""

    @property
    def uneven(self) -> bool:
        """Only a value that Python has seen can give a sample shapes of its own."""
        return bool(self.looped)

    def prepare(self) -> None:
        shapes = self.call.layout.shapes
        self.rows_per_pass = max(1, min((shape[1:].numel() for shape in shapes), default=1))

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            alone = list(segment.samples) if self._expects_disagreement() else []
            for forward in () if alone else self._passes(segment, alone):
                output = forward.outputs[segment.output]
                for pixel in segment.pixels:
                    if segment.per_sample == 1:
                        seeds = torch.ones_like(output)
                    else:
                        seeds = torch.zeros_like(output)
                        seeds[:, pixel].fill_(1)
                    index = index_of([segment.number(sample, pixel) for sample in forward.samples])
                    keep = pixel != segment.pixels[-1]
                    backward = partial(forward.pull, {segment.output: seeds}, keep)
                    fold_rows(forward, len(seeds), backward, sink.open(index))
                del forward, output, backward
            if alone:
                self.in_turn = True
                Loop(self.call, self.create_graph).fill_samples(segment, alone, sink)
                if not self.call.findings.alone and 2 * len(alone) > len(segment.samples):
                    self.call.memo[_ALONE] = _CALLS_ALONE

    def _expects_disagreement(self) -> bool:
        """Whether most samples of a recent call ran alone. It is asked once for a call."""
        call = self.call
        if call.findings.alone is None:
            left = call.memo.get(_ALONE, 0) if call.settings.memory is None else 0
            call.findings.alone, call.memo[_ALONE] = left > 0, max(0, left - 1)
        return call.findings.alone

    def _passes(self, segment: Segment, alone: list[int]) -> Iterator[Pass]:
        """Forward passes of samples that agree. Those that agree with few others go in `alone`."""
        options = {"taps": self.taps, "vmap_safe": True, "create_graph": self.create_graph}
        waiting: list[Sequence[int]] = [segment.samples]
        tries = max(_FEW_TRIES, len(segment.samples) // _SAMPLES_FOR_A_TRY)
        while waiting:
            # Under a budget, dense rows may not fit where factors do.
            if len(waiting) > tries and self.call.settings.memory is None:
                few = {sample for own in waiting if len(own) < _LARGE_GROUP for sample in own}
                few.update(alone)
                alone[:] = [sample for sample in segment.samples if sample in few]
                waiting, tries = [own for own in waiting if len(own) >= _LARGE_GROUP], 0
                if not waiting:
                    break
            group = waiting.pop()
            # Those that agree with the first sample to the end cost what it costs.
            if self.rows_like is not None:
                size = max(1, self.rows_like(segment.number(group[0], 0)) // self.rows_per_pass)
                group, later = group[:size], group[size:]
                waiting += [later] if later else []
            try:
                found = [self.call.side_by_side(group, **options)]
            except Disagreement as disagreement:
                self.splits.add(disagreement.operation)
                tries -= 1
                waiting += reversed(disagreement.groups(group))
            else:
                self.observe(found[0])
                yield found.pop()
