"""A convolution on windows of its input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import torch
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
        options = None, self.stride, margins, self.dilation, not self.transposed, self.unpadded

        def adjoint(images: Tensor) -> Tensor:
            return torch.convolution(channels_last(images), self.kernel, *options, self.groups)

        return [folded(adjoint, grad, axes + 2)]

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
        right = Convolved(grad[:1, :, :0], crop.contiguous(), geometry).unfolded().right
        left = grad.movedim(2, -1).reshape(len(grad), -1, grad.shape[2])
        if rows.tokens < rows.width or left.element_size() < 4:
            return Outer(left, right)
        # Dense rows are now smaller than the factors. The product is fastest the other way
        # round when the kernel is small, as an image's first is.
        right = right.expand(len(left), -1, -1)
        return Dense(left.mT @ right if rows.width > 2 * rows.height else (right.mT @ left).mT)
