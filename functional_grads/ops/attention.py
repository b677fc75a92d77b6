"""Attention: fused kernels where they work, and plain arithmetic where they do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import torch_private
from .context import Context
from .registry import opened, rule

_opened = opened(F.multi_head_attention_forward)


@rule(F.multi_head_attention_forward)
def multi_head(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with context.watching():
        return _opened(*args, **kwargs)


@rule(F.scaled_dot_product_attention)
def attention(
    context: Context,
    func: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if not (context.vmap_safe or context.create_graph):
        return NotImplemented
    tensors, batch = (query, key, value, attn_mask), context.own_batch()

    def attend(_: int, own: Any) -> Tensor:
        if (
            context.create_graph or batch is None
        ):  # fused kernels have no second derivative or batching rule
            with sdpa_kernel(SDPBackend.MATH):
                return func(*own, dropout_p, is_causal, **options)
        return func(*own, dropout_p, is_causal, **options)

    if batch is None:
        return attend(0, tensors)
    if dropout_p > 0:
        return batch.each("scaled_dot_product_attention", attend, tensors)
    rank = max(t.dim() for t in tensors if t is not None)
    physical = [
        None if t is None else batch.unwrap(t[(None,) * (rank - t.dim())] if t.dim() < rank else t)
        for t in tensors
    ]
    with torch_private.OneLevelDown():
        if rank < 4:
            return batch.wrap(attend(0, physical))
        # Fused kernels want four axes, so the samples join each sample's own batch axis.
        (size,) = torch.broadcast_shapes(*(t.shape[1:2] for t in physical if t is not None))
        joined = [
            None if t is None else t.expand(-1, size, *t.shape[2:]).flatten(0, 1) for t in physical
        ]
        return batch.wrap(attend(0, joined).unflatten(0, (batch.count, size)))
