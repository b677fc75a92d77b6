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

from .. import torch_private
from ..errors import Unsupported
from . import custom
from .interrupts import Deferred
from .scripts import check_calls

if TYPE_CHECKING:
    from .context import Context

LOCK = threading.RLock()


class _Open(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []
        self.switched = False


OPEN = _Open()
_originals: dict[tuple[Any, str], Any] = {}
_FUNCTION_APPLY = (torch.autograd.Function, "apply")
_SCRIPT_CALL = (torch.jit.ScriptFunction, "__call__")


def current() -> Context | None:
    """The sandbox whose function this thread is running."""
    for context in reversed(OPEN.contexts):
        if context.running:
            return context
    return None


def innermost() -> Context | None:
    """The context that this thread opened last."""
    return OPEN.contexts[-1] if OPEN.contexts else None


def forward_ad_lock() -> Any:
    """Torch has one level of dual numbers for all threads."""
    return LOCK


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
                undo.enter_context(torch_private.eager_compiled_code())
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
    call, context = _originals[torch_private.MODULE_CALL], current()
    if context is None:
        return call(module, *args, **kwargs)
    context.module = module
    if id(module) in context.lent:
        return call(module, *args, **kwargs)
    if not context.loans:
        context.protect_inputs((*args, *kwargs.values()))
    with context.loan(module):
        return call(module, *args, **kwargs)


def _apply_function(function: type[torch.autograd.Function], /, *args: Any, **kwargs: Any) -> Any:
    apply, context = _originals[_FUNCTION_APPLY].__get__(None, function), current()
    if context is None or getattr(function, "is_ours", False):
        return apply(*args, **kwargs)
    if function is CheckpointFunction:
        # Its second run would come after the module has its own parameters back.
        block, _, *inputs = args
        return block(*inputs)
    return custom.apply_function(context, function, apply, args, kwargs)


def _call_script(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (context := current()) is not None:
        check_calls(context, function, function.name)
    return _originals[_SCRIPT_CALL](function, *args, **kwargs)


def _set_rng_state(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Samples side by side draw from streams of their own, which this would not rewind."""
    context = current()
    if (
        context is not None
        and context.batch is not None
        and context.batch.streams
        and context.shared is None
    ):
        raise Unsupported("`fn` sets the state of torch's generator")
    return _originals[owner, "set_rng_state"](*args, **kwargs)


def _checkpoint_steps(*args: Any, **kwargs: Any) -> Iterator[None]:
    if current() is None:
        return _originals[torch_private.CHECKPOINT_STEPS](*args, **kwargs)
    return (None for _ in range(1))


def _backward_hook(*args: Any) -> Any:
    make, context = _originals[torch_private.BACKWARD_HOOK], current()
    return make(*args) if context is None else custom.module_hooks(context, lambda: make(*args))


_PATCHES: dict[tuple[Any, str], Any] = {
    torch_private.MODULE_CALL: _call_module,
    _FUNCTION_APPLY: classmethod(_apply_function),  # type: ignore[arg-type]
    _SCRIPT_CALL: _call_script,
    torch_private.CHECKPOINT_STEPS: _checkpoint_steps,
    torch_private.BACKWARD_HOOK: _backward_hook,
    **{(o, "set_rng_state"): partial(_set_rng_state, o) for o in (torch, torch.random, torch.cuda)},
}
