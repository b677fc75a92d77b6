"""Samples side by side: a `vmap` of one sample's loss, and its gradient.

Each sample gets a view of the weights to itself, and samples cannot mix under `vmap`. So one
backward pass from the sum of their losses leaves each sample's gradient in its own view.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.call import Segment
from ..engine.collect import index_of
from ..engine.passes import Pass, Result
from ..engine.route import Sink
from ..errors import Disagreement, Unsupported
from ..interpreter import Batch
from .factored import Vectorised, fold_rows

_PLAIN = (Tensor, bool, int, float, complex, str, torch.Size, type(None))


class SamplesPass(Pass):
    """A pass whose primals and outputs have the samples on axis 0."""

    def arguments(self) -> list[Any]:
        """The function sees only views of the weights, so they need no detaching for its sake."""
        arguments = self.call.arguments
        return arguments.of_samples(self.samples, not self.create_graph, unseen=arguments.wrt)

    def primal(self, place: int) -> Tensor:
        value, axis = self.values[place], self.call.arguments.axes[place]
        if isinstance(axis, int):
            return value.movedim(axis, 0)
        return value.expand(len(self.samples), *value.shape)

    def leaves_for_autograd(self) -> list[Tensor]:
        """Each primal is a view of its own already."""
        return [t if t.requires_grad else t.requires_grad_() for t in self.primals]

    def __call__(self, *primals: Tensor) -> Result:
        call, count = self.call, len(self.call.leaves)

        stacked = call.arguments.stacked(self.values)

        def one_sample(*data: Tensor) -> Result:
            batch = self.context.batch = Batch(self.samples, call.rng)
            values = list(self.values)
            for place, own in zip(stacked, data, strict=True):
                values[place] = own
            # `vmap` would wrap the weights just so, after a slow walk over them as a pytree.
            result = self.run(values, [*map(batch.wrap, primals[:count]), *primals[count:]])
            if not all(isinstance(leaf, _PLAIN) for leaf in self.aux):  # it may hide tensors
                raise Unsupported("the aux values hold an object that is not a pytree")
            return result

        every_sample = torch.func.vmap(one_sample, randomness=call.rng.under_vmap)
        with self.open_context(None):
            return every_sample(*stacked.values())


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

    def _passes(self, segment: Segment) -> Iterator[Pass]:
        """Forward passes that cover the samples, split wherever they disagree on a branch."""
        options = {"taps": self.taps, "vmap_safe": True, "create_graph": self.create_graph}
        waiting: list[Sequence[int]] = [segment.samples]
        while waiting:
            group = waiting.pop()
            # Those that agree with the first sample to the end cost what it costs.
            if self.rows_like is not None:
                size = max(1, self.rows_like(segment.number(group[0], 0)) // self.rows_per_pass)
                group, later = group[:size], group[size:]
                waiting += [later] if later else []
            try:
                found = [SamplesPass(self.call, group, vjp=None, **options)]
            except Disagreement as disagreement:
                self.splits.add(disagreement.operation)
                agreeing: dict[Hashable, list[int]] = defaultdict(list)
                for sample, key in zip(group, disagreement.keys, strict=True):
                    agreeing[key].append(sample)
                waiting += reversed(agreeing.values())
            else:
                self.observe(found[0])
                yield found.pop()
