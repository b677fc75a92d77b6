"""What finite differences are written with, in terms of operations that have a footprint."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .footprints.step import stand_in
from .registry import footprint


@footprint("diff")
def diff(func: Any, input: Tensor, n: int = 1, dim: int = -1) -> Tensor | None:
    if not input.is_floating_point() or not 0 < n < input.shape[dim]:
        return None
    for _ in range(n):
        length = input.shape[dim] - 1
        input = input.narrow(dim, 1, length) - input.narrow(dim, 0, length)
    return input


@footprint("__setitem__")
def assign(func: Any, target: Tensor, key: Any, value: Any) -> Tensor | None:
    """`target[box] = value` clears the box, and adds the value with zeros around it."""
    box = _box(target, key)
    if box is None or not getattr(target, "is_traced", False) or not target.is_floating_point():
        return None
    inside = torch.ones([1] * target.ndim, dtype=torch.bool, device=target.device)
    margins = [(own.start, n - own.stop) for own, n in zip(box, target.shape, strict=True)]
    padding = [margin for pair in reversed(margins) for margin in pair]
    lengths = [len(own) if any(pair) else 1 for own, pair in zip(box, margins, strict=True)]
    mask = F.pad(inside.expand(lengths), padding)
    if isinstance(value, (int, float)):
        return target.masked_fill_(mask, value)
    shape = stand_in(target)[key].shape
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, target.dtype):
        return None
    around = F.pad(value.reshape([len(own) for own in box]), padding)
    return target.masked_fill_(mask, 0).add_(around)


def _box(target: Tensor, key: Any) -> list[range] | None:
    """The range on each axis, if the index is of integers and plain slices that leave a margin."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not all(part is ... or type(part) in (int, slice) for part in parts):
        return None
    picked = stand_in(target)[key].numel()
    place = parts.index(...) if ... in parts else len(parts)
    parts[place : place + 1] = []
    parts[place:place] = [slice(None)] * (target.ndim - len(parts))
    slices = [slice(part, part + 1 or None) if isinstance(part, int) else part for part in parts]
    box = [range(extent)[part] for extent, part in zip(target.shape, slices, strict=True)]
    return box if 0 < picked < target.numel() and all(own.step == 1 for own in box) else None
