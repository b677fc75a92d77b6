"""The modules that the function calls: stand-ins go in for each call, and their state comes back.

A function may read what a call left on a module, such as an auxiliary loss. So that stays until the
function returns, or until the module's next pure call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import filterfalse, repeat
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from . import journal, wrappers
from .graph import survey
from .snapshot import (
    ABSENT,
    CONTAINERS,
    PLAIN,
    SMALL,
    Contents,
    Snapshot,
    contents_of,
    put_back,
    shows_small_state,
    viewed_again,
)
from .stand_ins import StandIns

Undos = list[Callable[[], Any]]
TrainingModes = dict[tuple[int, ...], tuple[nn.Module, bool]]

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_REGISTRIES = [name for name, value in vars(nn.Module()).items() if type(value) in CONTAINERS]


class Modules:
    """The module calls of one context, and what they have left on the modules.

    `training` is `AutogradState.training`, and `split` says that a batch is split into samples.
    """

    def __init__(self, stand_ins: StandIns, training: TrainingModes | None, split: bool) -> None:
        self._stand_ins, self._training, self._split = stand_ins, training, split
        self.scopes: list[Scope] = []
        """The calls that are under way, outermost first."""
        self.inside: set[int] = set()
        """The ids of their modules, submodules included."""
        self.met: set[int] = set()
        self.last: nn.Module | None = None
        """The module that was called last."""
        self.trainable: dict[int, Tensor] = {}
        """The Parameters that the modules keep as their own, and that require grad."""
        self.running = False
        """Whether the function is running, and not a backward pass."""
        self.left: Contents = []
        """The modules as the function left them, which its hooks and custom backwards may read."""
        self._returned: list[Snapshot] = []
        self._leftovers: list[tuple[nn.Module | None, Undos]] = []
        """How to undo what calls left on modules; a pure call's entry names its module."""
        self._called: dict[int, nn.Module] = {}
        self._counts: Counter[tuple[str, int]] = Counter()

    @property
    def batch_norm(self) -> str:
        return self.scopes[-1].batch_norm if self.scopes else "error"

    def name_of(self, module: nn.Module | None) -> str | None:
        members = self.scopes[-1].members if self.scopes else {}
        return next((prefix[:-1] for own, prefix in members.items() if own is module), None)

    def count(self, event: str, module: nn.Module | None) -> int:
        """How often this has happened to the module before, in this run of the function."""
        self._counts[event, id(module)] += 1
        return self._counts[event, id(module)] - 1

    def begin(self) -> None:
        """Start a run of the function."""
        self._counts.clear()
        self.left, self.running = [], True

    def open(self, scope: Scope, fills_parameters: bool = True) -> None:
        ids = set(map(id, scope.members))
        journal.claim(ids)
        journal.record(self.end)  # ahead of the claim's release
        self._take_back(scope.root)
        stand_ins, outermost = self._stand_ins, not self.scopes
        scope.outer = stand_ins.aliases, self.inside
        self.scopes.append(scope)
        with torch_private.without_function_modes():
            scope.prepare(self._split, fills_parameters)
        if outermost and self._training is not None:
            self._as_in_the_first_pass(scope, self._training)
        stand_ins.aliases = {**stand_ins.aliases, **scope.given, **scope.own}
        stand_ins.kept += scope.replaced
        self.inside = self.inside | ids
        self.met |= ids
        self.trainable.update(scope.trainable)
        if not scope.pure:
            self._called[id(scope.root)] = scope.root

    def close(self, scope: Scope, for_backward: bool = False) -> None:
        """End a call. `for_backward` keeps a record of the state that the call ends in."""
        while scope in self.scopes[:-1]:  # calls that were cut short
            self._abandon()
        if scope not in self.scopes:
            return
        if for_backward:
            buffers = (torch_private.tensor_slots(module)[1] for module in scope.members)
            self.left += scope.snapshot.present()
            self.left += contents_of(own for own in buffers if type(own) is dict)
        elif self.running:
            self._returned.append(scope.snapshot)
        if scope.pure or not self.running:  # after a direct call, its buffers too carry on
            self._stand_ins.aliases = scope.outer[0]
        if scope.undos is None:
            if scope.pure:
                scope.swaps.restore()
            scope.undos = scope.snapshot.changes() + ([] if scope.pure else scope.swaps.changes())
        if not self.running:
            _undo(scope.undos)
        elif len(self.scopes) > 1:
            for undo in scope.undos:
                self.scopes[-2].swaps.later(undo)
        elif scope.undos:
            self._leftovers.append((scope.root if scope.pure else None, scope.undos))
        self.inside = scope.outer[1]
        self.scopes.pop()

    def cut_short(self) -> None:
        """A signal is about to unwind the direct calls, and no hook will tell when it has.

        Their changes are those made so far. Later ones may be their caller's, tidying up.
        """
        for scope in self.scopes:
            if not scope.pure and scope.undos is None:
                scope.undos = scope.snapshot.changes() + scope.swaps.changes()

    def finish(self, for_backward: bool) -> None:
        """Close the calls that are still open as the function returns."""
        while self.scopes:
            self.close(self.scopes[-1], for_backward)
        if for_backward:
            self.left[:0] = [pair for snapshot in self._returned for pair in snapshot.present()]

    def end(self) -> None:
        """Give every module its own state back."""
        self.running, self._returned = False, []
        while self.scopes:
            self._abandon()
        self._take_back()

    def protect_gradients(self) -> None:
        """The function is about to run a backward pass of its own, which would add to `.grad`."""
        with torch_private.without_function_modes():
            modules = [*self._called.values(), *(scope.root for scope in self.scopes)]
            for p in {p for m in modules for p in m.parameters() if type(p) is nn.Parameter}:
                self._leftovers.append((None, [partial(setattr, p, "grad", p.grad)]))
                p.grad = None if p.grad is None else p.grad.clone()

    def _abandon(self) -> None:
        if not (scope := self.scopes[-1]).pure:
            scope.spare_the_callers_changes()
        self.close(scope)

    def _take_back(self, module: nn.Module | None = None) -> None:
        """Undo what a module's pure calls left on it; with no module, all that any call left."""
        for place in reversed(range(len(self._leftovers))):
            if module is None or self._leftovers[place][0] is module:
                _undo(self._leftovers[place][1])
                del self._leftovers[place]

    def _as_in_the_first_pass(self, scope: Scope, first: TrainingModes) -> None:
        """Give each module the train/eval mode that it had at this point of the first pass."""
        turn = self.count("call", scope.root)
        now = [(module, module.training) for module in scope.members if module not in scope.scripts]
        keys = [(id(module), id(scope.root), turn) for module, _ in now]
        for module, training in map(first.setdefault, keys, now):
            if module.training is not training:
                scope.swap(vars(module), "training", training)


