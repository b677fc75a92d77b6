"""Other names for operations that have rules: builtins, and the kernels of an exported program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from .context import Context
from .registry import rule, spellings


@rule(*spellings("embedding"))
def embedding(
    context: Context,
    func: Callable[..., Any],
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return context.run(F.embedding, indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


@rule(*spellings("layer_norm"))
def layer_norm(context: Context, func: Callable[..., Any], *args: Any, **named: Any) -> Any:
    named.pop("cudnn_enable", None)
    return context.run(F.layer_norm, *args[:5], **named)


def _weights_first(function: Callable[..., Any], flag: str) -> None:
    names = ("weight", "bias", "running_mean", "running_var", flag, "momentum", "eps")

    @rule(*spellings(function.__name__))
    def forward(
        context: Context, func: Callable[..., Any], input: Tensor, *rest: Any, **named: Any
    ) -> Any:
        named = {**dict(zip(names, rest, strict=False)), **named}
        return context.run(function, input, **{name: named[name] for name in names})


_weights_first(F.batch_norm, "training")
_weights_first(F.instance_norm, "use_input_stats")


def _same_arguments(function: Callable[..., Any]) -> None:
    @rule(*(own for own in spellings(function.__name__) if own is not function))
    def forward(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return context.run(function, *args, **kwargs)


for _function in (F.linear, F.conv1d, F.conv2d, F.conv3d, F.scaled_dot_product_attention):
    _same_arguments(_function)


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
