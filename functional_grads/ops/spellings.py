"""Other names for operations that have rules: builtins, and the kernels of an exported program."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from .. import private
from .registry import rule, spellings

if TYPE_CHECKING:
    from ..sandbox import Sandbox


@rule(*spellings("embedding"))
def embedding(
    box: Sandbox,
    func: Callable[..., Any],
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return box.run(F.embedding, indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


@rule(*spellings("layer_norm"))
def layer_norm(box: Sandbox, func: Callable[..., Any], *args: Any, **named: Any) -> Any:
    named.pop("cudnn_enable", None)
    return box.run(F.layer_norm, *args[:5], **named)


def _weights_first(function: Callable[..., Any], flag: str) -> None:
    names = ("weight", "bias", "running_mean", "running_var", flag, "momentum", "eps")

    @rule(*spellings(function.__name__))
    def forward(
        box: Sandbox, func: Callable[..., Any], input: Tensor, *rest: Any, **named: Any
    ) -> Any:
        named = {**dict(zip(names, rest, strict=False)), **named}
        return box.run(function, input, **{name: named[name] for name in names})


_weights_first(F.batch_norm, "training")
_weights_first(F.instance_norm, "use_input_stats")


def _same_arguments(function: Callable[..., Any]) -> None:
    @rule(*(own for own in spellings(function.__name__) if own is not function))
    def forward(box: Sandbox, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return box.run(function, *args, **kwargs)


for _function in (F.linear, F.conv1d, F.conv2d, F.conv3d, F.scaled_dot_product_attention):
    _same_arguments(_function)


@rule(private.cond)
def cond(
    box: Sandbox, func: Callable[..., Any], test: Any, if_true: Any, if_false: Any, operands: Any
) -> Any:
    """`torch.cond` is a Python branch."""
    with box.watching():
        return (if_true if test else if_false)(*operands)
