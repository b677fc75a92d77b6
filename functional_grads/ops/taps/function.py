"""The base of every `autograd.Function` that a rule puts into the user's graph."""

from __future__ import annotations

from typing import Any

import torch

from ... import torch_private


class Function(torch.autograd.Function):
    """Its `forward(ctx, ...)` must be cheap and change nothing, since it may run more than once."""

    is_ours = True
    """Tells the interpreter that this one needs none of the care that the user's own get."""

    @classmethod
    def apply(cls, *args: Any) -> Any:  # type: ignore[override]
        if torch_private.transform_level() is None:
            return super().apply(*args)
        return _UnderVjp.apply(*args, cls)


class _UnderVjp(torch.autograd.Function):
    """A `Function` in the form that `torch.func` asks for, which is much slower to apply."""

    is_ours = True

    @staticmethod
    def forward(*args: Any) -> Any:
        return args[-1].forward(torch.autograd.function.FunctionCtx(), *args[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[-1]
        ctx.function.forward(ctx, *inputs[:-1])
        torch_private.function_of(ctx).is_ours = True  # type: ignore[union-attr]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *ctx.function.backward(ctx, *grads), None
