"""Normalisations where torch's own derivatives of them go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .context import Context
from .registry import rule, spellings

_OLD_GROUP_NORM = torch.__version__ < "2.14"


@rule(F.layer_norm)
def layer_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """Plain arithmetic: the derivative of the kernel's forward rule is wrong, and its batching
    rule refuses the mixed dtypes of autocast."""
    mixed = weight is not None and weight.dtype != input.dtype
    if not (context.create_graph or (context.vmap_safe and mixed)):
        return NotImplemented
    out, _, _ = standardised(input, range(-len(normalized_shape), 0), weight, bias, eps)
    return out if autocast_widens(input) else out.to(input.dtype)


def autocast_widens(input: Tensor) -> bool:
    """Whether autocast would run LayerNorm or GroupNorm of this in float32."""
    return input.device.type != "cpu" and torch.is_autocast_enabled(input.device.type)


@rule(*spellings("native_layer_norm"))
def native_layer_norm(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not context.create_graph or kwargs:
        return NotImplemented
    input, shape, *rest = args
    out, mean, scale = standardised(input, range(-len(shape), 0), *rest)
    return out.to(input.dtype), mean.detach(), scale.detach()


def standardised(
    input: Tensor, axes: Iterable[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and one over the deviation, in float32 or better."""
    axes, wide = tuple(axes), input.to(torch.promote_types(input.dtype, torch.float32))
    centred = wide - (mean := wide.mean(axes, keepdim=True))
    out = centred * (scale := torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps))
    out = out if weight is None else out * weight
    return out if bias is None else out + bias, mean, scale


@rule(F.group_norm)
def group_norm(
    context: Context, func: Callable[..., Any], input: Tensor, *args: Any, **kw: Any
) -> Any:
    own = for_group_norm(context, input)
    return NotImplemented if own is input else context.run(func, own, *args, **kw)


def for_group_norm(context: Context, input: Tensor) -> Tensor:
    """Before torch 2.14, `vmap` refuses the backward pass of a channels-last GroupNorm."""
    return (
        input.contiguous()
        if _OLD_GROUP_NORM and context.vmap_safe and context.batch is None
        else input
    )
