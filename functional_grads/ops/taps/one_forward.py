"""Backward passes for many cotangents from one forward pass, as pixels need.

`vmap` copies what an operation saved once for each cotangent, and works out its slopes again for
each. A form made with `WithBackward` does what depends on the forward pass once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ..registry import Context
from .function import Function


def shares_forward(context: Context, *tensors: Tensor) -> bool:
    """Whether this is the one pass of a factored route over pixels, in full precision."""
    if context.tape is None or context.batch is not None or context.create_graph:
        return False
    if not (context.at_own_level() and torch.is_grad_enabled()):
        return False
    precise = all(t.dtype in (torch.float32, torch.float64) and t.numel() for t in tensors)
    cast = torch.is_autocast_enabled(tensors[0].device.type)
    return precise and not cast and any(t.requires_grad for t in tensors)


class WithBackward(Function):
    """`apply(out, pull, *inputs)` is `out`. `pull` takes and gives `(cotangents, ...)` tensors."""

    @staticmethod
    def forward(ctx: Any, out: list[Tensor], pull: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.pull = pull
        return out[0].detach()  # not a view, so the function may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        level = torch_private.transform_level()
        physical, axis = (
            (grad, None) if level is None else torch_private.split_batch_axis(grad, level)
        )
        if level is None or axis is None:
            return None, None, *(found[0] for found in ctx.pull(grad.unsqueeze(0)))
        with torch_private.OneLevelDown():
            pulled = ctx.pull(physical.movedim(axis, 0))
        return None, None, *(torch_private.add_batch_axis(found, 0, level) for found in pulled)
