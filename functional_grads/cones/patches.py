"""The gradient on boxes of the input, from gradients on nodes of a trace."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from .. import torch_private
from ..ops.footprints import windows as w
from ..ops.footprints.windows import Block, Span, Window
from .cones import UNSEEN, Cone, Windows, full_work
from .graph import Node
from .patch import support
from .patch_function import PatchFunction
from .trace import Trace
from .values import Values

VJP_WORK = 2**21
"""The most work, in pointwise operations, of a call whose cones go through `torch.func.vjp`.
Autograd about doubles a cone's time, which up to here is a few milliseconds."""
_SIZE_CLASS = 1.25
"""Boxes whose sides differ by less than this factor may be grown to share a batch."""


class PatchCone:
    """The two passes for one window of the input.

    Args:
        seeds: The gradients on the nodes where the trace ends; None while they are unknown.
        sparse: The seeds that are worth searching for zeros.
        known: For a plan that will not be run: nodes to count as computed.
    """

    def __init__(
        self,
        trace: Trace,
        window: Window,
        seeds: Mapping[Node, Tensor | None],
        sparse: Collection[Node] = (),
        known: Collection[Node] = (),
    ) -> None:
        self.trace, self.window, self.seeds, self.sparse = trace, window, seeds, sparse
        self.call_work = 0.0
        """Where this is one batch of several, the work of them all."""
        within = trace.reach(window)
        starts = {node: within[node] for node in seeds if node in within}
        self._plan(starts, within, known)
        narrow = {n: self._nonzero(n, own) if n in sparse else own for n, own in starts.items()}
        if narrow != starts and self._reads_finite_input():
            self._plan(narrow, within, known)

    def _plan(self, starts: Windows, within: Windows, known: Collection[Node]) -> None:
        self.starts = starts
        self.cone = Cone(self.trace.nodes, starts, within)
        self.values = Values(self.trace.nodes, self.cone.reads(), known)

    def _nonzero(self, node: Node, window: Window) -> Window:
        seed, around = self.seeds[node], w.hull(window)
        assert seed is not None
        bounds = support(w.move(w.dense(seed), around)[0]) or [(0, 0)] * len(window)
        box = tuple(
            Span((span.starts[0] + low,), high - low)
            for span, (low, high) in zip(around, bounds, strict=True)
        )
        return w.overlap(window, box, node.shape)

    def _reads_finite_input(self) -> bool:
        """Zero times NaN is NaN, so zeros in a cotangent do not hide a NaN in the input."""
        root = self.trace.root
        if root not in self.values.windows or root.value is None:
            return True
        return bool(w.move(w.dense(root.value), self.values.windows[root]).isfinite().all())

    @cached_property
    def work(self) -> float:
        return self.values.work() + self.cone.work()

    def fits(self, budget: float) -> bool:
        """Most cones fit several times over with nothing ever freed, which is quick to see."""
        windows = [*self.values.windows.items(), *self.cone.windows.items()]
        total = sum([w.volume(window) * node.dtype.itemsize for node, window in windows])
        return 6 * total * w.count(self.window) <= budget or self.peak_bytes <= budget

    @cached_property
    def peak_bytes(self) -> int:
        backward = self.values.kept_bytes() + self.cone.peak_bytes()
        return int(UNSEEN * max(self.values.peak_bytes(), backward))

    def halves(self, out: Tensor) -> list[tuple[PatchCone, Tensor]]:
        """The two halves of the work, each with its part of the result."""
        window, boxes = self.window, len(out)
        if boxes > 1:
            axis, cuts = 0, (slice(boxes // 2), slice(boxes // 2, None))
            windows = [
                tuple(w.spanning(s.intervals()[cut]) if s.starts[1:] else s for s in window)
                for cut in cuts
            ]
        else:
            # Samples share nothing, so they part first; channels share all, so they part last.
            ranks: list[float] = [span.size for span in window]
            if len(window) > 2:
                ranks[0], ranks[1] = (ranks[0] - 1) * sum(ranks), min(ranks[1], 2) - 0.5
            axis = 1 + ranks.index(max(ranks))
            (start,), size = window[axis - 1]
            spans = Span((start,), size // 2), Span((start + size // 2,), size - size // 2)
            windows = [(*window[: axis - 1], span, *window[axis:]) for span in spans]
        parts = out.tensor_split([out.shape[axis] // 2], axis)
        cones = [PatchCone(self.trace, own, self.seeds, self.sparse) for own in windows]
        return list(zip(cones, parts, strict=True))

    def least_bytes(self) -> int:
        """What it takes when the window is cut into single elements."""
        middle = tuple(Span((starts[0] + size // 2,), 1) for starts, size in self.window)
        return PatchCone(self.trace, middle, self.seeds).peak_bytes

    def _is_a_tile(self, budget: float) -> bool:
        # Tiles cannot get below one element's cone, and ever smaller ones would take for ever.
        return self.fits(budget) or self.peak_bytes <= 1.25 * self.least_bytes()

    def run(self, budget: float = math.inf) -> Tensor:
        """The gradient on the window, `(P, *sizes)`.

        It is `vjp` of the function of the patch, wherever that is cheap and fits the budget. Else
        the cone is pulled back step by step, in as many tiles as the budget takes.
        """
        root, shape = self.trace.root, (w.count(self.window), *w.sizes(self.window))
        out = torch.empty(shape, dtype=root.dtype, device=root.device)
        with torch.no_grad():
            if (function := self._function(budget)) is not None:
                return out.copy_(function.gradient(self._cotangents()))
            self._pull(out, budget)
        return out

    def _function(self, budget: float) -> PatchFunction | None:
        trace, inside = self.trace, self.cone.windows
        if max(self.work, self.call_work) > VJP_WORK or trace.root not in inside:
            return None
        if any(node.value is not None for node, _, _ in self.cone.visits):
            return None  # It would repeat a part of the forward pass that has run at full size.
        if torch_private.packs_saved_tensors():
            return None  # `vjp` refuses these hooks, and a stream may be read under them.
        outputs = {node: own for node, own in self.starts.items() if node in inside}
        function = PatchFunction(trace.nodes, trace.root, self.window, outputs, inside)
        # Behind a global pooling the function is the whole network, however narrow the cone.
        cheap = function.work() < min(VJP_WORK, full_work(trace.nodes))
        return function if cheap and function.peak_bytes() <= budget else None

    def _cotangents(self) -> dict[Node, Tensor]:
        return {node: seed for node, seed in self.seeds.items() if seed is not None}

    def _pull(self, out: Tensor, budget: float) -> None:
        if not self._is_a_tile(budget):
            for cone, part in self.halves(out):
                cone._pull(part, budget)
            return
        seeds = {node: w.dense(seed) for node, seed in self._cotangents().items()}
        grad = self.cone.pull(seeds, self.values.run()).get(self.trace.root)
        if grad is None:
            out.zero_()
        else:
            out.copy_(w.move(grad, self.window))


def size_classes(boxes: Sequence[Window]) -> list[list[int]]:
    """The boxes' numbers, in groups of about one shape, each in reading order."""
    groups = defaultdict(list)
    for number, box in enumerate(boxes):
        groups[tuple(math.ceil(math.log(span.size, _SIZE_CLASS)) for span in box)].append(number)
    return [sorted(group, key=boxes.__getitem__) for group in groups.values()]


def around(boxes: Sequence[Window]) -> Window:
    """One box that holds them all."""
    return tuple(
        w.spanning([(min(s.starts[0] for s in spans), max(s.starts[0] + s.size for s in spans))])
        for spans in zip(*boxes, strict=True)
    )


def stacked(boxes: Sequence[Window], shape: Sequence[int]) -> Window:
    """One window with a box around each of `boxes`."""
    return tuple(
        w.fit(w.spanning([box[axis].intervals()[0] for box in boxes]), extent)
        for axis, extent in enumerate(shape)
    )


def unstacked(block: Block, boxes: Sequence[Window]) -> list[Tensor]:
    """Each box's own part of a block over `stacked(boxes)`, or over one box around them all."""
    parts = []
    for number, box in enumerate(boxes):
        index: list[int | slice] = [number % len(block.data)]
        for (starts, _), ((start,), size) in zip(block.window, box, strict=True):
            first = start - starts[number % len(starts)]
            index.append(slice(first, first + size))
        parts.append(block.data[tuple(index)])
    return parts
