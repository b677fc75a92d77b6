"""`input_patch_grad` through cones: each operation runs on the window that the patch reaches."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import trees
from ..engine.call import Call, Route
from ..engine.chunks import Sink, Values
from ..engine.driver import Run
from ..engine.memory import measure
from ..engine.recompute import has_derivatives
from ..errors import Unsupported
from ..indexing import Patch
from ..interpreter.graph import nodes_behind
from ..ops import windows as w
from ..reduce.whole import Item
from .cone import Node, Windows, compute, full_work, missing, reach_of, step_of, working_bytes
from .geometry import Cause, Path
from .tiler import PatchTile, PatchTiler
from .trace import Trace, Traced, is_global

RUNS_WHOLE = "does most of its work on the whole input, which is slow for a small patch"
_WORTH = 0.7
"""Cones are used while they take at most this share of the work that they replace."""
_LARGE = 1 / 64
"""A tensor of this share of the input's size is not a head's, and is dear to have in a cone."""
_FIRST_LAYERS = 4
"""A network that is global after no more large layers than this is not worth a cone."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchCall(Call):
    """A call with a row for each patch. `patches[n][i]` is patch `n` of image `i`."""

    patches: Sequence[Sequence[Patch]]

    @abstractmethod
    def weighed(self, result: Any) -> list[tuple[Tensor, Any]]:
        """Each output of `fn` that counts, with its part of the cotangent."""

    @abstractmethod
    def seed(self, output: Tensor, weight: Any) -> Tensor:
        """An output's part of the cotangent, in that output's shape, dtype and device."""

    def give(self, sink: Sink, number: int, grads: Sequence[Tensor]) -> None:
        """Hand the sink one patch's gradient for each image."""
        fold = sink.open(slice(number, number + 1))
        for leaf, grad in enumerate(grads):
            fold.add(leaf, Item(grad))
        fold.close()


