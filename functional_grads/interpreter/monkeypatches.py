"""Every change that we make to torch for the whole process, and the calls that no mode sees.

An ordinary model needs only a global forward pre-hook. The patches of `autograd.Function`s,
checkpoints, backward hooks, `Variable` and scripts go in on the retry that needs them. Each change
lasts while any thread's function needs it, and passes other threads' calls straight through.
"""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointFunction

from .. import torch_private, trees
from . import journal, wrappers
from .batch import Batch
from .checkpoints import checkpointed
from .modules import Modules, Scope, Undos

if TYPE_CHECKING:
    from .context import Context

Function = type[torch.autograd.Function]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []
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
        with journal.lock:
            first = not self._users
            self._users.add(user)
            if first:
                self._install(self._undos)

    def remove(self, user: object) -> None:
        with journal.lock:
            self._users.discard(user)
            while self._undos and not self._users:
                self._undos[-1]()
                self._undos.pop()


class _Signalling:
    """A block that the user's code has called, and whose `Signal` that code must not swallow."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._context.passing(error)


def listen(context: Context, *, modules: bool, patched: bool) -> None:
    """Until the journal is undone, bring this thread's calls to `context`."""
    journal.append(_thread.contexts, context)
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
    if is_dynamo_compiling() or not _thread.contexts:
        return
    modules = (context := _thread.contexts[-1]).modules
    modules.last = module
    if id(module) not in modules.inside:
        keywords = torch_private.keywords_of_call(sys._getframe(1))
        with _Signalling(context):
            context.before_direct_call(module, [*args, *keywords.values()])


_MODULE_HOOK = Shared(_install_module_hook)

# Compiled code.


def run_compiled_code_eagerly() -> None:
    """In this thread, until the journal is undone: our calls neither reach nor spoil its caches."""
    if torch_private.compiler_loaded() and hasattr(*torch_private.stance_slot()):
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

# The patches.

_FUNCTION_APPLY = (torch.autograd.Function, "apply")
_SCRIPT_CALL = (torch_private.ScriptFunction, "__call__")
_originals: dict[tuple[Any, str], Any] = {}


def is_applying(function: Function) -> bool:
    """Whether this thread's call of a Function has already been through `apply_function`."""
    return function in _thread.applying


