"""Distances that torch gets wrong: `cdist`'s backward under `vmap`, and `l1_loss` under a mode."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private
from .registry import Context, opened, rule

_l1_loss = opened(F.l1_loss)


@rule(F.l1_loss)
def weighted_l1_loss(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
