"""Custom `autograd.Function`s and module backward hooks: each sample gets a call of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import torch_private, trees

if TYPE_CHECKING:
    from ..interpreter import Context

Function = type[torch.autograd.Function]


def apply_function(
    context: Context, function: Function, apply: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`function.apply(*args, **kwargs)` inside a sandbox."""
    with torch_private.without_function_modes():
        args = context.resolve(args)
    context.functions.append(function)
    name, batch = function.__name__, context.own_batch()
    new_style = function.setup_context is not torch.autograd.Function.setup_context

    def plain(_: int, own: Any) -> Any:
        if not new_style and torch_private.transform_level() is not None:
            raise RuntimeError(
                f"`{name}` is an autograd.Function with `forward(ctx, ...)`, which cannot run "
                "inside a torch.func transform. Give it a `setup_context`, or call our "
                "transform on its own and differentiate its result with .backward()."
            )
        result = apply(*own[0], **own[1])
        if torch_private.transform_level() is None:
            _lend_again_in_backward(context, result)
        return result

    if context.around_function is not None:
        return context.around_function(function, lambda *a, **k: plain(0, (a, k)), args, kwargs)
    if batch is None:
        return plain(0, (args, kwargs))
    # Even with a generated rule: it would be told that none of its tensors requires grad.
    context.looped.add(name)
    lent = [tensor for loan in context.loans for tensor in loan.stand_ins.values()]
    context.shared = [t for t in (*trees.tensors((args, kwargs)), *lent) if not batch.holds(t)]
    try:
        return batch.each(name, plain, (args, kwargs))
    finally:
        context.shared = None


def _lend_again_in_backward(context: Context, result: Any) -> None:
    """A backward that runs a module again (a reversible block) must find the stand-ins in it."""
    with torch_private.without_function_modes():
        outputs = result if isinstance(result, tuple) else (result,)
        node = next((t.grad_fn for t in outputs if isinstance(t, Tensor) and t.grad_fn), None)
    if node is None or not context.loans or not any(map(_runs_code, vars(node).values())):
        return
    loans = [loan.again() for loan in context.loans]

    def lend(*_: Any) -> None:
        for loan in loans:
            loan.__enter__()
        context.guard_gradients()

    def take_back(*_: Any) -> None:
        for loan in reversed(loans):
            loan.__exit__()

    node.register_prehook(lend)
    node.register_hook(take_back)


def _runs_code(value: Any) -> bool:
    return any(map(callable, trees.flatten(value)[0]))


def module_hooks(context: Context, make: Callable[[], Any]) -> Any:
    """The object that attaches a module's full backward hooks."""
    context.hooks.append("a module's backward hook")
    return make() if context.own_batch() is None else _HookForEachSample(context, make)


class _HookForEachSample:
    def __init__(self, context: Context, make: Callable[[], Any]) -> None:
        assert context.batch is not None
        self.batch = context.batch
        self.hooks = [make() for _ in range(self.batch.count)]

    def setup_input_hook(self, args: Any) -> Any:
        return self.batch.each("hook", lambda i, own: self.hooks[i].setup_input_hook(own), args)

    def setup_output_hook(self, args: Any) -> Any:
        return self.batch.each("hook", lambda i, own: self.hooks[i].setup_output_hook(own), args)