class PatchTrace(Trace):
    """A trace that follows the first patch's reach, and gives up as soon as cones would not pay."""

    def __init__(self, call: PatchCall) -> None:
        super().__init__(call.arguments.differentiated[0])
        self.boxes, self.budget = [w.box(patch.bounds) for (patch,) in call.patches], call.budget
        settings = call.settings
        self.chunk_size = None if settings.automatic else settings.fixed_size(len(self.boxes))
        self.is_missed = True
        """False once the trace has given up only because the patch is not small enough."""
        self.computed = False
        """Whether some nodes have run at full size, after which it is too late for that."""
        self.heads: set[Node] = set()
        """The operands whose whole values the gradient of a global step will need."""
        self.cause: Cause | None = None
        """What first spread a small patch over the whole of a large tensor."""
        self._is_full = False
        self._reach: Windows = {self.root: self.boxes[0]}
        shape, box = self.root.shape, self.boxes[0]
        self._is_small = 2 * w.volume(box) <= shape.numel()
        axes = [axis for axis, extent in enumerate(shape) if 2 * box[axis].size <= extent]
        if not (self._is_small and axes):  # then only the output's end can narrow a cone
            axes = [*range(len(shape))][2:] or [len(shape) - 1]
        self._paths = [Path(self.root, axis, in_runs=True) for axis in axes]

    def tiler(
        self,
        seeds: Mapping[Node, Tensor | None],
        sparse: Collection[Node] = (),
        known: Collection[Node] = (),
    ) -> PatchTiler:
        def tile(window: w.Window) -> PatchTile:
            within = self._reach if window == self.boxes[0] else None
            return PatchTile(self, window, seeds, sparse, known, within)

        return PatchTiler(tile, self.boxes, self.chunk_size, self.budget)

    def accepts(self, node: Node) -> bool:
        if (window := reach_of(node, self._reach)) is None:
            return True
        if w.volume(window) == node.shape.numel():
            if self.is_large(node) and self._ends_the_cone(node):
                return False
            live = [place for place, operand in enumerate(node.inputs) if operand.live]
            if self._is_small:
                self.heads.update(node.inputs[place] for place in step_of(node).reads(live))
        self._reach[node] = window
        return True

    def is_large(self, node: Node) -> bool:
        return node.shape.numel() > max(_LARGE * self.root.shape.numel(), 2**12)

    def _ends_the_cone(self, node: Node) -> bool:
        """Whether to go on by ordinary autograd from a large node that the patch reaches whole."""
        places = [path.follow(self.nodes).place_in(node) for path in self._paths]
        causes = [place for place in places if isinstance(place, Cause)]
        cause = max(causes, key=lambda own: own.order) if len(causes) == len(places) else None
        if self._is_small:
            self.cause = self.cause or cause
        if self.budget.memory is not None or not (self._is_small or cause):
            return False
        self._is_full = True
        if self._layers() <= _FIRST_LAYERS and not self.computed:
            self.step_aside(f"the cone fills the result of `{node.name}`")
        return True

    def _layers(self) -> int:
        """How many large convolutions and linear layers there have been."""
        steps = [step_of(node) for node in self.nodes if self.is_large(node)]
        return sum(step.linear and step.work > 1 and bool(step.weights()) for step in steps)

    def run_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Starting again costs little in the first layers, and spares a pass without a graph."""
        nodes = [t.node for t in trees.operands((args, kwargs)) if type(t) is Traced]
        large = [node for node in nodes if node.live and self.is_large(node)]
        first = bool(large) and not self.frontier and self.budget.memory is None
        known = is_global(func, args, kwargs)
        cause = Cause(self.operation or "", known) if self._is_small and not self._is_full else None
        if first and known and self._layers() <= _FIRST_LAYERS:
            self.cause = self.cause or cause
            self.step_aside(f"`{self.operation}` needs whole tensors")
        result = super().run_real(func, args, kwargs)
        if large and any(tensor.requires_grad for tensor in trees.operands(result)):
            self.cause = self.cause or cause
            if first and self._layers() <= 1:
                self.step_aside(f"`{self.operation}` needs whole tensors")
        return result

    def step_aside(self, reason: str) -> NoReturn:
        """Give up for one ordinary pass, which is cheaper."""
        self.is_missed = self.cause is not None
        self.give_up(str(self.cause or reason))

    def fill(self, wanted: Collection[Node], operation: str, ends: Collection[Node] = ()) -> None:
        """The `heads` are kept too, to spare a second pass. Cones start from `ends` or `wanted`."""
        kept = {*wanted, *self.heads}
        if not (todo := missing(self.nodes, kept)):
            return
        if not self.computed and not self.frontier:
            live = [node for node in ends or wanted if node.live]
            if not self.pays(self.tiler(dict.fromkeys(live), known=kept).work, passes=1):
                self.step_aside(f"`{operation}` needs whole tensors")
        held = sum(node.nbytes for node in kept if node.value is None)
        passing = working_bytes(todo, lambda node: node.nbytes)
        self.budget.require(max(held, passing), f"the forward pass up to `{operation}`")
        compute(self.nodes, kept)
        self.computed = True

    def pays(self, work: float, passes: int) -> bool:
        """Whether cones of this `work` beat `passes` over the whole input, or those do not fit."""
        if work <= _WORTH * passes * full_work(self.nodes):
            return True
        made = [n.nbytes for n in self.nodes if n.step and not n.step.view and not n.in_place]
        nbytes = sum(made) + 3 * max(made, default=0) + self.root.nbytes
        return nbytes > self.budget.room_for(nbytes)


class PatchCones(Route):
    """Traces `fn` once. The gradients then go back through the patches' cones, in batches."""

    name = "cone"
    """It becomes "crop" if most of the work turns out to run at full size."""
    trace: PatchTrace | None = None
    tiler: PatchTiler | None = None

    def __init__(self, call: PatchCall) -> None:
        self.call = call
        self._real = 0
        """The elements of the gradients that ordinary autograd made, behind the frontier."""

    @property
    def is_missed(self) -> bool:
        """Once the route has stepped down: whether cones might have been much faster."""
        return self.trace is not None and self.trace.is_missed

    def notes(self) -> list[str]:
        assert self.trace is not None
        notes = [f"{len(self.trace.nodes)} operations run on windows only"]
        if self.name == "crop":
            return [
                f"most of the work runs at full size: {self.trace.cause or 'the cone fills it'}"
            ]
        if frontier := self.trace.frontier:
            notes.append(f"from `{frontier[0].operation}` on, ordinary autograd at full size")
        return notes

    def prepare(self) -> None:
        if self.tiler is not None:
            return
        call, (x, *others) = self.call, self.call.arguments.differentiated
        dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        if others or not (dense and x.is_floating_point() and x.numel() and x.ndim):
            raise Unsupported("the input is not one dense tensor of real numbers")
        self.trace = trace = PatchTrace(call)
        seeds, sparse = self._seeds(trace)
        if not seeds:
            call.refuse_unreached()
        call.findings.reached = True
        tiler, memory = trace.tiler(seeds, sparse), call.settings.memory
        if not (trace.computed or trace.frontier or trace.pays(tiler.work, passes=2)):
            call.findings.aux.forget([0])
            trace.step_aside("the cones would cover much of the input")
        if memory is not None and tiler.largest.peak_bytes > memory:
            what = "the cone of a single element, with the forward pass that it reads,"
            call.budget.require(tiler.largest.least_bytes(), what)
        self.name = "crop" if self.runs_whole(trace, tiler) else "cone"
        self.tiler = tiler

    def runs_whole(self, trace: PatchTrace, tiler: PatchTiler) -> bool:
        """Whether most of the gradients are of full size. Behind a global operation a third is
        enough, since the forward pass is whole too."""
        windows = tiler.largest.cone.windows.items()
        whole = [n for n, own in windows if n.step and w.volume(own) == n.shape.numel()]
        live = [node for node in trace.nodes if node.live]
        some, every = (self._real + sum(n.shape.numel() for n in own) for own in (whole, live))
        return some > every * (0.33 if trace.cause or self._real else 0.75)

    def _seeds(self, trace: PatchTrace) -> tuple[dict[Node, Tensor], set[Node]]:
        """Run `fn`. The gradients on the nodes where its trace ends, and which may hold zeros."""
        call, (place,) = self.call, self.call.arguments.wrt
        given = call.arguments.of_samples([0], detach=True)
        with call.context() as context, trace, call.budget.limited("the pass over the whole input"):
            given[place] = trace.input()
            result, aux = call.evaluate(context, given)
            trace.verify()
            pairs = call.weighed(result)
            ends = [(trace.resolved(y), call.seed(y, own).detach()) for y, own in pairs]
            nodes = [end for end, _ in ends if isinstance(end, Node)]
            real = [(y, seed) for y, seed in ends if isinstance(y, Tensor) and y.requires_grad]
            extras = [trace.resolved(tensor) for tensor in trees.tensors(aux)]
            if wanted := [extra for extra in extras if isinstance(extra, Node)]:
                trace.fill(wanted, "has_aux", nodes)
            if len(trace.boxes) > 1 and missing(trace.nodes, trace.heads):
                trace.fill(nodes, "the head")  # many cones behind it then share a forward pass
            values = [extra.value if isinstance(extra, Node) else extra for extra in extras]
            if call.autograd_state.grad:
                used = [y for y, _ in real] + trees.tensors(values) + trace.constants.tensors()
                leaves = [crossing.leaf for crossing in trace.frontier]
                call.findings.close_over(context.survey(used, leaves).closed)
            self._record(aux, values)
            seeds: dict[Node, Tensor] = {}
            for end, seed in ends + self._to_frontier(trace, real):
                if isinstance(end, Node) and end.live:
                    seeds[end] = seeds[end] + seed if end in seeds else seed
        weighed = zip(ends, pairs, strict=True)
        return seeds, seeds.keys() & {end for (end, _), (_, own) in weighed if torch.is_tensor(own)}

    def _record(self, aux: object, values: list[Any]) -> None:
        """Keep the aux values. One that a trace computed has no graph, but may need a gradient."""
        given, (leaves, spec) = iter(values), trees.flatten(aux)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        store = self.call.findings.aux
        store.record([0], leaves, spec, create_graph=False)
        store.differentiable |= {n for n, leaf in enumerate(leaves) if has_derivatives(leaf)}

    def _to_frontier(
        self, trace: Trace, real: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Any, Tensor]]:
        """Ordinary autograd from the real outputs, with their cotangents, to the frontier."""
        outputs, cotangents = [output for output, _ in real], [seed for _, seed in real]
        if not (crossings := trace.crossings(outputs)):
            return []
        leaves = [crossing.leaf for crossing in crossings]

        def count(grads: Sequence[Tensor | None]) -> None:
            self._real += sum(grad.numel() for grad in grads if grad is not None)

        with ExitStack() as hooks:
            for node in nodes_behind(output.grad_fn for output in outputs):
                hooks.enter_context(node.register_prehook(count))
            grads = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
        return [(own.node, grad.to_dense()) for own, grad in zip(crossings, grads, strict=True)]

    def own_size(self, run: Run) -> int:
        self.prepare()
        assert self.trace is not None and self.tiler is not None
        return self.trace.chunk_size or self.tiler.size

    def plan(self, run: Run) -> tuple[int, int]:
        whole = self.call.budget.peak(measure(self.prepare), 0)
        assert self.tiler is not None
        peak = whole + self.tiler.peak_bytes()
        return self.own_size(run), min(peak, self.call.settings.memory or peak)

    def compute_all(self, run: Run) -> Values:
        """Patches of one size class come together, so that they share batches."""
        size = self.own_size(run)
        assert self.tiler is not None
        order = [number for own in self.tiler.classes for number in own]
        return run.collect(lambda span, sink: self.fill_some(order[span], sink), size)

    def fill(self, rows: slice, sink: Sink) -> None:
        self.fill_some(range(rows.start, rows.stop), sink)

    def fill_some(self, numbers: Sequence[int], sink: Sink) -> None:
        call = self.call
        assert self.trace is not None and self.tiler is not None
        require_unchanged(call, self.trace)
        if self.name == "crop" and (cause := self.trace.cause):
            message = f"{call.settings.owner} {RUNS_WHOLE}, because {cause}."
            if message not in call.memo:
                call.memo[message] = True
                call.settings.warn(message)
        for number, box in zip(numbers, self.tiler.gradients(numbers), strict=True):
            call.give(sink, number, [call.patches[number][0].picked(box, len(call.patches) == 1)])


def require_unchanged(call: Call, trace: Trace) -> None:
    if not trace.constants.unchanged():
        problem = "the input or the weights changed while the stream was being read."
        call.refuse(RuntimeError, f"{problem} Finish it first, or start again.")
