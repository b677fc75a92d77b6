"""Attention: fused kernels where they work, and plain arithmetic where they do not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private, trees
from ..rows import widened
from .registry import Operation, opened, rule, spellings
from .rule_context import Batch, Context
from .sampling import bernoulli
from .taps.one_forward import WithBackward, shares_forward

_LARGEST_TABLE = 2**21  # elements of an attention's softmax and values, multiplied out
_LARGEST_BATCH = 65_535  # CUDA's kernels give the batch an axis of their grid, which ends there

_opened = opened(F.multi_head_attention_forward)


@rule(F.multi_head_attention_forward)
def multi_head(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
    func: Callable[..., Any],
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
        attn_mask = _causal(queries, keys, query.device, shift)
    return Attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


ATTENTION = Operation({_signature: spellings("scaled_dot_product_attention")})


@ATTENTION.form
def with_shared_forward(context: Context, call: Attention) -> Any:
    """For many cotangents: the softmax's Jacobian is multiplied out once."""
    tensors, scale = call[:3], call.scale
    if call.mask is not None or call.dropout_p or call.is_causal or call.enable_gqa:
        return NotImplemented
    if not shares_forward(context, *tensors):
        return NotImplemented
    lead = call.query.shape[:-2]
    if not lead or any(t.shape[:-2] != lead for t in tensors):
        return NotImplemented
    q, k, v = (t.detach().flatten(0, -3).clone() for t in tensors)  # (H, T or S, width)
    (heads, queries, _), (_, keys, width) = q.shape, v.shape
    if heads * queries * keys * width > _LARGEST_TABLE:
        return NotImplemented
    context.freeze(tensors, "an attention's input")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    p = torch.softmax(q @ k.mT * scale, -1)
    out = p @ v
    # d score_ts = p_ts (v_s - out_t)·g_t, and d q_t = Σ_s d score_ts k_s
    to_scores = (v.mT.unsqueeze(1) - out.unsqueeze(-1)) * (p * scale).unsqueeze(2)
    to_scores, to_query = to_scores.flatten(0, 1), (to_scores @ k.unsqueeze(1)).flatten(0, 1)

    def pull(grads: Tensor) -> list[Tensor]:
        rows = len(grads)
        g = grads.movedim(0, -2).reshape(heads * queries, rows, width).contiguous()
        dq = torch.bmm(g, to_query).view(*lead, queries, rows, -1).movedim(-2, 0)
        scores = torch.bmm(g, to_scores).view(heads, queries, rows * keys)
        dk = torch.bmm(scores.mT, q).view(*lead, rows, keys, -1).movedim(-3, 0)
        dv = torch.bmm(p.mT, g.view(heads, queries, rows * width))
        return [dq, dk, dv.view(*lead, keys, rows, width).movedim(-2, 0)]

    return WithBackward.apply([out.view(*lead, queries, width)], pull, *tensors)


@ATTENTION.form
def _form(context: Context, call: Attention) -> Any:
    batch = context.own_batch()
    # Fused kernels have no second derivative, no batching rule, and random streams of their own.
    unfused = context.create_graph or (context.vmap_safe and batch is None)
    if (unfused or call.dropout_p > 0) and _is_well_formed(cast := _autocast(call)):
        keep = _dropout_mask(context, cast)
        if batch is not None and keep is not None and _have_one_rank(cast):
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


def _have_one_rank(call: Attention) -> bool:
    return len({t.dim() for t in call[:4] if t is not None}) == 1


def _side_by_side(batch: Batch, call: Attention) -> Tensor:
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
        joined = [None if t is None else _with_samples(t, size) for t in physical]
        return batch.wrap(_in_parts(call, joined).unflatten(0, (batch.count, size)))


def _with_samples(physical: Tensor, size: int) -> Tensor:
    if physical.shape[1] != size:
        physical = physical.expand(-1, size, *physical.shape[2:])
    return physical.flatten(0, 1)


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
        mask = torch.full(
            (q.shape[-2], k.shape[-2]), -math.inf, dtype=q.dtype, device=q.device
        ).triu_(1)
    elif mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    if call.mask is not None and mask is not None:
        # A query that sees no key gives zeros, where a softmax would give NaN.
        blind = mask.isneginf().all(-1, keepdim=True)
        mask = torch.where(blind, 0.0, mask)
    scale = max(q.shape[-1], 1) ** -0.5 if call.scale is None else call.scale
    with torch.autocast(q.device.type, enabled=False) if _autocasts(q) else nullcontext():
        scores = q @ k.mT
        weights = torch.softmax(
            scores * scale if mask is None else mask.add(scores, alpha=scale), -1
        )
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
    lead = (
        shared if shared == query.shape[:-2] else torch.broadcast_shapes(query.shape[:-2], shared)
    )
    shape = *lead, query.shape[-2], key.shape[-2]
    like = (
        query
        if query.element_size() >= 4
        else torch.empty(0, dtype=torch.float32, device=query.device)
    )
    return bernoulli(context, like, 1 - call.dropout_p, 1 / (1 - call.dropout_p), shape)


def _is_well_formed(call: Attention) -> bool:
    """Whether torch's unfused form would take these arguments."""
    query, key, value, mask = call[:4]
    if mask is not None and (
        call.is_causal or mask.dtype not in (torch.bool, torch.float32, query.dtype)
    ):
        return False
    if call.enable_gqa and any(query.shape[-3] % max(t.shape[-3], 1) for t in (key, value)):
        return False
    return query.is_floating_point() and query.dtype == key.dtype == value.dtype


def _autocast(call: Attention) -> Attention:
    """The arguments as autocast would hand them to the kernel."""
    if not _autocasts(call.query):
        return call
    dtype = torch.get_autocast_dtype(call.query.device.type)
    return trees.map_operands(
        lambda t: t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t, call
    )


def _autocasts(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _causal(queries: int, keys: int, device: torch.device, shift: int = 0) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(shift)
