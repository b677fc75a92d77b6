"""Transposes of torch's fused backward operations.

Some have no derivative of their own (`grid_sample`, `cdist`, fused attention); others have one
that computes far more than its transpose (convolutions, normalisations). A rule takes the backward
operation and its arguments by name, and returns the forward derivative: a function from the
tangents of the original operation's inputs, `None` for zero, to that of its output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .. import torch_private

Tangent = Tensor | None
Push = Callable[..., Any]
Arguments = dict[str, Any]


class WithTranspose(torch.autograd.Function):
    """`apply(pull, push, *cotangents)` is `pull(*cotangents)`, with transpose `push`."""

    is_ours = True

    @staticmethod
    def forward(ctx: Any, pull: Push, push: Push, *cotangents: Tensor) -> Any:
        ctx.push = push
        ctx.set_materialize_grads(False)
        return pull(*cotangents)

    @staticmethod
    def backward(ctx: Any, *tangents: Tangent) -> Any:
        if all(tangent is None for tangent in tangents):
            return (None,) * len(ctx.needs_input_grad)
        pushed = ctx.push(*tangents)
        return None, None, *(pushed if isinstance(pushed, tuple) else (pushed,))


def _total(terms: Sequence[Tangent], shape: Sequence[int]) -> Tensor:
    return reduce(torch.add, (term for term in terms if term is not None)).expand(shape)


def _convolution(op: Any, a: Arguments) -> Push:
    x, weight, shape = a["input"], a["weight"], a["grad_output"].shape
    keys = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    geometry = [a[key] for key in keys]

    def push(dx: Tangent, dweight: Tangent, dbias: Tangent) -> Tensor:
        terms = [None if dx is None else torch.convolution(dx, weight, None, *geometry)]
        if dweight is not None:
            terms.append(torch.convolution(x, dweight, dbias, *geometry))
        elif dbias is not None:
            terms.append(dbias.view(-1, *[1] * (len(shape) - 2)))
        return _total(terms, shape)

    return push


def _affine(
    dy: Tangent, scale: Tangent, y: Tangent, dweight: Tangent, dbias: Tangent, like: Sequence[int]
) -> Tangent:
    """The tangent of `y * scale + bias`; the parameters broadcast as shape `like`."""
    total = None if dbias is None else dbias.view(like)
    for first, second in ((y, dweight), (dy, scale)):
        if first is not None and second is not None:
            second = second.view(like)
            total = first * second if total is None else torch.addcmul(total, first, second)
    return _total([total, dy], dy.shape) if dy is not None and scale is None else total


def _layer_norm(op: Any, a: Arguments) -> Push:
    x, weight, like = a["input"], a["weight"], a["normalized_shape"]
    normal = (x - a["mean"]) * a["rstd"] if a["output_mask"][1] else None
    # The Jacobian of the normalisation itself is symmetric, so it is its own transpose.
    fixed = (x, like, a["mean"], a["rstd"], None, None, [True, False, False])

    def push(dx: Tangent, dweight: Tangent, dbias: Tangent) -> Tensor:
        dy = None if dx is None else op(dx, *fixed)[0]
        return _total([_affine(dy, weight, normal, dweight, dbias, like)], x.shape)

    return push


def _batch_norm(op: Any, a: Arguments) -> Push | None:
    if a["train"]:
        return None
    x = a["input"]
    like = (-1, *[1] * (x.ndim - 2))
    rstd = (a["running_var"] + a["eps"]).rsqrt()
    scale = rstd if a["weight"] is None else rstd * a["weight"]
    centred = x - a["running_mean"].view(like) if a["output_mask"][1] else None

    def push(dx: Tangent, dweight: Tangent, dbias: Tangent) -> Tensor:
        dscale = None if dweight is None else dweight * rstd
        return _total([_affine(dx, scale, centred, dscale, dbias, like)], x.shape)

    return push


def _group_norm(op: Any, a: Arguments) -> Push:
    x, groups = a["input"], a["group"]
    like = (-1, *[1] * (x.ndim - 2))
    normal = None
    if a["output_mask"][1]:
        grouped = x.reshape(a["N"], groups, -1) - a["mean"].view(a["N"], groups, 1)
        normal = (grouped * a["rstd"].view(a["N"], groups, 1)).view(x.shape)
    sizes = (a["N"], a["C"], a["HxW"], groups)
    fixed = (x.contiguous(), a["mean"], a["rstd"], None, *sizes, [True, False, False])

    def push(dx: Tangent, dweight: Tangent, dbias: Tangent) -> Tensor:
        dy = None if dx is None else op(dx.contiguous(), *fixed)[0]
        return _total([_affine(dy, a["weight"], normal, dweight, dbias, like)], x.shape)

    return push


def _rms_norm(op: Any, a: Arguments) -> Push:
    x, like = a["input"], a["normalized_shape"]
    axes = tuple(range(-len(like), 0))
    rstd = a["rstd"].view(*x.shape[: -len(like)], *[1] * len(like))
    normal = x * rstd

    def push(dx: Tangent, dweight: Tangent) -> Tensor:
        dy = None if dx is None else rstd * (dx - normal * (normal * dx).mean(axes, keepdim=True))
        return _total([_affine(dy, a["weight"], normal, dweight, None, like)], x.shape)

    return push


def _weight_norm(op: Any, a: Arguments) -> Push:
    g, norms = a["saved_g"], a["saved_norms"]
    unit = a["saved_v"] / norms

    def push(dv: Tangent, dg: Tangent) -> Tensor:
        terms = [None if dg is None else dg * unit]
        if dv is not None:
            terms.append(g / norms * (dv - unit * (unit * dv).sum_to_size(norms.shape)))
        return _total(terms, unit.shape)

    return push


def _elementwise(op: Any, a: Arguments) -> Push:
    slope = op(torch.ones_like(a["self"]), *list(a.values())[1:])
    return lambda dx: dx * slope


def _prelu(op: Any, a: Arguments) -> Push:
    """Torch's own transpose takes the other side of the kink."""
    slopes = op(torch.ones_like(a["self"]), a["self"], a["weight"])

    def push(*tangents: Tangent) -> Tensor:
        pairs = zip(tangents, slopes, strict=True)
        return _total([None if t is None else t * slope for t, slope in pairs], a["self"].shape)

    return push


