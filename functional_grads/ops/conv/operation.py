"""A convolution's arguments, its factors and its footprint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...rows import Convolved, Dense, Geometry, Rows, widened
from ..footprints.links import Spread, Strided
from ..footprints.step import Step, per_axis
from ..registry import Context, Operation, spellings
from ..taps.tape import Site
from .step import Convolution

Sizes = int | Sequence[int]


class Conv(NamedTuple):
    func: Callable[..., Any]
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    extra: tuple[int, ...]
    """At each axis's far end: the odd part of `padding="same"`, or the `output_padding`."""
    transposed: bool


_AXES = {func: n for n in (1, 2, 3) for func in spellings(f"conv{n}d conv_transpose{n}d")}


def _plain(
    func: Callable[..., Any],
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
    func: Callable[..., Any],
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
