"""Tensors that only a hook or a custom `backward` uses. The rows depend on them too."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import torch_private, trees
from ..interpreter.graph import nodes_behind


class UsedInBackward(torch_private.DispatchMode):
    """Collects the operands that require grad and are no part of the graph of `outputs`."""

    supports_higher_order_operators = True

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._graph = set(nodes_behind(output.grad_fn for output in outputs))
        self.found: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in trees.operands((args, kwargs or {})):
            if tensor.requires_grad and tensor.grad_fn not in self._graph:
                self.found.append(tensor)
        return func(*args, **(kwargs or {}))
