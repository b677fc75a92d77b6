"""Pooling, in one, two and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .reductions import reduction
from .registry import Context, Func, footprint, rule
from .steps import (
    Cut,
    Link,
    Links,
    Spread,
    Step,
    Strided,
    Tensors,
    aligned,
    channels_last,
    each,
    folded,
    one_step,
    per_axis,
)
from .windows import along, indices, sizes

# Before 2.14 the CUDA kernel for channels-last inputs forgets the padding (pytorch#188344).
# Batching can change a layout, so the fault would come and go with the route.
_FORGETS_PADDING = torch.__version__ < "2.14"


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


class _MaxPool(Step):
    options: tuple[Any, ...]
    fresh = True

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        """Boxes that share a crop share its maxima, and autograd would take longer than this."""
        if len(self.options[1]) != 2 or grad.ndim != 5:
            return super().backward(grad, crops, cut, wanted)
        images = crops[0].flatten(0, 1)
        if images.is_cpu:  # a crop's strides do not show its layout, and the kernel would guess
            images = images.clone(memory_format=torch.channels_last)
        chosen = torch.ops.aten.max_pool2d_with_indices.default(images, *self.options)[1]
        chosen = chosen.unflatten(0, crops[0].shape[:2])
        grad, chosen = torch.broadcast_tensors(*(t.flatten(3).mT for t in (grad, chosen)))
        *lead, channels, height, width = len(grad), *crops[0].shape[1:]
        back = grad.new_zeros(*lead, height * width, channels).scatter_add_(2, chosen, grad)
        return [back.mT.unflatten(3, (height, width))]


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
    step = _MaxPool([input], shape, _with_channels(links), run, fill=-math.inf, work=work)
    step.options = per_axis(kernel_size, axes), steps, [0] * axes, per_axis(dilation, axes), False
    return step


@footprint("", *(getattr(F, f"max_pool{axes}d_with_indices") for axes in (1, 2, 3)))
def max_pool_with_indices(
    func: Any, input: Tensor, kernel_size: Any, return_indices: bool = True, **options: Any
) -> tuple[Tensor, Tensor]:
    pool = getattr(F, func.__name__.removesuffix("_with_indices"))
    return pool(input, kernel_size, **options), _maxima(input, func, kernel_size, **options)


@one_step
def _maxima(input: Tensor, func: Any, *args: Any, **options: Any) -> Tensor:
    """The indices that a max pooling gives: an operation with one result."""
    return func(input, *args, **options)[1]


class _Maxima(Step):
    """The kernel numbers the positions of a crop, and the result those of the whole image."""

    pooled: list[Strided]
    extents: torch.Size

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        local, axes = super().forward(crops, cut), [link.axis for link in self.pooled]
        found, stride = torch.zeros_like(local), 1
        for axis, extent in zip(reversed(axes), reversed(self.extents), strict=True):
            starts, size = cut.needs[0][axis].starts, cut.needs[0][axis].size
            found = found + (local % size + along(np.array(starts)[:, None], axis, local)) * stride
            local, stride = local // size, stride * extent
        return found


@footprint("", _maxima)
def _maxima_step(
    _: Any,
    input: Tensor,
    func: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Step | None:
    axes = int(func.__name__.removeprefix("max_pool")[0])
    shape, links = _pooled(input, axes, kernel_size, stride, padding, dilation, ceil_mode)
    steps = [link.stride for link in links]

    def run(crop: Tensor) -> Tensor:
        return folded(lambda x: func(x, kernel_size, steps, 0, dilation)[1], crop, axes + 2)

    step = _Maxima([input], shape, _with_channels(links), run, dtype=torch.long, fill=-math.inf)
    step.pooled, step.extents = links, input.shape[-axes:]
    return step if input.dtype.is_floating_point else None


class _Unpool(Step):
    """Each value goes to its maximum, which lies in the window that was pooled."""

    linear_in = (0,)
    axes: int

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        places, size = self._places(crops[1], cut), math.prod(sizes(cut.cover)[-self.axes :])
        boxes = max(len(crops[0]), len(places))
        values, places = each(crops[0], boxes).flatten(-self.axes), each(places, boxes)
        out = values.new_zeros(*values.shape[:-1], size + 1).scatter(-1, places, values)
        return out[..., :size].unflatten(-1, sizes(cut.cover)[-self.axes :])

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        places = self._places(crops[1], cut)
        boxes = max(len(grad), len(places))
        grad = each(F.pad(grad.flatten(-self.axes), (0, 1)), boxes)
        return [grad.gather(-1, each(places, boxes)).unflatten(-1, crops[1].shape[-self.axes :])]

    def _places(self, chosen: Tensor, cut: Cut) -> Tensor:
        """The indices as places in the flattened cover. Padding gets the place after its last."""
        found, rest, stride = torch.zeros_like(chosen), chosen, 1
        for axis in reversed(range(len(self.shape) - self.axes, len(self.shape))):
            (starts, size), extent = cut.cover[axis], self.shape[axis]
            found = (
                found + (rest % extent - along(np.array(starts)[:, None], axis, chosen)) * stride
            )
            rest, stride = rest // extent, stride * size
        return torch.where(chosen < 0, stride, found).flatten(-self.axes)


@footprint("", F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)
def max_unpool(
    func: Any,
    input: Tensor,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Step | None:
    """Only indices that a traced pooling gave are known to stay near their own position."""
    axes, source = int(func.__name__[-2]), getattr(getattr(indices, "node", None), "step", None)
    if not isinstance(source, _Maxima) or indices.shape != input.shape:
        return None
    options = [per_axis(own, axes) for own in (kernel_size, stride or kernel_size, padding)]
    usual = [
        (n - 1) * step + size - 2 * pad
        for n, size, step, pad in zip(input.shape[-axes:], *options, strict=True)
    ]
    if tuple(usual if output_size is None else output_size)[-axes:] != source.extents:
        return None
    spread = [Spread(s.axis, s.stride, max(s.span, s.stride), s.pad) for s in source.pooled]
    shape = *input.shape[:-axes], *source.extents
    step = _Unpool([input, indices], shape, 2 * _with_channels(spread), fill=-1)
    step.axes = axes
    return step


class _AveragePool(Step):
    """Near the edges the divisor counts only the positions in `counted`."""

    counted: dict[Strided, tuple[int, int]]

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        mean = super().forward(crops, cut)
        for link, (first, last) in self.counted.items():
            starts, size = cut.cover[link.axis]
            low, high = link.need(min(starts), max(starts) + size)
            if low < first or high > last:
                begins = indices(starts, mean.device)[:, None] + torch.arange(
                    size, device=mean.device
                )
                begins = begins * link.stride - link.pad
                inside = (begins + link.span).clamp(max=last) - begins.clamp(min=first)
                shape = [1] * len(cut.cover)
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


@rule(F.avg_pool2d)
def contiguous_average(context: Context, func: Func, input: Tensor, *args: Any, **kw: Any) -> Any:
    if not (_FORGETS_PADDING and input.is_cuda):
        return NotImplemented
    return func(input.contiguous(), *args, **kw)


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


@rule(F.adaptive_avg_pool2d)
def global_pool(context: Context, func: Func, input: Tensor, output_size: Any) -> Any:
    """On a channels-last input, the kernel ends by changing its result's strides in place."""
    if not context.vmap_safe or output_size not in (1, (1, 1), [1, 1]) or input.dim() != 4:
        return NotImplemented
    return input.mean((-2, -1), keepdim=True)
