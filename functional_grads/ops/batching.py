"""Operations whose batching rules give wrong gradients, or none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private
from ..errors import Unsupported
from .context import Context
from .registry import name_of, rule, spellings

_OBSERVER = slice(3, 7)  # among a fake quantisation's arguments: its range, scale and zero point


@rule(*spellings("select_scatter"))
def select_scatter(
    context: Context, func: Callable[..., Any], input: Tensor, src: Tensor, dim: int, index: int
) -> Any:
    """Its rule scatters many copies of `src` to one place, and each would get the gradient."""
    if not context.vmap_safe or input.select(dim, index).shape != src.shape:
        return NotImplemented
    dim, index = dim % input.dim(), index % input.shape[dim]
    return torch.slice_scatter(input, src.unsqueeze(dim), dim, index, index + 1)


@rule(*spellings("masked_select"))
def masked_select(
    context: Context, func: Callable[..., Any], input: Tensor, mask: Tensor, **options: Any
) -> Any:
    """The rule of its backward pass cannot broadcast the input."""
    if not context.vmap_safe or context.batch is not None:
        return NotImplemented
    return func(*torch.broadcast_tensors(input, mask), **options)


@rule(*spellings("index_fill"))
def index_fill(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its rule writes each sample's value into the tensor that they share."""
    if (batch := context.own_batch()) is None or not any(
        map(batch.holds, (*args, *kwargs.values()))
    ):
        return NotImplemented
    input = args[0] if args else kwargs.pop("input")
    return context.run(Tensor.index_fill_, batch.spread(input), *args[1:], **kwargs)


@rule(*spellings("fused_moving_avg_obs_fake_quant"))
def observed(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`vmap` would run the samples in turn on one observer, whose state the kernel moves."""
    if (batch := context.own_batch()) is None:
        return NotImplemented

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


@rule(*spellings("logcumsumexp pdist"))
def with_logarithms(context: Context, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    """Their backward passes have no finite derivatives at a cotangent of zero."""
    context.require_plain_double_backward(name_of(func))
    return NotImplemented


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
