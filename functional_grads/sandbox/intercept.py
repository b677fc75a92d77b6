"""Calls that no mode sees: modules, `autograd.Function`s, scripts, checkpoints, backward hooks.

The patches are process-wide, so they go in under one re-entrant lock, come out when the outermost
sandbox closes, and pass other threads' calls straight through.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from .. import private
from ..ops import custom
from ..ops.scripts import check_calls
from ..signals import Unsupported
from .interrupts import Deferred

if TYPE_CHECKING:
    from .box import Sandbox

LOCK = threading.RLock()


class _Open(threading.local):
    def __init__(self) -> None:
        self.boxes: list[Sandbox] = []
        self.switched = False


OPEN = _Open()
_originals: dict[tuple[Any, str], Any] = {}
_FUNCTION_APPLY = (torch.autograd.Function, "apply")
_SCRIPT_CALL = (torch.jit.ScriptFunction, "__call__")


def current() -> Sandbox | None:
    """The sandbox whose function this thread is running."""
    for box in reversed(OPEN.boxes):
        if box.running:
            return box
    return None


class Switches:
    """The lock, and for the outermost holder the patches and torch's switches.

    A transform holds them for its whole call, since each patch empties Python's method caches.
    """

    def __enter__(self) -> Switches:
        LOCK.acquire()
        self._undo = None
        if not OPEN.switched:
            self._undo = undo = ExitStack()
            try:
                undo.enter_context(Deferred())
                undo.callback(setattr, OPEN, "switched", False)
                OPEN.switched = True
                undo.callback(remove)
                install()
                undo.enter_context(private.eager_compiled_code())
                # An optimised script keeps the derivative that it was first profiled with.
                undo.enter_context(torch.jit.optimized_execution(False))
                # Backward passes stay in this thread, which holds the lock.
                undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._undo is not None:
                self._undo.close()
        finally:
            LOCK.release()


def install() -> None:
    for (owner, name), patch in _PATCHES.items():
        _originals[owner, name] = vars(owner)[name]
        setattr(owner, name, patch)


def remove() -> None:
    for (owner, name), original in _originals.items():
        setattr(owner, name, original)


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call, box = _originals[private.MODULE_CALL], current()
    if box is None:
        return call(module, *args, **kwargs)
    box.module = module
    if id(module) in box.lent:
        return call(module, *args, **kwargs)
    if not box.loans:
        box.protect_inputs((*args, *kwargs.values()))
    with box.loan(module):
        return call(module, *args, **kwargs)


def _apply_function(function: type[torch.autograd.Function], /, *args: Any, **kwargs: Any) -> Any:
    apply, box = _originals[_FUNCTION_APPLY].__get__(None, function), current()
    if box is None or getattr(function, "bypasses_sandbox", False):
        return apply(*args, **kwargs)
    if function is CheckpointFunction:
        # Its second run would come after the module has its own parameters back.
        block, _, *inputs = args
        return block(*inputs)
    return custom.apply_function(box, function, apply, args, kwargs)


def _call_script(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (box := current()) is not None:
        check_calls(box, function, function.name)
    return _originals[_SCRIPT_CALL](function, *args, **kwargs)


def _set_rng_state(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Samples side by side draw from streams of their own, which this would not rewind."""
    box = current()
    if box is not None and box.lanes is not None and box.lanes.streams and box.shared is None:
        raise Unsupported("`fn` sets the state of torch's generator")
    return _originals[owner, "set_rng_state"](*args, **kwargs)


def _checkpoint_steps(*args: Any, **kwargs: Any) -> Iterator[None]:
    if current() is None:
        return _originals[private.CHECKPOINT_STEPS](*args, **kwargs)
    return (None for _ in range(1))


def _backward_hook(*args: Any) -> Any:
    make, box = _originals[private.BACKWARD_HOOK], current()
    return make(*args) if box is None else custom.module_hooks(box, lambda: make(*args))


_PATCHES: dict[tuple[Any, str], Any] = {
    private.MODULE_CALL: _call_module,
    _FUNCTION_APPLY: classmethod(_apply_function),  # type: ignore[arg-type]
    _SCRIPT_CALL: _call_script,
    private.CHECKPOINT_STEPS: _checkpoint_steps,
    private.BACKWARD_HOOK: _backward_hook,
    **{(o, "set_rng_state"): partial(_set_rng_state, o) for o in (torch, torch.random, torch.cuda)},
}
