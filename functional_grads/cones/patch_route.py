"""What the routes of `input_patch_grad` share, and the plain one: a `vjp`, cropped."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..engine.call import Call
from ..engine.collect import Sink, Values
from ..engine.driver import Run
from ..engine.meter import measure
from ..engine.passes import Pass
from ..engine.recompute import has_derivatives
from ..engine.route import Route
from ..ops.footprints.windows import Block, dense, volume
from ..reduce.ragged import Item
from .graph import Node
from .patch import Patch
from .patches import PatchCone, stacked, unstacked
from .schedule import PatchTrace, Schedule
from .trace import Trace


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchCall(Call):
    """A call with a row for each patch. `patches[n][i]` is patch `n` of image `i`."""

    patches: Sequence[Sequence[Patch]]

    @abstractmethod
    def weighed(self, result: Any) -> list[tuple[Tensor, Any]]:
        """Each output of `fn` that counts, with its part of the cotangent."""

    @abstractmethod
    def seed(self, output: Tensor, weight: Any) -> Tensor:
        """That part in the output's shape, dtype and device."""


class PatchRoute(Route):
    """`open()` runs the function; `gradients(numbers)` then gives those patches of each image."""

    def __init__(self, call: PatchCall) -> None:
        self.call, self._is_open = call, False
        self.size = call.settings.fixed_size(len(call.patches))
        self.order = list(range(len(call.patches)))
        """The patches' numbers, so that those which share a batch are next to each other."""

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]: ...

    def notes(self) -> list[str]:
        return ["one ordinary pass over the whole input, then indexing"]

    def prepare(self) -> None:
        if not self._is_open:
            self.open()
            self._is_open = True

    def own_size(self, run: Run) -> int:
        self.prepare()
        return self.size

    def dearest(self, size: int) -> slice:
        volumes = [volume(patches[0].box) for patches in self.call.patches]
        first = max(0, min(volumes.index(max(volumes)), len(volumes) - size))
        return slice(first, first + size)

    def plan(self, run: Run) -> tuple[int, int]:
        cost = measure(lambda: run.collect(self.fill, n := self.own_size(run), self.dearest(n)))
        return self.own_size(run), self.call.budget.peak(cost, 0)

    def compute_all(self, run: Run) -> Values:
        size = self.own_size(run)
        return run.collect(lambda span, sink: self._give(self.order[span], sink), size)

    def fill(self, rows: slice, sink: Sink) -> None:
        self._give(range(rows.start, rows.stop), sink)

    def _give(self, numbers: Sequence[int], sink: Sink) -> None:
        for number, grads in zip(numbers, self.gradients(numbers), strict=True):
            fold = sink.open(slice(number, number + 1))
            for leaf, grad in enumerate(grads):
                fold.add(leaf, Item(grad))
            fold.close()


class Crop(PatchRoute):
    """The whole gradient, then indexing. The `plain` form, by plain autograd, is the reference."""

    name = "crop"
    warning = "computes the whole gradient and crops it, which is slow for a small patch"

    def __init__(self, call: PatchCall, create_graph: bool = False, plain: bool = False) -> None:
        super().__init__(call)
        self.create_graph, self.vjp = create_graph, None if plain else torch.func.vjp

    def open(self) -> None:
        call = self.call
        with call.budget.limited("the pass over the whole input"):
            forward = Pass(call, [0], vjp=self.vjp, create_graph=self.create_graph)
            call.require_reached()
            seeds = map(call.seed, forward.outputs, call.findings.outputs)
            grads = forward.pull(dict(enumerate(seeds)), keep=False)
        images = enumerate(call.arguments.differentiated)
        self.grads = [grads[n] if n in grads else torch.zeros_like(x) for n, x in images]

    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]:
        return [
            [
                picked(unstacked(dense(grad), [patch.box])[0], patch)
                for grad, patch in zip(self.grads, self.call.patches[number], strict=True)
            ]
            for number in numbers
        ]


def picked(box: Tensor, patch: Patch, alone: bool = False) -> Tensor:
    """Unless the box is `alone` in its memory, a copy: results neither overlap nor keep more."""
    found = box[patch.local]
    return found if alone and found.numel() == box.numel() else found.clone()


def require_unchanged(call: Call, trace: Trace) -> None:
    if not trace.constants.unchanged():
        problem = "the input or the weights changed while the stream was being read."
        call.refuse(RuntimeError, f"{problem} Finish it first, or start again.")


# A patch's gradient through its cone: the `vjp` of the function of the patch alone.


_AIM = 0.85
"""The share of the budget that a tile's estimate may fill."""


