"""Every change that we make to torch for the whole process, and the calls that no mode sees.

An ordinary model needs only a global forward pre-hook. The patches of `autograd.Function`s,
checkpoints, backward hooks and scripts go in on the retry that needs them. Each change lasts while
any thread's function needs it, and passes other threads' calls straight through.
"""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointFunction

from .. import torch_private
from . import journal, locks

Function = type[torch.autograd.Function]
Undos = list[Callable[[], Any]]


class Listener(Protocol):
    """What is told of these calls while its function runs."""

    def is_inside(self, module: nn.Module) -> bool: ...

    def on_module(self, module: nn.Module, inputs: Callable[[], list[Any]]) -> None: ...

    def on_function(
        self, function: Function, apply: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any: ...

    def on_script(self, script: Any) -> None: ...

    def on_backward_hooks(self, make: Callable[[], Any]) -> Any: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.applying: list[Function] = []
        self.eager: list[None] = []


_thread = _Thread()


class Shared:
    """A change that is made for its first user, and undone after its last."""

    def __init__(self, install: Callable[[Undos], None]) -> None:
        self._install = install
        self._users: set[object] = set()
        self._undos: Undos = []

    def use(self) -> None:
        """Until the journal is undone."""
        journal.record(self.remove, user := object())
        with locks.lock:
            first = not self._users
            self._users.add(user)
            if first:
                self._install(self._undos)

    def remove(self, user: object) -> None:
        with locks.lock:
            self._users.discard(user)
            while self._undos and not self._users:
                self._undos[-1]()
                self._undos.pop()


def listen(listener: Listener, *, modules: bool, patched: bool) -> None:
    """Until the journal is undone, tell `listener` of this thread's calls."""
    journal.append(_thread.listeners, listener)
    if modules:
        _MODULE_HOOK.use()
    if patched:
        _PATCHES.use()


# Modules that the function closes over.

_HOOK_WARNING = ("ignore", re.compile(r"Using `torch.compile\(module\)`"), UserWarning, None, 0)


def _install_module_hook(undos: Undos) -> None:
    hooks = torch_private.global_forward_pre_hooks()
    undos.append(partial(_remove_values, hooks, _before_module))
    nn.modules.module.register_module_forward_pre_hook(_before_module)
    if torch_private.compiler_loaded():
        # A compiled module warns of any global hook. `filterwarnings` would also make Python
        # forget which other warnings it has shown.
        filters: Any = warnings.filters
        undos.append(lambda: _HOOK_WARNING in filters and filters.remove(_HOOK_WARNING))
        filters.insert(0, _HOOK_WARNING)


def _remove_values(entries: dict[Any, Any], value: Any) -> None:
    for key in [key for key, own in entries.items() if own is value]:
        del entries[key]


def _before_module(module: nn.Module, args: tuple[Any, ...]) -> None:
    if is_dynamo_compiling() or not (listeners := _thread.listeners):
        return
    if listeners[-1].is_inside(module):
        return
    keywords = partial(torch_private.keywords_of_call, sys._getframe(1))
    listeners[-1].on_module(module, lambda: [*args, *keywords().values()])


_MODULE_HOOK = Shared(_install_module_hook)

# Compiled code.


def run_compiled_code_eagerly() -> None:
    """In this thread, until the journal is undone: our calls neither reach nor spoil its caches."""
    if torch_private.compiler_loaded():
        journal.append(_thread.eager, None)
        _STANCE.use()


class _StanceByThread:
    def __init__(self, stance: Any) -> None:
        self.shared, self.eager = stance, type(stance)("force_eager")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.eager if _thread.eager else self.shared, name)


def _install_stance(undos: Undos) -> None:
    slot = torch_private.stance_slot()
    ours = _StanceByThread(getattr(*slot))

    def undo() -> None:
        if getattr(*slot) is ours:
            setattr(*slot, ours.shared)

    undos.append(undo)
    setattr(*slot, ours)


_STANCE = Shared(_install_stance)
_Shared = Shared

# The patches.

_FUNCTION_APPLY = (torch.autograd.Function, "apply")
_SCRIPT_CALL = (torch.jit.ScriptFunction, "__call__")
_originals: dict[tuple[Any, str], Any] = {}


def is_applying(function: Function) -> bool:
    """Whether this thread's call of a Function has already been through `apply_function`."""
    return function in _thread.applying


def apply_function(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    apply = _originals[_FUNCTION_APPLY].__get__(None, function)
    if not _thread.listeners or getattr(function, "is_ours", False):
        return apply(*args, **kwargs)
    if function is CheckpointFunction:
        # Its second run would come after the module has its own parameters back.
        block, _, *inputs = args
        return block(*inputs)
    depth = len(_thread.applying)
    try:
        _thread.applying.append(function)
        return _thread.listeners[-1].on_function(function, apply, args, kwargs)
    finally:
        del _thread.applying[depth:]


def _call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.listeners:
        _thread.listeners[-1].on_script(script)
    return _originals[_SCRIPT_CALL](script, *args, **kwargs)


def _checkpoint_steps(*args: Any, **kwargs: Any) -> Iterator[None]:
    if not _thread.listeners:
        return _originals[torch_private.CHECKPOINT_STEPS](*args, **kwargs)
    return (None for _ in range(1))


def _backward_hook(*args: Any) -> Any:
    make = partial(_originals[torch_private.BACKWARD_HOOK], *args)
    return _thread.listeners[-1].on_backward_hooks(make) if _thread.listeners else make()


def _install_patches(undos: Undos) -> None:
    replacements: dict[tuple[Any, str], Any] = {
        _FUNCTION_APPLY: classmethod(apply_function),  # type: ignore[arg-type]
        _SCRIPT_CALL: _call_script,
        torch_private.CHECKPOINT_STEPS: _checkpoint_steps,
        torch_private.BACKWARD_HOOK: _backward_hook,
    }
    for (owner, name), replacement in replacements.items():
        original = _originals[owner, name] = vars(owner)[name]
        undos.append(partial(setattr, owner, name, original))
        setattr(owner, name, replacement)


_PATCHES = Shared(_install_patches)
