"""A square root that can be differentiated at zero."""

from __future__ import annotations

import torch
from torch import Tensor

from .pieces import needs_graph


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as `torch.norm`'s is."""
    if not needs_graph(squares):
        return squares.sqrt()
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())
