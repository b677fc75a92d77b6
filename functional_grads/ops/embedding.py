"""Embeddings: a row is `Σ_t onehot(index_t) g_tᵀ`.

Their forms have dense gradients, and work under `vmap` and in forward mode.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..rows import Lookup, Rows
from .registry import Context, Func, Operation, other_spellings, rule
from .taps import Site


class Embedding(NamedTuple):
    func: Func
    input: Tensor
    weight: Tensor
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False


def _kernel(
    func: Func,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Embedding:
    padding = None if padding_idx < 0 else padding_idx
    return Embedding(F.embedding, indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


EMBEDDING = Operation[Embedding]({Embedding: [F.embedding], _kernel: other_spellings(F.embedding)})


@EMBEDDING.factors
def _factors(context: Context, call: Embedding) -> Any:
    func, input, weight, padding_idx, max_norm, _, scale_grad_by_freq, _ = call
    site = Site.of(context, weight, twice=True) if weight.dim() == 2 else None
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


@EMBEDDING.form
def _form(context: Context, call: Embedding) -> Any:
    func, input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, _ = call
    if max_norm is not None:
        _renormalise(context, weight, input, max_norm, norm_type)
    if not context.vmap_safe and torch_private.transform_level() is None:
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
    context: Context, func: Func, input: Tensor, weight: Tensor, **options: Any
) -> Any:
    options["sparse"] = False
    if options.get("max_norm") is not None:
        _renormalise(context, weight, input, options.pop("max_norm"), options.get("norm_type", 2.0))
    if (context.vmap_safe or context.create_graph) and _is_plain_sum(context, input, options):
        return _bags(context, input, weight, **options)
    if (batch := context.own_batch()) is None:
        return func(input, weight, **options)
    arguments = (input, weight), options
    return batch.each("embedding_bag", lambda _, own: func(*own[0], **own[1]), arguments)


def _is_plain_sum(context: Context, input: Tensor, options: dict[str, Any]) -> bool:
    """Anything else, bad arguments too, is left to torch's kernel."""
    mode, scales = options.get("mode", "mean"), options.get("per_sample_weights")
    ends = options.get("offsets") if options.get("include_last_offset") else None
    return (
        (ends is None or context.run(Tensor.__bool__, ends[-1] == len(input)))
        and (mode == "sum" or (mode == "mean" and scales is None))
        and (scales is None or scales.shape == input.shape)
        and not (options.get("scale_grad_by_freq") or input.is_nested)
        and input.dim() == (2 if options.get("offsets") is None else 1)
    )


def _bags(
    context: Context,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor:
    """A lookup, which has factors, and then a sum over each bag."""
    found = context.run(F.embedding, input, weight)
    counted = torch.ones_like(input, dtype=torch.bool)
    if padding_idx is not None:
        counted = input != padding_idx % len(weight)
    if per_sample_weights is not None:
        found = found * per_sample_weights.unsqueeze(-1)
    found = torch.where(counted.unsqueeze(-1), found, 0)
    if offsets is None:
        sums, counts = found.sum(1), counted.sum(1)
    else:
        starts = offsets.new_zeros(len(input) + 1).index_add(0, offsets, torch.ones_like(offsets))
        bag, bags = starts[:-1].cumsum(0) - 1, len(offsets) - include_last_offset
        sums = found.new_zeros(len(offsets), weight.shape[1]).index_add(0, bag, found)[:bags]
        counts = bag.new_zeros(len(offsets)).index_add(0, bag, counted.long())[:bags]
    return sums / counts.clamp(min=1).unsqueeze(-1) if mode == "mean" else sums


def _renormalise(context: Context, weight: Tensor, input: Tensor, limit: float, p: float) -> None:
    """`max_norm` rewrites the rows that it reads, in a copy of the table."""
    context.before_write(weight)
    with torch.no_grad():
        flat = input.reshape(-1).long()
        read = (
            torch.zeros_like(flat[:1], dtype=torch.bool).expand(len(weight)).scatter(0, flat, True)
        )
        norms = torch.linalg.vector_norm(weight, p, dim=1)
        scale = torch.where(read & (norms > limit), limit / (norms + 1e-7), 1.0)
        context.run(Tensor.mul_, weight.detach(), scale.unsqueeze(1))
