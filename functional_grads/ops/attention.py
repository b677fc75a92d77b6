"""Attention: fused kernels where they work, and plain arithmetic where they do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import private
from .registry import opened, rule

if TYPE_CHECKING:
    from ..sandbox import Sandbox

_opened = opened(F.multi_head_attention_forward)


@rule(F.multi_head_attention_forward)
def multi_head(box: Sandbox, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with box.watching():
        return _opened(*args, **kwargs)


@rule(F.scaled_dot_product_attention)
def attention(
    box: Sandbox,
    func: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if not (box.rewrite or box.twice):
        return NotImplemented
    tensors, lanes = (query, key, value, attn_mask), box.own_lanes()

    def attend(_: int, own: Any) -> Tensor:
        if box.twice or lanes is None:  # fused kernels have no second derivative or batching rule
            with sdpa_kernel(SDPBackend.MATH):
                return func(*own, dropout_p, is_causal, **options)
        return func(*own, dropout_p, is_causal, **options)

    if lanes is None:
        return attend(0, tensors)
    if dropout_p > 0:
        return lanes.each("scaled_dot_product_attention", attend, tensors)
    rank = max(t.dim() for t in tensors if t is not None)
    physical = [
        None if t is None else lanes.unwrap(t[(None,) * (rank - t.dim())] if t.dim() < rank else t)
        for t in tensors
    ]
    with private.OneLevelDown():
        if rank < 4:
            return lanes.wrap(attend(0, physical))
        # Fused kernels want four axes, so the samples join each sample's own batch axis.
        (batch,) = torch.broadcast_shapes(*(t.shape[1:2] for t in physical if t is not None))
        joined = [
            None if t is None else t.expand(-1, batch, *t.shape[2:]).flatten(0, 1) for t in physical
        ]
        return lanes.wrap(attend(0, joined).unflatten(0, (lanes.count, batch)))
