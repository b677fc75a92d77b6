"""Losses: their forms on one-sample batches, and their footprints as sums over pixels."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from .pointwise import is_plain, pointwise
from .registry import Context, Func, footprint, opened, rule
from .steps import Link, Step, aligned, each


@rule(F.cross_entropy, F.nll_loss)
def classification(
    context: Context, func: Func, input: Tensor, target: Tensor, **options: Any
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
    def with_its_head(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
        """Its chunked kernel asks `vmap`'s wrappers whether they need gradients, and hears no."""
        if not (context.vmap_safe or context.create_graph):
            return NotImplemented
        with context.watching():
            return _opened(*args, **{**kwargs, "options": None})


@rule(F.kl_div)
def kl_div(context: Context, func: Func, input: Tensor, target: Tensor, **options: Any) -> Any:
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


_ELEMENTWISE = (
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div poisson_nll_loss "
    "binary_cross_entropy_with_logits soft_margin_loss hinge_embedding_loss"
)


@footprint("", *(getattr(F, name) for name in _ELEMENTWISE.split()))
def _elementwise_footprint(
    func: Any, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
) -> Step | Tensor | None:
    """A loss for each element, and then a sum, whose gradient needs none of its terms."""
    weight = options.get("weight")
    if _is_legacy(options) or input.shape != target.shape or not input.ndim:
        return None
    if reduction == "none":

        def alike(*pair: Tensor, **given: Any) -> Tensor:
            named = {name: own for name, own in given.items() if isinstance(own, Tensor)}
            first, second, *rest = torch.broadcast_tensors(*pair, *named.values())
            return func(first, second, **{**given, **dict(zip(named, rest, strict=True))})

        return pointwise(alike, input, target, reduction="none", **options)
    if reduction not in ("sum", "mean", *["batchmean"] * (func is F.kl_div)):
        return None
    terms = func(input, target, reduction="none", **options)
    if reduction == "mean" and weight is not None and func in (F.mse_loss, F.l1_loss):
        return terms.sum() / weight.sum()
    if reduction == "mean":
        return terms.mean()
    return terms.sum() if reduction == "sum" else terms.sum() / len(input)


@footprint("", F.cross_entropy, F.nll_loss)
def _classification_footprint(
    func: Any, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
) -> Step | Tensor | None:
    """A loss for each pixel, over the classes of axis 1, and then their weighted sum."""
    soft, pixels = target.is_floating_point(), (*input.shape[:1], *input.shape[2:])
    weight, ignored = options.get("weight"), options.get("ignore_index", -100)
    if _is_legacy(options) or input.ndim < 2 or target.shape != (input.shape if soft else pixels):
        return None
    if not soft and not is_plain(target):
        return None
    if reduction == "none":
        if not soft and not target.is_meta:  # a bad label is torch's error, wherever it is
            low, high = map(int, target.masked_fill(target == ignored, 0).aminmax())
            if low < 0 or high >= input.shape[1]:
                return None

        def run(*crops: Tensor) -> Tensor:
            boxes = max(map(len, crops))
            scores, labels = (each(crop, boxes).flatten(0, 1) for crop in crops)
            return func(scores, labels, reduction="none", **options).unflatten(0, (boxes, -1))

        classes = (Link(0), None, *aligned(len(pixels))[1:])
        links = [classes, classes if soft else aligned(len(pixels))]
        dtype = torch.promote_types(input.dtype, target.dtype)
        return Step([input, target], pixels, links, run, dtype=dtype, work=3 * input.shape[1])
    if reduction not in ("sum", "mean"):
        return None
    terms = func(input, target, reduction="none", **options)
    if reduction == "sum" or soft:
        return terms.sum() if reduction == "sum" else terms.mean()
    counted = target != ignored
    total = counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()
    return terms.sum() / total.to(terms.dtype)


def _is_legacy(options: dict[str, Any]) -> bool:
    return options.get("size_average") is not None or options.get("reduce") is not None
