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


@rule(*spellings("as_strided as_strided_ as_strided_copy"))
def as_strided(box: Sandbox, func: Callable[..., Any], input: Tensor, *_: Any, **__: Any) -> Any:
    """It goes by storage, so each sample needs a stretch of that to itself."""
    if (lanes := box.lanes) is None or lanes.count == 1:
        return NotImplemented
    if 0 in private.innermost(input).stride():
        raise Unsupported(f"`fn` calls `{name_of(func)}` on a weight")
    if lanes.holds(input):
        physical = lanes.unwrap(input)
        pairs = zip(physical.shape[1:], physical.stride()[1:], strict=True)
        if physical.stride(0) <= sum((size - 1) * stride for size, stride in pairs):
            raise Unsupported(f"`fn` calls `{name_of(func)}` where samples are interleaved")
    return NotImplemented


@rule(*spellings("as_strided_scatter"))
def as_strided_scatter(box: Sandbox, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    if box.rewrite:
        raise Unsupported("`fn` calls `as_strided_scatter`")
    return NotImplemented


def mend_distances(node: Node) -> None:
    """Correct a `cdist` node for a batch of cotangents. Its rule is right only where the points
    are batched as well."""
    x1, x2, p, distances = private.saved_by_cdist(node)
    distances = distances.detach()  # or the node would hold itself

    def corrected(wrong: Any, given: Any) -> Any:
        if (grad := given[0]) is None or private.level_of(grad) <= private.level_of(distances):
            return None
        a, b, found = (tensor + grad.new_zeros(()) for tensor in (x1, x2, distances))
        sides = (grad, a, b, found), (grad.mT, b, a, found.mT)
        return tuple(
            None if old is None else private.cdist_backward(g.contiguous(), x, y, p, d.contiguous())
            for old, (g, x, y, d) in zip(wrong, sides, strict=True)
        )

    node.register_hook(corrected)
