"""Operations whose batching rules give wrong gradients, or none."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import private
from ..signals import Unsupported
from .registry import name_of, rule, spellings

if TYPE_CHECKING:
    from ..sandbox import Sandbox

_OBSERVER = slice(3, 7)  # among a fake quantisation's arguments: its range, scale and zero point


@rule(*spellings("select_scatter"))
def select_scatter(
    box: Sandbox, func: Callable[..., Any], input: Tensor, src: Tensor, dim: int, index: int
) -> Any:
    """Its rule scatters many copies of `src` to one place, and each would get the gradient."""
    if not box.rewrite or input.select(dim, index).shape != src.shape:
        return NotImplemented
    dim, index = dim % input.dim(), index % input.shape[dim]
    return torch.slice_scatter(input, src.unsqueeze(dim), dim, index, index + 1)


@rule(*spellings("masked_select"))
def masked_select(
    box: Sandbox, func: Callable[..., Any], input: Tensor, mask: Tensor, **options: Any
) -> Any:
    """The rule of its backward pass cannot broadcast the input."""
    if not box.rewrite or box.lanes is not None:
        return NotImplemented
    return func(*torch.broadcast_tensors(input, mask), **options)


@rule(*spellings("index_fill"))
def index_fill(box: Sandbox, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its rule writes each sample's value into the tensor that they share."""
    if (lanes := box.own_lanes()) is None or not any(map(lanes.holds, (*args, *kwargs.values()))):
        return NotImplemented
    input = args[0] if args else kwargs.pop("input")
    return box.run(Tensor.index_fill_, lanes.spread(input), *args[1:], **kwargs)


@rule(*spellings("fused_moving_avg_obs_fake_quant"))
def observed(box: Sandbox, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`vmap` would run the samples in turn on one observer, whose state the kernel moves."""
    if (lanes := box.own_lanes()) is None:
        return NotImplemented

    def on_copies(_: int, own: Any) -> Any:
        state = [tensor.clone() for tensor in own[_OBSERVER]]
        return func(*own[: _OBSERVER.start], *state, *own[_OBSERVER.stop :], **kwargs), state

    out, state = lanes.each(name_of(func), on_copies, args)
    for old, new in zip(args[_OBSERVER], state, strict=True):
        box.redirect(old, new)
    return out


@rule(Tensor.stride)
def stride(box: Sandbox, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    box.reads_strides = True
    return NotImplemented


@rule(*spellings("as_strided as_strided_ as_strided_copy"))
def as_strided(box: Sandbox, func: Callable[..., Any], input: Tensor, *_: Any, **__: Any) -> Any:
    """It goes by storage, so each sample needs a stretch of that to itself. Batching and taps may
    also change a layout, which only a function that asks for the strides will notice."""
    if (lanes := box.lanes) is None:
        if box.tape is not None and not (box.reads_strides or input.is_contiguous()):
            raise Unsupported(f"`fn` gives `{name_of(func)}` fixed strides")
        return NotImplemented
    if lanes.count > 1 and 0 in private.innermost(input).stride():
        raise Unsupported(f"`fn` calls `{name_of(func)}` on a weight")
    if lanes.holds(input):
        physical = lanes.unwrap(input).detach()
        pairs = zip(physical.shape[1:], physical.stride()[1:], strict=True)
        if lanes.count > 1 and physical.stride(0) <= sum((n - 1) * step for n, step in pairs):
            raise Unsupported(f"`fn` calls `{name_of(func)}` where samples are interleaved")
        if not (box.reads_strides or physical[0].is_contiguous()):
            raise Unsupported(f"`fn` gives `{name_of(func)}` fixed strides")
    return NotImplemented


@rule(*spellings("as_strided_scatter batch_norm_update_stats"))
def mixes_samples(box: Sandbox, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    if box.rewrite:
        raise Unsupported(f"`fn` calls `{name_of(func)}`")
    return NotImplemented


@rule(*spellings("logcumsumexp pdist"))
def with_logarithms(box: Sandbox, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    """Their backward passes have no finite derivatives at a cotangent of zero."""
    only_plainly(box, name_of(func))
    return NotImplemented


def only_plainly(box: Sandbox, operation: str) -> None:
    """Leave a pixel Jacobian that is to be differentiated to the loop."""
    box.habits.only_plainly = True
    if box.twice and box.rewrite and box.lanes is None:
        raise Unsupported(f"only plain autograd differentiates the gradient of `{operation}`")


def mend_distances(node: Node) -> None:
    """Correct a `cdist` node for a batch of cotangents. Its rule is right only where the points
    are batched as well."""
    x1, x2, p, distances = private.saved_by_cdist(node)
    distances = distances.detach()  # or the node would hold itself

    batches: list[Tensor] = []

    def held_back(given: Any) -> Any:
        if given[0] is None or private.level_of(given[0]) <= private.level_of(distances):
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
            private.cdist_backward(g.contiguous(), x, y, p, d.contiguous()) for g, x, y, d in sides
        ]
        pairs = zip(grads, zeros, strict=True)
        return tuple(None if like is None else own.sum_to_size(like.shape) for own, like in pairs)

    node.register_prehook(held_back)
    node.register_hook(corrected)
