"""The nodes of a trace, and its two passes on the windows that a gradient goes through."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private, trees
from ..errors import Unsupported
from ..ops import Cut, Step
from ..ops import windows as w
from ..ops.batch_norm import unambiguous
from ..ops.steps import channels_last
from ..ops.windows import Block, Window

# The operations that a function applied to its input, and running them at full size.


@dataclass(eq=False, slots=True)
class Node:
    """A tensor: the result of a step or, with no step, the input or a constant."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    live: bool
    """Whether gradients flow through it to what is being differentiated."""
    value: Tensor | None = None
    """The whole tensor, if it has been computed. Nothing writes to it."""
    step: Step | None = None
    inputs: Sequence[Node] = ()
    call: tuple[Callable[..., Any], Any, Any] | None = None
    """The call as the function made it, with nodes in place of traced tensors."""
    in_place: bool = False
    name: str = "the input"
    """The operation that the function called, of which this step may be a part."""

    @classmethod
    def of(cls, tensor: Tensor, live: bool = False) -> Node:
        return cls(tensor.shape, tensor.dtype, tensor.device, live, tensor)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def run(self, values: Mapping[Node, Tensor], protected: Iterable[Tensor]) -> Tensor:
        """Make the original call. If it would write to a `protected` tensor, it gets a copy."""
        assert self.call is not None
        func, args, kwargs = self.call
        args, kwargs = trees.map_operands(values.__getitem__, (args, kwargs), Node)
        if self.in_place and torch_private.storage_id(args[0]) in map(
            torch_private.storage_id, protected
        ):
            args = (args[0].clone(), *args[1:])
        if func is Tensor.view:  # our steps may have left another layout than the function's
            return args[0].reshape(self.shape)
        return call(func, args, kwargs)


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation on real tensors, with the care that the interpreter would have taken."""
    if func in (F.batch_norm, F.instance_norm) and torch.is_grad_enabled():
        return unambiguous(lambda x: func(x, *args[1:], **kwargs), args[0])
    return func(*args, **kwargs)


def last_uses(nodes: Sequence[Node]) -> dict[Node, Node]:
    """For each operand, the last of `nodes` that reads it."""
    return {operand: node for node in nodes for operand in node.inputs}


def missing(nodes: Sequence[Node], wanted: Collection[Node]) -> list[Node]:
    """In order, the steps that must run before all of `wanted` have values."""
    needed, found = set(wanted), []
    for node in reversed(nodes):
        if node in needed and node.value is None:
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]


def compute(nodes: Sequence[Node], wanted: Collection[Node]) -> None:
    """Give each of `wanted` its value. Every other result is dropped after its last use."""
    todo = missing(nodes, wanted)
    last = last_uses(todo)
    values = {node: node.value for node in last if node.value is not None}
    protected = list(values.values())
    for node in todo:
        with torch.no_grad():
            values[node] = node.run(values, protected)
        if values[node].shape != node.shape or values[node].dtype != node.dtype:
            raise RuntimeError(f"the footprint of `{node.name}` gave the wrong shape or dtype")
        if node in wanted:
            node.value = values[node]
            protected.append(values[node])
        for operand in node.inputs:
            if last[operand] is node:
                values.pop(operand, None)


def working_bytes(nodes: Sequence[Node], size: Callable[[Node], int]) -> int:
    """The most that `nodes` hold at once when each result goes after its last use."""
    last, held, peak = last_uses(nodes), dict[Node, int](), 0
    for node in nodes:
        assert node.step is not None
        held[node] = size(node)
        # A kernel that is more than pointwise may copy its input and output into its own layout.
        scratch = held[node] + held.get(node.inputs[0], 0) if node.step.work > 1 else 0
        peak = max(peak, sum(held.values()) + scratch + held[node] * node.step.unfolds)
        for operand in node.inputs:
            if last[operand] is node:
                held.pop(operand, None)
    return peak


Windows = dict[Node, Window]
Blocks = dict[Node, Block]

UNSEEN = 1.25
"""Measured peak over the blocks' bytes: kernels' own buffers, and copies between layouts."""
_WORTH_FREEING = 2**18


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
            places = step_of(node).reads(wanted)
            for place in range(len(node.inputs)) if also is not None and also(node) else places:
                need = cut.needs[place]
                demand(found, node.inputs[place], need, need is cut.window)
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

        Each step's `backward` is a `vjp` on its crops. One `vjp` of them all would not do: many
        cones share one forward pass, pixels need each step's gradient for the weights' factors,
        and autograd would go back through the margins that only the forward pass needs.
        """
        if torch_private.packs_saved_tensors():  # `vjp` refuses them
            raise Unsupported("the result is read under `saved_tensors_hooks`")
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