def _grid_sample(op: Any, a: Arguments) -> Push:
    image: Any  # cuDNN's kernel calls it `self`, and has one set of modes
    image, grid, shape = a.get("input", a.get("self")), a["grid"], a["grad_output"].shape
    modes = [a.get("interpolation_mode", 0), a.get("padding_mode", 0), a.get("align_corners", True)]
    slopes = None  # (N, C, *positions, 2 or 3): each sample's gradient for its own grid point
    if grid.numel() and a.get("output_mask", (True, True))[1]:
        pull = getattr(torch.ops.aten, f"grid_sampler_{image.ndim - 2}d_backward")
        ones = image.new_ones(shape[0], 1, *shape[2:])
        planes = image.split(1, dim=1)
        slopes = torch.stack([pull(ones, p, grid, *modes, [False, True])[1] for p in planes], 1)

    def push(dimage: Tangent, dgrid: Tangent) -> Tensor:
        terms = [None if dimage is None else torch.grid_sampler(dimage, grid, *modes)]
        if dgrid is not None and slopes is not None:
            terms.append((slopes * dgrid.unsqueeze(1)).sum(-1))
        return _total(terms, shape)

    return push


def _distance_slopes(differences: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of each `p`-norm for its own vector, with torch's choice at the kinks."""
    flat = differences.reshape(-1, differences.shape[-1])
    column = distances.reshape(-1, 1).contiguous()
    origin = flat.new_zeros(1, flat.shape[1])
    slopes = torch_private.cdist_backward(torch.ones_like(column), flat, origin, p, column)
    return slopes.view_as(differences)


def _cdist(op: Any, a: Arguments) -> Push:
    slopes = _distance_slopes(a["x1"].unsqueeze(-2) - a["x2"].unsqueeze(-3), a["p"], a["cdist"])
    return lambda dx: torch.einsum("...ijm,...im->...ij", slopes, dx)


def _pdist(op: Any, a: Arguments) -> Push:
    x = a["self"]
    i, j = torch.triu_indices(len(x), len(x), 1, device=x.device)
    slopes = _distance_slopes(x[i] - x[j], a["p"], a["pdist"])
    return lambda dx: (slopes * (dx[i] - dx[j])).sum(-1)


RULES: dict[str, Callable[[Any, Arguments], Push | None]] = {
    "convolution_backward": _convolution,
    "native_layer_norm_backward": _layer_norm,
    "native_batch_norm_backward": _batch_norm,
    "native_group_norm_backward": _group_norm,
    "_fused_rms_norm_backward": _rms_norm,
    "_weight_norm_interface_backward": _weight_norm,
    "hardsigmoid_backward": _elementwise,
    "_prelu_kernel_backward": _prelu,
    "logit_backward": _elementwise,
    "silu_backward": _elementwise,
    "mish_backward": _elementwise,
    "grid_sampler_2d_backward": _grid_sample,
    "grid_sampler_3d_backward": _grid_sample,
    "cudnn_grid_sampler_backward": _grid_sample,
    "_cdist_backward": _cdist,
    "_pdist_backward": _pdist,
}
