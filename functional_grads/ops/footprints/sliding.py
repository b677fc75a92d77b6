"""Convolutions and pooling, in one, two and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .channels import PRODUCTS_PER_ELEMENT, reduction
from .links import Link, Links, Spread, Strided, aligned
from .step import Cut, Step, channels_last, folded, footprint, per_axis
from .windows import indices, sizes

_THIN = 4
_WORTH_REARRANGING = 2**17


class Convolution(Step):
    """A convolution or its transpose. Padding is in the links, so the kernel runs with none."""

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        links: Sequence[Strided],
        extents: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> None:
        self.weight, self.bias, self.dilation, self.groups = weight, bias, dilation, groups
        self.transposed = type(links[0]) is Spread
        self.stride, self.unpadded = [link.stride for link in links], [0] * len(links)
        kernel = weight.shape
        self.slack = [
            link.span - (size - 1) * gap - 1
            for link, size, gap in zip(links, kernel[2:], dilation, strict=True)
        ]
        reads, writes = (kernel[0], kernel[1] * groups)
        if not self.transposed:
            reads, writes = writes, reads
        *lead, channels = input.shape[: -len(links)]
        if channels != reads or len(lead) > 1 or weight.dtype != input.dtype or min(extents) < 1:
            raise ValueError("torch refuses these arguments")
        products = math.prod(kernel) / writes / (math.prod(self.stride) if self.transposed else 1)
        super().__init__(
            [input],
            (*lead, writes, *extents),
            [(*aligned(len(lead)), None, *links)],
            linear=True,
            work=1 + products / PRODUCTS_PER_ELEMENT,
        )

    def options(self) -> tuple[Any, ...]:
        return self.stride, self.unpadded, self.dilation, self.transposed, self.slack, self.groups

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        def run(images: Tensor) -> Tensor:
            return torch.convolution(channels_last(images), self.weight, self.bias, *self.options())

        return folded(run, crops[0], self.weight.ndim)

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        return [folded(self._adjoint, grad, self.weight.ndim)]

    def _adjoint(self, grad: Tensor) -> Tensor:
        none, weight = self.unpadded, self.weight
        thin = weight.shape[1] <= _THIN and self.groups == 1 and max(self.dilation) == 1
        thin = thin and grad.is_cpu and not self.transposed and max(self.stride) > 1
        # The phases' kernels are padded with zeros, which would carry a NaN too far.
        if thin and grad.numel() > _WORTH_REARRANGING and grad.sum().isfinite():
            return _by_phases(grad, weight, self.stride)
        options = self.stride, none, self.dilation, not self.transposed, none, self.groups
        return torch.convolution(channels_last(grad), weight, None, *options)


def _by_phases(grad: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """A strided transposed convolution as an unstrided one with a channel for each phase.

    An image's three channels fill less than half of a vector register; twelve fill it well.
    """
    axes, (outputs, channels, *kernel) = len(stride), weight.shape
    taps = [-(-size // step) for size, step in zip(kernel, stride, strict=True)]
    margins = [(0, n * step - size) for n, step, size in zip(taps, stride, kernel, strict=True)]
    weight = F.pad(weight, [margin for pair in reversed(margins) for margin in pair])
    pairs = [n for pair in zip(taps, stride, strict=True) for n in pair]
    weight = weight.reshape(outputs, channels, *pairs)
    weight = weight.permute(0, 1, *range(3, 2 * axes + 2, 2), *range(2, 2 * axes + 2, 2))
    ones, none = [1] * axes, [0] * axes
    phases = torch.convolution(
        grad, weight.flatten(1, axes + 1), None, ones, none, ones, True, none, 1
    )
    order = [n for axis in range(2, axes + 2) for n in (axis + axes, axis)]
    woven = phases.unflatten(1, (channels, *stride)).permute(0, 1, *order)
    extents = [n * step for n, step in zip(phases.shape[2:], stride, strict=True)]
    woven = woven.reshape(len(grad), channels, *extents)
    return woven[(..., *[slice(n - extra) for n, (_, extra) in zip(extents, margins, strict=True)])]


@footprint("conv1d conv2d conv3d")
def convolution(
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Step:
    axes = int(func.__name__[-2])
    dilation = per_axis(dilation, axes)
    spans = [(k - 1) * gap + 1 for k, gap in zip(weight.shape[2:], dilation, strict=True)]
    if isinstance(padding, str):
        totals = [{"same": span - 1, "valid": 0}[padding] for span in spans]
    else:
        totals = [2 * pad for pad in per_axis(padding, axes)]
    links, extents = [], []
    for axis, step, span, total in zip(
        range(input.ndim - axes, input.ndim), per_axis(stride, axes), spans, totals, strict=True
    ):
        links.append(Strided(axis, step, span, total // 2))
        extents.append((input.shape[axis] + total - span) // step + 1)
    return Convolution(input, weight, bias, links, extents, dilation, groups)


@footprint("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Step:
    axes = int(func.__name__[-2])
    options = [per_axis(option, axes) for option in (stride, padding, output_padding, dilation)]
    links, extents = [], []
    for axis, kernel, step, pad, extra, gap in zip(
        range(input.ndim - axes, input.ndim), weight.shape[2:], *options, strict=True
    ):
        span = (kernel - 1) * gap + 1
        links.append(Spread(axis, step, max(span, step), pad))
        extents.append((input.shape[axis] - 1) * step - 2 * pad + span + extra)
    return Convolution(input, weight, bias, links, extents, options[-1], groups)


def _pooled(
    input: Tensor, axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> tuple[list[int], list[Strided]]:
    """The output's shape, and the links of the pooled axes."""
    options = [per_axis(option, axes) for option in (kernel, stride or kernel, padding, dilation)]
    shape, links = list(input.shape), []
    for axis, size, step, pad, gap in zip(
        range(input.ndim - axes, input.ndim), *options, strict=True
    ):
        span = (size - 1) * gap + 1
        extent = (shape[axis] + 2 * pad - span + (step - 1 if ceil else 0)) // step + 1
        if ceil and (extent - 1) * step >= shape[axis] + pad:  # it would start in the padding
            extent -= 1
        if extent < 1 or 2 * pad > size or input.ndim - axes not in (1, 2):
            raise ValueError("torch refuses these arguments")
        shape[axis] = extent
        links.append(Strided(axis, step, span, pad))
    return shape, links


