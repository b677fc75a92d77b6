"""Custom `autograd.Function`s and module backward hooks: each sample gets a call of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import private, trees

if TYPE_CHECKING:
    from ..sandbox import Sandbox

Function = type[torch.autograd.Function]


def apply_function(
    box: Sandbox, function: Function, apply: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`function.apply(*args, **kwargs)` inside a sandbox."""
    with private.without_function_modes():
        args = box.resolve(args)
    box.functions.append(function)
    name, lanes = function.__name__, box.own_lanes()
    new_style = function.setup_context is not torch.autograd.Function.setup_context

    def plain(_: int, own: Any) -> Any:
        if not new_style and private.transform_level() is not None:
            raise RuntimeError(
                f"`{name}` is an autograd.Function with `forward(ctx, ...)`, which cannot run "
                "inside a torch.func transform. Give it a `setup_context`, or call our "
                "transform on its own and differentiate its result with .backward()."
            )
        result = apply(*own[0], **own[1])
        if private.transform_level() is None:
            _lend_again_in_backward(box, result)
        return result

    if box.around_function is not None:
        return box.around_function(function, lambda *a, **k: plain(0, (a, k)), args, kwargs)
    if lanes is None:
        return plain(0, (args, kwargs))
    # Even with a generated rule: it would be told that none of its tensors requires grad.
    box.looped.add(name)
    lent = [tensor for loan in box.loans for tensor in loan.stand_ins.values()]
    box.shared = [t for t in (*trees.tensors((args, kwargs)), *lent) if not lanes.holds(t)]
    try:
        return lanes.each(name, plain, (args, kwargs))
    finally:
        box.shared = None


def _lend_again_in_backward(box: Sandbox, result: Any) -> None:
    """A backward that runs a module again (a reversible block) must find the stand-ins in it."""
    with private.without_function_modes():
        outputs = result if isinstance(result, tuple) else (result,)
        node = next((t.grad_fn for t in outputs if isinstance(t, Tensor) and t.grad_fn), None)
    if node is None or not box.loans or not any(map(_runs_code, vars(node).values())):
        return
    loans = [loan.again() for loan in box.loans]

    def lend(*_: Any) -> None:
        for loan in loans:
            loan.__enter__()
        box.guard_gradients()

    def take_back(*_: Any) -> None:
        for loan in reversed(loans):
            loan.__exit__()

    node.register_prehook(lend)
    node.register_hook(take_back)


def _runs_code(value: Any) -> bool:
    return any(map(callable, trees.flatten(value)[0]))


def module_hooks(box: Sandbox, make: Callable[[], Any]) -> Any:
    """The object that attaches a module's full backward hooks."""
    box.hooks.append("a module's backward hook")
    return make() if box.own_lanes() is None else _HookForEachSample(box, make)


class _HookForEachSample:
    def __init__(self, box: Sandbox, make: Callable[[], Any]) -> None:
        assert box.lanes is not None
        self.lanes = box.lanes
        self.hooks = [make() for _ in range(self.lanes.count)]

    def setup_input_hook(self, args: Any) -> Any:
        return self.lanes.each("hook", lambda i, own: self.hooks[i].setup_input_hook(own), args)

    def setup_output_hook(self, args: Any) -> Any:
        return self.lanes.each("hook", lambda i, own: self.hooks[i].setup_output_hook(own), args)
