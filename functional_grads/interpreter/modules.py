"""The modules that the function is calling, and what their calls have left on them.

A function may read what a call left on a module, such as an auxiliary loss. So that stays until the
function returns, or until the module's next pure call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from . import journal, locks
from .autograd_state import AutogradState
from .scope import Scope
from .snapshot import Contents, Snapshot, contents_of
from .stand_ins import StandIns

Undos = list[Callable[[], Any]]


@dataclass
class _Opening:
    """What closing a scope goes back to."""

    aliases: Mapping[int, Tensor]
    inside: set[int]
    undos: Undos | None = None
    """The scope's changes, once they are final."""


class Modules:
    def __init__(
        self, stand_ins: StandIns, autograd_state: AutogradState | None, split: bool
    ) -> None:
        self._stand_ins, self._autograd_state, self._split = stand_ins, autograd_state, split
        self.scopes: list[Scope] = []
        """The calls that are under way, outermost first."""
        self._openings: list[_Opening] = []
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
        """A run of the function."""
        self._counts.clear()
        self.left, self.running = [], True

    def open(self, scope: Scope, fills_parameters: bool = True) -> None:
        ids = set(map(id, scope.members))
        locks.claim(ids)
        journal.record(self.end)  # ahead of the claim's release
        self._take_back(scope.root)
        stand_ins, outermost = self._stand_ins, not self.scopes
        self._openings[len(self.scopes) :] = [_Opening(stand_ins.aliases, self.inside)]
        self.scopes.append(scope)
        with torch_private.without_function_modes():
            scope.prepare(self._split, fills_parameters)
        if outermost and self._autograd_state is not None:
            self._as_in_the_first_pass(scope, self._autograd_state)
        stand_ins.aliases = {**stand_ins.aliases, **scope.given, **scope.own}
        stand_ins.kept += scope.replaced
        self.inside = self.inside | ids
        self.met |= ids
        self.trainable.update(scope.trainable)
        if not scope.pure:
            self._called[id(scope.root)] = scope.root

    def close(self, scope: Scope, for_backward: bool = False) -> None:
        """`for_backward` keeps a record of the state that the call ends in."""
        while scope in self.scopes[:-1]:  # calls that were cut short
            self._abandon()
        if scope not in self.scopes:
            return
        opening = self._openings[len(self.scopes) - 1]
        if for_backward:
            buffers = (torch_private.tensor_slots(module)[1] for module in scope.members)
            self.left += scope.snapshot.present()
            self.left += contents_of(own for own in buffers if type(own) is dict)
        elif self.running:
            self._returned.append(scope.snapshot)
        if scope.pure or not self.running:  # after a direct call, its buffers too carry on
            self._stand_ins.aliases = opening.aliases
        if opening.undos is None:
            if scope.pure:
                scope.swaps.restore()
            opening.undos = scope.snapshot.changes() + ([] if scope.pure else scope.swaps.changes())
        if not self.running:
            _undo(opening.undos)
        elif len(self.scopes) > 1:
            for undo in opening.undos:
                self.scopes[-2].swaps.later(undo)
        elif opening.undos:
            self._leftovers.append((scope.root if scope.pure else None, opening.undos))
        self.inside = opening.inside
        self.scopes.pop()

    def cut_short(self) -> None:
        """A signal is about to unwind the direct calls, and no hook will tell when it has.

        Their changes are those made so far. Later ones may be their caller's, tidying up.
        """
        for scope, opening in zip(self.scopes, self._openings, strict=False):
            if not scope.pure and opening.undos is None:
                opening.undos = scope.snapshot.changes() + scope.swaps.changes()

    def finish(self, for_backward: bool) -> None:
        """As the function returns."""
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

    def _as_in_the_first_pass(self, scope: Scope, state: AutogradState) -> None:
        """Give each module the train/eval mode that it had at this point of the first pass."""
        turn = self.count("call", scope.root)
        now = [(module, module.training) for module in scope.members if module not in scope.scripts]
        keys = [(id(module), id(scope.root), turn) for module, _ in now]
        for module, training in map(state.training.setdefault, keys, now):
            if module.training is not training:
                scope.swap(vars(module), "training", training)


def _undo(undos: Undos) -> None:
    while undos:
        undos[-1]()
        undos.pop()
