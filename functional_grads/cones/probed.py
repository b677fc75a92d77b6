"""A diagonal from probes `z`, as the sum of `z · Jᵀz`: a backward pass for each, and no rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..engine.budget import keep_freed_pages
from ..engine.chunks import chunks
from ..engine.collect import Values
from ..engine.driver import Run
from ..engine.meter import measure
from ..engine.passes import Pass
from ..engine.recompute import Part, pairing
from ..engine.route import AllAtOnce, Backward, Route
from ..errors import Disagreement, Unsupported
from ..forward.jacobian import Transposed
from ..interpreter import DefaultAutogradMode
from ..parameter_names import are_parameters
from ..reduce.diagonal import Diagonal
from ..reduce.diagonal_estimate import DiagonalEstimate, Probes
from ..reduce.reduction import Reduction
from ..reduce.sparse import Sparse
from ..routes.pixels import PixelCall, once_each
from .coloured import Coloured
from .fields import PASSES_IN_A_GRAPH
from .geometry import ShapeTrace
from .pattern import Pattern
from .pixel_route import traced

_FEW_INPUTS = 64
_SMALL_IMAGE = 2**12


class Probed(AllAtOnce):
    """With `together`, a chunk of samples goes through each pass side by side."""

    name = "probes"

    def __init__(self, call: PixelCall, create_graph: bool, together: bool) -> None:
        self.call, self.create_graph, self.together = call, create_graph, together
        self.too_few = False
        """Whether it stepped down because exact rows cost no more."""
        self._values: Values = []

    def notes(self) -> list[str]:
        return ["one backward pass for each probe"]

    def plan(self, run: Run) -> tuple[int, int]:
        """The samples in a chunk."""
        call, budget = self.call, self.call.budget

        def one_probe() -> None:
            forward = self._forward(call, range(1), create_graph=False)
            for reduction in run.reductions:
                self._probes(forward, reduction).estimate(partial(_pulled, forward), [0])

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
                pull, probes = partial(_pulled, forward), self._probes(forward, reduction)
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
            Transposed(forward, lenient=False, pulls=False)  # it raises if they are not linear
        return forward

    def _probes(self, forward: Pass, reduction: Any) -> Probes | Colours:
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
                pull, probes = partial(_pulled, forward), self._probes(forward, reduction)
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


class Colours:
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

    def _probes(self, forward: Pass, reduction: Any) -> Colours:
        assert self.colours is not None
        return Colours(self.colours, len(forward.samples), self.call.layout.wide)

    def _passes(self, reduction: Any) -> int:
        assert self.colours is not None
        return int(self.colours.max()) + 1


def _pulled(forward: Pass, probes: Tensor) -> Tensor:
    """`Jᵀ probe` for each sample, as `(samples, elements)`."""
    assert isinstance(forward.call, PixelCall)
    (output,), (picks,) = forward.outputs, forward.call.layout.picks
    assert not isinstance(picks, list)  # samples with pixels of their own take other routes
    seeds = probes if picks is None else probes[:, picks] * once_each(picks, probes)
    grad = forward.pull({0: seeds.to(output.device, output.dtype).view(output.shape)}).get(0)
    return torch.zeros_like(probes) if grad is None else grad.reshape(probes.shape).to(probes.dtype)


def structure_routes(
    call: PixelCall, reductions: Sequence[Reduction], create_graph: bool
) -> Iterator[Route]:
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
