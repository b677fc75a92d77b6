"""Uniform, normal and Bernoulli draws from each sample's own stream, for all samples at once.

Any other distribution seeds torch's generator for each sample in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .context import Context
from .registry import rule

_PRECISE = {torch.float32: (torch.int32, 24), torch.float64: (torch.int64, 53)}
"""For each dtype, the integers that it is made from, and the bits of its significand."""


def bernoulli(context: Context, like: Tensor, p: float, shape: Any = None) -> Tensor | None:
    """Ones with probability `p`, and zeros, in the dtype of `like`; None to leave it to torch."""
    if like.is_nested or like.layout != torch.strided:
        return None
    bits = context.random_bits(torch.Size(shape or like.shape), like.device, torch.int32)
    return (
        None if bits is None else (bits < min(round(p * 2**32), 2**32 - 1) - 2**31).to(like.dtype)
    )


def _uniform(context: Context, like: Tensor, centred: bool = False) -> Tensor | None:
    """In `[0, 1)`; if `centred`, in `(-1, 1)`."""
    if like.dtype not in _PRECISE or like.is_nested or like.layout != torch.strided:
        return None
    integers, digits = _PRECISE[like.dtype]
    if (bits := context.random_bits(like.shape, like.device, integers)) is None:
        return None
    steps = (bits >> (8 * integers.itemsize - digits)).to(like.dtype)
    return (
        steps.add_(0.5).mul_(2.0 ** (1 - digits)) if centred else steps.mul_(2.0**-digits).add_(0.5)
    )


def _normal(context: Context, like: Tensor) -> Tensor | None:
    centred = _uniform(context, like, centred=True)
    return None if centred is None else centred.erfinv().mul_(math.sqrt(2))


@rule(torch.rand, torch.randn, torch.rand_like, torch.randn_like)
def new(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not context.one_sample or kwargs.keys() - {"size", "dtype", "device"}:
        return NotImplemented
    like = (torch.empty if func in (torch.rand, torch.randn) else torch.empty_like)(*args, **kwargs)
    found = (_uniform if func in (torch.rand, torch.rand_like) else _normal)(context, like)
    return NotImplemented if found is None else found


@rule(Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
def fill(
    context: Context, func: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """As stochastic depth and `rsample` draw."""
    names = {Tensor.bernoulli_: ("p",), Tensor.uniform_: ("from", "to")}.get(func, ("mean", "std"))
    given = dict(zip(names, args, strict=False), **kwargs)
    plain = all(name in names and type(value) in (int, float) for name, value in given.items())
    if not plain or len(args) > len(names):
        return NotImplemented
    first, second = given.get(names[0], 0), given.get(names[-1], 1)
    if func is Tensor.bernoulli_:
        found = bernoulli(context, target, p) if 0 < (p := given.get("p", 0.5)) < 1 else None
    else:
        scale = second - first if func is Tensor.uniform_ else second
        draw = _uniform if func is Tensor.uniform_ else _normal
        found = draw(context, target) if 0 < scale < math.inf else None
        if found is not None and (scale, first) != (1, 0):
            found = found.mul_(scale).add_(first)
    return NotImplemented if found is None else context.run(Tensor.copy_, target, found)