class Cones(PatchRoute):
    @property
    def name(self) -> str:  # type: ignore[override]
        return "cone" if self.trace.whole_because is None else "crop"

    def open(self) -> None:
        call, settings = self.call, self.call.settings
        (x,), (place,) = call.arguments.differentiated, call.arguments.wrt
        boxes = [patch.box for (patch,) in call.patches]
        size = None if settings.automatic else self.size
        self.trace = trace = PatchTrace(
            x.detach(), boxes, size, call.budget, settings.memory is None
        )
        self.schedule: Schedule | None = None
        self._shared: Block | None = None
        given = call.arguments.of_samples([0], detach=True)
        with call.context() as context, trace, call.budget.limited("the pass over the whole input"):
            given[place] = trace.input()
            result, aux = call.evaluate(context, given)
            trace.verify()
            pairs = call.weighed(result)
            ends = [(trace.resolved(y), call.seed(y, w), isinstance(w, Tensor)) for y, w in pairs]
            extras = [trace.resolved(tensor) for tensor in trees.tensors(aux)]
            nodes = [end for end, _, _ in ends if isinstance(end, Node)]
            if wanted := [extra for extra in extras if isinstance(extra, Node)]:
                trace.fill(wanted, "has_aux", nodes)
            if trace.recording:
                trace.share_heads(nodes)
            seeds, sparse = _by_node(ends)
            if trace.undecided:
                self.schedule = Schedule(trace, seeds, sparse)
                if not trace.pays(self.schedule, passes=2):
                    trace.go_whole(nodes, "the cones would cover much of the input")

            real = [(self._value(end), seed) for end, seed, _ in ends if self._is_real(end)]
            values = [self._value(extra) for extra in extras]
            outputs, leaves = [out for out, _ in real], [c.leaf for c in trace.frontier]
            if call.autograd_state.grad:
                used = outputs + values + trace.constants.tensors()
                call.findings.close_over(context.survey(used, leaves).closed)
            self._record(aux, values)
            seeds = seeds if trace.recording else {}
            self._cross(real, seeds)
        if not seeds:
            call.refuse_unreached()
        call.findings.reached = True
        if seeds.keys() == {trace.root}:
            self.schedule, self._shared = None, dense(seeds[trace.root])
            return
        if self.schedule is None:
            self.schedule = Schedule(trace, seeds, sparse)
        self.size = self.size if size else self.schedule.size
        self.order = [number for own in self.schedule.classes for number in own]
        if settings.memory is not None and self.schedule.largest.peak_bytes > settings.memory:
            what = "the cone of a single element, with the forward pass that it reads,"
            call.budget.require(self.schedule.largest.least_bytes(), what)

    def _record(self, aux: object, values: list[Tensor]) -> None:
        """A value that a trace computed has no graph, though it may depend on the input."""
        given, (leaves, spec) = iter(values), trees.flatten(aux)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        store = self.call.findings.aux
        store.record([0], leaves, spec, create_graph=False)
        store.differentiable |= {n for n, leaf in enumerate(leaves) if has_derivatives(leaf)}

    def _is_real(self, end: Node | Tensor) -> bool:
        return not isinstance(end, Node) or not self.trace.recording

    @staticmethod
    def _value(end: Node | Tensor) -> Tensor:
        value = end.value if isinstance(end, Node) else end
        assert value is not None
        return value

    def _cross(self, real: list[tuple[Tensor, Tensor]], seeds: dict[Node, Tensor]) -> None:
        """Ordinary autograd from the real outputs to the frontier, whose gradients join `seeds`."""
        real = [(output, seed) for output, seed in real if output.requires_grad]
        outputs, cotangents = [output for output, _ in real], [seed for _, seed in real]
        if crossings := self.trace.crossings(outputs):
            leaves = [crossing.leaf for crossing in crossings]
            grads = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
            for (node, _, _), grad in zip(crossings, grads, strict=True):
                grad = grad.to_dense() if grad.is_sparse else grad
                seeds[node] = seeds[node] + grad if node in seeds else grad

    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]:
        trace, schedule = self.trace, self.schedule
        if self._shared is None and schedule is not None and schedule.shared is not None:
            self._shared = self._run(schedule.shared)
        if self._shared is not None:
            parts = unstacked(self._shared, [trace.boxes[number] for number in numbers])
            found = dict(zip(numbers, parts, strict=True))
        else:
            assert schedule is not None
            found, asked = {}, set(numbers)
            for batch in filter(None, ([n for n in own if n in asked] for own in schedule.classes)):
                boxes = [trace.boxes[number] for number in batch]
                block = self._run(schedule.cone(stacked(boxes, trace.root.shape)))
                found.update(zip(batch, unstacked(block, boxes), strict=True))
        alone = len(self.call.patches) == 1 and schedule is not None
        return [[picked(found[number], self.call.patches[number][0], alone)] for number in numbers]

    def _run(self, cone: PatchCone) -> Block:
        require_unchanged(self.call, self.trace)
        room = self.call.budget.room_for(0)
        room = room if cone.fits(room) else self.call.budget.room_for(cone.peak_bytes)
        with torch.no_grad():
            return Block(cone.run(_AIM * room), cone.window)

    def notes(self) -> list[str]:
        trace = self.trace
        if trace.whole_because is not None:
            return [*super().notes(), f"not cone: {trace.whole_because}"]
        notes = [f"{len(trace.nodes)} operations run on windows only"]
        if trace.frontier:
            notes.append(f"from `{trace.frontier[0].operation}` on, ordinary autograd at full size")
        return notes


def _by_node(
    ends: Sequence[tuple[Node | Tensor, Tensor, bool]],
) -> tuple[dict[Node, Tensor], set[Node]]:
    seeds: dict[Node, Tensor] = {}
    for end, seed, _ in ends:
        if isinstance(end, Node) and end.live:
            seeds[end] = seeds[end] + seed.detach() if end in seeds else seed.detach()
    return seeds, {end for end, _, sparse in ends if sparse and isinstance(end, Node)}
