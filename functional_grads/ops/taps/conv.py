"""Convolutions in one, two and three dimensions, transposed ones too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...rows import Convolved, Dense, Geometry, Rows, widened
from ..context import Context
from ..registry import rule
from .tape import Site

Sizes = int | Sequence[int]


@rule(F.conv1d, F.conv2d, F.conv3d, first=True)
def conv(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    kernel = tuple(weight.shape[2:])
    stride, dilation = _each(stride, kernel), _each(dilation, kernel)
    if isinstance(padding, str):
        if padding not in ("same", "valid") or (padding == "same" and max(stride) > 1):
            return NotImplemented
        totals = [d * (k - 1) * (padding == "same") for d, k in zip(dilation, kernel, strict=True)]
        if any(total % 2 for total in totals):  # the odd one goes at the far end
            input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    geometry = Geometry(kernel, stride, _each(padding, kernel), dilation, groups)
    return _run(context, func, input, weight, bias, geometry, None)


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, first=True)
def conv_transpose(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    kernel = tuple(weight.shape[2:])
    stride, extra = _each(stride, kernel), _each(output_padding, kernel)
    if any(more >= step for more, step in zip(extra, stride, strict=True)):
        return NotImplemented  # no convolution maps such an output back to the input's size
    geometry = Geometry(kernel, stride, _each(padding, kernel), _each(dilation, kernel), groups)
    return _run(context, func, input, weight, bias, geometry, extra)


def _run(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    output_padding: tuple[int, ...] | None,
) -> Any:
    site, axes = Site.of(context, weight, bias), len(geometry.kernel) + 1
    if site is None or not site.takes(input) or input.dim() - axes not in (0, 1):
        return NotImplemented
    if not input.numel():
        return NotImplemented
    shared: dict[str, Tensor] = {}

    def batches(tensor: Tensor) -> Tensor:  # (rows, batch, channels, *space)
        return tensor if tensor.dim() == axes + 2 else tensor.unsqueeze(1)

    def of_weight(g: Tensor, x: Tensor) -> Rows:
        if output_padding is None:
            return Convolved(batches(g), batches(x), geometry, shared)
        # A transposed convolution is the adjoint of one, so input and gradient swap places.
        return Convolved(batches(x).expand(len(g), *batches(x).shape[1:]), batches(g), geometry)

    def of_bias(g: Tensor, *_: Tensor) -> Rows:
        return Dense(widened(batches(g)).sum([1, *range(3, axes + 2)]).unsqueeze(-1))

    _, stride, padding, dilation, groups = geometry
    with site:
        x = site.enter(input)
        joined = batches(x).flatten(0, 1)
        if output_padding is None:
            out = func(joined, *site.values, stride, padding, dilation, groups)
        else:
            out = func(joined, *site.values, stride, padding, output_padding, groups, dilation)
        out = out.unflatten(0, x.shape[:-axes])
        saved = [] if site.weights[0].leaf is None else [x.to(out.dtype)]
        return site.leave(out, (of_weight, of_bias), *saved)


def _each(sizes: Sizes, kernel: torch.Size | tuple[int, ...]) -> tuple[int, ...]:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * len(kernel) if len(sizes) == 1 else sizes
