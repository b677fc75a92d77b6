"""One call of one module: the stand-ins that it holds meanwhile, and the record of its state."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import filterfalse, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from .. import torch_private
from . import wrappers
from .graph import survey
from .mutation import Mutation
from .snapshot import ABSENT, CONTAINERS, PLAIN, SMALL, Snapshot, put_back
from .stand_ins import StandIns

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_REGISTRIES = [name for name, value in vars(nn.Module()).items() if type(value) in CONTAINERS]


class Scope:
    """`given` maps the ids of the module's tensors to those that take their places in a pure call.

    Without it, the function has called the module itself.
    """

    def __init__(
        self,
        root: nn.Module,
        members: Mapping[nn.Module, str],
        given: Mapping[int, Tensor] | None,
        batch_norm: str,
        stand_ins: StandIns,
        mutation: Mutation,
    ) -> None:
        self.root, self.members, self.batch_norm = root, members, batch_norm
        self.pure, self.given = given is not None, given or {}
        self._stand_ins, self._mutation = stand_ins, mutation
        self.own: dict[int, Tensor] = {}
        """The stand-ins, by the ids of the module's tensors."""
        self.replaced: list[Tensor] = []
        self.parameters: dict[str, Tensor] = {}
        """The stand-ins for `functional_call` to put in, one for each slot."""
        self.trainable: dict[int, Tensor] = {}
        """The Parameters that stay in their places, and that require grad."""
        self.scripts: list[Any] = []
        self.swaps = Snapshot()
        """The module's parameters, buffers and hooks, and all that we change."""
        self.snapshot = Snapshot()
        """The rest of its state."""

    def again(self) -> Scope:
        """A scope with the same stand-ins, to open later."""
        given = self.given if self.pure else None
        scope = Scope(
            self.root, self.members, given, self.batch_norm, self._stand_ins, self._mutation
        )
        scope.own, scope.replaced = self.own, self.replaced
        return scope

    def prepare(self, split: bool, fills_parameters: bool) -> None:
        """Record the state and put the stand-ins in, or else into `parameters`."""
        if self.given:
            self.swaps.save(torch_private.parametrization_cache())
            torch_private.parametrization_cache().clear()
        self._save_containers()
        for module, prefix in self.members.items():
            state = module.__dict__
            scripted = isinstance(module, ScriptModule)
            if scripted:
                self.scripts.append(module)
            for name in state.keys() - _OF_EVERY_MODULE:
                if type(value := state[name]) in PLAIN:
                    continue
                if isinstance(value, Tensor):
                    self.swap(state, name, self._stand_in(value, is_state=True))
                elif not scripted:
                    self.snapshot.walk(value, self._stand_in)
            parameters, buffers = torch_private.tensor_slots(module)
            if parameters:
                self._fill(parameters, None if fills_parameters else prefix, False, scripted)
            if (
                buffers
            ):  # they stay in after the call, for hooks and custom backwards that read them
                self._fill(buffers, None, True, scripted)
            for name, value in wrappers.replacements(module, split):
                self.swap(state, name, value)
        for keyed in self.snapshot.keyed:
            self._rekey(keyed)

    def swap(self, state: dict[str, Any], name: str, value: Any) -> None:
        if (before := state.get(name, ABSENT)) is not value:
            self.swaps.later(put_back, state, name, before, value)
            state[name] = value

    def spare_the_callers_changes(self) -> None:
        """For a direct call that was cut short, and whose caller has since unwound.

        That caller may have removed its hooks, and put the Parameters back in place of its own.
        """
        for module in self.members:
            self.swaps.spare(
                torch_private.tensor_slots(module)[0],
                lambda before, now: type(now) is nn.Parameter and type(before) is not nn.Parameter,
            )
            for hooks in (
                *torch_private.forward_hooks(module),
                *torch_private.backward_hooks(module),
            ):
                self.swaps.spare(hooks, lambda _, now: now is ABSENT)

    def _save_containers(self) -> None:
        """Each module has a dozen, mostly empty, so no line of Python runs for each."""
        states = list(map(vars, self.members))
        self.snapshot.save_dicts(states)
        for name in _REGISTRIES:
            own: list[Any] = list(map(dict.get, states, repeat(name)))
            if not CONTAINERS.issuperset(kinds := set(map(type, own))):  # as a script's are not
                own = [container for container in own if type(container) in CONTAINERS]
            if kinds == {dict}:
                self.swaps.save_dicts(own)
                continue
            self.swaps.empty += filterfalse(None, own)
            for container in filter(None, own):
                self.swaps.save(container)

    def _fill(self, slots: Any, prefix: str | None, is_state: bool, scripted: bool) -> None:
        for name, value in list(slots.items()):
            if value is None or (own := self._stand_in(value, is_state)) is value:
                continue
            if scripted:
                self.swaps.later(slots.__setitem__, name, value)
            self._disguise(own, value)
            if prefix is None:
                slots[name] = own
            else:
                self.parameters[prefix + name] = own

    def _stand_in(self, tensor: Tensor, is_state: bool = False) -> Tensor:
        key = id(tensor)
        if key in self.own:
            return self.own[key]
        if type(tensor) is not nn.Parameter and nn.parameter.is_lazy(tensor):
            raise wrappers.uninitialised(self.root)
        mutation, aliases = self._mutation, self._stand_ins.aliases
        if key in self.given:
            own = mutation.protect(self.given[key])
        elif (base := torch_private.base_of(tensor)) is not None and (
            id(base) in self.given and tensor.requires_grad
        ):
            own = _same_view(tensor, base, self._stand_in(base))
        elif is_state and base is not None and _shows_small_state(tensor, base):
            start = tensor.storage_offset() - base.storage_offset()
            own = self._stand_in(base, True).view(-1)[start:]
            own = own.as_strided(tensor.shape, tensor.stride())
        elif is_state and tensor.numel() <= SMALL and not tensor.requires_grad:
            own = mutation.copy(aliases.get(key, tensor))
        else:
            own = mutation.protect(aliases.get(key, tensor))
            if type(tensor) is nn.Parameter:
                if tensor.requires_grad:
                    self.trainable[key] = tensor
            elif self.given and tensor.grad_fn is not None:
                self._stand_ins.on_use[key] = partial(self._warn_if_stale, tensor)
        if own is not tensor:
            self.own[key] = own
            self.replaced.append(tensor)
        return own

    def _disguise(self, own: Tensor, tensor: Tensor) -> None:
        """A model may ask whether its weight is a Parameter, or keep attributes on it."""
        self.swaps.save(state := own.__dict__)
        state.update(tensor.__dict__)
        if type(tensor) is nn.Parameter or isinstance(tensor, nn.Parameter):
            torch_private.pass_for_parameter(own)

    def _rekey(self, keyed: Any) -> None:
        """A dict or set that knows the module's tensors, or their ids, knows their stand-ins."""

        def renamed(key: Any) -> Any:
            if type(key) is int:
                return id(self.own[key]) if key in self.own else key
            return self.own.get(id(key), key)

        if any(renamed(key) is not key for key in keyed):
            self.swaps.save(keyed)
            keys = list(map(renamed, keyed))
            entries = (
                dict(zip(keys, keyed.values(), strict=True)) if isinstance(keyed, dict) else keys
            )
            keyed.clear()
            keyed.update(entries)

    def _warn_if_stale(self, tensor: Tensor) -> None:
        with torch_private.without_function_modes():
            replaced = [old for old in self.replaced if id(old) in self.given]
            if not survey([tensor], replaced, {}).reached:
                return
        self._stand_ins.flags.caution(
            f"{type(self.root).__name__} uses a tensor of shape {tuple(tensor.shape)} that it "
            "computed from its parameters before this call, such as a cache. It counts as a "
            "constant, so those parameters miss that part of their gradient. Clear the cache.",
            set(),
        )


def members_of(root: nn.Module) -> dict[nn.Module, str]:
    """Each module of a tree once, with the prefix of its tensors' names."""
    return {module: f"{name}." if name else "" for name, module in root.named_modules()}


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
