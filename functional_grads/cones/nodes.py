"""The operations that a function applied to its input, and running them at full size."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private, trees
from ..ops import Step
from ..ops.batch_norm import unambiguous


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
