"""Dropout with a random stream for each sample, the same under `vmap` as in the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .context import Context
from .registry import footprint, rule


@rule(F.dropout)
def dropout(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    if not training or p == 0:
        return input
    if not 0 < p < 1 or (mask := context.dropout_mask(input, p)) is None:
        return NotImplemented
    mask.div_(1 - p)
    return context.run(Tensor.mul_, input, mask) if inplace else input * mask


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
