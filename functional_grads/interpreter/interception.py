"""What becomes of the calls that `patches` reports: modules, Functions, scripts, backward hooks."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Retry, Signal, Unsupported
from . import scripts, wrappers
from .batch import Batch
from .mode import Interpreted
from .monkeypatches import Function
from .scope import Scope, members_of

Method = TypeVar("Method", bound=Callable[..., Any])


def _from_the_users_code(method: Method) -> Method:
    @wraps(method)
    def watched(self: Interceptor, *args: Any) -> Any:
        try:
            return method(self, *args)
        except Signal as signal:
            self.context.passing(signal)
            raise

    return cast(Method, watched)


class Interceptor:
    def __init__(self, context: Interpreted) -> None:
        self.context = context

    def open(self, scope: Scope, fills_parameters: bool = True) -> None:
        """Start a module's call."""
        context, split = self.context, self.context.statistics is not None
        context.modules.open(scope, fills_parameters)
        given = map(torch_private.innermost, scope.own.values())
        if context.vmap_safe and any(type(t).__name__ == "DTensor" for t in given):
            raise Unsupported("its weights are DTensors, whose layers cannot run under `vmap`")
        for script in scope.scripts:
            context.scripted = context.flags.patches = True
            context.flags.require("writes_anywhere")  # its writes cannot be seen
            if split and "BatchNorm" in script.original_name:
                scripts.use_running_statistics(script, context.modules)
            scripts.check_calls(context, script, script.original_name, split)

    def meet(self, module: nn.Module) -> Scope | None:
        """Start a direct call of a module, unless it is part of one that is under way."""
        if self.is_inside(module):
            return None
        context, modules = self.context, self.context.modules
        members = members_of(module)
        scope = Scope(
            module, members, None, modules.batch_norm, context.stand_ins, context.mutation
        )
        self.open(scope)
        return scope

    def is_inside(self, module: nn.Module) -> bool:
        """As a module is called: whether it is part of a call that is under way."""
        modules = self.context.modules
        modules.last = module
        return id(module) in modules.inside

    @_from_the_users_code
    def on_module(self, module: nn.Module, inputs: Callable[[], list[Any]]) -> None:
        context, modules = self.context, self.context.modules
        if not modules.scopes:
            context.mutation.protect_inputs(inputs())
        if wrappers.has_forward_replaced(module, context.statistics is not None):
            flags = context.flags
            if len(flags.wrappers) < _MOST_WRAPPERS and module not in flags.wrappers:
                flags.wrappers.append(module)
                raise Retry  # torch has already looked its `forward` up
        scope = self.meet(module)
        assert scope is not None

        def after(called: nn.Module, *_: Any) -> None:
            if called is module:  # and not a copy of it
                handle.remove()
                modules.close(scope, context.has_backward_code())

        # A global hook would run before the module's own. A script's class refuses hooks.
        handle = nn.Module.register_forward_hook(module, after, always_call=True)

    @_from_the_users_code
    def on_script(self, script: Any) -> None:
        scripts.check_calls(self.context, script, script.name, self.context.statistics is not None)

    @_from_the_users_code
    def on_function(
        self, function: Function, apply: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Under `vmap`, each sample gets a call of its own."""
        context = self.context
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
                self._open_again_in_backward(result)
            return result

        if context.around_function is not None:
            return context.around_function(function, plain, args, kwargs)
        if batch is None:
            return plain(*args, **kwargs)
        # Even with a generated rule: it would be told that none of its tensors requires grad.
        context.looped.add(name)
        held = [tensor for scope in context.modules.scopes for tensor in scope.own.values()]
        shared = [t for t in (*trees.tensors((args, kwargs)), *held) if not batch.holds(t)]
        context.mutation.shared = name, shared
        try:
            return batch.each(name, lambda _, own: plain(*own[0], **own[1]), (args, kwargs))
        finally:
            context.mutation.shared = None

    def on_backward_hooks(self, make: Callable[[], Any]) -> Any:
        """The object that attaches a module's full backward hooks."""
        self.context.hooks.append("a module's backward hook")
        batch = self.context.own_batch()
        return make() if batch is None else _HooksForEachSample(batch, make)

    def _open_again_in_backward(self, result: Any) -> None:
        """A backward that runs a module again (a reversible block) must find its stand-ins."""
        modules = self.context.modules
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


_MOST_WRAPPERS = 64
"""A function that builds a new one at every run would never stop starting over."""


def _runs_code(value: Any) -> bool:
    return any(map(callable, trees.flatten(value)[0]))


class _HooksForEachSample:
    def __init__(self, batch: Batch, make: Callable[[], Any]) -> None:
        self.batch, self.hooks = batch, [make() for _ in range(batch.count)]

    def setup_input_hook(self, args: Any) -> Any:
        return self.batch.each("hook", lambda i, own: self.hooks[i].setup_input_hook(own), args)

    def setup_output_hook(self, args: Any) -> Any:
        return self.batch.each("hook", lambda i, own: self.hooks[i].setup_output_hook(own), args)
