"""Find the narrow point: a small tensor that the outputs are sparse combinations of."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from ... import private
from ...sandbox import current
from ..forward.pushforward import nodes_behind
from ..passes import Pass
from .stencil import box_of

_LOOK_BACK = 24  # operations
_LARGEST_BOX = 1024
_SAMPLES = 6


class Made(NamedTuple):
    number: int
    tensor: Tensor
    version: int


class Recorder(TorchFunctionMode):
    """Numbers the tensors that a function makes; keeps the last few, or a copy of one."""

    def __init__(self, fn: Callable[..., Any], wanted: int | None = None) -> None:
        super().__init__()
        self.fn, self.wanted = fn, wanted

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.count, self.last = 0, deque[Made](maxlen=_LOOK_BACK)
        with self:
            owner, box = getattr(self.fn, "__self__", self.fn), current()
            if isinstance(owner, torch.nn.Module) and box is not None:
                box.meet(owner)
            return self.fn(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.count += 1
            with private.without_function_modes():
                if self.count == self.wanted:
                    self.last.append(Made(self.count, result.clone(), 0))
                elif self.wanted is None and result.grad_fn is not None:
                    self.last.append(Made(self.count, result, private.version_of(result)))
        return result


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
    """The smallest of the recorded tensors that is a cut; of equals, the latest."""
    outputs = [output for output in forward.outputs if output.grad_fn and len(output)]
    sizes = [made.tensor.numel() for made in recorded]
    widest = max([*sizes[-1:], sum(map(len, outputs))])
    leaves = {get_gradient_edge(leaf).node: n for n, leaf in enumerate(forward.leaves)}
    for number, tensor, version in sorted(reversed(recorded), key=lambda made: made.tensor.numel()):
        if not 1 < tensor.numel() < widest or private.version_of(tensor) != version:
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
        boxes = _boxes(forward, outputs, [tensor, *(forward.leaves[leaf] for leaf in tail)])
        if all(math.prod(box) <= _LARGEST_BOX for box in boxes):
            return Cut(number, tensor, boxes[0], dict(zip(tail, boxes[1:], strict=True)))
    return None


def _boxes(forward: Pass, outputs: list[Tensor], inputs: list[Tensor]) -> list[tuple[int, ...]]:
    """What a few outputs depend on. It is a guess, which reading the stencil then checks."""
    boxes = [(1,) * tensor.ndim for tensor in inputs]
    source = torch.Generator("cpu").manual_seed(0)
    for output in outputs:
        for pixel in torch.randint(
            len(output), (_SAMPLES,), generator=source, device="cpu"
        ).tolist():
            with forward.box:
                rows = torch.autograd.grad(
                    output[pixel], inputs, retain_graph=True, materialize_grads=True
                )
            pairs = zip(boxes, rows, strict=True)
            boxes = [tuple(map(max, box, box_of(row.to_dense()))) for box, row in pairs]
    return boxes
