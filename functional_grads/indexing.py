"""Spelling and checking indices."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class _At:
    """Spells an index, as `numpy.s_` does.

    Examples:
        >>> import functional_grads as fg
        >>> fg.at[0, 2:5]
        (0, slice(2, 5, None))
    """

    def __getitem__(self, index: T) -> T:
        return index

    def __repr__(self) -> str:
        return "fg.at"


at = _At()
"""Spells an index, as `numpy.s_` does: `x[fg.at[:, 3]]` is `x[:, 3]`, of the same shape.

Examples:
    >>> import functional_grads as fg
    >>> fg.at[0, 2:5]
    (0, slice(2, 5, None))
"""


def positions(index: Any, shape: torch.Size, name: str) -> Tensor:
    """The flat positions that `index` picks from a tensor of `shape`, in the picked shape.

    The result is on the CPU, and costs memory for the picked elements only.
    """
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(part.cpu() if isinstance(part, Tensor) else part for part in parts)
    try:
        flat = torch.zeros((), dtype=torch.long, device="cpu").expand(shape)[parts]
        stride = 1
        for axis in reversed(range(len(shape))):
            along = torch.arange(shape[axis], device="cpu") * stride
            flat = flat + along.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)[parts]
            stride *= shape[axis]
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        kind = IndexError if isinstance(error, IndexError) else ValueError
        message = f"`{name}` cannot index a tensor of shape {tuple(shape)}: {error}."
        raise kind(f"{message} Spell it as you would in brackets, with fg.at[...].") from None
    return flat
