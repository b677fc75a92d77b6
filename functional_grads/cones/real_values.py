"""Real values for the operations that a trace cannot record.

The nodes so far are computed, and what the function does with the results is ordinary autograd,
from leaves that we call the frontier. Where that would change the function's meaning, as when it
writes to a copy and reads the original, the trace gives up.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import torch_private, trees
from ..errors import Unsupported
from ..interpreter import DefaultAutogradMode
from ..interpreter.graph import survey
from ..ops import name_of
from .constants import Constants
from .graph import Node, call, compute
from .traced import Owner, Traced

_EXPORTS = frozenset(
    [Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage]
)


class Crossing(NamedTuple):
    """Where gradients pass from ordinary autograd to the trace."""

    node: Node
    leaf: Tensor
    operation: str


class RealValues(Owner):
    """The half of a trace that computes its nodes, and keeps track of the copies handed out."""

    def __init__(self, x: Tensor) -> None:
        self.nodes: list[Node] = []
        self.frontier: list[Crossing] = []
        self.failure: str | None = None
        self.constants = Constants(x)
        self._made: list[weakref.ref[Traced]] = []
        self._exported: list[tuple[Tensor, Tensor]] = []
        self._exposed: list[Tensor] = []

    def before_write(self, target: Tensor) -> None:
        """Autograd does not see a write through `.data`, and its backward pass reads the result."""
        if type(target) is Traced:
            if target.memory.raw:
                self.give_up("the function writes to an activation through `.data`")
            return
        self.constants.before_write(target)
        for copy in self._exposed:
            if torch_private.storage_id(copy) == torch_private.storage_id(target):
                torch.autograd.graph.increment_version(copy)

    def give_up(self, reason: str) -> NoReturn:
        self.failure = self.failure or reason  # remembered, since the function may catch anything
        raise Unsupported(self.failure)

    def verify(self) -> None:
        """Once the function has returned: check that nothing went behind the trace's back."""
        if self.failure is not None:
            self.give_up(self.failure)
        if not self.constants.unchanged():
            self.give_up("the function writes to a tensor that it has already used")
        if not all(torch.equal(copy, value) for copy, value in self._exported):
            self.give_up("the function writes to an activation from outside torch")

    def node_of(self, tensor: Tensor) -> Node | None:
        """The node that holds a tensor's present value; None if it has real values of its own."""
        if type(tensor) is not Traced or tensor.owner is not self:
            return None
        if (function := tensor.grad_fn) is not None:
            self.met_function(function.name().removesuffix("Backward"))
        if not tensor.memory.copies and tensor.writes == tensor.memory.writes:
            return tensor.node
        written = [copy for copy in tensor.memory.copies if torch_private.version_of(copy)]
        if tensor.writes != tensor.memory.writes or any(c is not tensor.copy for c in written):
            self.give_up("the function reads a tensor after writing to a view of it")
        return None if written else tensor.node

    def resolved(self, tensor: Tensor) -> Node | Tensor:
        """One of the function's results: a node, or a real tensor."""
        node = self.node_of(tensor)
        if node is not None:
            return node
        return tensor.copy if type(tensor) is Traced and tensor.copy is not None else tensor

    def crossings(self, tensors: Iterable[Tensor]) -> list[Crossing]:
        """The part of the frontier that some real tensors depend on."""
        leaves = [crossing.leaf for crossing in self.frontier]
        found = survey(tensors, leaves)
        if any(type(end) is Traced and end.owner is self for end in found.closed):
            name = found.functions[-1].__name__ if found.functions else "a custom function"
            self.give_up(f"`{name}` has a backward of its own")
        return [crossing for crossing in self.frontier if id(crossing.leaf) in found.reached]

    def met_function(self, name: str) -> None:
        self.give_up(f"`{name}` has a backward of its own")

    def fill(self, wanted: Collection[Node], operation: str) -> None:
        compute(self.nodes, wanted)

    def held(self) -> list[Traced]:
        """The traced tensors that the function still holds."""
        tensors = [tensor for ref in self._made if (tensor := ref()) is not None]
        self._made = [weakref.ref(tensor) for tensor in tensors]
        return [tensor for tensor in tensors if tensor.writes == tensor.memory.writes]

    def real(self, tensor: Traced, operation: str) -> Tensor:
        """A copy of a traced tensor's values, for the function to do with as it likes."""
        if tensor.copy is None:
            with DefaultAutogradMode():
                if tensor.node.value is None:
                    self.verify()
                    self.fill({other.node for other in self.held()}, operation)
                value = tensor.node.value
                assert value is not None
                if tensor.node.live and value.is_floating_point() and not value.requires_grad:
                    value = value.detach().requires_grad_()
                    self.frontier.append(Crossing(tensor.node, value, operation))
                tensor.copy = (value if tensor.node.live else value.detach()).clone()
            tensor.memory.copies.append(tensor.copy)
        return tensor.copy

    def run_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation on real values, and note which of them it lets the function hold."""
        name = name_of(func)
        traced = [tensor for tensor in trees.operands((args, kwargs)) if type(tensor) is Traced]
        args, kwargs = trees.map_operands(lambda t: self.real(t, name), (args, kwargs), Traced)
        result = call(func, args, kwargs)
        storages = [torch_private.storage_id(output) for output in trees.operands(result)]
        for tensor in traced:
            copy = self.real(tensor, name)
            if copy.shape != tensor.shape:
                self.give_up(f"`{name}` changes a tensor's shape in place")
            if func in _EXPORTS and tensor.node.value is not None:
                self._exported.append((copy, tensor.node.value))
            if result is copy:  # so that hooks and later writes still come through us
                return tensor
            if func in _EXPORTS or torch_private.storage_id(copy) in storages:
                tensor.memory.exposed = True
                self._exposed.append(copy)
        return result

    def afterwards(self, tensor: Traced) -> Tensor:
        """The values of a traced tensor that outlived the call."""
        if tensor.copy is None:
            if tensor.writes != tensor.memory.writes or not self.constants.unchanged():
                raise RuntimeError(
                    "This activation was kept from inside a patch or receptive-field transform, "
                    "which never computed it, and its inputs have changed since. Return it with "
                    "has_aux=True, or take it from an ordinary call of the model."
                )
            with DefaultAutogradMode():
                compute(self.nodes, [tensor.node])
            tensor.copy = tensor.node.value
        assert tensor.copy is not None
        tensor.copy = tensor.copy.detach()
        return tensor.copy
