"""Uniform, normal and Bernoulli draws from each sample's own stream, for all samples at once.

Any other distribution seeds torch's generator for each sample in turn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Context, Func, footprint, rule

_PRECISE = {torch.float32: (torch.int32, 24), torch.float64: (torch.int64, 53)}
"""For each dtype, the integers that it is made from, and the bits of its significand."""


def bernoulli(
    context: Context, like: Tensor, p: float, scale: float = 1, shape: Sequence[int] | None = None
) -> Tensor | None:
    """`scale` with probability `p`, or zero, in the dtype of `like`; None to leave it to torch."""
    if like.is_nested or like.layout != torch.strided:
        return None
    dtype, limit = like.dtype, min(round(p * 2**32), 2**32 - 1) - 2**31

    def shaped(bits: Tensor) -> Tensor:
        ones = bits.lt_(limit).to(dtype)  # a CPU is much slower by way of bool
        return ones if scale == 1 else ones.mul_(scale)

    return context.random(like, shape or like.shape, torch.int32, shaped)


def _continuous(
    context: Context, like: Tensor, normal: bool, shift: float = 0, scale: float = 1
) -> Tensor | None:
    """`shift + scale·z`, where `z` is standard normal, or else uniform in `[0, 1)`."""
    if like.dtype not in _PRECISE or like.is_nested or like.layout != torch.strided:
        return None
    integers, digits = _PRECISE[dtype := like.dtype]

    def shaped(bits: Tensor) -> Tensor:
        steps = (bits >> (8 * integers.itemsize - digits)).to(dtype)
        if normal:
            z = steps.add_(0.5).mul_(2.0 ** (1 - digits)).erfinv_().mul_(math.sqrt(2))
        else:
            z = steps.mul_(2.0**-digits).add_(0.5)
        return z if (shift, scale) == (0, 1) else z.mul_(scale).add_(shift)

    return context.random(like, like.shape, integers, shaped)


@rule(torch.rand, torch.randn, torch.rand_like, torch.randn_like)
def new(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    if not context.one_sample or kwargs.keys() - {"size", "dtype", "device"}:
        return NotImplemented
    like = (torch.empty if func in (torch.rand, torch.randn) else torch.empty_like)(*args, **kwargs)
    found = _continuous(context, like, normal=func in (torch.randn, torch.randn_like))
    return NotImplemented if found is None else found


@rule(Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
def fill(context: Context, func: Func, target: Tensor, *args: Any, **kwargs: Any) -> Any:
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
        normal = func is Tensor.normal_
        scale = second if normal else second - first
        found = _continuous(context, target, normal, first, scale) if 0 < scale < math.inf else None
    return NotImplemented if found is None else context.run(Tensor.copy_, target, found)


# Dropout with a random stream for each sample, the same under `vmap` as in the loop.

_SELU_LIMIT = 1.7580993408473766
_BATCHED_DIMS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}


@rule(F.dropout, F.alpha_dropout, *_BATCHED_DIMS)
def dropout(
    context: Context,
    func: Func,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    if func is F.dropout and (not training or p == 0):
        return input
    shape = None
    if func in _BATCHED_DIMS:  # whole channels; torch warns of other inputs, or guesses their axes
        if input.dim() != _BATCHED_DIMS[func]:
            return NotImplemented
        shape = *input.shape[:2], *[1] * (input.dim() - 2)
    if not (training and 0 < p < 1):
        return NotImplemented
    scale = 1 if func is F.alpha_dropout else 1 / (1 - p)
    if (keep := bernoulli(context, input, 1 - p, scale, shape)) is None:
        return NotImplemented
    if func is not F.alpha_dropout:
        return context.run(Tensor.mul_, input, keep) if inplace else input * keep
    out = (input * keep + (keep - (1 - p)) * _SELU_LIMIT) * (
        (_SELU_LIMIT**2 * p + 1) * (1 - p)
    ) ** -0.5
    return context.run(Tensor.copy_, input, out) if inplace else out


@rule(torch.dropout, torch.dropout_)
def kernel(context: Context, func: Func, input: Tensor, p: float, train: bool) -> Any:
    return dropout(context, F.dropout, input, p, train, func is torch.dropout_)


@footprint("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def _footprint(func: Any, input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
    training = args[0] if args else kwargs.get("training", kwargs.get("train"))
    if training is False or p == 0:
        return input
    if func not in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d) or args:
        return None
    # The same kernel on the same layout draws the same mask.
    ones = torch.ones_like(input.detach(), memory_format=torch.preserve_format)
    in_place = bool(kwargs.get("inplace"))
    mask = func(ones, p, True, inplace=in_place)
    return input.mul_(mask) if in_place else input * mask