class Values:
    """The forward pass that gives each node's values on a `wanted` window, and no more."""

    def __init__(self, nodes: Sequence[Node], wanted: Windows, known: Container[Node] = ()) -> None:
        """`known` are nodes that have no value yet, but will have before it runs."""
        self.wanted, self.windows = wanted, dict(wanted)
        cuts: dict[Node, Cut] = {}
        for node in reversed(nodes):
            if node in self.windows and node.value is None and node not in known:
                cut = cuts[node] = cut_of(node, self.windows[node])
                for operand, need in zip(node.inputs, cut.needs, strict=True):
                    demand(self.windows, operand, need, need is cut.window)
        self.cuts = dict(reversed(cuts.items()))

    def work(self) -> float:
        return sum(step_of(node).work * elements(cut.cover) for node, cut in self.cuts.items())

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

    def run_for_many(self) -> Blocks:
        """`run`, in the layout from which many small windows are gathered fastest."""
        blocks = self.run()
        for node, (data, window) in blocks.items():
            if node.value is None:
                blocks[node] = Block(channels_last(data[0])[None], window)
        return blocks

    @torch.no_grad()
    def run(self) -> Blocks:
        blocks = {node: w.dense(node.value) for node in self.windows if node.value is not None}
        kept = {node: blocks[node] for node in self.wanted if node in blocks}
        sources, last = [block.data for block in blocks.values()], last_uses(list(self.cuts))
        for node, cut in self.cuts.items():
            step = step_of(node)
            operands = [blocks.get(operand) or nothing(operand) for operand in node.inputs]
            for operand in node.inputs:
                if last[operand] is node:
                    blocks.pop(operand, None)
            # The function's own call is the fastest for a whole tensor. A `view` is not made again,
            # since it may not fit the layout that a window was computed in.
            whole = not step.view and _is_whole(node, cut.window)
            pairs = list(zip(node.inputs, operands, strict=True))
            if whole and all(len(own.data) == 1 and _is_whole(n, own.window) for n, own in pairs):
                values = {n: own.data[0] for n, own in pairs}
                others = [block.data for block in (*blocks.values(), *kept.values())]
                block = w.dense(node.run(values, sources + others))
                del values, others
            else:
                data = step.forward(step.crops(operands, cut), cut)
                block = Block(w.move(Block(data, cut.cover), cut.window), cut.window)
            blocks[node], pairs = block, []
            if node in self.wanted:
                kept[node] = _kept(block, self.wanted[node])
        return kept


def _kept(block: Block, window: Window) -> Block:
    """The block, or a copy of a window of it if that frees most of its memory."""
    if block.data.numel() < max(2 * elements(window), _WORTH_FREEING):
        return block
    data = w.move(block, window)
    shared = torch_private.storage_id(data) == torch_private.storage_id(block.data)
    return Block(data.clone() if shared else data, window)


def _is_whole(node: Node, window: Window) -> bool:
    return w.volume(window) == node.shape.numel()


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
    """An empty block, for an operand of which a step reads only the padding."""
    return w.dense(torch.empty([0] * len(node.shape), dtype=node.dtype, device=node.device))


def elements(window: Window) -> int:
    return w.count(window) * w.volume(window)


def window_bytes(node: Node, window: Window) -> int:
    return elements(window) * node.dtype.itemsize