def _with_channels(links: Sequence[Link]) -> list[Links]:
    return [(*aligned(links[0].axis), *links)]


@footprint("max_pool1d max_pool2d max_pool3d")
def max_pool(
    func: Any,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Step | None:
    if return_indices or not input.dtype.is_floating_point:
        return None
    axes = int(func.__name__[-2])
    shape, links = _pooled(input, axes, kernel_size, stride, padding, dilation, ceil_mode)
    steps = [link.stride for link in links]

    def pool(images: Tensor) -> Tensor:
        return func(channels_last(images), kernel_size, steps, 0, dilation)

    def run(crop: Tensor) -> Tensor:
        return folded(pool, crop, axes + 2)

    work = math.prod(per_axis(kernel_size, axes))
    return Step([input], shape, _with_channels(links), run, fill=-math.inf, work=work)


class _AveragePool(Step):
    """Near the edges the divisor counts only the positions in `counted`."""

    counted: dict[Strided, tuple[int, int]]

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        mean = super().forward(crops, cut)
        for link, (first, last) in self.counted.items():
            starts, size = cut.window[link.axis]
            low, high = link.need(min(starts), max(starts) + size)
            if low < first or high > last:
                begins = indices(starts, mean.device)[:, None] + torch.arange(
                    size, device=mean.device
                )
                begins = begins * link.stride - link.pad
                inside = (begins + link.span).clamp(max=last) - begins.clamp(min=first)
                shape = [1] * len(sizes(cut.window))
                shape[link.axis] = size
                mean = mean * link.span / inside.view(len(starts), *shape)
        return mean


@footprint("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    func: Any,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Step:
    axes = int(func.__name__[-2])
    shape, links = _pooled(input, axes, kernel_size, stride, padding, 1, ceil_mode)
    steps = [link.stride for link in links]
    fixed = {} if divisor_override is None else {"divisor_override": divisor_override}

    def run(crop: Tensor) -> Tensor:
        return folded(lambda images: func(images, kernel_size, steps, **fixed), crop, axes + 2)

    work = math.prod(per_axis(kernel_size, axes))
    step = _AveragePool([input], shape, _with_channels(links), run, linear=True, work=work)
    step.counted = {}
    for link in () if fixed else links:
        margin = link.pad if count_include_pad else 0
        step.counted[link] = -margin, input.shape[link.axis] + margin
    return step


@footprint(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
)
def adaptive_pool(
    func: Any, input: Tensor, output_size: Any, return_indices: bool = False
) -> Step | None:
    """Its bins are cut from the whole extent, so an axis that it changes is global."""
    axes, average = int(func.__name__[-2]), "avg" in func.__name__
    if return_indices or func is torch.adaptive_max_pool1d or input.ndim - axes not in (1, 2):
        return None
    lead, old = input.shape[:-axes], input.shape[-axes:]
    given = (output_size,) * axes if isinstance(output_size, int) else output_size
    new = [n if size is None else int(size) for n, size in zip(old, given, strict=True)]
    changed = tuple(len(lead) + i for i in range(axes) if new[i] != old[i] or new[i] == 1)
    if average and all(new[axis - len(lead)] == 1 for axis in changed) and changed:
        return reduction(Tensor.mean, input, changed, keepdim=True)

    def run(crop: Tensor) -> Tensor:
        own = crop.shape[-axes:]
        size = [new[i] if len(lead) + i in changed else own[i] for i in range(axes)]
        return folded(lambda images: func(images, size), crop, axes + 2)

    work = math.prod(old) / math.prod(new)
    links = [aligned(input.ndim, but=changed)]
    return Step([input], (*lead, *new), links, run, linear=average, work=work)
