"""The diagonal and the sparse form of an input Jacobian, from backward passes that pixels share.

In a local function, pixels that lie far apart get one *colour*, and a pass serves a whole colour.
In any function, the mean of `z · Jᵀz` over random *probes* `z` estimates the diagonal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..engine.call import AllAtOnce, Backward, Reductions, Route, Routes
from ..engine.chunks import Sink, Values, chunks
from ..engine.driver import Run
from ..engine.memory import keep_freed_pages, measure
from ..engine.passes import Pass
from ..engine.recompute import Part, pairing
from ..errors import Disagreement, Unsupported
from ..forward import require_linear
from ..interpreter import DefaultAutogradMode
from ..ops.windows import Block, dense
from ..parameter_names import are_parameters
from ..reduce.diagonal import Diagonal, DiagonalEstimate, Probes
from ..reduce.sparse import Sparse
from ..routes.pixels import PixelCall, once_each
from ..rows import Scattered
from .field_route import PASSES_IN_A_GRAPH, compute_statistics, nonfinite_gradient
from .geometry import ShapeTrace
from .pattern import Pattern
from .pixel_route import traced
from .tiler import ENTRY_BYTES, ColourTiler

_FEW_INPUTS = 64
_SMALL_IMAGE = 2**12


def structure_routes(call: PixelCall, reductions: Reductions, create_graph: bool) -> Routes:
    """The routes for `diagonal()`, `sparse()` and `diagonal_estimate()` of one image.

    If all of them step down, `call.warnings` says what the general route then costs.
    """
    wanted = any(isinstance(reduction, (Diagonal, Sparse)) for reduction in reductions)
    if not wanted or call.mode == "forward" or not _has_one_image(call):
        return
    together = len(call.samples) > 1 and call.arguments.obstacle() is None
    diagonals = all(type(reduction) is Diagonal for reduction in reductions)
    cost = "takes a backward pass for each element"
    if all(isinstance(reduction, DiagonalEstimate) for reduction in reductions):
        if together:
            yield Probed(call, create_graph, together=True)
            call.findings.aux.forget(call.samples)
        yield (probed := Probed(call, create_graph, together=False))
        if probed.too_few:
            return
        cost += ", and not for each probe"
    else:
        small = call.leaves[0].shape.numel() <= _SMALL_IMAGE and call.pixels is None
        if together and small and diagonals:
            yield ColouredSamples(call, create_graph, together)
            call.findings.aux.forget(call.samples)
        yield Coloured(call, reductions, create_graph)
        if diagonals:
            cost += ", where fg.reduce.diagonal_estimate() would take a few"
    if call.pixels is None:
        call.warnings.append(cost)


def _has_one_image(call: PixelCall) -> bool:
    """Many samples of a few numbers each are faster side by side, an element at a time."""
    x, *others = call.arguments.differentiated
    few = call.leaves[0].shape.numel() <= min(_FEW_INPUTS, call.arguments.count or 1)
    plain = x.layout == torch.strided and x.is_floating_point() and not (others or few)
    return plain and not are_parameters(call.layout_of([]).template)


class Coloured(Route):
    """A backward pass for each colour: on cones, tile by tile, or with `create_graph` on it all."""

    name = "coloured"

    def __init__(self, call: PixelCall, reductions: Reductions, create_graph: bool) -> None:
        self.call, self.create_graph = call, create_graph
        self.diagonal = all(isinstance(reduction, Diagonal) for reduction in reductions)
        self.sample: int | None = None
        self.patterns: dict[int, list[Pattern]] = {}
        """For each sample, the pattern of each output."""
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
        if self.create_graph:
            self.forward = Pass(call, [sample], create_graph=True)
        else:
            for output in outputs:
                compute_statistics(call, trace, output)
            self.tilers = [ColourTiler(trace, output, call.budget) for output in outputs]
            if any(nonfinite_gradient(call, trace, output) is not None for output in outputs):
                raise Unsupported("a NaN or an infinity reaches rows from outside their fields")
        self.sample = sample

    def own_size(self, run: Run) -> int:
        """The rows in one chunk of a stream: as many as their entries leave room for."""
        self.prepare()
        each = ENTRY_BYTES * max(1, *[pattern.width for pattern in self.patterns[0]])
        each += (
            2 * sum(r.result_bytes(run.layout) for r in run.reductions) // max(run.layout.count, 1)
        )
        return max(1, min(run.layout.count, self.call.budget.room_for(0) // (2 * each)))

    def plan(self, run: Run) -> tuple[int, int]:
        self.prepare()
        size = min(self.tilers[0].size, max(run.layout.count, 1))
        return size, max(tiler.peak_bytes for tiler in self.tilers)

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

        size = max(run.layout.count, 1) if self.create_graph else self.tilers[0].size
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
        tiles = 0 if self.create_graph else self.tilers[output].numbers(elements)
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
                grad = _pull_pixels(self.forward, output, elements, own)
                yield own, torch.zeros_like(own), dense(grad.view(self.trace.root.shape))
            return
        tiler = self.tilers[output]
        most = min(tiler.passes, self.call.settings.fixed_size(tiler.passes))
        for in_tile in _groups(keys // tiler.output.shape.numel()):
            pull = tiler.pullback(elements[pixels[in_tile]])
            passes = keys[in_tile].unique(return_inverse=True)[1]
            for batch in _groups(passes // most):
                own, order = pixels[in_tile[batch]].sort()
                numbers = passes[batch][order] % most
                yield own, numbers, pull(elements[own], numbers)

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
                    pull = partial(_pull_pixels, forward, output, elements(output, sample))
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


def _pull_pixels(forward: Pass, output: int, elements: Tensor, pixels: Tensor) -> Tensor:
    """The gradient of the sum of some of an output's chosen `elements`."""
    values, (leaf,) = forward.outputs[output], forward.call.leaves
    seed = torch.zeros(values.shape, dtype=values.dtype, device=values.device)
    seed[pixels] = once_each(elements[pixels], seed)
    return forward.pull({output: seed}).get(0, leaf.zeros(1).to(leaf.dtype)).contiguous()


