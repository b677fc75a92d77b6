"""The large buffers that CPU convolutions make for themselves, which no meter can see."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_FORWARD = torch.ops.aten.convolution.default
_BACKWARD = torch.ops.aten.convolution_backward.default
_BLOCK, _IMAGE_CHANNELS = 16, 3


def workspace_of(op: Any, args: Any, result: Any) -> int:
    """The bytes, beyond the copies of operands that every estimate allows for."""
    if op is _FORWARD:
        return _convolution(args[0], args[1], result, transposed=args[6], reads_image=True)
    if op is _BACKWARD:
        return _convolution(args[1], args[2], args[0], transposed=args[7], reads_image=False)
    return 0


def _convolution(x: Tensor, weight: Tensor, y: Tensor, transposed: bool, reads_image: bool) -> int:
    if not x.is_cpu or not x.numel() or not y.numel():
        return 0
    if x.element_size() > 4 or not torch.backends.mkldnn.is_available():
        # One group's patches are unfolded: for the whole batch, or if transposed for one sample.
        positions = x.shape[2:].numel() if transposed else y.numel() // y.shape[1]
        return positions * weight.shape[1:].numel() * x.element_size()
    if x.shape[1] > 1 and x.stride(1) == 1:
        return 0
    # Unless they come last, oneDNN pads the channels to whole blocks.
    padded = [y] if reads_image and x.shape[1] <= _IMAGE_CHANNELS else [x, y]
    return sum(-t.shape[1] % _BLOCK * t.nbytes // t.shape[1] for t in padded)
