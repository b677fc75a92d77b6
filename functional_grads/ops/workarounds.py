"""Operations that `vmap` or a mode would run slowly, wrongly or not at all."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private, trees
from ..errors import Unsupported
from .registry import Context, Func, in_place_forms, name_of, opened, rule, spellings

_THROUGH_A_COPY = in_place_forms(
    "clamp clip lerp renorm tril triu cumsum addcmul addcdiv addmm baddbmm "
    "scatter scatter_reduce index_copy masked_scatter"
)


@rule(*_THROUGH_A_COPY)
def through_a_copy(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    if context.own_batch() is None or not args:
        return NotImplemented
    target, *rest = args
    # The clone is what a backward pass reads, since the target is about to be overwritten.
    result = context.run(_THROUGH_A_COPY[func], target.clone(), *rest, **kwargs)
    return context.run(Tensor.copy_, target, result)


@rule(*spellings("select_scatter"))
def select_scatter(
    context: Context, func: Func, input: Tensor, src: Tensor, dim: int, index: int
) -> Any:
    """Its rule scatters many copies of `src` to one place, and each would get the gradient."""
    if not context.vmap_safe or input.select(dim, index).shape != src.shape:
        return NotImplemented
    dim, index = dim % input.dim(), index % input.shape[dim]
    return torch.slice_scatter(input, src.unsqueeze(dim), dim, index, index + 1)


@rule(*spellings("masked_select"))
def masked_select(context: Context, func: Func, input: Tensor, mask: Tensor, **options: Any) -> Any:
    """The rule of its backward pass cannot broadcast the input."""
    if not context.vmap_safe or context.batch is not None:
        return NotImplemented
    return func(*torch.broadcast_tensors(input, mask), **options)


@rule(*spellings("index_fill"))
def index_fill(context: Context, func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Its rule writes each sample's value into the tensor that they share."""
    batch = context.own_batch()
    if batch is None or not any(map(batch.holds, trees.operands((input, args, kwargs)))):
        return NotImplemented
    return context.run(Tensor.index_fill_, batch.spread(input), *args, **kwargs)


# Operations that branch, keep state, or reach across the samples.

_OBSERVER = slice(3, 7)  # among a fake quantisation's arguments: its range, scale and zero point


@rule(torch_private.cond)
def cond(
    context: Context, func: Func, test: Any, if_true: Any, if_false: Any, operands: Any
) -> Any:
    """`torch.cond` is a Python branch."""
    with context.watching():
        return (if_true if test else if_false)(*operands)


@rule(*spellings("fused_moving_avg_obs_fake_quant"))
def observed(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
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
def mixes_samples(context: Context, func: Func, *_: Any, **__: Any) -> Any:
    if context.vmap_safe:
        raise Unsupported(f"`fn` calls `{name_of(func)}`")
    return NotImplemented


# Distances that torch gets wrong: `cdist`'s backward under `vmap`, and `l1_loss` under a mode.

_l1_loss = opened(F.l1_loss)


@rule(F.l1_loss)
def weighted_l1_loss(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    """`F.l1_loss` does not pass its `weight` on to a mode, so we take that from its frame."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    weights = (frame.f_locals.get("weight") for frame in frames if frame.f_code is func.__code__)
    if (weight := next((own for own in weights if own is not None), None)) is None:
        return NotImplemented
    with context.watching():
        return _l1_loss(*args, **{**kwargs, "weight": weight})


def mend_distances(node: Node) -> None:
    """Correct a `cdist` node for a batch of cotangents. Its rule is right only where the points
    are batched as well."""
    x1, x2, p, distances = torch_private.saved_by_cdist(node)
    distances = distances.detach()  # or the node would hold itself

    batches: list[Tensor] = []

    def held_back(given: Any) -> Any:
        if given[0] is None or torch_private.level_of(given[0]) <= torch_private.level_of(
            distances
        ):
            return None
        batches.append(given[0])
        return (torch.zeros_like(distances),)

    def corrected(zeros: Any, _: Any) -> Any:
        if not batches:
            return None
        grad = batches.pop()
        a, b, found = (tensor + grad.new_zeros(()) for tensor in (x1, x2, distances))
        sides = (grad, a, b, found), (grad.mT, b, a, found.mT)
        grads = [
            torch_private.cdist_backward(g.contiguous(), x, y, p, d.contiguous())
            for g, x, y, d in sides
        ]
        pairs = zip(grads, zeros, strict=True)
        return tuple(None if like is None else own.sum_to_size(like.shape) for own, like in pairs)

    node.register_prehook(held_back)
    node.register_hook(corrected)
