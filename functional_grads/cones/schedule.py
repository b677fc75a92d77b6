"""Choosing between cones and one ordinary pass, for a set of patches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..ops.footprints import windows as w
from ..ops.footprints.windows import Window
from .cones import Windows, full_work, reach_of
from .graph import Node, compute, missing, working_bytes
from .patches import PatchCone, around, size_classes
from .real_values import Crossing
from .trace import Trace

WORTH = 0.7
"""Cones are used while they take at most this share of the work that they replace."""
LARGE = 1 / 64
"""A tensor of this share of the input's size is not a head's, and is dear to have in a cone."""
_STEP_OVERHEAD = 100_000
"""Planning and launching one step of one batch, in pointwise operations."""
_GATHERING = 1.3
_BATCH_BYTES = {"cpu": 2**24}
"""On a CPU, larger batches lose more to cache misses than they save in Python."""


class Budget(Protocol):
    def room_for(self, nbytes: int) -> int: ...

    def require(self, nbytes: int, what: str) -> None: ...


def batch_size(each: int, device: torch.device, budget: Budget) -> int:
    """How many cones of `each` bytes to run at once."""
    most = _BATCH_BYTES.get(device.type, 2**30)
    return max(1, min(most, budget.room_for(2 * most) // 2) // max(each, 1))


class Schedule:
    """The cheaper of a cone for each box, in batches, and one cone around them all."""

    def __init__(
        self,
        trace: PatchTrace,
        seeds: Mapping[Node, Tensor | None],
        sparse: Collection[Node] = (),
        known: Collection[Node] = (),
    ) -> None:
        self.trace, self.seeds, self.sparse, self.known = trace, seeds, sparse, known
        boxes = trace.boxes
        self._samples: dict[Window, PatchCone] = {}
        self.shared: PatchCone | None = self._planned(around(boxes))
        self.work, self.size, self.classes = self.shared.work, len(boxes), [[*range(len(boxes))]]
        self.largest = self.shared
        if len(boxes) > 1:
            classes = size_classes(boxes)
            samples = [self._planned(boxes[own[len(own) // 2]]) for own in classes]
            self._samples = {cone.window: cone for cone in samples}
            largest = max(samples, key=lambda cone: cone.peak_bytes)
            size = trace.chunk_size or batch_size(
                largest.peak_bytes, trace.root.device, trace.budget
            )
            batches = sum(-(-len(own) // size) for own in classes)
            work = sum(cone.work * len(own) for cone, own in zip(samples, classes, strict=True))
            work = work * _GATHERING + (batches - 1) * len(trace.nodes) * _STEP_OVERHEAD
            peak = self.shared.peak_bytes
            if work < self.work or peak > trace.budget.room_for(peak) or WORTH > 1:
                self.shared, self.work, self.classes, self.largest = None, work, classes, largest
                self.size = min(size, len(boxes))

    def cone(self, window: Window) -> PatchCone:
        """The cone of one batch. That of a box which is alone in its class is planned already."""
        cone = self._samples.get(window) or self._planned(window)
        cone.call_work = self.work
        return cone

    def _planned(self, window: Window) -> PatchCone:
        return PatchCone(self.trace, window, self.seeds, self.sparse, self.known)


class PatchTrace(Trace):
    """A trace that turns into one ordinary pass as soon as cones would not pay.

    Args:
        chunk_size: Boxes in a batch; None leaves it to the budget.
        eager: Whether to stop tracing early where the cone fills a layer. The rest of the function
            then takes what memory it takes.
    """

    def __init__(
        self,
        x: Tensor,
        boxes: Sequence[Window],
        chunk_size: int | None,
        budget: Budget,
        eager: bool,
    ) -> None:
        super().__init__(x)
        self.boxes, self.chunk_size, self.budget, self.eager = boxes, chunk_size, budget, eager
        self.whole_because: str | None = None
        """Set once the function has gone over to ordinary autograd from its input on."""
        self.computed = False
        self._first_reach: Windows = {self.root: boxes[0]}
        self._heads: set[Node] = set()

    def accepts(self, node: Node) -> bool:
        window = reach_of(node, self._first_reach)
        if window is None:
            return True
        assert node.step is not None
        if w.volume(window) == node.shape.numel():
            if self.eager and node.shape.numel() > max(LARGE * self.root.shape.numel(), 2**12):
                return False
            if not node.step.linear:
                self._heads.update(node.inputs)
        self._first_reach[node] = window
        return True

    def reach(self, window: Window) -> Windows:
        return self._first_reach if window == self.boxes[0] else super().reach(window)

    def fill(self, wanted: Collection[Node], operation: str, ends: Collection[Node] = ()) -> None:
        """Values that a global step's gradient will need are kept too, to spare a second pass.

        The cones start from `ends`, or if there are none from `wanted`.
        """
        kept = {*wanted, *self._heads}
        todo = missing(self.nodes, kept)
        if self.undecided and todo:
            cones = Schedule(self, {node: None for node in ends or wanted if node.live}, known=kept)
            if not self.pays(cones, passes=1):
                return self.go_whole({*wanted, *ends}, f"`{operation}` needs whole tensors")
        if todo:
            held = sum(node.nbytes for node in kept if node.value is None)
            passing = working_bytes(todo, lambda node: node.nbytes)
            self.budget.require(max(held, passing), f"the forward pass up to `{operation}`")
            compute(self.nodes, kept)
            self.computed = True

    @property
    def undecided(self) -> bool:
        return self.recording and not self.computed and not self.frontier

    def pays(self, cones: Schedule, passes: int) -> bool:
        """Whether cones beat `passes` over the whole input, or those would not fit."""
        if cones.work <= WORTH * passes * full_work(self.nodes):
            return True
        made = [n.nbytes for n in self.nodes if n.step and not n.step.view and not n.in_place]
        nbytes = sum(made) + 3 * max(made, default=0) + self.root.nbytes
        return nbytes > self.budget.room_for(nbytes)

    def share_heads(self, ends: Collection[Node]) -> None:
        """Let many cones behind one global head share one forward pass."""
        if missing(self.nodes, self._heads) and len(self.boxes) > 1:
            self.fill(ends, "the head")

    def go_whole(self, wanted: Collection[Node], reason: str) -> None:
        assert self.root.value is not None
        self.root.value = leaf = self.root.value.detach().requires_grad_()
        self.frontier.append(Crossing(self.root, leaf, "the input"))
        self.recording, self.whole_because = False, reason
        compute(self.nodes, wanted, graph=True)
