"""Operations that mix some axes whole and leave the others alone: norms and linear maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...rows import Outer, Rows
from .links import aligned
from .step import FOOTPRINTS, Cut, Step, axes_of, each, folded, footprint, per_channel

PRODUCTS_PER_ELEMENT = 50
"""Multiply-adds of a dense kernel that take as long as one element of a pointwise operation."""
_IN_CACHE = 2**19
_WORTH_WIDENING = 2**18


class BatchNorm(Step):
    """With stored statistics: a scale and a shift for each channel."""

    mixes, fresh = (1,), True

    def __init__(
        self,
        input: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> None:
        super().__init__([input], input.shape, [aligned(input.ndim, but=(1,))], linear=True)
        self.mean, self.variance, self.eps = mean, variance, eps
        self.weight, self.bias = weight, bias

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        state = self.mean, self.variance, self.weight, self.bias
        return folded(lambda x: F.batch_norm(x, *state, eps=self.eps), crops[0], len(self.shape))

    def consume(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        """The CPU kernel's own arithmetic, which half precision would round more often."""
        crop, scale = crops[0], self.scale
        if not crop.is_cpu or crop.dtype != scale.dtype or crop.element_size() < 4:
            return self.forward(crops, cut)
        bias = torch.zeros_like(self.mean) if self.bias is None else self.bias
        shift = torch.addcmul(bias, self.mean, scale.view(-1), value=-1)
        return torch.addcmul(shift.view_as(scale), crop, scale, out=crop)

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        scaled = grad * self.scale
        return [scaled if scaled.dtype == grad.dtype else scaled.to(grad.dtype)]

    def overwrite(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        scale = self.scale
        large = grad.is_cpu and grad.ndim > 3 and grad.numel() > _WORTH_WIDENING
        if large and grad.stride(2) == 1:
            # With channels last, a scale for a whole line makes the kernel's inner loop long.
            line = scale.expand(*scale.shape[:-1], grad.shape[-1])
            scale = line.movedim(0, -1).contiguous().movedim(-1, 0)
        return [grad.mul_(scale)]

    def weights(self) -> Sequence[Tensor | None]:
        return self.weight, self.bias

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Tensor:
        if place:
            return per_channel(grad, 2)
        centred = crop - self.mean.view(self.scale.shape)
        centred, rows = each(centred, len(grad)), max(1, _IN_CACHE // grad[0].numel())
        pairs = zip(grad.split(rows), centred.split(rows), strict=True)
        sums = [per_channel(g * x, 2) for g, x in (pairs if grad.is_cpu else [(grad, centred)])]
        return torch.cat(sums) * (self.variance + self.eps).rsqrt_()

    @cached_property
    def scale(self) -> Tensor:
        scale = (self.variance + self.eps).rsqrt_()
        scale = scale if self.weight is None else scale * self.weight
        return scale.view(-1, *[1] * (len(self.shape) - 2))


def batch_norm(
    func: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step | None:
    if training or running_mean is None or running_var is None:
        return None
    if running_mean.shape != input.shape[1:2]:
        return None
    return BatchNorm(input, running_mean, running_var, weight, bias, eps)


def _torch_batch_norm(
    func: Any, input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Step | None:
    return batch_norm(func, input, mean, variance, weight, bias, *rest[:3])


def _instance_norm(func: Any, input: Tensor, use_input_stats: bool = True, **kwargs: Any) -> Any:
    return None if use_input_stats else batch_norm(func, input, **kwargs)


FOOTPRINTS[F.batch_norm] = batch_norm
FOOTPRINTS[torch.batch_norm] = _torch_batch_norm
FOOTPRINTS[F.instance_norm] = _instance_norm


class Linear(Step):
    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if weight.shape[1:] != input.shape[-1:] or weight.dtype != input.dtype:
            raise ValueError("not a matrix that fits the last axis")
        super().__init__(
            [input],
            (*input.shape[:-1], len(weight)),
            [(*aligned(input.ndim - 1), None)],
            lambda crop: F.linear(crop, weight, bias),
            linear=True,
            work=1 + weight.shape[1] / PRODUCTS_PER_ELEMENT,
        )
        self.weight, self.bias = weight, bias

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        return [grad @ self.weight]

    def weights(self) -> Sequence[Tensor | None]:
        return self.weight, self.bias

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Rows | Tensor:
        grad, crop = (t.reshape(len(t), -1, t.shape[-1]) for t in (grad, crop))
        return grad.sum(1) if place else Outer(grad, crop)


@footprint("linear")
def linear(func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Step | None:
    return Linear(input, weight, bias) if bias is None or bias.ndim == 1 else None


@footprint("matmul mm __matmul__")
def matmul(func: Any, input: Tensor, other: Tensor) -> Step | None:
    plain = type(other) in (Tensor, torch.nn.Parameter)
    return Linear(input, other.t(), None) if plain and other.ndim == 2 else None


class _LayerNorm(Step):
    normalise: Callable[[Tensor], Tensor]
    affine: tuple[Tensor | None, Tensor | None]

    def weights(self) -> Sequence[Tensor | None]:
        return self.affine

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Tensor:
        terms, weight = grad if place else grad * self.normalise(crop), self.affine[place]
        assert weight is not None
        return terms.reshape(len(terms), -1, *weight.shape).sum(1)


@footprint("layer_norm rms_norm")
def layer_norm(func: Any, input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    shape = tuple(normalized_shape)
    if input.shape[-len(shape) :] != shape:
        return None
    names = ("weight", "bias", "eps") if func.__name__ == "layer_norm" else ("weight", "eps")
    given = dict(zip(names, args, strict=False)) | kwargs
    plain = {"eps": given["eps"]} if "eps" in given else {}
    links = aligned(input.ndim, but=tuple(range(input.ndim - len(shape), input.ndim)))
    step = _LayerNorm([input], input.shape, [links], lambda x: func(x, shape, **given), work=3)
    step.normalise = lambda x: func(x, shape, **plain)
    step.affine = given.get("weight"), given.get("bias")
    return step


@footprint("softmax log_softmax softmin cumsum cumprod logcumsumexp")
def along(func: Any, input: Tensor, dim: int, *, dtype: Any = None, **kwargs: Any) -> Step | None:
    if dtype not in (None, input.dtype) or not input.dtype.is_floating_point or "out" in kwargs:
        return None
    (axis,) = axes_of(dim, input.ndim)
    links = [aligned(input.ndim, but=(axis,))]
    return Step([input], input.shape, links, lambda crop: func(crop, axis + 1), work=3)


@footprint("normalize")
def normalize(
    func: Any, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Step | None:
    axes = axes_of(dim, input.ndim)
    links, shifted = [aligned(input.ndim, but=axes)], [axis + 1 for axis in axes]
    step = Step([input], input.shape, links, lambda crop: func(crop, p, shifted, eps), work=3)
    return step if out is None else None


@footprint("local_response_norm")
def local_response_norm(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Step:
    ndim = input.ndim

    def run(crop: Tensor) -> Tensor:
        return folded(lambda images: func(images, *args, **kwargs), crop, ndim)

    return Step([input], input.shape, [aligned(ndim, but=(1,))], run, work=8)


@footprint("glu")
def glu(func: Any, input: Tensor, dim: int = -1) -> Tensor | None:
    if input.shape[dim] % 2:
        return None
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()
