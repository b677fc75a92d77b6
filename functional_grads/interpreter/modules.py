"""Lending a module other tensors, and taking back whatever it did to itself."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private, trees
from .graph import survey
from .snapshot import ABSENT, CONTAINERS, PLAIN, SMALL, Snapshot, contents_of, put_back

if TYPE_CHECKING:
    from .lender import Lender

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Loan:
    """While it is open, a module holds stand-ins. Whatever it does to itself is taken back.

    A function may read what a call left on the module, such as an auxiliary loss, so that stays
    until the function returns, or until the module's next pure call.

    `given` maps the ids of the module's parameters to the tensors that take their places. Without
    it, the function has called the module itself, and its buffers too carry on from call to call.
    """

    def __init__(
        self,
        context: Lender,
        root: nn.Module,
        given: Mapping[int, Tensor] | None = None,
        batch_norm: str = "error",
    ) -> None:
        self.context, self.root, self.batch_norm = context, root, batch_norm
        self.pure, self.given = given is not None, given or {}
        self.stand_ins: dict[int, Tensor] = {}
        self.swaps = Snapshot()
        """The module's parameters, buffers and hooks, and all that we change."""
        self.snapshot = Snapshot()
        """The rest of its state."""
        self._kept: list[Tensor] = []

    def __enter__(self) -> Loan:
        context = self.context
        context.take_back(self.root)
        self._outer = context.aliases, context.lent
        context.loans.append(self)
        try:
            with torch_private.without_function_modes():
                if self.given:
                    self.swaps.save(torch_private.parametrization_cache())
                    torch_private.parametrization_cache().clear()
                modules = list(self.root.modules())
                for module in modules:
                    self._lend(module)
            context.aliases = {**context.aliases, **self.given, **self.stand_ins}
            context.lent = context.lent | set(map(id, modules))
            context.kept += self._kept
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        context = self.context
        while context.loans[-1] is not self:  # one that a failed backward pass left open
            context.loans[-1].__exit__()
        context.loans.pop()
        context.lent = self._outer[1]
        swaps, snapshot = self.swaps, self.snapshot
        self.swaps, self.snapshot = Snapshot(), Snapshot()
        if context.running and context.has_backward_code():
            buffers = (torch_private.tensor_slots(module)[1] for module in self.root.modules())
            context.left += snapshot.present() + contents_of(b for b in buffers if type(b) is dict)
        elif context.running:
            context.returned.append(snapshot)
        if self.pure or not context.running:
            context.aliases = self._outer[0]
            swaps.restore()
            undos = snapshot.changes()
        else:
            undos = snapshot.changes() + swaps.changes()
        if not context.running:
            for undo in reversed(undos):
                undo()
        elif context.loans:
            for undo in undos:
                context.loans[-1].swaps.later(undo)
        elif undos:
            context.leftovers.append((self.root if self.pure else None, undos))

    def again(self) -> Loan:
        """A loan of the same stand-ins, to open later."""
        loan = Loan(self.context, self.root, self.given if self.pure else None, self.batch_norm)
        loan.stand_ins, loan._kept = self.stand_ins, self._kept
        return loan

    def name_of(self, module: nn.Module) -> str | None:
        return next((name for name, other in self.root.named_modules() if other is module), None)

    def _lend(self, module: nn.Module) -> None:
        state, snapshot, swaps = module.__dict__, self.snapshot, self.swaps
        snapshot.save(state)
        scripted = isinstance(module, torch.jit.ScriptModule)
        for name, value in state.items():
            kind = type(value)
            if kind in PLAIN:
                continue
            if kind in CONTAINERS and name in _OF_EVERY_MODULE:
                if value:
                    swaps.save(value)
                else:
                    swaps.empty.append(value)
            elif isinstance(value, Tensor):
                self._swap(state, name, self._stand_in(value, is_state=True))
            elif not scripted:
                snapshot.walk(value, self._stand_in)

        if scripted:
            self.context.meet_scripted(module, self)
        for is_state, slots in enumerate(torch_private.tensor_slots(module)):
            for name, value in list(slots.items()):
                if (
                    value is not None
                    and (own := self._stand_in(value, bool(is_state))) is not value
                ):
                    if scripted:
                        swaps.later(slots.__setitem__, name, value)
                    slots[name] = own
                    self._disguise(own, value)

        if (
            len(self.context.loans) == 1
            and not scripted
            and self.context.autograd_state is not None
        ):
            self._swap(state, "training", self.context.training(module))
        if isinstance(module, nn.RNNBase):
            self._swap(state, "flatten_parameters", _nothing)  # it would move the caller's storage
        elif isinstance(module, (nn.DataParallel, DistributedDataParallel)):
            self._swap(state, "forward", partial(_on_one_device, module))
        elif isinstance(module, nn.SyncBatchNorm) and self.context.statistics is not None:
            self._swap(state, "forward", partial(torch_private.BatchNorm.forward, module))

    def _swap(self, state: dict[str, Any], name: str, value: Any) -> None:
        if (before := state.get(name, ABSENT)) is not value:
            self.swaps.later(put_back, state, name, before, value)
            state[name] = value

    def _stand_in(self, tensor: Tensor, is_state: bool = False) -> Tensor:
        key = id(tensor)
        if key in self.stand_ins:
            return self.stand_ins[key]
        if nn.parameter.is_lazy(tensor):
            raise uninitialised(self.root)
        context = self.context
        if key in self.given:
            own = context.protect(self.given[key])
        elif (base := torch_private.base_of(tensor)) is not None and (
            id(base) in self.given and tensor.requires_grad
        ):
            own = _same_view(tensor, base, self._stand_in(base))
        elif is_state and base is not None and _shows_small_state(tensor, base):
            start = tensor.storage_offset() - base.storage_offset()
            own = (
                self._stand_in(base, True)
                .view(-1)[start:]
                .as_strided(tensor.shape, tensor.stride())
            )
        elif is_state and tensor.numel() <= SMALL and not tensor.requires_grad:
            own = context.copy(context.aliases.get(key, tensor))
        else:
            own = context.protect(context.aliases.get(key, tensor))
            if type(tensor) is nn.Parameter:
                if tensor.requires_grad:
                    context.trainable[key] = tensor
            elif self.given and tensor.grad_fn is not None:
                context.stale[key] = partial(self._warn_if_stale, tensor)
        if own is not tensor:
            self.stand_ins[key] = own
            self._kept.append(tensor)
        return own

    def _disguise(self, own: Tensor, tensor: Tensor) -> None:
        """A model may ask whether its weight is a Parameter, or keep attributes on it."""
        self.swaps.save(vars(own))
        vars(own).update(vars(tensor))
        if isinstance(tensor, nn.Parameter):
            torch_private.pass_for_parameter(own)

    def _warn_if_stale(self, tensor: Tensor) -> None:
        with torch_private.without_function_modes():
            replaced = [old for old in self._kept if id(old) in self.given]
            if not survey([tensor], replaced, {}).reached:
                return
        warnings.warn(
            f"{type(self.root).__name__} uses a tensor of shape {tuple(tensor.shape)} that it "
            "computed from its parameters before this call, such as a cache. It counts as a "
            "constant, so those parameters miss that part of their gradient. Clear the cache.",
            stacklevel=1,
        )


def _same_view(view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """The entries of `other` that `view` shows of `base`, whatever the layout of `other`."""
    places = torch.arange(base.numel(), device=base.device).view(base.shape)
    places = torch.empty_like(base, dtype=torch.long).copy_(places)
    offset = view.storage_offset() - base.storage_offset()
    return other.reshape(-1)[places.as_strided(view.shape, view.stride(), offset)]


def _shows_small_state(view: Tensor, base: Tensor) -> bool:
    """Whether a view can be made again over the base's copy, so that a write reaches both."""
    plain = type(base) is Tensor and base.is_contiguous() and base.dtype == view.dtype
    return (
        plain
        and base.numel() <= SMALL
        and not (base.requires_grad or view.requires_grad or view.is_conj())
    )


def uninitialised(module: nn.Module) -> ValueError:
    return ValueError(
        f"{type(module).__name__} has a lazy layer whose weights do not exist yet. "
        "Call the model once on an example batch first."
    )


def _on_one_device(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A parallel wrapper's forward pass with no replicas. It still moves inputs to the module."""
    if wrapper.device_ids and (weight := next(wrapper.module.parameters(), None)) is not None:
        args, kwargs = trees.map_tensors(lambda tensor: tensor.to(weight.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _nothing() -> None:
    pass
