"""Reverse mode over pixels: `jacrev`, or where chunks share a forward pass, its two halves."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.budget import keep_freed_pages
from ..engine.call import Call, Segment
from ..engine.collect import Fold, Sink, index_of
from ..engine.meter import Cost
from ..engine.passes import Evaluation, Pass, Result
from ..engine.route import Route
from ..gram.gram_run import run_class
from ..interpreter import Batch
from ..ops import mend_distances
from ..ops.footprints.windows import indices
from ..rows.layout import PixelLayout
from .factored import Vectorised, fold_rows

_CPU_CHUNK_BYTES = 3 * 2**23  # about a last-level cache
_FEWEST_ROWS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class PixelCall(Call):
    """A call whose number of rows only an evaluation shows. The next route may reuse that one."""

    run_class = staticmethod(run_class)

    mode: str
    pixels: Any = None
    warnings: list[str] = field(default_factory=list, init=False)
    """What it costs that an accelerator has stepped down, for the reverse route to say."""
    spare: list[Pass] = field(default_factory=list, init=False)

    @property
    @abstractmethod
    def layout(self) -> PixelLayout: ...

    def firsts(self, output: int) -> Sequence[int]:
        """Where each evaluation's rows of an output start, and where the last one's end."""
        picks, (rows, _) = self.layout.picks[output], list(self.layout.groups())[output]
        if isinstance(picks, list):
            return list(accumulate(map(len, picks), initial=rows.start))
        each = (rows.stop - rows.start) // len(self.samples)
        return (
            range(rows.start, rows.stop + 1, each)
            if each
            else [rows.start] * (len(self.samples) + 1)
        )

    def rows_of(self, sample: int) -> Iterator[tuple[slice, slice]]:
        """For each output, a sample's rows among the call's and among its evaluation's own."""
        first = 0
        for output in range(len(self.layout.shapes)):
            start, stop = self.firsts(output)[sample : sample + 2]
            yield slice(start, stop), slice(first, first + stop - start)
            first += stop - start

    def segments(self, rows: slice) -> Iterator[Segment]:
        """Where evaluations differ in their rows, each has segments of its own."""
        every = [self.firsts(output) for output in range(len(self.layout.shapes))]
        if all(isinstance(firsts, range) for firsts in every):
            yield from super().segments(rows)
            return
        for output, firsts in enumerate(every):
            start, stop = max(rows.start, firsts[0]), min(rows.stop, firsts[-1])
            while start < stop:
                sample = bisect_right(firsts, start) - 1
                first, end = firsts[sample], min(stop, firsts[sample + 1])
                pixels = range(start - first, end - first)
                yield Segment(output, range(sample, sample + 1), pixels, first, 0)
                start = end

    def scattered(self, numbers: Sequence[int]) -> Iterator[tuple[Segment, list[int]]]:
        """Any rows, as the pixels of one output and sample at a time, in their order."""
        found: dict[tuple[int, int], list[int]] = defaultdict(list)
        every = [self.firsts(output) for output in range(len(self.layout.shapes))]
        for number in numbers:
            output = next(n for n, firsts in enumerate(every) if number < firsts[-1])
            sample = bisect_right(every[output], number) - 1
            found[sample, output].append(number - every[output][sample])
        for (sample, output), pixels in sorted(found.items()):
            first = every[output][sample]
            yield Segment(output, range(sample, sample + 1), range(0), first, 0), pixels

    def advice(self) -> list[str]:
        """For `explain`, where every backward pass goes through what looks like a whole batch."""
        arguments, count = self.arguments, (*self.layout.outputs[0], 0)[0]
        data = [v for n, v in enumerate(arguments.values) if n not in arguments.wrt]
        batched = any(
            t.shape[:1] == (count,)
            for t in trees.tensors(data) or arguments.differentiated
            if t.ndim > 1 and not t.is_nested
        )
        if self.split or count < 2 or not batched or self.layout.count < 2 * count:
            return []
        return [
            f"each backward pass covers all {count} entries of axis 0; if they are independent "
            f"samples, `in_dims` makes the call up to {count}× cheaper"
        ]

    def rows_each(self, taps: bool, create_graph: bool, plain: bool = False) -> int:
        """How many rows one evaluation has."""
        if self.findings.outputs is None:
            self.keep(self.evaluation(0, taps, create_graph, plain))
        return self.layout.count // len(self.samples)

    def evaluation(self, sample: int, taps: bool, create_graph: bool, plain: bool = False) -> Pass:
        """A sample's forward pass: the `vjp` half of `jacrev`, unless it is to be `plain`."""
        spare = self.spare.pop() if self.spare else None
        budgeted = self.settings.memory is not None
        metered = budgeted and torch_private.dispatch_mode_active()
        if spare is not None and spare.samples[0] == sample and not metered:
            factors = any(len(leaf.shape) > 1 for leaf in self.leaves)
            tapped = spare.tape is not None and bool(spare.tape.uses)
            fits = spare.taps == taps or not (factors if taps else tapped)
            if fits and spare.create_graph == create_graph and not (plain and spare.pullback):
                return spare
        del spare
        self.findings.aux.forget([sample])  # they belong to the evaluation that has the rows
        # For a weight that only taps reach, `vjp` makes a row of zeros, which a budget would feel.
        vjp = None if plain or create_graph or (taps and budgeted) else torch.func.vjp
        return Pass(self, [sample], vjp=vjp, taps=taps, vmap_safe=True, create_graph=create_graph)

    def keep(self, forward: Pass) -> None:
        """Leave an evaluation for the next route."""
        self.spare[:] = [forward]

    def forget_evaluations(self) -> None:
        self.spare.clear()


