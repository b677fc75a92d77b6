"""The routes of `input_patch_grad`: through the cone, or computing everything and cropping."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..locality.graph import Node
from ..locality.patch import Patch
from ..locality.patches import PatchCone, stacked, unstacked
from ..locality.schedule import PatchTrace, Schedule
from ..ops.footprints.windows import Block, dense
from .cone_function import LocalFunction, WholePass

_AIM = 0.85
"""The share of the budget that a tile's estimate may fill."""

Seeds = Callable[[Any], list[tuple[Tensor, Tensor, bool]]]
"""From `fn`'s result: each output, its cotangent, and whether that may hold zeros."""


class PatchRoute:
    """`open()` runs the function; `gradients(numbers)` then gives those patches of each image."""

    name: str
    aux: Any
    size: int
    """Patches at a time."""
    order: list[int]
    """The patches' numbers, so that those which share a batch are next to each other."""

    def __init__(
        self, function: LocalFunction, patches: Sequence[Sequence[Patch]], seeds: Seeds
    ) -> None:
        self.function, self.patches, self.seeds = function, patches, seeds
        self.order = list(range(len(patches)))
        self.size = function.settings.fixed_size(len(patches))

    @property
    def label(self) -> str:
        return self.name

    def open(self) -> None:
        raise NotImplementedError

    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]:
        raise NotImplementedError

    def notes(self) -> list[str]:
        return ["one ordinary pass over the whole input, then indexing"]


class Crop(PatchRoute):
    """The reference."""

    name = "crop"
    create_graph = False

    def open(self) -> None:
        seeds: list[Tensor] = []

        def pick(result: Any) -> list[Tensor]:
            found = self.seeds(result)
            seeds[:] = [seed for _, seed, _ in found]
            return [output for output, _, _ in found]

        with self.function.limited():
            whole = WholePass(self.function, pick, self.create_graph)
            self.aux, self.grads = whole.aux, whole.gradients(seeds)

    def gradients(self, numbers: Sequence[int]) -> list[list[Tensor]]:
        return [
            [
                _picked(unstacked(dense(grad), [patch.box])[0], patch)
                for grad, patch in zip(self.grads, self.patches[number], strict=True)
            ]
            for number in numbers
        ]


class TracedCrop(Crop):
    create_graph = True


class Cones(PatchRoute):
    name = "cone"

    @property
    def label(self) -> str:
        return "cone" if self.trace.whole_because is None else "crop"

    def open(self) -> None:
        function, settings = self.function, self.function.settings
        (x,), boxes = function.images, [patch.box for (patch,) in self.patches]
        size = None if settings.automatic else self.size
        self.trace = trace = PatchTrace(x.detach(), boxes, size, function, settings.memory is None)
        self.schedule: Schedule | None = None
        self._shared: Block | None = None
        with function.context() as context, trace, function.limited():
            result, aux = function.evaluate(context, [trace.input()])
            trace.verify()
            ends = [(trace.resolved(out), seed, sparse) for out, seed, sparse in self.seeds(result)]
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
            function.note_closed(context, outputs + values + trace.constants.tensors(), leaves)
            own = iter(values)
            self.aux = trees.map_tensors(lambda _: next(own), aux)
            seeds = seeds if trace.recording else {}
            self._cross(real, seeds)
        if not seeds:
            raise function.unreached()
        if seeds.keys() == {trace.root}:
            self.schedule, self._shared = None, dense(seeds[trace.root])
            return
        if self.schedule is None:
            self.schedule = Schedule(trace, seeds, sparse)
        self.size = self.size if size else self.schedule.size
        self.order = [number for own in self.schedule.classes for number in own]
        if settings.memory is not None and self.schedule.largest.peak_bytes > settings.memory:
            what = "the cone of a single element, with the forward pass that it reads,"
            function.require(self.schedule.largest.least_bytes(), what)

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
        alone = len(self.patches) == 1 and schedule is not None
        return [[_picked(found[number], self.patches[number][0], alone)] for number in numbers]

    def _run(self, cone: PatchCone) -> Block:
        self.function.require_unchanged(self.trace)
        room = self.function.room_for(0)
        room = room if cone.fits(room) else self.function.room_for(cone.peak_bytes)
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


def _picked(box: Tensor, patch: Patch, alone: bool = False) -> Tensor:
    """Unless the box is `alone` in its memory, a copy: results neither overlap nor keep more."""
    picked = box[patch.local]
    return picked if alone and picked.numel() == box.numel() else picked.clone()
