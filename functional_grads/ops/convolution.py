"""Convolutions in one to three dimensions, transposed ones too: factors and footprints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Convolved, Dense, Geometry, Outer, Rows, widened
from .registry import Context, Func, Operation, spellings
from .steps import (
    PRODUCTS_PER_ELEMENT,
    Cut,
    Spread,
    Step,
    Strided,
    Tensors,
    aligned,
    channels_last,
    each,
    folded,
    per_axis,
    per_channel,
)
from .taps import Site
from .windows import Selection, Span, Window, count

Sizes = int | Sequence[int]


class Conv(NamedTuple):
    func: Func
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    extra: tuple[int, ...]
    """At each axis's far end: the odd part of `padding="same"`, or the `output_padding`."""
    transposed: bool


_AXES = {func: n for n in (1, 2, 3) for func in spellings(f"conv{n}d conv_transpose{n}d")}


def _plain(
    func: Func,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Conv | None:
    geometry = _geometry(
        func, weight, stride, 0 if isinstance(padding, str) else padding, dilation, groups
    )
    extra = (0,) * len(geometry.kernel)
    if padding == "same" and max(geometry.stride) == 1:
        totals = [d * (k - 1) for d, k in zip(geometry.dilation, geometry.kernel, strict=True)]
        geometry = geometry._replace(padding=tuple(total // 2 for total in totals))
        extra = tuple(total % 2 for total in totals)
    elif isinstance(padding, str) and padding != "valid":
        return None
    return Conv(func, input, weight, bias, geometry, extra, False)


def _transposed(
    func: Func,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Conv:
    geometry = _geometry(func, weight, stride, padding, dilation, groups)
    return Conv(func, input, weight, bias, geometry, per_axis(output_padding, _AXES[func]), True)


def _geometry(
    func: Any, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Geometry:
    axes, kernel = _AXES[func], tuple(weight.shape[2:])
    if len(kernel) != axes:
        raise ValueError("torch refuses these arguments")
    return Geometry(
        kernel, per_axis(stride, axes), per_axis(padding, axes), per_axis(dilation, axes), groups
    )


CONV = Operation[Conv](
    {
        _plain: spellings("conv1d conv2d conv3d"),
        _transposed: spellings("conv_transpose1d conv_transpose2d conv_transpose3d"),
    }
)


@CONV.factors
def _factors(context: Context, call: Conv) -> Any:
    func, input, weight, bias, geometry, extra, transposed = call
    kernel, stride, padding, dilation, groups = geometry
    site, axes = Site.of(context, weight, bias, twice=groups == 1), len(kernel) + 1
    if site is None or not site.takes(input) or input.dim() - axes not in (0, 1):
        return NotImplemented
    if not input.numel():
        return NotImplemented
    if transposed and any(more >= step for more, step in zip(extra, stride, strict=True)):
        return NotImplemented  # no convolution maps such an output back to the input's size
    if not transposed and any(extra):
        input = F.pad(input, [side for more in reversed(extra) for side in (0, more)])
    shared: dict[str, Tensor] = {}

    def batches(tensor: Tensor) -> Tensor:  # (rows, batch, channels, *space)
        return tensor if tensor.dim() == axes + 2 else tensor.unsqueeze(1)

    def of_weight(g: Tensor, x: Tensor) -> Rows:
        if not transposed:
            return Convolved(batches(g), batches(x), geometry, shared)
        # A transposed convolution is the adjoint of one, so input and gradient swap places.
        return Convolved(batches(x).expand(len(g), *batches(x).shape[1:]), batches(g), geometry)

    def of_bias(g: Tensor, *_: Tensor) -> Rows:
        return Dense(widened(batches(g)).sum([1, *range(3, axes + 2)]).unsqueeze(-1))

    with site:
        x = site.enter(input)
        joined = batches(x).flatten(0, 1)
        if not transposed:
            out = func(joined, *site.values, stride, padding, dilation, groups)
        else:
            out = func(joined, *site.values, stride, padding, extra, groups, dilation)
        out = out.unflatten(0, x.shape[:-axes])
        saved = [] if site.weights[0].leaf is None else [x.to(out.dtype)]
        return site.leave(out, (of_weight, of_bias), *saved, kind=(geometry, transposed))


@CONV.footprint
def _footprint(call: Conv) -> Step:
    _, input, weight, bias, (kernel, stride, padding, dilation, groups), extra, transposed = call
    links: list[Strided] = []
    extents = []
    axes = range(input.ndim - len(kernel), input.ndim)
    for axis, size, step, pad, gap, more in zip(
        axes, kernel, stride, padding, dilation, extra, strict=True
    ):
        span = (size - 1) * gap + 1
        if transposed:
            links.append(Spread(axis, step, max(span, step), pad))
            extents.append((input.shape[axis] - 1) * step - 2 * pad + span + more)
        else:
            links.append(Strided(axis, step, span, pad))
            extents.append((input.shape[axis] + 2 * pad + more - span) // step + 1)
    return Convolution(input, weight, bias, links, extents, dilation, groups)


# A convolution on windows of its input.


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

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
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

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        axes, margins = len(self.stride), self.unpadded
        if not self.transposed:
            spans = zip(self.sliding, cut.cover[-axes:], cut.needs[0][-axes:], strict=True)
            margins = [
                ((out.size - 1) * s.stride + s.span - own.size) // 2 for s, out, own in spans
            ]
        options = None, self.stride, margins, self.dilation, not self.transposed, self.unpadded

        def adjoint(images: Tensor) -> Tensor:
            # The phases' kernel is padded with zeros, which would carry a NaN too far.
            if not any(margins) and self._is_thin(images) and images.sum().isfinite():
                return self._by_phases(images)
            return torch.convolution(channels_last(images), self.kernel, *options, self.groups)

        return [folded(adjoint, grad, axes + 2)]

    def _is_thin(self, grad: Tensor) -> bool:
        """Whether this strides over an image's few channels, which fill a vector register badly."""
        plain = not self.transposed and self.groups == max(self.dilation) == 1
        square = len(self.stride) == 2 and self.stride[0] == self.stride[1] > 1
        large = grad.is_cpu and grad.numel() > 2**17
        return plain and square and large and self.weight.shape[1] <= 4

    def _by_phases(self, grad: Tensor) -> Tensor:
        """The adjoint with no stride, and with a channel for each place within a stride."""
        step, (height, width) = self.stride[0], self.weight.shape[2:]
        below, beside = -height % step, -width % step
        kernel = F.pixel_unshuffle(F.pad(self.kernel, (0, beside, 0, below)), step)
        image = F.pixel_shuffle(F.conv_transpose2d(channels_last(grad), kernel), step)
        return image[..., : image.shape[2] - below, : image.shape[3] - beside]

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
