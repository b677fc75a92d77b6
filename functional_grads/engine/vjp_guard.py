"""Keeping a function under `torch.func.vjp` or `jacrev` to what it does in plain autograd."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Signal
from ..interpreter import Context
from ..ops import name_of

_OF_AUTOGRAD = frozenset(
    [f"Tensor.{name}" for name in ("data", "grad", "grad_fn", "is_leaf")]
    + ["grad", "backward", "detach_", "requires_grad_", "register_hook", "retain_grad"]
)


class UsesAutograd(Signal):
    """Not `Unsupported`, which a transform inside the function would take for its own."""

    def __init__(self, context: Context, operation: str) -> None:
        self.context, self.operation = context, operation


def nodes_outside(tensors: Iterable[Tensor]) -> list[Node]:
    plain = (tensor.grad_fn for tensor in tensors if torch_private.level_of(tensor) == -1)
    return [node for node in plain if node is not None]


class VjpGuard(TorchFunctionMode):
    """Refuses a function that uses autograd itself, and keeps constants out of the transform.

    The transform would wrap every result, and a wrapper that a cache or a hook keeps can be
    neither saved nor copied. `outside` gets the autograd nodes of operands that it does not wrap.
    """

    def __init__(self, context: Context, outside: set[Node]) -> None:
        super().__init__()
        self.context, self.outside = context, outside
        self._used: str | None = None

    def __exit__(self, kind: Any, *details: Any) -> None:  # type: ignore[override]
        super().__exit__(kind, *details)
        if self._used and kind is None:  # a bare `except` in the function has swallowed it
            raise UsesAutograd(self.context, self._used)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) in _OF_AUTOGRAD:
            self._used = name
            raise UsesAutograd(self.context, name)
        kwargs = kwargs or {}
        with torch_private.without_function_modes():
            operands = self.context.resolve(trees.operands((args, kwargs)))
            self.outside.update(nodes_outside(operands))
        if torch_private.transform_level() != 1:  # other transforms are at work
            return func(*args, **kwargs)
        if all(torch_private.level_of(tensor) == -1 for tensor in operands):
            with torch_private.OneLevelDown():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with torch_private.without_function_modes():
            new = type(result) is Tensor and all(result is not tensor for tensor in operands)
            return torch_private.innermost(result) if new and not result.requires_grad else result
