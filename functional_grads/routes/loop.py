"""The loop: one plain backward pass for each row. It is the reference, and the last resort."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product

import torch
from torch import Tensor

from ..engine.call import Call, Route, Segment
from ..engine.chunks import Sink, index_of
from ..engine.passes import Pass
from ..rows import assemble, spans


class Loop(Route):
    """`reason` says why it is the only route. `warns` is False if the user has been told why."""

    name = "loop"

    def __init__(
        self, call: Call, create_graph: bool = False, reason: str | None = None, warns: bool = True
    ) -> None:
        self.call, self.create_graph, self.reason, self.warns = call, create_graph, reason, warns
        self._last: Pass | None = None

    def notes(self) -> list[str]:
        return ["one backward pass for each row" + (f": {self.reason}" if self.reason else "")]

    def prepare(self) -> None:
        if not self.call.split:
            self._forward(0)

    def _forward(self, sample: int) -> Pass:
        call = self.call
        if self._last is None or self._last.samples[0] != sample:
            self._last = None
            try:
                with call.budget.limited("one row") if call.settings.automatic else nullcontext():
                    self._last = Pass(call, [sample], create_graph=self.create_graph)
            except Exception as error:
                if call.split and hasattr(error, "add_note"):
                    error.add_note(
                        f"{call.settings.owner} gave `fn` sample {sample} as a batch of one. "
                        "Whatever has an entry for each sample must be an argument of `fn`."
                    )
                raise
        return self._last

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            self.fill_samples(segment, segment.samples, sink)
        if self.warns and self.call.layout.count > 1:
            self.warning = "runs one row at a time, which is slow"

    def fill_samples(self, segment: Segment, samples: Sequence[int], sink: Sink) -> None:
        """Small rows are stacked, to share their reductions; a large one is not worth its copy."""
        places = list(product(samples, segment.pixels))
        for span in spans(len(places), 4 * self.call.layout.row_bytes):
            found = [self._row(segment.output, *place) for place in places[span]]
            fold = sink.open(index_of([segment.number(*place) for place in places[span]]))
            for leaf, spec in enumerate(self.call.leaves):
                column = [row.pop(leaf, None) for row in found]
                if (like := next((grad for grad in column if grad is not None), None)) is None:
                    fold.add(leaf, assemble([], spec.zeros(len(found))))
                else:
                    grads = [torch.zeros_like(like) if grad is None else grad for grad in column]
                    fold.add(leaf, spec.rows(torch.stack(grads) if found[1:] else like[None]))
            fold.close()

    def _row(self, output: int, sample: int, pixel: int) -> dict[int, Tensor]:
        forward = self._forward(sample)
        if sum(own.numel() for own in forward.outputs) == 1:  # as `backward` would, it frees all
            self._last = None
            return forward.pull({output: torch.ones_like(forward.outputs[output])}, keep=False)
        seed = torch.zeros_like(forward.outputs[output])
        seed.view(-1)[pixel].fill_(1)
        return forward.pull({output: seed})
