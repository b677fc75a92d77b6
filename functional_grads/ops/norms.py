"""Normalisations by each sample's own statistics, and what all normalisations share.

The rows of a scale and a shift are `Σ g·x̂` and `Σ g`. Their factors keep the fused kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private, trees
from ..rows import Dense, Rows, widened
from .registry import Context, Func, Operation, footprint, functions, rule, spellings
from .steps import Step, aligned, axes_of, folded
from .taps import Site

_OLD_GROUP_NORM = torch.__version__ < "2.14"


Normalise = Callable[[Tensor, Any, Any], Tensor]
"""`(x, weight, bias) -> out`, where the samples have joined the first axis of `x`."""


class LastAxes(NamedTuple):
    """A call of LayerNorm or RMSNorm."""

    normalise: Normalise
    input: Tensor
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: Any
    func: Func


def _layer_norm(
    func: Func,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> LastAxes:
    shape = tuple(normalized_shape)

    def normalise(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return torch.layer_norm(x, shape, weight, bias, eps)

    return LastAxes(normalise, input, shape, weight, bias, eps, func)


def _rms_norm(
    func: Func,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> LastAxes:
    shape, dtype = tuple(normalized_shape), input.dtype

    def normalise(x: Tensor, weight: Any, _: Any) -> Tensor:
        return func(x.to(dtype), shape, weight, eps)  # the default eps follows the dtype

    return LastAxes(normalise, input, shape, weight, None, eps, func)


LAYER_NORM = Operation({_layer_norm: spellings("layer_norm")})
RMS_NORM = Operation({_rms_norm: functions("rms_norm")})


@LAYER_NORM.factors
@RMS_NORM.factors
def _last_axes_factors(context: Context, call: LastAxes) -> Any:
    normalise, input, shape, weight, bias, eps, func = call
    return affine_factors(context, normalise, input, weight, bias, shape, False, (func, shape, eps))


@LAYER_NORM.form
def _layer_norm_form(context: Context, call: LastAxes) -> Any:
    """Plain arithmetic: the derivative of the kernel's forward rule is wrong, and its batching
    rule refuses the mixed dtypes of autocast."""
    _, input, shape, weight, bias, eps, _ = call
    mixed = weight is not None and weight.dtype != input.dtype
    if not (context.create_graph or (context.vmap_safe and mixed)):
        return NotImplemented
    out, _, _ = standardised(input, range(-len(shape), 0), weight, bias, eps)
    return out if _autocast_widens(input) else out.to(input.dtype)


@LAYER_NORM.footprint
@RMS_NORM.footprint
def _last_axes_footprint(call: LastAxes) -> Step | None:
    normalise, input, shape, weight, bias, *_ = call
    if input.shape[-len(shape) :] != shape:
        return None
    links = aligned(input.ndim, but=tuple(range(input.ndim - len(shape), input.ndim)))
    step = _LastAxesStep(
        [input], input.shape, [links], lambda x: normalise(x, weight, bias), work=3
    )
    step.normalise, step.affine = normalise, (weight, bias)
    return step


class _LastAxesStep(Step):
    normalise: Normalise
    affine: tuple[Tensor | None, Tensor | None]

    def weights(self) -> Sequence[Tensor | None]:
        return self.affine

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Tensor:
        terms, weight = (
            grad if place else grad * self.normalise(crop, None, None),
            self.affine[place],
        )
        assert weight is not None
        return terms.reshape(len(terms), -1, *weight.shape).sum(1)


@rule(*spellings("native_layer_norm"))
def native_layer_norm(
    context: Context,
    func: Func,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Any:
    if not context.create_graph:
        return NotImplemented
    out, mean, scale = standardised(input, range(-len(normalized_shape), 0), weight, bias, eps)
    return out.to(input.dtype), mean.detach(), scale.detach()


class GroupNorm(NamedTuple):
    func: Func
    input: Tensor
    num_groups: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5


GROUP_NORM = Operation({GroupNorm: [F.group_norm]})


@GROUP_NORM.factors
def _group_norm_factors(context: Context, call: GroupNorm) -> Any:
    _, input, groups, weight, bias, eps = call
    if mixes_dtypes(context, call):
        return NotImplemented

    def normalise(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return torch.group_norm(_for_group_norm(context, x), groups, weight, bias, eps)

    return affine_factors(
        context, normalise, input, weight, bias, input.shape[1:2], True, (F.group_norm, groups, eps)
    )


@GROUP_NORM.form
def _group_norm_form(context: Context, call: GroupNorm) -> Any:
    input = call.input
    if mixes_dtypes(context, call):
        out = context.run(*call._replace(input=input.float()))
        return out if _autocast_widens(input) else out.to(input.dtype)
    own = _for_group_norm(context, input)
    return NotImplemented if own is input else context.run(*call._replace(input=own))


def _for_group_norm(context: Context, input: Tensor) -> Tensor:
    """Before torch 2.14, `vmap` refuses the backward pass of a channels-last GroupNorm."""
    refused = _OLD_GROUP_NORM and context.vmap_safe and context.batch is None
    return input.contiguous() if refused else input


@rule(torch_private.weight_norm)
def weight_norm(context: Context, func: Func, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if not (context.vmap_safe or context.create_graph):
        return NotImplemented
    others = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    norms = torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()
    return v * (g / norms)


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


def affine_factors(
    context: Context,
    normalise: Normalise,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    channels_first: bool,
    kind: Hashable = None,
) -> Any:
    """`kind` is all that `normalise` depends on, if that is no tensor."""
    site = Site.of(context, weight, bias)
    if site is None or not site.takes(input) or not input.numel() or not shape:
        return NotImplemented

    def apply(x: Tensor, weight: Any, bias: Any) -> Tensor:
        if not channels_first:
            return normalise(x, weight, bias)
        return normalise(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2])

    def total(g: Tensor) -> Rows:
        if channels_first:
            sums = g.sum([1, *range(3, g.dim())])
        else:
            sums = g.reshape(g.shape[0], -1, math.prod(shape)).sum(1)
        return Dense(sums.view(g.shape[0], shape[0], -1))

    def of_weight(g: Tensor, x: Tensor) -> Rows:
        standard = widened(apply(widened(x), None, None))
        return total(standard.mul_(g) if x.shape[0] == g.shape[0] else standard * g)

    with site:
        x = site.enter(input)
        factors = of_weight, lambda g, _: total(widened(g))
        return site.leave(apply(x, *site.values), factors, x, kind=kind)


def standardised(
    input: Tensor, axes: Iterable[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and one over the deviation, in float32 or better."""
    axes, wide = tuple(axes), input.to(torch.promote_types(input.dtype, torch.float32))
    centred = wide - (mean := wide.mean(axes, keepdim=True))
    out = centred * (scale := torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps))
    out = out if weight is None else out * weight
    return out if bias is None else out + bias, mean, scale


def mixes_dtypes(context: Context, call: Any) -> bool:
    """The kernels take half-precision inputs beside float32 weights; `vmap` of them does not."""
    if call.input.element_size() >= 4 or not context.vmap_safe:
        return False
    if context.batch is not None and call.func is not F.instance_norm:
        return False  # these run outside `vmap`, and their backward pass is not batched
    return any(tensor.dtype == torch.float32 for tensor in trees.operands(call))


def _autocast_widens(input: Tensor) -> bool:
    """Whether autocast would run LayerNorm or GroupNorm of this in float32."""
    return input.device.type != "cpu" and torch.is_autocast_enabled(input.device.type)
