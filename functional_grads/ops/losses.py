"""Losses on one-sample batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from .registry import opened, rule
from .rule_context import Context


@rule(F.cross_entropy, F.nll_loss)
def classification(
    context: Context, func: Callable[..., Any], input: Tensor, target: Tensor, **options: Any
) -> Any:
    reduction, weight = options.get("reduction", "mean"), options.get("weight")
    by_index = not target.is_floating_point()
    if context.one_sample and by_index and weight is not None and reduction == "mean":
        warnings.warn(
            f'{func.__name__} with `weight` and reduction="mean" divides by the weights of the '
            'batch, which on a one-sample batch cancels them. Pass reduction="sum".',
            stacklevel=1,
        )
    batch = context.own_batch()
    if (
        batch is None
        or not by_index
        or weight is not None
        or _is_legacy(options)
        or input.dim() < 2
    ):
        return NotImplemented
    if (
        reduction not in ("none", "sum", "mean")
        or target.shape != input.shape[:1] + input.shape[2:]
    ):
        return NotImplemented
    # One fused call for all the samples; `vmap` would take the loss apart in Python.
    scores, labels = batch.unwrap(input), batch.unwrap(target)
    with torch_private.OneLevelDown():
        unreduced = {**options, "reduction": "none"}
        losses = func(scores.flatten(0, 1), labels.flatten(0, 1), **unreduced)
        if reduction == "none":
            return batch.wrap(losses.view(labels.shape))
        counted = labels != options.get("ignore_index", -100)
        if labels.numel() == batch.count == losses.shape[0] and losses.dim() == 1:
            counted = counted.squeeze(1)
        else:
            losses, counted = losses.view(labels.shape).flatten(1).sum(1), counted.flatten(1).sum(1)
        if reduction == "mean":
            losses = losses / counted
    return batch.wrap(losses)


if (_fused := getattr(F, "linear_cross_entropy", None)) is not None:
    _opened = opened(_fused)

    @rule(_fused)
    def with_its_head(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Its chunked kernel asks `vmap`'s wrappers whether they need gradients, and hears no."""
        if not (context.vmap_safe or context.create_graph):
            return NotImplemented
        with context.watching():
            return _opened(*args, **{**kwargs, "options": None})


@rule(F.kl_div)
def kl_div(
    context: Context, func: Callable[..., Any], input: Tensor, target: Tensor, **options: Any
) -> Any:
    reduction = options.get("reduction", "mean")
    plain = (
        not _is_legacy(options) and not torch.is_autocast_enabled(input.device.type) and input.dim()
    )
    if context.own_batch() is None or not plain or reduction not in ("none", "sum", "batchmean"):
        return NotImplemented
    if options.get("log_target"):
        terms = target.exp() * (target - input)
    else:
        terms = torch.xlogy(target, target) - target * input
    if reduction == "none":
        return terms
    return terms.sum() / (len(input) if reduction == "batchmean" else 1)


def _is_legacy(options: dict[str, Any]) -> bool:
    return options.get("size_average") is not None or options.get("reduce") is not None
