"""Embeddings in dense forms that work under `vmap` and in forward mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import private
from .registry import rule

if TYPE_CHECKING:
    from ..sandbox import Sandbox


@rule(F.embedding)
def embedding(
    box: Sandbox,
    func: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None:
        _renormalise(box, weight, input, max_norm, norm_type)
    if not box.rewrite and private.transform_level() is None:
        return func(input, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq)
    # Forward mode ignores `padding_idx`, and `vmap` honours it for its first sample only.
    found = func(input, weight)
    if scale_grad_by_freq:
        flat = input.reshape(-1).long()
        ones = torch.ones_like(flat, dtype=found.dtype)
        counts = ones.new_zeros(len(weight)).scatter_add(0, flat, ones)[input].unsqueeze(-1)
        found = found.detach() + (found - found.detach()) / counts
    if padding_idx is not None:
        padding = (input == padding_idx % len(weight)).unsqueeze(-1)
        found = torch.where(padding, found.detach(), found)
    return found


@rule(F.embedding_bag)
def embedding_bag(
    box: Sandbox, func: Callable[..., Any], input: Tensor, weight: Tensor, **options: Any
) -> Any:
    options["sparse"] = False
    if options.get("max_norm") is not None:
        _renormalise(box, weight, input, options.pop("max_norm"), options.get("norm_type", 2.0))
    if (lanes := box.own_lanes()) is None:
        return func(input, weight, **options)
    arguments = (input, weight), options
    return lanes.each("embedding_bag", lambda _, own: func(*own[0], **own[1]), arguments)


def _renormalise(box: Sandbox, weight: Tensor, input: Tensor, limit: float, p: float) -> None:
    """`max_norm` rewrites the rows that it reads, in a copy of the table."""
    box.before_write(weight)
    with torch.no_grad():
        flat = input.reshape(-1).long()
        read = (
            torch.zeros_like(flat[:1], dtype=torch.bool).expand(len(weight)).scatter(0, flat, True)
        )
        norms = torch.linalg.vector_norm(weight, p, dim=1)
        scale = torch.where(read & (norms > limit), limit / (norms + 1e-7), 1.0)
        box.run(Tensor.mul_, weight.detach(), scale.unsqueeze(1))
