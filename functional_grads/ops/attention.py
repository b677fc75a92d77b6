"""Attention: fused kernels where they work, and plain arithmetic where they do not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private, trees
from ..rows import widened
from .pointwise import as_autocast, autocasts, broadcast_shape
from .registry import Context, Func, Operation, opened, rule, spellings
from .sampling import bernoulli

_LARGEST_BATCH = 65_535  # CUDA's kernels give the batch an axis of their grid, which ends there

_opened = opened(F.multi_head_attention_forward)


@rule(F.multi_head_attention_forward)
def multi_head(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    with context.watching():
        return _opened(*args, **kwargs)


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool

    def fused(self, tensors: Sequence[Any]) -> Tensor:
        """Torch's kernel on another query, key, value and mask."""
        query, key, value, mask = tensors
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": self.enable_gqa}
        return F.scaled_dot_product_attention(
            query, key, value, mask, self.dropout_p, self.is_causal, **options
        )


def _signature(
    func: Func,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention | None:
    if query.is_nested or min(query.dim(), key.dim(), value.dim()) < 2 + enable_gqa:
        return None
    if hasattr(attn_mask, "seq_len_kv"):  # torch's `CausalBias`, which only describes a mask
        queries, keys = attn_mask.seq_len_q, attn_mask.seq_len_kv
        shift = keys - queries if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(shift)
    return Attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


ATTENTION = Operation({_signature: spellings("scaled_dot_product_attention")})


@ATTENTION.form
def _form(context: Context, call: Attention) -> Any:
    batch = context.own_batch()
    # Fused kernels have no second derivative, no batching rule, and random streams of their own.
    unfused = context.create_graph or (context.vmap_safe and batch is None)
    cast, arithmetic = call, unfused or call.dropout_p > 0
    if arithmetic and autocasts(call.query):
        cast = as_autocast(call, torch.get_autocast_dtype(call.query.device.type))
    if arithmetic and _is_well_formed(cast):
        keep = _dropout_mask(context, cast)
        if (
            batch is not None
            and keep is not None
            and len({t.dim() for t in trees.operands(cast)}) == 1
        ):
            tensors = [None if t is None else batch.unwrap(t) for t in (*cast[:4], keep)]
            with torch_private.OneLevelDown():  # `vmap` would add views around each operation
                physical = Attention(*tensors[:4], *cast[4:])  # type: ignore[arg-type, call-arg]
                return batch.wrap(_by_arithmetic(context, physical, tensors[4]))
        if unfused or keep is not None:
            return _by_arithmetic(context, cast, keep)
    if batch is None:
        return NotImplemented
    if call.dropout_p > 0:  # the function is to get torch's own masks
        return batch.each("scaled_dot_product_attention", lambda _, own: call.fused(own), call[:4])
    return _side_by_side(batch, call)


def _side_by_side(batch: Any, call: Attention) -> Tensor:
    tensors = call[:4]
    rank = max(t.dim() for t in tensors if t is not None)
    physical = [
        None if t is None else batch.unwrap(t[(None,) * (rank - t.dim())] if t.dim() < rank else t)
        for t in tensors
    ]
    with torch_private.OneLevelDown():
        if rank < 4:
            return batch.wrap(_in_parts(call, physical))
        # Fused kernels want four axes, so the samples join each sample's own batch axis.
        size = next((t.shape[1] for t in physical if t is not None and t.shape[1] != 1), 1)
        joined = trees.map_operands(
            lambda t: t.expand(-1, size, *t.shape[2:]).flatten(0, 1), physical
        )
        return batch.wrap(_in_parts(call, joined).unflatten(0, (batch.count, size)))


def _in_parts(call: Attention, tensors: list[Any]) -> Tensor:
    if tensors[0].shape[0] <= _LARGEST_BATCH:
        return call.fused(tensors)
    parts = [itertools.repeat(None) if t is None else t.split(_LARGEST_BATCH) for t in tensors]
    return torch.cat([call.fused(part) for part in zip(*parts, strict=False)])


def _by_arithmetic(context: Context, call: Attention, keep: Tensor | None) -> Tensor:
    """`softmax(q kᵀ scale + mask) v` in float32 or better, as torch's unfused form has it."""
    q, k, v = map(widened, call[:3])
    mask, blind = call.mask, None
    if call.enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    if call.is_causal:
        shape = q.shape[-2], k.shape[-2]
        mask = torch.full(shape, -math.inf, dtype=q.dtype, device=q.device).triu_(1)
    elif mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    if call.mask is not None and mask is not None:
        # A query that sees no key gives zeros, where a softmax would give NaN.
        blind = mask.isneginf().all(-1, keepdim=True)
        mask = torch.where(blind, 0.0, mask)
    scale = max(q.shape[-1], 1) ** -0.5 if call.scale is None else call.scale
    with torch.autocast(q.device.type, enabled=False) if autocasts(q) else nullcontext():
        scores = q @ k.mT
        weights = (scores * scale if mask is None else mask.add(scores, alpha=scale)).softmax(-1)
        if keep is not None:
            weights = weights * keep
        elif call.dropout_p:
            weights = context.run(F.dropout, weights, call.dropout_p)
        out = weights @ v
    out = out if blind is None else torch.where(blind, 0.0, out)
    return out if out.dtype == call.query.dtype else out.to(call.query.dtype)


def _dropout_mask(context: Context, call: Attention) -> Tensor | None:
    if not 0 < call.dropout_p < 1:
        return None
    query, key = call.query, call.key
    shared = (*key.shape[:-3], 1) if call.enable_gqa else key.shape[:-2]
    lead = broadcast_shape([query.shape[:-2], torch.Size(shared)])
    shape = *lead, query.shape[-2], key.shape[-2]
    like = torch.empty(0, dtype=torch.promote_types(query.dtype, torch.float32), device=key.device)
    return bernoulli(context, like, 1 - call.dropout_p, 1 / (1 - call.dropout_p), shape)


def _is_well_formed(call: Attention) -> bool:
    """Whether torch's unfused form would take these arguments."""
    query, key, value, mask = call[:4]
    mask_dtypes = () if call.is_causal else (torch.bool, torch.float32, query.dtype)
    if mask is not None and mask.dtype not in mask_dtypes:
        return False
    if call.enable_gqa and any(query.shape[-3] % max(t.shape[-3], 1) for t in (key, value)):
        return False
    return query.is_floating_point() and query.dtype == key.dtype == value.dtype
