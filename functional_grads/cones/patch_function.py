"""The function of the patch alone, and its gradient by `torch.func.vjp`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from ..ops import Cut
from ..ops.batch_norm import unambiguous
from ..ops.footprints import windows as w
from ..ops.footprints.step import each, folded
from ..ops.footprints.windows import Block, Span, Window
from .cones import UNSEEN, Blocks, Windows, nothing, step_of, window_bytes
from .graph import Node
from .values import Values, forward_cuts, forward_work


class PatchFunction:
    """From the values in a `window` of the input to the outputs that they reach.

    Every step runs on a crop. The input around the patch is a constant, and so is every node that
    is not `inside` the cone.

    Args:
        outputs: For each node where the trace ends, the part that the patch reaches.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        root: Node,
        window: Window,
        outputs: Windows,
        inside: Container[Node],
    ) -> None:
        self.root, self.window, self.outputs = root, window, outputs
        self.cuts, self.windows = forward_cuts([n for n in nodes if n in inside], outputs)
        constants = {node: own for node, own in self.windows.items() if node not in self.cuts}
        self.surroundings = Values(nodes, constants)

    def gradient(self, cotangents: Mapping[Node, Tensor]) -> Tensor:
        """`(P, *sizes)`, from the cotangents of the whole outputs."""
        surroundings, boxes = self.surroundings.run(), w.count(self.window)
        patch = each(w.move(surroundings[self.root], self.window), boxes)
        outputs, pull = torch.func.vjp(lambda patch: self(patch, surroundings), patch)  # type: ignore[misc]
        seeds = [w.move(w.dense(cotangents[node]), own) for node, own in self.outputs.items()]
        seeds = [seed.expand_as(output) for seed, output in zip(seeds, outputs, strict=True)]
        return pull(seeds, retain_graph=False)[0]

    def __call__(self, patch: Tensor, surroundings: Blocks) -> list[Tensor]:
        blocks = {**surroundings, self.root: self._pasted(patch, surroundings[self.root])}
        for node, cut in self.cuts.items():
            fill = step_of(node).fill
            operands = [blocks.get(operand) or nothing(operand) for operand in node.inputs]
            crops = [_moved(b, need, fill) for b, need in zip(operands, cut.needs, strict=True)]
            data = _moved(Block(_forward(node, crops, cut), cut.cover), cut.window)
            blocks[node] = Block(data, cut.window)
        return [_moved(blocks[node], own) for node, own in self.outputs.items()]

    def _pasted(self, patch: Tensor, image: Block) -> Block:
        """The part of the input that the outputs read, with `patch` in its place."""
        read = self.windows[self.root]
        in_patch = w.move(Block(patch.new_ones(patch.shape, dtype=torch.bool), self.window), read)
        pasted = torch.where(in_patch, _moved(Block(patch, self.window), read), w.move(image, read))
        return Block(pasted, read)

    def work(self) -> float:
        """Of the forward pass, in pointwise operations."""
        return forward_work(self.cuts) + self.surroundings.work()

    def peak_bytes(self) -> int:
        """Autograd may keep each step's crops, a copy in the kernel's layout, and its output. One
        step at a time holds their gradients too, and the kernel's own buffer."""
        kept, passing = 4 * window_bytes(self.root, self.windows[self.root]), 0
        for node, cut in self.cuts.items():
            output = window_bytes(node, cut.cover)
            own = output + 2 * sum(map(window_bytes, node.inputs, cut.needs))
            kept, passing = kept + own, max(passing, own + output * step_of(node).unfolds)
        # A window that all boxes share is counted once, but has a row for each.
        shared = any(w.count(own) == 1 for own in self.windows.values())
        rows = w.count(self.window) if shared else 1
        return int(UNSEEN * (self.surroundings.peak_bytes() + rows * (kept + passing)))


def _forward(node: Node, crops: Sequence[Tensor], cut: Cut) -> Tensor:
    """A crop often has the very layout that the backward kernel of a batch norm misreads."""
    step = step_of(node)
    if node.name not in ("batch_norm", "instance_norm"):
        return step.forward(crops, cut)

    def normalise(images: Tensor) -> Tensor:
        return unambiguous(lambda x: step.forward([x[None]], cut)[0], images)

    return folded(normalise, crops[0], len(node.shape))


def _moved(block: Block, window: Window, fill: float = 0.0) -> Tensor:
    """`move`, box by box where it would gather: the backward pass of its overlapping view would
    take the memory of every possible box."""
    if not block.data.requires_grad or _is_one_shift(block.window, window):
        return w.move(block, window, fill)
    rows = each(block.data, max(len(block.data), w.count(window))).split(1)
    boxes = [Block(row, _box(block.window, number)) for number, row in enumerate(rows)]
    return torch.cat([w.move(box, _box(window, n), fill) for n, box in enumerate(boxes)])


def _is_one_shift(old: Window, new: Window) -> bool:
    boxes = range(max(w.count(old), w.count(new)))
    pairs = [zip(_box(old, number), _box(new, number), strict=True) for number in boxes]
    return len({tuple(b.starts[0] - a.starts[0] for a, b in pair) for pair in pairs}) == 1


def _box(window: Window, number: int) -> Window:
    return tuple(Span((starts[number % len(starts)],), size) for starts, size in window)
