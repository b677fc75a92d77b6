"""`cdist`, whose backward pass is batched wrongly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private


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