def _groups(keys: Tensor) -> Sequence[Tensor]:
    """For each distinct key in turn, the places that have it."""
    keys, order = keys.sort(stable=True)
    return order.split(keys.unique_consecutive(return_counts=True)[1].tolist()) if len(keys) else []


class Probed(AllAtOnce):
    """The diagonal from a backward pass for each probe; `together` runs samples side by side."""

    name = "probes"

    def __init__(self, call: PixelCall, create_graph: bool, together: bool) -> None:
        self.call, self.create_graph, self.together = call, create_graph, together
        self.too_few = False
        """Whether it stepped down because exact rows cost no more."""
        self._values: Values = []

    def notes(self) -> list[str]:
        return ["one backward pass for each probe"]

    def plan(self, run: Run) -> tuple[int, int]:
        """The chunk size counts samples here."""
        call, budget = self.call, self.call.budget

        def one_probe() -> None:
            forward = self._forward(call, range(1), create_graph=False)
            for reduction in run.reductions:
                self._probes(forward, reduction).estimate(partial(_pull_probes, forward), [0])

        cost = measure(lambda: None, lambda: [(1, one_probe)], budget.meter("one backward pass"))
        size = budget.size(len(call.samples) if self.together else 1, cost)
        return size, budget.peak(cost, size)

    def compute_all(self, run: Run) -> Values:
        call, count = self.call, len(self.call.samples)
        keep_freed_pages()
        self._size = count if self.together else 1
        if not self.create_graph and (self.together or call.settings.memory is not None):
            self._size = self.plan(run)[0]

        def work(span: slice) -> Values:
            forward = self._forward(call, range(span.start, span.stop), self.create_graph)
            found = []
            for reduction in list[Any](run.reductions):
                pull, probes = partial(_pull_probes, forward), self._probes(forward, reduction)
                bar = chunks(range(probes.count), 1, lambda own: own.start, call.settings, "probe")
                numbers = range(probes.count) if count > self._size else (n for _, n in bar)
                found.append([t[:, reduction.columns] for t in probes.estimate(pull, numbers)])
            return found

        spans = chunks(range(count), self._size, work, call.settings, "sample")
        parts = [work(slice(0, count))] if count <= self._size else [part for _, part in spans]
        self._values = [
            [torch.cat(own).flatten().to(call.leaves[0].dtype) for own in zip(*one, strict=True)]
            for one in zip(*parts, strict=True)
        ]
        return self._values

    def _forward(self, call: PixelCall, samples: Sequence[int], create_graph: bool) -> Pass:
        if not self.together:
            forward = Pass(call, samples, create_graph=create_graph)
        else:
            try:
                forward = call.side_by_side(samples, vmap_safe=True, create_graph=create_graph)
            except Disagreement as found:
                raise Unsupported(f"the samples differ at `{found.operation}`") from None
        if (forward.context.functions or forward.context.hooks) and not create_graph:
            require_linear(forward)
        return forward

    def _probes(self, forward: Pass, reduction: Any) -> Probes | ColourProbes:
        """In `over_batches`, a sample has the signs that it would have in one call on them all."""
        layout, each = self.call.layout, len(reduction.columns)
        if each <= reduction.probes or layout.ragged or not layout.count:
            self.too_few = True
            raise Unsupported("there are no more pixels than probes, or each sample has its own")
        samples = [sample + (layout.offset or 0) // each for sample in forward.samples]
        like = torch.empty((), dtype=layout.wide, device=layout.device)
        with torch_private.outside_transforms():  # an outer `vmap` would refuse the draws
            return Probes(reduction, layout.leaves[0].shape, samples, like)

    def _passes(self, reduction: Any) -> int:
        return reduction.probes

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward:
        call, count = self.call, len(self.call.samples)
        size = max(1, self._size // (2 * PASSES_IN_A_GRAPH))

        def share(
            reduction: Any, samples: range, numbers: range, inputs: Any, seeds: list[Tensor]
        ) -> Tensor:
            with DefaultAutogradMode():
                forward = self._forward(call.with_inputs(inputs), samples, create_graph=True)
                pull, probes = partial(_pull_probes, forward), self._probes(forward, reduction)
                value: Any = sum(probes.share(z, pull(z)) for z in map(probes.probe, numbers))
            weights = seeds[0].view(count, -1)[samples.start : samples.stop]
            return pairing([value[:, reduction.columns]], [weights])

        def parts(reduction: Any) -> Iterator[Part]:
            passes = self._passes(reduction)
            for first in range(0, count, size):
                for start in range(0, passes, PASSES_IN_A_GRAPH):
                    numbers = range(start, min(start + PASSES_IN_A_GRAPH, passes))
                    yield partial(share, reduction, range(first, min(first + size, count)), numbers)

        return Backward(values[:1], partial(parts, run.reductions[place]))


class ColourProbes:
    """Probes of ones on the elements of each colour, which give a local diagonal exactly."""

    def __init__(self, colours: Tensor, samples: int, dtype: torch.dtype) -> None:
        self.colours, self.dtype = colours.expand(samples, -1), dtype
        self.count = int(colours.max()) + 1

    def probe(self, number: int) -> Tensor:
        return (self.colours == number).to(self.dtype)

    def share(self, probe: Tensor, pulled: Tensor) -> Tensor:
        return torch.where(probe == 0, 0, pulled)

    def estimate(self, pull: Callable[[Tensor], Tensor], numbers: Iterable[int]) -> list[Any]:
        return [sum(self.share(z, pull(z)) for z in map(self.probe, numbers))]


class ColouredSamples(Probed):
    """`diagonal()` of many small samples, whose traces would cost more than their passes.

    Samples that `vmap` takes together run the same operations, so one trace serves them all.
    """

    name = "coloured"
    colours: Tensor | None = None

    def notes(self) -> list[str]:
        return [f"{self._passes(None):,} backward passes serve all the samples, side by side"]

    def _forward(self, call: PixelCall, samples: Sequence[int], create_graph: bool) -> Pass:
        if call is self.call:
            values, (place,) = call.arguments.of_samples(samples[:1], True), call.arguments.wrt
            trace = ShapeTrace(values[place])
            output = traced(call, trace, values, place, samples[0])[0]
            pattern = Pattern(trace.nodes, trace.root, output)
            Diagonal().bind(call.layout)  # it refuses an output of another shape
            colours = pattern.colours(call.layout.elements(0, 0), diagonal=True).to(call.device)
            if self.colours is not None and not torch.equal(colours, self.colours):
                raise Unsupported("the samples differ in their fields")
            self.colours = colours
        forward = super()._forward(call, samples, create_graph)
        if forward.context.looped:
            raise Unsupported("an operation may differ from sample to sample")
        return forward

    def _probes(self, forward: Pass, reduction: Any) -> ColourProbes:
        assert self.colours is not None
        return ColourProbes(self.colours, len(forward.samples), self.call.layout.wide)

    def _passes(self, reduction: Any) -> int:
        assert self.colours is not None
        return int(self.colours.max()) + 1


def _pull_probes(forward: Pass, probes: Tensor) -> Tensor:
    """`Jᵀ probe` for each sample, as `(samples, elements)`."""
    assert isinstance(forward.call, PixelCall)
    (output,), (picks,) = forward.outputs, forward.call.layout.picks
    assert not isinstance(picks, list)  # samples with pixels of their own take other routes
    seeds = probes if picks is None else probes[:, picks] * once_each(picks, probes)
    grad = forward.pull({0: seeds.to(output.device, output.dtype).view(output.shape)}).get(0)
    return torch.zeros_like(probes) if grad is None else grad.reshape(probes.shape).to(probes.dtype)
