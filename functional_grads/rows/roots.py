"""A square root that can be differentiated at zero."""

from __future__ import annotations

import torch
from torch import Tensor

from .pieces import is_traced


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as `torch.norm`'s is."""
    if not is_traced(squares):
        return squares.sqrt()
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())