def once_each(elements: Tensor, like: Tensor) -> Tensor:
    """Weights for some chosen elements, so that one which `pixels` picks twice counts once."""
    _, places, counts = elements.unique(return_inverse=True, return_counts=True)
    return counts[places].to(like.device, like.dtype).reciprocal()


def pull_rows(forward: Pass, output: int, seeds: Tensor, fold: Fold) -> None:
    """Give `fold` a row for each of `seeds`, `(rows, pixels)`: the `vmap` half of `jacrev`."""
    rng, tape = forward.call.rng, forward.tape
    while forward.found.distances:
        mend_distances(forward.found.distances.pop())

    def one_row(seed: Tensor) -> dict[int, Tensor]:
        if tape is not None and tape.listener is not None:
            tape.listener.physical = Batch(range(len(seeds)), rng).unwrap
        return forward.pull({output: seed})

    every_row = torch.func.vmap(one_row, randomness=rng.under_vmap)
    fold_rows(forward, len(seeds), partial(every_row, seeds), fold)


class AcrossPixels(Vectorised):
    """One forward pass for each sample, and a `vmap` of its backward pass for each chunk."""

    probe_rows = 2
    call: PixelCall
    _last: Pass | None = None

    @property
    def uneven(self) -> bool:
        return self.call.split

    def notes(self) -> list[str]:
        return super().notes() + self.call.advice()

    def fastest_rows(self, cost: Cost) -> int | None:
        if self.call.device.type != "cpu" or self.create_graph:
            return None
        return max(_FEWEST_ROWS, _CPU_CHUNK_BYTES // max(1, cost.per_row))

    def prepare(self) -> None:
        if self._last is None:
            keep_freed_pages()
            self._forward(0)

    def _forward(self, sample: int) -> Pass:
        if self._last is None or self._last.samples[0] != sample:
            self._last = None
            self._last = self.call.evaluation(sample, self.taps, self.create_graph)
            self.observe(self._last)
        return self._last

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            self._fill(segment, segment.pixels, sink)

    def fill_some(self, numbers: Sequence[int], sink: Sink) -> None:
        for segment, pixels in self.call.scattered(numbers):
            self._fill(segment, pixels, sink)

    def _fill(self, segment: Segment, pixels: Sequence[int], sink: Sink) -> None:
        for sample in segment.samples:
            first, like = segment.number(sample, 0), self.rows_like
            size = len(pixels) if like is None else like(first + pixels[0])
            for start in range(0, len(pixels), size):
                own = sorted(pixels[start : start + size])
                output = self._forward(sample).outputs[segment.output]
                seeds = torch.zeros(len(own), len(output), dtype=output.dtype, device=output.device)
                seeds.scatter_(1, indices(own, output.device)[:, None], 1)
                fold = sink.open(index_of([first + pixel for pixel in own]))
                pull_rows(self._forward(sample), segment.output, seeds, fold)
                del output


class Jacrev(Route):
    """Dense rows, where one chunk has the forward pass to itself."""

    name = "vectorised"

    def __init__(self, call: PixelCall, create_graph: bool) -> None:
        self.call, self.create_graph = call, create_graph

    def notes(self) -> list[str]:
        return ["dense rows, all at once, from jacrev", *self.call.advice()]

    def fill(self, rows: slice, sink: Sink) -> None:
        call = self.call
        call.forget_evaluations()
        call.findings.aux.forget([0])
        evaluation = Evaluation(call, [0], vmap_safe=True, create_graph=self.create_graph)

        def pixels(*leaves: Tensor) -> tuple[Tensor, Result]:
            outputs, aux = evaluation(*leaves)
            for node in evaluation.survey(outputs, leaves).distances:
                mend_distances(node)
            return torch.cat([out.to(call.device) for out in outputs])[rows], (outputs, aux)

        every_leaf = tuple(range(len(call.leaves)))
        jacobian, (outputs, aux) = torch.func.jacrev(pixels, every_leaf, has_aux=True)(
            *evaluation.primals_for_func()
        )
        evaluation.note(outputs, aux)
        fold = sink.open(rows)
        for leaf, (spec, part) in enumerate(zip(call.leaves, jacobian, strict=True)):
            fold.add(leaf, spec.rows(part if self.create_graph else part.detach()))
        fold.close()
