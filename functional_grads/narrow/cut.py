"""Find the narrow point: a small tensor that the outputs are sparse combinations of."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .. import torch_private
from ..engine.call import Call
from ..engine.passes import Pass
from ..interpreter.graph import nodes_behind
from .stencil import box_of

_LOOK_BACK = 24  # operations
_LARGEST_BOX = 1024
_SAMPLES = 6
_ROWS_PER_COLOUR = 4  # what reading one colour costs


class Made(NamedTuple):
    number: int
    tensor: Tensor
    version: int


class Recorder(TorchFunctionMode):
    """Numbers the tensors that a function makes; keeps the last few, or a copy of one."""

    def __init__(self, wanted: int | None) -> None:
        super().__init__()
        self.wanted, self.count, self.last = wanted, 0, deque[Made](maxlen=_LOOK_BACK)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.count += 1
            with torch_private.without_function_modes(), torch.enable_grad():
                if self.count == self.wanted:
                    self.last.append(Made(self.count, result.clone(), 0))
                elif self.wanted is None and result.grad_fn is not None:
                    self.last.append(Made(self.count, result, torch_private.version_of(result)))
        return result


class NumberedPass(Pass):
    """A pass with a `recorder`. Given a number, it has taps, and that tensor is its only output."""

    def __init__(self, call: Call, sample: int, wanted: int | None = None) -> None:
        self.wanted = wanted
        super().__init__(call, [sample], taps=wanted is not None, vmap_safe=True)

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        def start() -> Recorder:
            self.recorder = Recorder(self.wanted)
            return self.recorder

        return self.evaluate_under(start, given)

    def outputs_of(self, result: Any) -> list[Tensor]:
        if self.wanted is None:
            return super().outputs_of(result)
        return [made.tensor.reshape(-1) for made in self.recorder.last]


@dataclass
class Cut:
    """Every path from the outputs to a leaf passes `tensor`, except to the leaves in `tail`."""

    number: int
    tensor: Tensor
    box: tuple[int, ...]
    """What one output depends on."""
    tail: dict[int, tuple[int, ...]]
    """The leaves after it, each with its box."""


def find_cut(forward: Pass, recorded: Sequence[Made]) -> Cut | None:
    """The recorded tensor that is the cheapest cut; of equals, the latest."""
    outputs = [output for output in forward.outputs if output.grad_fn and len(output)]
    best, least = None, math.inf
    sizes = [made.tensor.numel() for made in recorded]
    widest = max([*sizes[-1:], sum(map(len, outputs))])
    leaves = {get_gradient_edge(leaf).node: n for n, leaf in enumerate(forward.leaves)}
    for number, tensor, version in sorted(recorded, key=lambda m: (m.tensor.numel(), -m.number)):
        if (
            not 1 < tensor.numel() < min(widest, least)
            or torch_private.version_of(tensor) != version
        ):
            continue
        node = tensor.grad_fn
        after = list(nodes_behind((output.grad_fn for output in outputs), [node]))
        places = {
            place for n in after for following, place in n.next_functions if following is node
        }
        tail = sorted(leaves[n] for n in after if n in leaves)
        if places != {tensor.output_nr} or len(tail) > _LOOK_BACK:
            continue
        before = {leaves[n] for n in nodes_behind([node]) if n in leaves}
        if not before or before.intersection(tail):
            continue
        cut = Cut(
            number, tensor, (1,) * tensor.ndim, {n: (1,) * forward.leaves[n].ndim for n in tail}
        )
        if widen(cut, forward, torch.arange(sum(map(len, forward.outputs)), device="cpu")):
            colours = sum(map(math.prod, (cut.box, *cut.tail.values())))
            cost = tensor.numel() + _ROWS_PER_COLOUR * colours
            if cost < least and colours < sum(map(len, outputs)):
                best, least = cut, cost
    return best


def widen(cut: Cut, forward: Pass, pixels: Tensor) -> bool:
    """Let the boxes hold what a few of `pixels` depend on, and say whether they are still small."""
    inputs = [cut.tensor, *(forward.leaves[leaf] for leaf in cut.tail)]
    boxes, source = [cut.box, *cut.tail.values()], torch.Generator("cpu").manual_seed(0)
    chosen = torch.randint(len(pixels), (_SAMPLES,), generator=source, device="cpu")
    everything = torch.cat([output.to(cut.tensor.device) for output in forward.outputs])
    for pixel in pixels.cpu()[chosen].tolist():
        with forward.context:
            rows = torch.autograd.grad(
                everything[pixel], inputs, retain_graph=True, materialize_grads=True
            )
        pairs = zip(boxes, rows, strict=True)
        boxes = [tuple(map(max, box, box_of(row.to_dense()))) for box, row in pairs]
        if any(math.prod(box) > _LARGEST_BOX for box in boxes):
            return False
    cut.box, cut.tail = boxes[0], dict(zip(cut.tail, boxes[1:], strict=True))
    return True
