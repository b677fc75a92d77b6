"""The loop: one plain backward pass for each row. It is the reference, and the last resort."""

from __future__ import annotations

import torch
from torch import Tensor

from ..engine.job import Route, Sink
from ..rows import assemble
from .call import Problem
from .passes import Pass


class Loop(Route):
    name = "loop"
    warning = "runs one row at a time, which is slow"
    rehearses = False

    def __init__(
        self, call: Problem, create_graph: bool = False, reason: str | None = None
    ) -> None:
        self.call, self.create_graph, self.reason = call, create_graph, reason
        self._last: Pass | None = None

    def notes(self) -> list[str]:
        return ["one backward pass for each row" + (f": {self.reason}" if self.reason else "")]

    def prepare(self) -> None:
        if not self.call.split:
            self._forward(0)

    def _forward(self, sample: int) -> Pass:
        if self._last is None or self._last.samples[0] != sample:
            self._last = None
            try:
                self._last = Pass(self.call, [sample], create_graph=self.create_graph)
            except Exception as error:
                if self.call.split and hasattr(error, "add_note"):
                    error.add_note(
                        f"{self.call.settings.owner} gave `fn` sample {sample} as a batch of "
                        "one. Whatever has an entry for each sample must be an argument of `fn`."
                    )
                raise
        return self._last

    def fill(self, rows: slice, sink: Sink) -> None:
        specs, count = self.call.leaves, rows.stop - rows.start
        columns: list[list[Tensor | None]] = [[] for _ in specs]
        for segment in self.call.segments(rows):
            for sample in segment.samples:
                for pixel in segment.pixels:
                    seed = torch.zeros_like(self._forward(sample).outputs[segment.output])
                    seed.view(-1)[pixel].fill_(1)
                    grads = self._forward(sample).gradients(segment.output, seed)
                    for column, grad in zip(columns, grads, strict=True):
                        column.append(
                            grad.to_dense() if grad is not None and grad.is_sparse else grad
                        )
        fold = sink.open(rows)
        for leaf, spec in enumerate(specs):
            column, columns[leaf] = columns[leaf], []
            like = next((grad for grad in column if grad is not None), None)
            if like is None:
                fold.add(leaf, assemble([], spec.zeros(count)))
            else:
                filled = [torch.zeros_like(like) if grad is None else grad for grad in column]
                fold.add(leaf, spec.rows(torch.stack(filled)))
        fold.close()
