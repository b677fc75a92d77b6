"""Dropout with a random stream for each sample, the same under `vmap` as in the loop."""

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


@rule(F.dropout)
def dropout(
    box: Sandbox,
    func: Callable[..., Any],
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    if not training or p == 0:
        return input
    lanes = box.own_lanes()
    separate = box.draws is not None and box.draws.randomness == "different"
    if not (separate and 0 < p < 1 and (lanes or box.sample is not None)):
        return NotImplemented
    if lanes is None:
        assert box.draws is not None and box.sample is not None
        if box.draws.reseeded(box.sample):  # it wants torch's very masks, and CUDA's are not ours
            return NotImplemented
        mask = input.new_empty(input.shape).bernoulli_(1 - p)
    else:
        with private.OneLevelDown():
            shape = (lanes.count, *input.shape)
            masks = torch.empty(shape, dtype=input.dtype, device=input.device)
            for own, generator in zip(masks, lanes.generators(input.device), strict=True):
                own.bernoulli_(1 - p, generator=generator)
        mask = lanes.wrap(masks)
    mask.div_(1 - p)
    return box.run(Tensor.mul_, input, mask) if inplace else input * mask
