"""Embeddings: a row is `Σ_t onehot(index_t) g_tᵀ`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...rows import Lookup, Rows
from ..context import Context
from ..registry import rule
from .tape import Site


@rule(F.embedding, first=True)
def embedding(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    site = Site.of(context, weight)
    if site is None or not site.tapped or max_norm is not None or not input.numel():
        return NotImplemented
    entries, width = weight.shape

    def of_weight(g: Tensor, index: Tensor) -> Rows:
        g = g.reshape(len(g), -1, width)
        index = index.reshape(len(index), -1).long().expand(len(g), -1)
        if padding_idx is not None:
            g = g.masked_fill((index == padding_idx % entries).unsqueeze(-1), 0)
        if scale_grad_by_freq:
            counts = index.new_zeros(len(g), entries).scatter_add_(1, index, torch.ones_like(index))
            g = g / counts.gather(1, index).unsqueeze(-1)
        return Lookup(index, g, entries)

    with site:
        index = site.enter(input)
        return site.leave(func(index, site.values[0], padding_idx), [of_weight], index)