def apply_function(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    apply = _originals[_FUNCTION_APPLY].__get__(None, function)
    if not _thread.contexts or getattr(function, "is_ours", False):
        return apply(*args, **kwargs)
    if function is CheckpointFunction:
        block, _, *inputs = args
        with checkpointed(_thread.contexts[-1]):
            return block(*inputs)
    depth = len(_thread.applying)
    try:
        _thread.applying.append(function)
        with _Signalling(context := _thread.contexts[-1]):
            return _call_function(context, function, apply, args, kwargs)
    finally:
        del _thread.applying[depth:]


def _call_function(
    context: Context, function: Function, apply: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Run a custom Function. Under `vmap`, each sample gets a call of its own."""
    with torch_private.without_function_modes():
        args = context.stand_ins.resolve(args)
    context.functions.append(function)
    name, batch = function.__name__, context.own_batch()
    new_style = function.setup_context is not torch.autograd.Function.setup_context

    def plain(*args: Any, **kwargs: Any) -> Any:
        if not new_style and torch_private.transform_level() is not None:
            raise RuntimeError(
                f"`{name}` is an autograd.Function with `forward(ctx, ...)`, which cannot run "
                "inside a torch.func transform. Give it a `setup_context`, or call our "
                "transform on its own and differentiate its result with .backward()."
            )
        result = apply(*args, **kwargs)
        if torch_private.transform_level() is None:
            _open_again_in_backward(context.modules, result)
        return result

    if context.around_function is not None:
        return context.around_function(function, plain, args, kwargs)
    if batch is None:
        return plain(*args, **kwargs)
    # Even with a generated rule: it would be told that none of its tensors requires grad.
    context.looped.add(name)
    held = [tensor for scope in context.modules.scopes for tensor in scope.own.values()]
    shared = [t for t in (*trees.tensors((args, kwargs)), *held) if not batch.holds(t)]
    context.stand_ins.shared = name, shared
    try:
        return batch.each(name, lambda _, own: plain(*own[0], **own[1]), (args, kwargs))
    finally:
        context.stand_ins.shared = None


def _open_again_in_backward(modules: Modules, result: Any) -> None:
    """A backward that runs a module again (a reversible block) must find its stand-ins."""
    with torch_private.without_function_modes():
        outputs = result if isinstance(result, tuple) else (result,)
        node = next((t.grad_fn for t in outputs if isinstance(t, Tensor) and t.grad_fn), None)
    if node is None or not modules.scopes or not any(map(_runs_code, vars(node).values())):
        return
    models = [scope.again() for scope in modules.scopes]
    opened: list[Scope] = []

    def before(*_: Any) -> None:
        for model in models:
            opened.append(model.again())
            modules.open(opened[-1])
        modules.protect_gradients()

    def after(*_: Any) -> None:
        while opened:
            modules.close(opened.pop())

    node.register_prehook(before)
    node.register_hook(after)


def _runs_code(value: Any) -> bool:
    return any(map(callable, trees.flatten(value)[0]))


def _call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.contexts:
        with _Signalling(context := _thread.contexts[-1]):
            wrappers.check_calls(context, script, script.name)
    return _originals[_SCRIPT_CALL](script, *args, **kwargs)


def _checkpoint_steps(*args: Any, **kwargs: Any) -> Iterator[None]:
    if not _thread.contexts:
        return _originals[torch_private.CHECKPOINT_STEPS](*args, **kwargs)
    return _steps_around(checkpointed(_thread.contexts[-1]))


def _steps_around(block: AbstractContextManager[None]) -> Iterator[None]:
    with block:
        yield


def _variable(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """`Variable(x, requires_grad=True)`, in operations that the mode sees."""
    asked = args[1] if len(args) > 1 else kwargs.get("requires_grad")
    if _thread.contexts and kind is torch.autograd.Variable and args and asked:
        return args[0].detach().requires_grad_()
    return type.__call__(kind, *args, **kwargs)


def _backward_hook(*args: Any) -> Any:
    """Make the object that attaches a module's full backward hooks."""
    make = partial(_originals[torch_private.BACKWARD_HOOK], *args)
    if not _thread.contexts:
        return make()
    _thread.contexts[-1].hooks.append("a module's backward hook")
    batch = _thread.contexts[-1].own_batch()
    return make() if batch is None else _HooksForEachSample(batch, make)


class _HooksForEachSample:
    def __init__(self, batch: Batch, make: Callable[[], Any]) -> None:
        self.batch, self.hooks = batch, [make() for _ in range(batch.count)]

    def setup_input_hook(self, args: Any) -> Any:
        return self.batch.each("hook", lambda i, own: self.hooks[i].setup_input_hook(own), args)

    def setup_output_hook(self, args: Any) -> Any:
        return self.batch.each("hook", lambda i, own: self.hooks[i].setup_output_hook(own), args)


def _install_patches(undos: Undos) -> None:
    replacements: dict[tuple[Any, str], Any] = {
        _FUNCTION_APPLY: classmethod(apply_function),  # type: ignore[arg-type]
        _SCRIPT_CALL: _call_script,
        torch_private.CHECKPOINT_STEPS: _checkpoint_steps,
        torch_private.BACKWARD_HOOK: _backward_hook,
    }
    for (owner, name), replacement in replacements.items():
        if (original := vars(owner).get(name)) is not None:
            _originals[owner, name] = original
            undos.append(partial(setattr, owner, name, original))
            setattr(owner, name, replacement)
    variables: Any = type(torch.autograd.Variable)
    undos.append(lambda: delattr(variables, "__call__") if "__call__" in vars(variables) else None)
    variables.__call__ = _variable


_PATCHES = Shared(_install_patches)
