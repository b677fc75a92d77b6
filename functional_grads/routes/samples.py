"""Rows across samples: a chunk goes under one `vmap`, and is split where its samples disagree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..engine.call import Call, Segment
from ..engine.collect import Sink, index_of
from ..engine.passes import Pass
from ..errors import Disagreement
from ..ops import Tape
from ..rows import spans
from .factored import Vectorised, fold_rows

_FEW_TRIES, _SAMPLES_FOR_A_TRY, _LARGE_GROUP = 6, 4, 8
"""Each split throws a pass away. After so many, only a large group is worth another `vmap`."""


class InTurn:
    """Plain passes of single samples, which stand together for one pass under `vmap`."""

    def __init__(self, call: Call, samples: Sequence[int], create_graph: bool) -> None:
        self.call, self.samples = call, samples
        self.tape: Tape | None = None
        self.dense: set[int] = set()
        self._run = partial(Pass, call, create_graph=create_graph)
        self._kept = {samples[0]: (first := self._run(samples[:1]))}
        self.outputs = [out.expand(len(samples), *out.shape) for out in first.outputs]

    def _row(self, sample: int, seeds: dict[int, Tensor], keep: bool) -> dict[int, Tensor]:
        """Each backward pass follows its forward pass at once, while that is in the cache."""
        forward = self._kept.pop(sample, None) or self._run([sample])
        if keep:
            self._kept[sample] = forward
        return forward.pull(seeds, keep)

    def pull(self, seeds: Mapping[int, Tensor], keep: bool) -> dict[int, Tensor]:
        rows = [
            self._row(sample, {output: seed[n] for output, seed in seeds.items()}, keep)
            for n, sample in enumerate(self.samples)
        ]
        found = {}
        for leaf, like in {leaf: grad for row in rows for leaf, grad in row.items()}.items():
            column = [row.pop(leaf) if leaf in row else torch.zeros_like(like) for row in rows]
            found[leaf] = torch.stack(column) if len(rows) > 1 else like.unsqueeze(0)
        return found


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
            for forward in self._passes(segment):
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

    def _passes(self, segment: Segment) -> Iterator[Pass | InTurn]:
        """Forward passes that cover the samples, split wherever they disagree on a branch."""
        options = {"taps": self.taps, "vmap_safe": True, "create_graph": self.create_graph}
        waiting: list[Sequence[int]] = [segment.samples]
        tries = max(_FEW_TRIES, len(segment.samples) // _SAMPLES_FOR_A_TRY)
        while waiting:
            # Under a budget, dense rows may not fit where factors do.
            if len(waiting) > tries and self.call.settings.memory is None:
                yield from self._in_turn(
                    segment, [own for own in waiting if len(own) < _LARGE_GROUP]
                )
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

    def _in_turn(self, segment: Segment, groups: list[Sequence[int]]) -> Iterator[InTurn]:
        chosen = {sample for group in groups for sample in group}
        samples = [sample for sample in segment.samples if sample in chosen]
        # Small rows are stacked, to share their reductions; a large one is not worth its copy.
        for span in spans(len(samples), 4 * self.call.layout.row_bytes):
            self.in_turn = True
            yield InTurn(self.call, samples[span], self.create_graph)
