"""A tensor that has a shape and no values, and hands every operation to its trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import torch_private, trees
from .graph import Node


class Owner(Protocol):
    """What a traced tensor asks of its trace."""

    open: bool
    """Whether the function is still running."""

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any: ...

    def bypassed(self, func: Any, args: Any) -> Any: ...

    def afterwards(self, tensor: Traced) -> Tensor: ...


@dataclass(eq=False)
class Memory:
    """What a traced tensor shares with its views."""

    writes: int = 0
    copies: list[Tensor] = field(default_factory=list)
    """Real copies of these tensors, which operations with no footprint were given."""
    exposed: bool = False
    """Whether the function holds a view of one of the copies."""
    raw: bool = False
    """Whether the function has asked for `.data`."""


class Traced(Tensor):
    """Stands for the value of `node` while the user's function runs.

    It has no storage, so code that goes around `__torch_function__` (TorchScript, a C++
    extension) ends in `__torch_dispatch__` and never reads garbage. To autograd it is a leaf
    that requires grad, so a custom `autograd.Function` that takes it leaves a mark in the graph.
    """

    is_traced = True
    owner: Owner
    node: Node
    memory: Memory
    writes: int
    """The writes to `memory` that `node` accounts for."""
    copy: Tensor | None

    def __new__(cls, owner: Owner, node: Node, memory: Memory) -> Traced:
        self = torch_private.without_storage(cls, node.shape, node.dtype, node.device)
        self.owner, self.node, self.memory = owner, node, memory
        self.writes, self.copy = memory.writes, None
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch_private.without_function_modes():
                return func(*args, **kwargs)
        tensors = trees.operands((args, kwargs))
        traced = [tensor for tensor in tensors if type(tensor) is Traced]
        if any(not tensor.owner.open for tensor in traced):  # kept by a hook, say, and used later
            args, kwargs = trees.map_operands(_afterwards, (args, kwargs), Traced)
            return func(*args, **kwargs)
        if not traced:
            return NotImplemented
        return traced[0].owner.apply(func, args, kwargs, tensors)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traced = [tensor for tensor in trees.operands((args, kwargs)) if type(tensor) is Traced]
        if all(not tensor.owner.open for tensor in traced):
            args, kwargs = trees.map_operands(_afterwards, (args, kwargs or {}), Traced)
            return func(*args, **kwargs)
        return traced[0].owner.bypassed(func, args)

    # The commonest questions skip the dispatch.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.node.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.node.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.node.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.node.device

    @property
    def requires_grad(self) -> bool:
        return self.node.live if self.copy is None else self.copy.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        with torch_private.without_function_modes():
            return _GRAD_FN(self)

    def dim(self) -> int:
        return len(self.node.shape)


def _afterwards(tensor: Traced) -> Tensor:
    return tensor if tensor.owner.open else tensor.owner.afterwards(tensor)


_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_METADATA = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in [
            "shape",
            "dtype",
            "device",
            "ndim",
            "layout",
            "grad_fn",
            "output_nr",
            "itemsize",
            "is_cuda",
            "is_cpu",
            "is_mps",
            "is_meta",
            "is_nested",
            "is_sparse",
            "is_quantized",
            "is_mkldnn",
        ]
    ]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.__len__, Tensor.__hash__]
    + [Tensor.is_floating_point, Tensor.is_complex, Tensor.element_size, Tensor.get_device]
    + [Tensor.is_inference, torch.numel, torch.is_floating_point, torch.is_complex]
)
