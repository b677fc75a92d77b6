"""The tensors of a trace: stand-ins with a shape and no values, and the real ones beside them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..ops import functions
from .nodes import Node

if TYPE_CHECKING:
    from .trace import Trace


@dataclass(eq=False)
class Storage:
    """The memory that a traced tensor would share with its views."""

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
    owner: Trace
    node: Node
    memory: Storage
    writes: int
    """The writes to `memory` that `node` accounts for."""
    copy: Tensor | None

    def __new__(cls, owner: Trace, node: Node, memory: Storage) -> Traced:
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
        # `FlopCounterMode` hooks whatever requires grad, only to name the module that is running.
        if _caller() == "torch.utils.module_tracker":
            return False
        return self.node.live if self.copy is None else self.copy.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """A recorded result has none, and a function that asks might act on that."""
        recorded = self.owner.open and self.node.live and self.node.step is not None
        if recorded and _caller().partition(".")[0] != __name__.partition(".")[0]:
            self.owner.check_context(_GRAD_FN)
        with torch_private.without_function_modes():
            return _GRAD_FN(self)

    def dim(self) -> int:
        return len(self.node.shape)


def _caller() -> str:
    """The module whose code is reading one of a traced tensor's properties."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _afterwards(tensor: Traced) -> Tensor:
    return tensor if tensor.owner.open else tensor.owner.afterwards(tensor)


_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_METADATA = frozenset(
    functions(
        "shape dtype device ndim layout grad_fn output_nr itemsize is_cuda is_cpu is_mps is_meta "
        "is_nested is_sparse is_quantized is_mkldnn size dim numel nelement __len__ __hash__ "
        "is_floating_point is_complex element_size get_device is_inference"
    )
)


class Constants:
    """The real tensors that a trace has used. Nodes read them later, so they must not change."""

    def __init__(self, x: Tensor) -> None:
        self._versions = {id(x): (x, torch_private.version_of(x))}
        self._storages = {torch_private.storage_id(x)}
        self._copies: dict[int, Tensor | None] = {}
        """NumPy writes without a trace, so memory that it can reach is compared."""
        self._changed = False

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._versions.values()]

    def add(self, tensor: Tensor) -> None:
        if id(tensor) in self._copies:
            self._changed |= not self._as_copied(id(tensor))
        elif id(tensor) not in self._versions:
            self._versions[id(tensor)] = tensor, torch_private.version_of(tensor)
            self._storages.add(torch_private.storage_id(tensor))
            if tensor.is_cpu and not isinstance(tensor, nn.Parameter):
                self._copies[id(tensor)] = (
                    tensor.detach().clone() if torch_private.is_lent(tensor) else None
                )

    def before_write(self, target: Tensor) -> None:
        """A write through `.data` moves no version counter of ours."""
        storage = torch_private.storage_id(target)
        self._changed |= bool(storage) and storage in self._storages

    def unchanged(self) -> bool:
        with torch_private.without_function_modes():
            same = all(torch_private.version_of(t) == seen for t, seen in self._versions.values())
            return same and not self._changed and all(map(self._as_copied, self._copies))

    def _as_copied(self, key: int) -> bool:
        tensor, copy = self._versions[key][0], self._copies[key]
        if copy is None:
            return not torch_private.is_lent(tensor)
        return torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)