def _undo(undos: Undos) -> None:
    while undos:
        undos[-1]()
        undos.pop()


class Scope:
    """One call of one module: the stand-ins that it holds meanwhile, and a snapshot of its state.

    In a pure call, `given` maps the ids of the module's tensors to those that take their places.
    It is None where the function has called the module itself.
    """

    def __init__(
        self,
        root: nn.Module,
        members: Mapping[nn.Module, str],
        given: Mapping[int, Tensor] | None,
        batch_norm: str,
        stand_ins: StandIns,
    ) -> None:
        self.root, self.members, self.batch_norm = root, members, batch_norm
        self.pure, self.given = given is not None, given or {}
        self._stand_ins = stand_ins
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
        self.outer: tuple[Mapping[int, Tensor], set[int]] = {}, set()
        """The aliases and `Modules.inside` that closing the scope goes back to."""
        self.undos: Undos | None = None
        """How to take the scope's changes back, once they are final."""

    def again(self) -> Scope:
        """A scope with the same stand-ins, to open later."""
        given = self.given if self.pure else None
        scope = Scope(self.root, self.members, given, self.batch_norm, self._stand_ins)
        scope.own, scope.replaced = self.own, self.replaced
        return scope

    def prepare(self, split: bool, fills_parameters: bool) -> None:
        """Record the state and put the stand-ins in, or else into `parameters`."""
        if self.given:
            self.swaps.save(torch_private.parametrization_cache())
            torch_private.parametrization_cache().clear()
        self._save_containers()
        module: Any
        for module, prefix in self.members.items():
            state = module.__dict__
            scripted = isinstance(module, torch_private.ScriptModule)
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
            if buffers:  # they stay in after the call, for backward code that reads them
                self._fill(buffers, None, True, scripted)
            if wrappers.kind_of(module.__class__) or any(torch_private.backward_hooks(module)):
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
        keeps: dict[int, Callable[[Any, Any], bool]] = {}
        for module in self.members:
            keeps[id(torch_private.tensor_slots(module)[0])] = _is_parameter_again
            hooks = *torch_private.forward_hooks(module), *torch_private.backward_hooks(module)
            keeps.update(dict.fromkeys(map(id, hooks), lambda _, now: now is ABSENT))
        self.swaps.spare(keeps)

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
        stand_ins, aliases = self._stand_ins, self._stand_ins.aliases
        if key in self.given:
            own = stand_ins.protect(self.given[key])
        elif (base := torch_private.base_of(tensor)) is not None and (
            id(base) in self.given and tensor.requires_grad
        ):
            own = _same_view(tensor, base, self._stand_in(base))
        elif is_state and base is not None and shows_small_state(tensor, base):
            own = viewed_again(tensor, self._stand_in(base, True))
        elif is_state and tensor.numel() <= SMALL and not tensor.requires_grad:
            own = stand_ins.copy(aliases.get(key, tensor))
        else:
            own = stand_ins.protect(aliases.get(key, tensor))
            if type(tensor) is nn.Parameter:
                if tensor.requires_grad:
                    self.trainable[key] = tensor
            elif self.given and tensor.grad_fn is not None:
                stand_ins.on_use[key] = partial(self._warn_if_stale, tensor)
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


def _is_parameter_again(before: Any, now: Any) -> bool:
    return type(now) is nn.Parameter and type(before) is not nn.Parameter


def _same_view(view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """The entries of `other` that `view` shows of `base`, whatever the layout of `other`."""
    places = torch.arange(base.numel(), device=base.device).view(base.shape)
    places = torch.empty_like(base, dtype=torch.long).copy_(places)
    offset = view.storage_offset() - base.storage_offset()
    return other.reshape(-1)[places.as_strided(view.shape, view.stride(), offset)]
