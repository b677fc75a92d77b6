"""Read off a Jacobian in which each output depends on one small box of a tensor.

Elements that lie a box apart never meet in one output, so they can share a tangent: they have one
*colour*. A push for each colour gives the weights, and a few more, with each box's number spelt in
the tangent's values, say whose they are. Nothing is assumed of the operations in between: the
result is checked against pushes of random tangents.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Push = Callable[[Tensor], Tensor]
"""Tangents `(k, *shape)` to `(k, outputs)`."""

_BASE = 16  # digits this small come through any floating-point format
_CHECKS = 3
_ROUNDING = {"tf32": 2.0**-10, "bf16": 2.0**-8}


class NoStencil(Exception):
    """Some outputs depend on more than one box."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__()
        self.outputs = outputs


def box_of(row: Tensor) -> tuple[int, ...]:
    """The sides of the smallest box that holds what is not zero in a row of the Jacobian."""
    places = row.nonzero()
    if not places.numel():
        return (1,) * row.ndim
    return tuple((places.amax(0) - places.amin(0) + 1).tolist())


def terms(push: Push, like: Tensor, box: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each colour, `(index, weight)`: output `i` has the term `weight[i] * x.flat[index[i]]`.

    Raises:
        NoStencil: After the last colour, if the terms do not add up to the Jacobian.
    """
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    source = torch.Generator("cpu").manual_seed(0)
    trial = torch.randint(1, 128, (_CHECKS, like.numel()), generator=source, device="cpu").to(like)
    missing = push(trial.view(_CHECKS, *like.shape))
    scale = missing.abs()
    for colour in itertools.product(*map(range, box)):
        cut: Any = tuple(slice(start, None, step) for start, step in zip(colour, box, strict=True))
        members = places[cut]
        digits = math.ceil(math.log(members.numel(), _BASE) + 1e-9)
        powers = _BASE ** torch.arange(digits, device=like.device).unsqueeze(1)
        numbers = torch.arange(members.numel(), device=like.device)
        tangents = like.new_zeros(1 + digits, *like.shape)
        tangents[(0, *cut)] = 1
        tangents[(slice(1, None), *cut)] = (numbers // powers % _BASE).view(-1, *members.shape)
        pushed = push(tangents)
        weight = pushed[0].clone()
        spelt = (pushed[1:] / weight).nan_to_num(0, 0, 0).round().clamp(0, _BASE - 1).long()
        index = members.flatten()[(spelt * powers).sum(0).clamp(max=members.numel() - 1)]
        term = weight * trial[:, index]
        missing, scale = missing - term, scale + term.abs()
        yield index, weight
    tolerance = min(64 * torch.finfo(missing.dtype).eps + 4 * _rounding(like), 0.01)
    if len(wrong := (missing.abs() <= tolerance * scale).all(0).logical_not().nonzero()):
        raise NoStencil(wrong.squeeze(1))


def _rounding(like: Tensor) -> float:
    """The relative error of a factor in torch's kernels, where they keep less than float32.

    Digits and trial tangents are small integers and lose nothing, but later operands do.
    """
    backends: Any = torch.backends
    kernels = (
        [backends.cuda.matmul, backends.cudnn.conv]
        if like.is_cuda
        else [backends.mkldnn.matmul, backends.mkldnn.conv]
    )
    precisions = [kernel.fp32_precision for kernel in kernels if like.dtype == torch.float32]
    return max((_ROUNDING.get(precision, 0.0) for precision in precisions), default=0.0)
