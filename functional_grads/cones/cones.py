"""Cones: the windows that a gradient passes through, and the backward pass on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import Cut, Step
from ..ops.footprints import windows as w
from ..ops.footprints.windows import Block, Window
from .graph import Node

Windows = dict[Node, Window]
Blocks = dict[Node, Block]

UNSEEN = 1.25
"""Measured peak over the blocks' bytes: kernels' own buffers, and copies between layouts."""


def reach_of(node: Node, found: Windows) -> Window | None:
    """The part of a node that reads the `found` windows of its operands."""
    total = None
    for place, operand in enumerate(node.inputs if node.live else ()):
        if operand in found:
            window = step_of(node).reach(place, found[operand])
            total = w.union(total, window, node.shape) if w.volume(window) else total
    return total


def full_work(nodes: Sequence[Node]) -> float:
    """The cost of one pass over `nodes` at full size, in pointwise operations."""
    return sum(step_of(node).work * node.shape.numel() for node in nodes)


class Visit(NamedTuple):
    """One step of a backward pass."""

    node: Node
    cut: Cut
    wanted: list[int]


class Cone:
    """The backward pass from gradients on `seeds` windows, kept `within` some others."""

    def __init__(
        self, nodes: Sequence[Node], seeds: Windows, within: Windows | None = None
    ) -> None:
        self.windows: Windows = {}
        self.visits: list[Visit] = []
        for node, window in seeds.items():
            self._admit(node, window, within)
        for node in reversed(nodes):
            if node in self.windows:
                cut = cut_of(node, self.windows[node])
                pairs = enumerate(zip(node.inputs, cut.needs, strict=True))
                wanted = [
                    place for place, (operand, need) in pairs if self._admit(operand, need, within)
                ]
                self.visits.append(Visit(node, cut, wanted))

    def _admit(self, node: Node, window: Window, within: Windows | None) -> bool:
        if not node.live or (within is not None and node not in within):
            return False
        if within is None:
            return demand(self.windows, node, window)
        return demand(self.windows, node, w.overlap(window, within[node], node.shape), True)

    def reads(self, also: Callable[[Node], bool] | None = None) -> Windows:
        """The values that the pass needs: the operands of steps that are not linear."""
        found: Windows = {}
        for node, cut, wanted in self.visits:
            if (wanted and not step_of(node).linear) or (also is not None and also(node)):
                for operand, need in zip(node.inputs, cut.needs, strict=True):
                    demand(found, operand, need, need is cut.window)
        return found

    def work(self) -> float:
        return sum(max(step_of(n).work, 1) * elements(cut.cover) for n, cut, _ in self.visits)

    def peak_bytes(self) -> int:
        """A step holds its gradient and two of its operands' crops, gradients and moved copies.
        Where autograd runs the step again, it holds its output and another copy too."""
        steps = [
            window_bytes(node, cut.cover) * (1 + again + step_of(node).unfolds)
            + (2 + again) * max(map(window_bytes, node.inputs, cut.needs))
            for node, cut, _ in self.visits
            if step_of(node).work
            for again in [not step_of(node).fresh]
        ]
        return max(steps, default=0)

    def pull(
        self,
        seeds: Blocks,
        values: Blocks,
        visit: Callable[[Node, Cut, Tensor], None] | None = None,
    ) -> Blocks:
        """The gradients of the nodes that have no step. `visit` sees each step's, on its cover.

        This is `vjp` written out, for what `PatchFunction` cannot do, or only at a price. Fields
        and pixels pull many cones through one forward pass, and pixels need each step's gradient
        for the weights' factors. Tiles must free each value early. A large patch skips the margin
        that only the forward pass needs, where autograd would go back through all of it.
        """
        grads = _Gradients(self.windows)
        for node in self.windows.keys() & seeds.keys():
            grads.add(node, seeds[node], own=False)
        for node, cut, wanted in self.visits:
            step, (block, own) = step_of(node), grads.take(node)
            grad = w.move(block, cut.cover)
            del block
            if visit is not None:
                visit(node, cut, grad)
            if wanted:
                cut = step.trimmed(cut, self.windows[node.inputs[wanted[0]]])
                crops = [] if step.linear else crops_of(node, cut, values)
                parts = (step.overwrite if own else step.backward)(grad, crops, cut, wanted)
                for place, part in zip(wanted, parts, strict=True):
                    grads.add(node.inputs[place], Block(part, cut.needs[place]), step.fresh)
                del crops, parts, part
        return {node: grads.take(node)[0] for node in list(grads.terms)}


class _Gradients:
    """The terms of each node's gradient. A term of our `own` is held nowhere else."""

    def __init__(self, windows: Windows) -> None:
        self.windows, self.terms = windows, dict[Node, list[tuple[Block, bool]]]()

    def add(self, node: Node, block: Block, own: bool) -> None:
        self.terms.setdefault(node, []).append((block, own))

    def take(self, node: Node) -> tuple[Block, bool]:
        """The sum. The latest term is the largest, as a skip connection's comes first."""
        terms, window = self.terms.pop(node), self.windows[node]
        block, own = terms.pop()
        total = Block(w.move(block, window), window)
        for block, _ in terms:
            part = w.inside(total, block.window) if own else None
            if part is not None and len(part) >= len(block.data):
                part += block.data
            else:
                total, own = Block(total.data + w.move(block, window), window), True
        return total, own


def crops_of(node: Node, cut: Cut, values: Blocks) -> list[Tensor]:
    """A step's operands on the windows that it reads."""
    return step_of(node).crops([values.get(n) or nothing(n) for n in node.inputs], cut)


def step_of(node: Node) -> Step:
    assert node.step is not None
    return node.step


def cut_of(node: Node, window: Window) -> Cut:
    return step_of(node).cut(window, [operand.shape for operand in node.inputs])


def demand(windows: Windows, node: Node, window: Window, fits: bool = False) -> bool:
    """Add to a node's window the part of `window` that is inside the node, if there is any."""
    inside = window if fits else tuple(map(w.fit, window, node.shape))
    if not w.volume(inside):
        return False
    windows[node] = w.union(windows.get(node), inside, node.shape)
    return True


def nothing(node: Node) -> Block:
    """For a step that reads only the padding around an operand."""
    return w.dense(torch.empty([0] * len(node.shape), dtype=node.dtype, device=node.device))


def elements(window: Window) -> int:
    return w.count(window) * w.volume(window)


def window_bytes(node: Node, window: Window) -> int:
    return elements(window) * node.dtype.itemsize
