"""The forward pass of a trace on windows: the values that a gradient needs, and no more."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from .. import torch_private
from ..ops import Cut
from ..ops.footprints import windows as w
from ..ops.footprints.windows import Block, Window
from .cones import Blocks, Windows, cut_of, demand, elements, nothing, step_of, window_bytes
from .graph import Node, last_uses, working_bytes

_WORTH_FREEING = 2**18


def forward_cuts(nodes: Sequence[Node], wanted: Windows) -> tuple[dict[Node, Cut], Windows]:
    """In order, the cuts of `nodes` that give the `wanted` windows; and every window they read."""
    cuts, windows = dict[Node, Cut](), dict(wanted)
    for node in reversed(nodes):
        if node in windows:
            cut = cuts[node] = cut_of(node, windows[node])
            for operand, need in zip(node.inputs, cut.needs, strict=True):
                demand(windows, operand, need, need is cut.window)
    return dict(reversed(cuts.items())), windows


def forward_work(cuts: Mapping[Node, Cut]) -> float:
    return sum(step_of(node).work * elements(cut.cover) for node, cut in cuts.items())


class Values:
    """The forward pass that gives each node's values on a `wanted` window, and no more."""

    def __init__(self, nodes: Sequence[Node], wanted: Windows, known: Container[Node] = ()) -> None:
        """`known` are nodes that have no value yet, but will have before it runs."""
        unknown = [node for node in nodes if node.value is None and node not in known]
        self.nodes, self.wanted = nodes, wanted
        self.cuts, self.windows = forward_cuts(unknown, wanted)

    def work(self) -> float:
        return forward_work(self.cuts)

    def kept_bytes(self) -> int:
        kept = [(node, elements(self.windows[node])) for node in self.wanted if node in self.cuts]
        return sum(
            window_bytes(node, self.wanted[node])
            if made >= _WORTH_FREEING
            else made * node.dtype.itemsize
            for node, made in kept
        )

    def peak_bytes(self) -> int:
        passing = working_bytes(
            list(self.cuts), lambda node: window_bytes(node, self.cuts[node].cover)
        )
        return max(passing + self.kept_bytes() // 2, self.kept_bytes())

    def run(self) -> Blocks:
        blocks = {node: w.dense(node.value) for node in self.windows if node.value is not None}
        kept = {node: blocks[node] for node in self.wanted if node in blocks}
        sources, last = [block.data for block in blocks.values()], last_uses(list(self.cuts))
        consumers = _consumers(self.nodes, self.cuts, self.wanted)
        for node, cut in self.cuts.items():
            step = step_of(node)
            operands = [blocks.get(operand) or nothing(operand) for operand in node.inputs]
            for operand in node.inputs:
                if last[operand] is node:
                    blocks.pop(operand, None)
            # The function's own call is the fastest for a whole tensor. A `view` is not made again,
            # since it may not fit the layout that a window was computed in.
            whole = not step.view and _is_whole(node, cut.window)
            if whole and all(map(_holds_all, node.inputs, operands)):
                values = {n: block.data[0] for n, block in zip(node.inputs, operands, strict=True)}
                others = [block.data for block in (*blocks.values(), *kept.values())]
                block = w.dense(node.run(values, sources + others))
                del values, others
            else:
                forward = step.consume if node in consumers else step.forward
                data = forward(step.crops(operands, cut), cut)
                block = Block(w.move(Block(data, cut.cover), cut.window), cut.window)
            blocks[node] = block
            if node in self.wanted:
                kept[node] = _kept(block, self.wanted[node])
        return kept


def _consumers(nodes: Sequence[Node], order: Iterable[Node], wanted: Windows) -> set[Node]:
    """The steps of `order` that may write over their first operand, as nothing else needs it."""
    readers = Counter([operand for node in nodes for operand in node.inputs])
    found, own = set[Node](), set[Node]()
    for node in order:
        step, first = step_of(node), node.inputs[0]
        if first in own and readers[first] == 1 and (first not in wanted or step.idempotent):
            found.add(node)
        if step.fresh and not (node in found and first in wanted):
            own.add(node)
    return found


def _kept(block: Block, window: Window) -> Block:
    """The block, or a copy of a window of it if that frees most of its memory."""
    if block.data.numel() < max(2 * elements(window), _WORTH_FREEING):
        return block
    data = w.move(block, window)
    shared = torch_private.storage_id(data) == torch_private.storage_id(block.data)
    return Block(data.clone() if shared else data, window)


def _is_whole(node: Node, window: Window) -> bool:
    return w.volume(window) == node.shape.numel()


def _holds_all(node: Node, block: Block) -> bool:
    return len(block.data) == 1 and _is_whole(node, block.window)
