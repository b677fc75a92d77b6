"""Operations that branch, keep state, or reach across the samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import torch_private
from ..errors import Unsupported
from .registry import Context, name_of, rule, spellings

_OBSERVER = slice(3, 7)  # among a fake quantisation's arguments: its range, scale and zero point


@rule(torch_private.cond)
def cond(
    context: Context,
    func: Callable[..., Any],
    test: Any,
    if_true: Any,
    if_false: Any,
    operands: Any,
) -> Any:
    """`torch.cond` is a Python branch."""
    with context.watching():
        return (if_true if test else if_false)(*operands)


@rule(*spellings("fused_moving_avg_obs_fake_quant"))
def observed(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`vmap` would run the samples in turn on one observer, whose state the kernel moves."""
    if (batch := context.own_batch()) is None:
        return NotImplemented
    if len(args) < _OBSERVER.stop:
        raise Unsupported(f"`fn` passes an observer's state to `{name_of(func)}` by name")

    def on_copies(_: int, own: Any) -> Any:
        state = [tensor.clone() for tensor in own[_OBSERVER]]
        return func(*own[: _OBSERVER.start], *state, *own[_OBSERVER.stop :], **kwargs), state

    out, state = batch.each(name_of(func), on_copies, args)
    for old, new in zip(args[_OBSERVER], state, strict=True):
        context.redirect(old, new)
    return out


@rule(*spellings("as_strided_scatter batch_norm_update_stats"))
def mixes_samples(context: Context, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    if context.vmap_safe:
        raise Unsupported(f"`fn` calls `{name_of(func)}`")
    return NotImplemented
