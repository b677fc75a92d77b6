"""`pixel_jacobian` of a convolutional network: a pixel's backward pass covers only its cone."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.call import Reductions, Route, Routes, Segment
from ..engine.chunks import Fold, Sink, Values, index_of
from ..engine.driver import Run
from ..engine.memory import measure
from ..engine.passes import Pass
from ..errors import NeedsStatistics, Unsupported
from ..forward.columns import columns_needed
from ..interpreter.graph import survey
from ..ops import Cut
from ..ops import windows as w
from ..ops.steps import each
from ..reduce.pairs import in_blocks
from ..routes.pixels import PixelCall
from ..rows import Rows, assemble
from .cone import Blocks, Cone, Node, crops_of, full_work
from .geometry import Cause, Path, ends_of, field_along
from .pattern import unravelled
from .tiler import Position, PositionTiler
from .trace import Trace, Traced

_LEAST_GAIN = 4
_LEAST_WORK = 500_000
"""A whole backward pass that is cheaper than this, in pointwise operations, is as good."""
_FEW_ROWS = 8
"""For fewer rows than this, even one pass over the whole image would be most of the cost."""
_FEW_COLUMNS = 64
"""So few columns in forward mode are not worth a trace."""
_CHUNK = 2**12


def cone_routes(call: PixelCall, reductions: Reductions, create_graph: bool) -> Routes:
    """The route through cones, if one of the call's arguments is an image.

    What has stopped the colouring of `structure_routes`, which then warn, would stop it too.
    """
    if create_graph or call.warnings or call.mode == "forward" or _image(call) is None:
        return
    columns = math.inf if call.mode == "reverse" else columns_needed(reductions, call.leaves)[0]
    if columns > _FEW_COLUMNS:
        yield PixelCones(call, reductions, columns)


class WeightTrace(Trace):
    """A trace with differentiated weights: each use of one must be a step that gives its rows."""

    @cached_property
    def paths(self) -> list[Path]:
        """The spatial axes of the image."""
        return [Path(self.root, axis, in_runs=True) for axis in range(2, len(self.root.shape))]

    def real(self, tensor: Traced, operation: str) -> Tensor:
        if tensor.node.live:
            self.give_up(str(Cause(operation, self._is_global)))
        return super().real(tensor, operation)

    def is_constant(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None:
            base = torch_private.base_of(tensor)
            if base is None or id(base) not in self.weights or not _is_reshape(tensor, base):
                self.give_up("a layer's weight is computed from other tensors")
            self.weights[id(tensor)] = base
        return super().is_constant(tensor)

    def accepts(self, node: Node) -> bool:
        assert node.step is not None and node.call is not None
        covered = [*node.step.weights(), *(operand.value for operand in node.inputs)]
        used = {id(t) for t in trees.operands(node.call[1:])} & self.weights.keys()
        if node.live and not used <= set(map(id, covered)):
            self.give_up(f"`{node.name}` has no windowed gradient for its weight")
        if node.live and 64 * node.shape.numel() > self.root.shape.numel():  # not some statistic
            for path in self.paths:
                for place in map(path.follow(self.nodes).places.get, node.inputs):
                    if isinstance(place, Cause):
                        self.give_up(str(place))
        return True


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    same = base.is_contiguous() and view.is_contiguous() and base.numel() == view.numel()
    return same and not survey([view], [base], {}).functions


class PixelCones(Route):
    """Each pixel's row from a backward pass on its own cone, many pixels in a batch."""

    name = "cone"
    probe_rows = 2
    rows_per_pass = 4  # batches are made inside a chunk, so a larger one takes no more memory

    def __init__(self, call: PixelCall, reductions: Reductions, columns: float) -> None:
        """`columns` is the number of passes that forward mode would take."""
        self.call, self.columns = call, columns
        self.whole_rows = not reductions or any(r.writes_rows or r.holds for r in reductions)
        self.sample: int | None = None

    def notes(self) -> list[str]:
        return [f"each pixel's backward pass covers its own cone, 1/{self.gain:.0f} of the work"]

    def room_for(self, nbytes: int) -> int:
        """The tiler's half of the budget. The other is for the reductions and the weights' rows."""
        return self.call.budget.total() // 2

    def require(self, nbytes: int, what: str) -> None:
        if nbytes > self.room_for(nbytes):
            raise Unsupported(f"{what} does not fit in the memory")

    def prepare(self) -> None:
        if self.sample is None:
            self._open(0)

    def own_size(self, run: Run) -> int | None:
        """Batches are made inside a chunk, so only the rows that wait for their blocks limit it."""
        if not all(in_blocks(reduction) and not reduction.holds for reduction in run.reductions):
            return None
        self.prepare()
        return max(1, min(_CHUNK, self.room_for(0) // 2 // run.layout.row_bytes))

    def plan(self, run: Run) -> tuple[int, int]:
        self.prepare()
        call, settings = self.call, self.call.settings
        count = call.layout.count
        size = min(count, _CHUNK) if settings.automatic else settings.fixed_size(count)
        pixels = self.tilers[0].order(self.chosen[0])[:size].tolist()
        own = self.tilers[0].peak_bytes(self._positions(0, pixels)) if pixels else 0
        return size, max(call.budget.peak(measure(partial(self._require_finite, 0)), 0), own)

    def _open(self, sample: int) -> None:
        call, self.sample = self.call, None
        outputs = self._trace(sample)
        if (4 * self.columns if len(call.samples) > 1 else self.columns) < self._rows_each():
            raise Unsupported("there are fewer columns than rows")
        self.tilers = [self._tiler(output) for output in outputs]
        self.chosen = [call.layout.elements(n, sample) for n in range(len(outputs))]
        if call.settings.memory is None:
            self._require_finite(sample)
        else:
            cost = measure(partial(self._require_finite, sample))
            self.require(cost.fixed // 2, "one pass over the image")
        self.sample = sample

    def _require_finite(self, sample: int) -> None:
        """Zero times an infinite derivative is NaN, wherever in the image it is.

        For a few rows only the image itself is looked at, as it is for a cotangent's zeros.
        """
        self.call.forget_evaluations()
        if self._rows_each() < _FEW_ROWS:
            image = self.trace.root.value
            if image is not None and not image.sum().isfinite():
                raise Unsupported("the image holds a NaN or an infinity")
            return
        whole = Pass(self.call, [sample])
        for output, values in enumerate(whole.outputs):
            grads = whole.pull({output: torch.zeros_like(values)})
            if any(grad.isnan().any() for grad in grads.values()):
                raise Unsupported("a NaN or an infinity reaches rows from outside their cones")

    def _trace(self, sample: int) -> list[Node]:
        call, place = self.call, _image(self.call)
        assert place is not None
        values, wrt = call.arguments.of_samples([sample], detach=True), call.arguments.wrt
        weights = {p: values[p].requires_grad_() for p in wrt if p != place}
        self.leaf_of = {id(weight): wrt.index(p) for p, weight in weights.items()}
        self.input_leaf = wrt.index(place) if place in wrt else None
        self.trace = trace = WeightTrace(values[place], list(weights.values()), place in wrt)
        self.device = trace.root.device
        outputs = traced(call, trace, values, place, sample)
        self.leaf_of = {key: self.leaf_of[id(leaf)] for key, leaf in trace.weights.items()}
        return outputs

    def _tiler(self, output: Node) -> PositionTiler:
        trace = self.trace
        for path in trace.paths:
            if isinstance(place := path.follow(trace.nodes).places.get(output), Cause):
                raise Unsupported(str(place))
            if place is None:
                raise Unsupported("an output is not a map of the input")
        ends = ends_of(trace.nodes, trace.root, output)[2:]
        fields = [end if isinstance(end, Cause) else field_along(end, output) for end in ends]
        dense = self.whole_rows or self.input_leaf is not None
        extra = self.call.layout.row_bytes if dense else 0
        cones = PositionTiler(trace, output, fields, self, self._has_weights, extra)
        work = full_work([node for node in trace.nodes if node.live])
        self.gain = work / max(cones.row_work, 1)
        if not self.pays(work):
            raise Unsupported("a pixel's cone is not much cheaper than the whole image")
        return cones

    def pays(self, work: float) -> bool:
        """Whether cones beat backward passes over the whole image, of `work` each."""
        share = min(self._rows_each() / _FEW_ROWS, 1)
        return work * share >= _LEAST_WORK and self.gain >= _LEAST_GAIN

    def _rows_each(self) -> float:
        return self.call.layout.count / len(self.call.samples)

    def _leaves(self, node: Node) -> list[int | None]:
        """For each of a step's weights, the leaf that it is."""
        assert node.step is not None
        return [self.leaf_of.get(id(weight)) for weight in node.step.weights()]

    def _has_weights(self, node: Node) -> bool:
        return any(leaf is not None for leaf in self._leaves(node))

    def _positions(self, output: int, pixels: Sequence[int]) -> list[Position]:
        shape, chosen = self.tilers[output].output.shape, self.chosen[output]
        along = unravelled(chosen[list(pixels)], shape)
        return list(zip(*[places.tolist() for places in along], strict=True))

    def compute_all(self, run: Run) -> Values | None:
        """Tile by tile: chunks of consecutive rows would part a tile's channels and lines."""
        call, settings = self.call, self.call.settings
        if not settings.automatic or any(reduction.paired for reduction in run.asked):
            return None
        self.prepare()
        run.require_room()
        orders: dict[tuple[int, int], Tensor] = {}

        def fill(span: slice, sink: Sink) -> None:
            for segment in call.segments(span):
                for sample in segment.samples:
                    self._reopen(sample)
                    if (key := (sample, output := segment.output)) not in orders:
                        orders.clear()
                        orders[key] = self.tilers[output].order(self.chosen[output])
                    pixels = orders[key][segment.pixels.start : segment.pixels.stop]
                    own = segment._replace(samples=range(sample, sample + 1))
                    self._fill(own, sorted(pixels.tolist()), sink)

        return run.collect(fill, _CHUNK)

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            self._fill(segment, segment.pixels, sink)

    def fill_some(self, numbers: Sequence[int], sink: Sink) -> None:
        for segment, pixels in self.call.scattered(numbers):
            self._fill(segment, pixels, sink)

    def _reopen(self, sample: int) -> None:
        if sample != self.sample:
            self._open(sample)

    def _fill(self, segment: Segment, pixels: Sequence[int], sink: Sink) -> None:
        for sample in segment.samples:
            self._reopen(sample)
            if not self.trace.constants.unchanged():
                raise Unsupported("the weights or the input have changed")
            positions = self._positions(segment.output, pixels)
            for (numbers, cone), seeds, values in self.tilers[segment.output].passes(positions):
                rows = [segment.number(sample, pixels[n]) for n in numbers]
                fold = sink.open(
                    index_of(rows) if rows == sorted(rows) else torch.tensor(rows, device="cpu")
                )
                with torch.no_grad():
                    self._fold(cone, seeds, values, len(numbers), fold)
                fold.close()

    def _fold(self, cone: Cone, seeds: Blocks, values: Blocks, count: int, fold: Fold) -> None:
        """Hand each leaf on at its last use, while its windows are still in the cache."""
        specs, uses = self.call.leaves, defaultdict[int, list[tuple[Rows, Any]]](list)
        ends = {
            node: self.leaf_of.get(id(node.value), self.input_leaf)
            for node in cone.windows
            if node.step is None
        }
        waiting = Counter(leaf for node, _, _ in cone.visits for leaf in self._leaves(node))
        waiting.update(ends.values())

        def add(leaf: int, rows: Rows | Tensor) -> None:
            uses[leaf].append((specs[leaf].rows(rows) if isinstance(rows, Tensor) else rows, None))
            waiting[leaf] -= 1
            if not waiting[leaf]:
                own = uses.pop(leaf)
                fold.add(leaf, assemble(own, specs[leaf].zeros(count)) if own[1:] else own[0][0])

        def visit(node: Node, cut: Cut, grad: Tensor) -> None:
            if node.step is not None and self._has_weights(node):
                grad, crop = each(grad, count), crops_of(node, cut, values)[0]
                for place, leaf in enumerate(self._leaves(node)):
                    if leaf is not None:
                        add(leaf, node.step.weight_rows(place, grad, crop))

        for node, block in cone.pull(seeds, values, visit).items():
            leaf = ends[node]
            assert leaf is not None
            add(leaf, each(w.move(block, w.whole(node.shape)), count))
        for leaf, spec in enumerate(specs):
            if leaf not in waiting:
                fold.add(leaf, assemble([], spec.zeros(count)))


def traced(call: PixelCall, trace: Trace, values: list[Any], place: int, sample: int) -> list[Node]:
    """Run `fn` with the trace's input at `place`. The node of each output that has rows."""
    with call.context(sample=sample if call.split else None) as context, trace:
        values[place] = trace.input()
        try:
            result, _ = call.evaluate(context, values)
        except NeedsStatistics:
            trace.give_up("a BatchNorm takes the whole batch's statistics")
        trace.verify()
        if context.hooks:
            trace.give_up("the function attaches a backward hook")
        leaves = trees.flatten(result)[0]
        ends = [trace.resolved(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        if call.autograd_state.grad:
            own = [*trace.weights.values(), *[crossing.leaf for crossing in trace.frontier]]
            call.findings.close_over(context.survey(trace.constants.tensors(), own).closed)
    call.outputs(trees.map_tensors(_blank, result))
    outputs = [ends[place] for place in call.findings.outputs.picks]
    if crossings := trace.crossings([end for end in outputs if isinstance(end, Tensor)]):
        raise Unsupported(str(Cause(crossings[0].operation, crossings[0].is_global)))
    nodes = [end for end in outputs if isinstance(end, Node) and end.live]
    if len(nodes) < len(outputs):
        raise Unsupported("an output is not a map of the input")
    call.findings.reached = True
    return nodes


def _image(call: PixelCall) -> int | None:
    """The place of the argument to trace: the largest batch of images that is not a weight."""
    arguments = call.arguments
    images = [
        place
        for place, value in enumerate(arguments.values)
        if type(value) is Tensor and value.is_floating_point() and value.layout == torch.strided
        if value.ndim >= 3
        and value.numel()
        and (place not in arguments.wrt or len(arguments.wrt) == 1)
    ]
    place = max(images, key=lambda place: arguments.values[place].numel(), default=None)
    shared = all(arguments.axes[p] is None for p in arguments.wrt if p != place)
    return place if shared and not any(leaf.dtype.is_complex for leaf in call.leaves) else None


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
