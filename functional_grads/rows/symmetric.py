"""Matrix products that are known to be symmetric, of which torch has no kernel for half."""

from __future__ import annotations

import torch
from torch import Tensor

from .pieces import needs_graph

_STRIP = 64  # rows: thinner strips save more products, and run them more slowly


def symmetric_product(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T`, from strips of its upper triangle."""
    side, terms = x.shape
    if side < 3 * _STRIP or terms < 256 or not x.is_cpu or needs_graph(x) or needs_graph(y):
        return x @ y.T
    out, step = x.new_empty(side, side), max(_STRIP, side // 8) // 32 * 32
    for start in range(0, side, step):
        stop = start + step
        torch.mm(x[start:stop], y[start:].T, out=out[start:stop, start:])
        out[stop:, start:stop] = out[start:stop, stop:].T
    return out
