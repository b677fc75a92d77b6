"""Dropout with a random stream for each sample, the same under `vmap` as in the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Context, footprint, rule
from .sampling import bernoulli

_SELU_LIMIT = 1.7580993408473766
_BATCHED_DIMS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}


@rule(F.dropout, F.alpha_dropout, *_BATCHED_DIMS)
def dropout(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    if func is F.dropout and (not training or p == 0):
        return input
    shape = None
    if func in _BATCHED_DIMS:  # whole channels; torch warns of other inputs, or guesses their axes
        if input.dim() != _BATCHED_DIMS[func]:
            return NotImplemented
        shape = *input.shape[:2], *[1] * (input.dim() - 2)
    if not (training and 0 < p < 1):
        return NotImplemented
    scale = 1 if func is F.alpha_dropout else 1 / (1 - p)
    if (keep := bernoulli(context, input, 1 - p, scale, shape)) is None:
        return NotImplemented
    if func is not F.alpha_dropout:
        return context.run(Tensor.mul_, input, keep) if inplace else input * keep
    out = (input * keep + (keep - (1 - p)) * _SELU_LIMIT) * (
        (_SELU_LIMIT**2 * p + 1) * (1 - p)
    ) ** -0.5
    return context.run(Tensor.copy_, input, out) if inplace else out


@rule(torch.dropout, torch.dropout_)
def kernel(context: Context, func: Callable[..., Any], input: Tensor, p: float, train: bool) -> Any:
    return dropout(context, F.dropout, input, p, train, func is torch.dropout_)


@footprint("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def _footprint(func: Any, input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
    training = args[0] if args else kwargs.get("training", kwargs.get("train"))
    if training is False or p == 0:
        return input
    if func not in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d) or args:
        return None
    # The same kernel on the same layout draws the same mask.
    ones = torch.ones_like(input.detach(), memory_format=torch.preserve_format)
    in_place = bool(kwargs.get("inplace"))
    mask = func(ones, p, True, inplace=in_place)
    return input.mul_(mask) if in_place else input * mask
