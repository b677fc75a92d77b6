"""Dropout with a random stream for each sample, the same under `vmap` as in the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .context import Context
from .registry import rule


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
