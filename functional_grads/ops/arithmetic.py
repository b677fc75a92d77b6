"""Common kernels that have no batching rule, spelled in operations that do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from .context import Context
from .registry import rule


@rule(torch_private.weight_norm)
def weight_norm(
    context: Context, func: Callable[..., Any], v: Tensor, g: Tensor, dim: int = 0
) -> Any:
    if not (context.vmap_safe or context.create_graph):
        return NotImplemented
    others = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    norms = torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()
    return v * (g / norms)


@rule(F.bilinear)
def bilinear(
    context: Context,
    func: Callable[..., Any],
    input1: Tensor,
    input2: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Any:
    if not context.vmap_safe or input1.shape[:-1] != input2.shape[:-1]:
        return NotImplemented
    halfway = context.run(F.linear, input2, context.run(Tensor.flatten, weight, 0, 1))
    out = (halfway.unflatten(-1, weight.shape[:2]) @ input1.unsqueeze(-1)).squeeze(-1)
    return out if bias is None else out + bias.to(out.dtype)


@rule(F.adaptive_avg_pool2d)
def global_pool(context: Context, func: Callable[..., Any], input: Tensor, output_size: Any) -> Any:
    """On a channels-last input, the kernel ends by changing its result's strides in place."""
    if context.own_batch() is None or output_size not in (1, (1, 1), [1, 1]) or input.dim() != 4:
        return NotImplemented
    return input.mean((-2, -1), keepdim=True)


@rule(F.kl_div)
def kl_div(
    context: Context, func: Callable[..., Any], input: Tensor, target: Tensor, **options: Any
) -> Any:
    reduction = options.get("reduction", "mean")
    legacy = options.get("size_average") is not None or options.get("reduce") is not None
    plain = not legacy and not torch.is_autocast_enabled(input.device.type) and input.dim()
    if context.own_batch() is None or not plain or reduction not in ("none", "sum", "batchmean"):
        return NotImplemented
    if options.get("log_target"):
        terms = target.exp() * (target - input)
    else:
        terms = torch.xlogy(target, target) - target * input
    if reduction == "none":
        return terms
    return terms.sum() / (len(input) if reduction == "batchmean" else 1)
