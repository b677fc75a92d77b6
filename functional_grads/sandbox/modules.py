"""Lending a module other tensors, and taking back whatever it did to itself."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import private
from ..signals import final

if TYPE_CHECKING:
    from .box import Sandbox

_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, set, deque})
_PLAIN = frozenset({bool, int, float, str, tuple, type(None)})
# Kernels that update state (BatchNorm's, a quantisation observer's) do not look in-place, so
# buffers up to this size are always copied. Larger ones are copied once a write is seen.
_SMALL = 2**16


class Loan:
    """While it is open, a module holds stand-ins; afterwards it is as it was.

    `given` maps the ids of the module's parameters to the tensors that take their places.
    """

    def __init__(
        self,
        box: Sandbox,
        root: nn.Module,
        given: Mapping[int, Tensor] | None = None,
        batch_norm: str = "error",
    ) -> None:
        self.box, self.root, self.batch_norm = box, root, batch_norm
        self.given = given or {}
        self.stand_ins: dict[int, Tensor] = {}
        self._saved: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._scripted: list[tuple[Any, str, Any]] = []
        self._kept: list[Tensor] = []  # an id is a key only while its tensor lives

    def __enter__(self) -> Loan:
        box = self.box
        self._outer = box.aliases, box.lent
        box.loans.append(self)
        try:
            with private.without_function_modes():
                modules = list(self.root.modules())
                for module in modules:
                    self._lend(module)
            box.aliases = {**box.aliases, **self.given, **self.stand_ins}
            box.lent = box.lent | set(map(id, modules))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for container in self._empty:
            if container:
                container.clear()
        for container, contents in reversed(self._saved):
            container.clear()
            (container.extend if isinstance(contents, list) else container.update)(contents)
        for assign, name, value in reversed(self._scripted):
            assign(name, value)
        self._empty, self._saved, self._scripted = [], [], []
        self.box.aliases, self.box.lent = self._outer
        self.box.loans.remove(self)

    def set_scripted(self, module: nn.Module, name: str, value: Any) -> None:
        """Set an attribute that lives in a script, out of reach of the saved `__dict__`."""
        self._scripted.append((partial(setattr, module), name, getattr(module, name)))
        setattr(module, name, value)

    def again(self) -> Loan:
        """A loan of the same stand-ins, to open later."""
        loan = Loan(self.box, self.root, self.given, self.batch_norm)
        loan.stand_ins, loan._kept = self.stand_ins, self._kept
        return loan

    def name_of(self, module: nn.Module) -> str | None:
        return next((name for name, other in self.root.named_modules() if other is module), None)

    def _lend(self, module: nn.Module) -> None:
        state = module.__dict__
        self._saved.append((state, state.copy()))
        for name, value in state.items():
            kind = type(value)
            if kind in _CONTAINERS:
                if value:
                    self._saved.append(
                        (value, list(value) if kind in (list, deque) else value.copy())
                    )
                else:
                    self._empty.append(value)
            elif kind not in _PLAIN and isinstance(value, Tensor):
                state[name] = self._stand_in(value, is_state=True)

        scripted = isinstance(module, torch.jit.ScriptModule)
        if scripted:
            self.box.meet_scripted(module, self)
        for is_state, slots in enumerate(private.tensor_slots(module)):
            for name, value in list(slots.items()):
                if value is not None:
                    if scripted:
                        self._scripted.append((slots.__setitem__, name, value))
                    slots[name] = self._stand_in(value, bool(is_state))

        if len(self.box.loans) == 1 and not scripted and self.box.ambient is not None:
            state["training"] = self.box.training(module)
        if isinstance(module, nn.RNNBase):
            state["flatten_parameters"] = _nothing  # it would move the caller's storage
        elif isinstance(module, (nn.DataParallel, DistributedDataParallel)):
            state["forward"] = module.module

    def _stand_in(self, tensor: Tensor, is_state: bool) -> Tensor:
        key = id(tensor)
        if key in self.stand_ins:
            return self.stand_ins[key]
        if nn.parameter.is_lazy(tensor):
            raise final(uninitialised(self.root))
        box = self.box
        own = self.given.get(key)
        if own is None:
            own = box.aliases.get(key, tensor)
            base = private.base_of(tensor) if is_state and tensor.requires_grad else None
            if base is not None and id(base) in self.given:  # a stored view of a parameter
                whole = self._stand_in(base, is_state=False).reshape(-1)
                places = torch.arange(base.numel(), device=base.device).view(base.shape)
                places = torch.empty_like(base, dtype=torch.long).copy_(places)
                offset = tensor.storage_offset() - base.storage_offset()
                own = whole[places.as_strided(tensor.shape, tensor.stride(), offset)]
            elif is_state and tensor.numel() <= _SMALL and not tensor.requires_grad:
                own = box.copy(own)
            else:
                own = box.protect(own)
        else:
            own = box.protect(own)
        if own is not tensor:
            self.stand_ins[key] = own
            self._kept.append(tensor)
        return own


def uninitialised(module: nn.Module) -> ValueError:
    return ValueError(
        f"{type(module).__name__} has a lazy layer whose weights do not exist yet. "
        "Call the model once on an example batch first."
    )


def _nothing() -> None:
    pass
