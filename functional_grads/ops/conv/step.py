"""A convolution on windows of its input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...rows import Convolved, Dense, Geometry, Outer, Rows
from ..footprints.links import Spread, Strided, aligned
from ..footprints.step import (
    PRODUCTS_PER_ELEMENT,
    Cut,
    Step,
    channels_last,
    each,
    folded,
    per_channel,
)
from ..footprints.windows import Selection, Span, Window, count

_THIN = 4
_WORTH_REARRANGING = 2**17


class Convolution(Step):
    """A convolution or its transpose. Padding is in the links, so the kernel runs with none."""

    fresh = True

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
        self.sliding, self.transposed = links, type(links[0]) is Spread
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
        if weight.dtype == torch.float64 and weight.is_cpu:  # that kernel unfolds its input
            self.unfolds = math.ceil(products / (reads if self.transposed else writes))
        super().__init__(
            [input],
            (*lead, writes, *extents),
            [(*aligned(len(lead)), None, *links)],
            linear=True,
            work=1 + products / PRODUCTS_PER_ELEMENT,
        )

    @cached_property
    def kernel(self) -> Tensor:
        """The weight, in the layout that every window would otherwise convert it to."""
        return channels_last(self.weight.detach())

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        options = self.stride, self.unpadded, self.dilation, self.transposed, self.slack

        def run(images: Tensor) -> Tensor:
            images = channels_last(images)
            return torch.convolution(images, self.kernel, self.bias, *options, self.groups)

        return folded(run, crops[0], self.weight.ndim)

    def trimmed(self, cut: Cut, window: Window) -> Cut:
        """As padding, a margin of the gradient that nobody wants is never computed."""
        if self.transposed or count(cut.window) > 1 or count(window) > 1:
            return cut
        if Selection in map(type, (*cut.needs[0], *window)):
            return cut
        need = list(cut.needs[0])
        for axis in range(len(need) - len(self.stride), len(need)):
            ((start,), size), ((first,), length) = need[axis], window[axis]
            margin = max(min(first - start, start + size - first - length), 0)
            need[axis] = Span((start + margin,), size - 2 * margin)
        return Cut(cut.window, (tuple(need),), cut.cover)

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        axes, margins = len(self.stride), self.unpadded
        if not self.transposed:
            spans = zip(self.sliding, cut.cover[-axes:], cut.needs[0][-axes:], strict=True)
            margins = [
                ((out.size - 1) * s.stride + s.span - own.size) // 2 for s, out, own in spans
            ]
        return [folded(lambda images: self._adjoint(images, margins), grad, axes + 2)]

    def weights(self) -> Sequence[Tensor | None]:
        return self.weight, self.bias

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Rows | Tensor:
        if grad.ndim == self.weight.ndim:  # there is no batch axis
            grad, crop = grad.unsqueeze(1), crop.unsqueeze(1)
        if place:
            return per_channel(grad, 2)
        kernel = tuple(self.weight.shape[2:])
        stride, none, dilation = map(tuple, (self.stride, self.unpadded, self.dilation))
        geometry = Geometry(kernel, stride, none, dilation, self.groups)
        if self.transposed:
            return Convolved(each(crop, len(grad)), grad, geometry)
        rows = Convolved(grad, crop, geometry)
        if self.groups > 1 or not rows.shares:
            return rows
        # One unfolded input serves all rows, and a channels-last gradient is a factor as it lies.
        right = _unfolded(crop[0], grad.shape[3:], geometry)
        left = grad.movedim(2, -1).reshape(len(grad), -1, grad.shape[2])
        if rows.tokens < rows.width or left.element_size() < 4:
            return Outer(left, right)
        # Dense rows are now smaller than the factors. The product is fastest the other way
        # round when the kernel is small, as an image's first is.
        right = right.expand(len(left), -1, -1)
        return Dense(left.mT @ right if rows.width > 2 * rows.height else (right.mT @ left).mT)

    def _adjoint(self, grad: Tensor, margins: list[int]) -> Tensor:
        thin = self.weight.shape[1] <= _THIN and self.groups == 1 and max(self.dilation) == 1
        thin = (
            thin and grad.is_cpu and not (self.transposed or any(margins)) and max(self.stride) > 1
        )
        # The phases' kernels are padded with zeros, which would carry a NaN too far.
        if thin and grad.numel() > _WORTH_REARRANGING and grad.sum().isfinite():
            return _by_phases(grad, self.weight, self.stride)
        options = self.stride, margins, self.dilation, not self.transposed, self.unpadded
        return torch.convolution(channels_last(grad), self.kernel, None, *options, self.groups)


def _unfolded(images: Tensor, extents: Sequence[int], geometry: Geometry) -> Tensor:
    """`(1, samples * positions, channels * taps)`, for a convolution with no padding."""
    images = images.contiguous()  # so that the larger copy below moves whole lines
    (samples, channels), (by_sample, by_channel, *steps) = images.shape[:2], images.stride()
    by_tap = [step * gap for step, gap in zip(steps, geometry.dilation, strict=True)]
    by_position = [step * stride for step, stride in zip(steps, geometry.stride, strict=True)]
    patches = images.as_strided(
        (channels, *geometry.kernel, samples, *extents),
        (by_channel, *by_tap, by_sample, *by_position),
    )
    return patches.reshape(1, -1, samples * math.prod(extents)).mT


def _by_phases(grad: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """A strided transposed convolution as an unstrided one with a channel for each phase.

    An image's three channels fill less than half of a vector register; twelve fill it well.
    """
    axes, kernel = len(stride), weight.shape[2:]
    taps = [-(-size // step) for size, step in zip(kernel, stride, strict=True)]
    margins = [(0, n * step - size) for n, step, size in zip(taps, stride, kernel, strict=True)]
    weight = F.pad(weight, [margin for pair in reversed(margins) for margin in pair])
    names = "xyz"[:axes]
    space, phase = " ".join(names), " ".join(f"p{name}" for name in names)
    woven_axes = " ".join(f"({name} p{name})" for name in names)
    steps = dict(zip(phase.split(), stride, strict=True))
    weight = rearrange(weight, f"o c {woven_axes} -> o (c {phase}) {space}", **steps)
    ones, none = [1] * axes, [0] * axes
    phases = torch.convolution(grad, weight, None, ones, none, ones, True, none, 1)
    woven = rearrange(phases, f"n (c {phase}) {space} -> n c {woven_axes}", **steps)
    for axis, (_, extra) in enumerate(margins, 2):
        woven = woven.narrow(axis, 0, woven.shape[axis] - extra)
    return woven
