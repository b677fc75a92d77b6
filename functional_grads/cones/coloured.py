"""Rows of a local function's input Jacobian: pixels that lie far apart share a backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.budget import keep_freed_pages
from ..engine.collect import Sink, Values
from ..engine.driver import Run
from ..engine.passes import Pass
from ..engine.recompute import Part, pairing
from ..engine.route import Backward, Route
from ..errors import Unsupported
from ..interpreter import DefaultAutogradMode
from ..ops.footprints.windows import Block, dense
from ..reduce.diagonal import Diagonal
from ..reduce.reduction import Reduction
from ..reduce.sparse import Sparse
from ..routes.pixels import PixelCall, once_each
from ..rows.scattered import Scattered
from .colour_tiles import ENTRY_BYTES, Combs
from .fields import PASSES_IN_A_GRAPH, compute_statistics, spoilt
from .geometry import ShapeTrace
from .pattern import Pattern
from .pixel_route import traced


class Coloured(Route):
    """The passes run on cones, a tile at a time; with `create_graph`, by autograd on the whole."""

    name = "coloured"

    def __init__(
        self, call: PixelCall, reductions: Sequence[Reduction], create_graph: bool
    ) -> None:
        self.call, self.create_graph = call, create_graph
        self.diagonal = all(isinstance(reduction, Diagonal) for reduction in reductions)
        self.sample: int | None = None
        self.patterns: dict[int, list[Pattern]] = {}
        """For each sample, one for each output."""
        self._values: Values = []

    def notes(self) -> list[str]:
        colours = self.patterns[0][0].colours(self.call.layout.elements(0, 0), self.diagonal)
        shared = f"{len(colours.unique()):,} backward passes serve {len(colours):,} pixels"
        return [f"{shared}, since those that lie far apart share one"]

    def prepare(self) -> None:
        if self.sample is None:
            keep_freed_pages()
            self._open(0)

    def _open(self, sample: int) -> None:
        call, (place,), self.sample = self.call, self.call.arguments.wrt, None
        values = call.arguments.of_samples([sample], detach=True)
        self.trace = trace = ShapeTrace(values[place])
        outputs = traced(call, trace, values, place, sample)
        self.patterns[sample] = [Pattern(trace.nodes, trace.root, output) for output in outputs]
        self.elements = [call.layout.elements(n, sample) for n in range(len(outputs))]
        call.findings.reached = True
        if self.create_graph:
            self.forward = Pass(call, [sample], create_graph=True)
        else:
            for output in outputs:
                compute_statistics(call, trace, output)
            self.combs = [Combs(trace, output, call.budget) for output in outputs]
            if any(spoilt(call, trace, output) is not None for output in outputs):
                raise Unsupported("a NaN or an infinity reaches rows from outside their fields")
        self.sample = sample

    def own_size(self, run: Run) -> int:
        """For a stream."""
        self.prepare()
        each = ENTRY_BYTES * max(1, *[pattern.width for pattern in self.patterns[0]])
        each += (
            2 * sum(r.result_bytes(run.layout) for r in run.reductions) // max(run.layout.count, 1)
        )
        return max(1, min(run.layout.count, self.call.budget.room_for(0) // (2 * each)))

    def plan(self, run: Run) -> tuple[int, int]:
        self.prepare()
        size = min(self.combs[0].size, max(run.layout.count, 1))
        return size, max(combs.peak_bytes for combs in self.combs)

    def compute_all(self, run: Run) -> Values | None:
        """Tile by tile and colour by colour: consecutive rows would have every colour."""
        self.prepare()
        run.require_room()
        if any(reduction.paired for reduction in run.reductions):
            return None
        orders: dict[tuple[int, int], Tensor] = {}

        def fill(span: slice, sink: Sink) -> None:
            for output, sample, first, own in self._parts(span):
                if (sample, output) not in orders:
                    orders.clear()
                    keys = self._keys(sample, output, slice(None), self.diagonal)
                    orders[sample, output] = keys.argsort(stable=True)
                self._fill(output, sample, first, orders[sample, output][own], self.diagonal, sink)

        size = max(run.layout.count, 1) if self.create_graph else self.combs[0].size
        self._values = run.collect(fill, size)
        return self._values

    def fill(self, rows: slice, sink: Sink) -> None:
        for output, sample, first, own in self._parts(rows):
            pixels = torch.arange(own.start, own.stop, device="cpu")
            self._fill(output, sample, first, pixels, False, sink)

    def _parts(self, rows: slice, opened: bool = True) -> Iterator[tuple[int, int, int, slice]]:
        """An output, a sample, the number of their first row, and some of their pixels."""
        for segment in self.call.segments(rows):
            pixels = slice(segment.pixels.start, segment.pixels.stop)
            for sample in segment.samples:
                if opened and sample != self.sample:
                    self._open(sample)
                yield segment.output, sample, segment.number(sample, 0), pixels

    def _keys(self, sample: int, output: int, pixels: Tensor | slice, diagonal: bool) -> Tensor:
        """Pixels with one key share a pass. It orders them by tile, and then by colour."""
        elements, pattern = self.elements[output][pixels], self.patterns[sample][output]
        tiles = 0 if self.create_graph else self.combs[output].numbers(elements)
        return tiles * pattern.outputs.numel() + pattern.colours(elements, diagonal)

    def _fill(
        self, output: int, sample: int, first: int, pixels: Tensor, diagonal: bool, sink: Sink
    ) -> None:
        if not self.trace.constants.unchanged():
            raise Unsupported("the weights or the input have changed")
        pattern, (leaf,) = self.patterns[sample][output], self.call.leaves
        keys = self._keys(sample, output, pixels, diagonal)
        for own, passes, (grads, window) in self._gradients(output, pixels, keys):
            columns, places = pattern.entries(self.elements[output][own], window, diagonal)
            columns, places, passes = (t.to(leaf.device) for t in (columns, places, passes))
            grads = grads.reshape(len(grads), -1)
            values = grads[passes[:, None] % len(grads), places].masked_fill(places < 0, 0)
            fold = sink.open(own + first)
            fold.add(0, Scattered(values, columns, leaf))
            fold.close()

    def _gradients(
        self, output: int, pixels: Tensor, keys: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Block]]:
        """Some pixels in rising order, the pass that each is in, and those passes' gradients."""
        elements = self.elements[output]
        if self.create_graph:
            for group in _groups(keys):
                own = pixels[group].sort().values
                grad = _pulled(self.forward, output, elements, own)
                yield own, torch.zeros_like(own), dense(grad.view(self.trace.root.shape))
            return
        combs = self.combs[output]
        most = min(combs.passes, self.call.settings.fixed_size(combs.passes))
        for in_tile in _groups(keys // combs.output.shape.numel()):
            tile, passes = combs.around(elements[pixels[in_tile]]), _ranks(keys[in_tile])
            for batch in _groups(passes // most):
                own, order = pixels[in_tile[batch]].sort()
                numbers = passes[batch][order] % most
                yield own, numbers, tile.pull(elements[own], numbers)

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward | None:
        """A backward pass goes colour by colour too."""
        if not self._values or not all(isinstance(r, (Diagonal, Sparse)) for r in run.reductions):
            return None
        call, elements, patterns, diagonal = (
            self.call,
            self.call.layout.elements,
            self.patterns,
            self.diagonal,
        )
        evaluations = list(self._parts(slice(0, run.layout.count), opened=False))

        def parts(reduction: Any, values: list[Tensor]) -> Iterator[Part]:
            rows, columns = reduction.entries(values)

            def share(where: Any, groups: Any, inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
                output, sample, first, _ = where
                with DefaultAutogradMode():
                    forward = Pass(call.with_inputs(inputs), [sample], create_graph=True)
                    pull = partial(_pulled, forward, output, elements(output, sample))
                    found = [pull((rows[g] - first).unique()).flatten()[columns[g]] for g in groups]
                return pairing(found, [seeds[0][group] for group in groups])

            for where in evaluations:
                output, sample, first, pixels = where
                low, high = torch.searchsorted(rows, rows.new_tensor([0, pixels.stop]) + first)
                colours = patterns[sample][output].colours(elements(output, sample), diagonal)
                groups = [low + group for group in _groups(colours[rows[low:high] - first])]
                for start in range(0, len(groups), PASSES_IN_A_GRAPH):
                    yield partial(share, where, groups[start : start + PASSES_IN_A_GRAPH])

        return Backward(values[:1], partial(parts, run.reductions[place], values))


def _pulled(forward: Pass, output: int, elements: Tensor, pixels: Tensor) -> Tensor:
    """The gradient of the sum of some of an output's chosen `elements`."""
    values, (leaf,) = forward.outputs[output], forward.call.leaves
    seed = torch.zeros(values.shape, dtype=values.dtype, device=values.device)
    seed[pixels] = once_each(elements[pixels], seed)
    return forward.pull({output: seed}).get(0, leaf.zeros(1).to(leaf.dtype)).contiguous()


def _groups(keys: Tensor) -> Sequence[Tensor]:
    """For each distinct key in turn, the places that have it."""
    keys, order = keys.sort(stable=True)
    return order.split(keys.unique_consecutive(return_counts=True)[1].tolist()) if len(keys) else []


def _ranks(keys: Tensor) -> Tensor:
    return keys.unique(return_inverse=True)[1]
