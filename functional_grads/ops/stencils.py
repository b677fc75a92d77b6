"""Stencils and sliding windows: differences, assignment to slices, `unfold`, `fold`, `stft`."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import footprint
from .reshapes import is_basic, spelled_out
from .steps import Spread, Step, Strided, aligned, axes_of, folded, one_step, per_axis, stand_in


@footprint("diff")
def diff(func: Any, input: Tensor, n: int = 1, dim: int = -1) -> Tensor | None:
    if not input.is_floating_point() or not 0 < n < input.shape[dim]:
        return None
    for _ in range(n):
        length = input.shape[dim] - 1
        input = input.narrow(dim, 1, length) - input.narrow(dim, 0, length)
    return input


@footprint("__setitem__")
def assign(func: Any, target: Tensor, key: Any, value: Any) -> Tensor | None:
    """`target[box] = value` clears the box, and adds the value with zeros around it."""
    box = _box(target, key)
    if box is None or not getattr(target, "is_traced", False) or not target.is_floating_point():
        return None
    inside = torch.ones([1] * target.ndim, dtype=torch.bool, device=target.device)
    margins = [(own.start, n - own.stop) for own, n in zip(box, target.shape, strict=True)]
    padding = [margin for pair in reversed(margins) for margin in pair]
    lengths = [len(own) if any(pair) else 1 for own, pair in zip(box, margins, strict=True)]
    mask = F.pad(inside.expand(lengths), padding)
    if isinstance(value, (int, float)):
        return target.masked_fill_(mask, value)
    shape = stand_in(target)[key].shape
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, target.dtype):
        return None
    around = F.pad(value.reshape([len(own) for own in box]), padding)
    return target.masked_fill_(mask, 0).add_(around)


def _box(target: Tensor, key: Any) -> list[range] | None:
    """The range on each axis, if the index is of integers and plain slices that leave a margin."""
    if not all(map(is_basic, key if isinstance(key, tuple) else [key])):
        return None
    picked, parts = stand_in(target)[key].numel(), spelled_out(key, target.ndim)
    slices = [slice(part, part + 1 or None) if isinstance(part, int) else part for part in parts]
    box = [range(extent)[part] for extent, part in zip(target.shape, slices, strict=True)]
    return box if 0 < picked < target.numel() and all(own.step == 1 for own in box) else None


@footprint("", Tensor.unfold)
def slide(func: Any, input: Tensor, dimension: int, size: int, step: int) -> Step:
    (axis,), links = axes_of(dimension, input.ndim), list(aligned(input.ndim))
    shape, links[axis] = stand_in(input).unfold(axis, size, step).shape, Strided(axis, step, size)

    def run(crop: Tensor) -> Tensor:
        return crop.unfold(axis + 1, size, step)

    return Step([input], shape, [tuple(links)], run, linear=True, view=True)


@footprint("", F.unfold)
def unfold(
    func: Any, input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor | None:
    kernel, gaps, pads, steps = (per_axis(n, 2) for n in (kernel_size, dilation, padding, stride))
    if input.ndim not in (3, 4) or min(pads) < 0:
        return None
    blocks = F.pad(input, (pads[1], pads[1], pads[0], pads[0]))
    for axis, size, gap, step in zip(
        (input.ndim - 2, input.ndim - 1), kernel, gaps, steps, strict=True
    ):
        blocks = blocks.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    # (..., C, h, w, kh, kw) -> (..., C kh kw, h w)
    return blocks.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2).contiguous()


@footprint("", F.fold)
def fold(
    func: Any,
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    options = [per_axis(n, 2) for n in (output_size, kernel_size, dilation, padding, stride)]
    grid = [
        (extent + 2 * pad - (size - 1) * gap - 1) // step + 1
        for extent, size, gap, pad, step in zip(*options, strict=True)
    ]
    return _fold_grid(input.unflatten(-1, grid), *options)


@one_step
def _fold_grid(blocks: Tensor, *options: Any) -> Tensor:
    """`F.fold` of blocks that are laid out as an image."""
    return F.fold(blocks.flatten(-2), *options)


@footprint("", _fold_grid)
def _fold_step(
    func: Any, blocks: Tensor, extents: Any, kernel: Any, gaps: Any, pads: Any, steps: Any
) -> Step | None:
    *lead, channels, _, _ = blocks.shape
    if len(lead) > 1 or channels % math.prod(kernel) or min(pads) < 0:
        return None
    spread = [
        Spread(len(lead) + 1 + n, steps[n], max((kernel[n] - 1) * gaps[n] + 1, steps[n]), pads[n])
        for n in range(2)
    ]

    def run(crop: Tensor) -> Tensor:
        sizes = [(n - 1) * s.stride + s.span for n, s in zip(crop.shape[-2:], spread, strict=True)]
        return folded(lambda own: func(own, sizes, kernel, gaps, 0, steps), crop, 4)

    shape = *lead, channels // math.prod(kernel), *extents
    links = [(*aligned(len(lead)), None, *spread)]
    return Step([blocks], shape, links, run, linear=True, work=math.prod(kernel))


@footprint("", torch.stft, Tensor.stft)
def stft(func: Any, input: Tensor, n_fft: int, *args: Any, **options: Any) -> Step | Tensor | None:
    names = "hop_length win_length window center pad_mode normalized onesided return_complex"
    options |= dict(zip(names.split(), args, strict=False))
    if input.ndim > 2 or options.get("align_to_window") is not None:
        return None
    if options.get("center", True):
        padded = F.pad(input[None], [n_fft // 2] * 2, options.get("pad_mode", "reflect"))[0]
        return torch.stft(padded, n_fft, **{**options, "center": False})
    hop, lead = options.get("hop_length") or n_fft // 4, input.shape[:-1]
    with torch.no_grad():
        frame = torch.stft(
            torch.zeros(n_fft, dtype=input.dtype, device=input.device), n_fft, **options
        )
    shape = *lead, len(frame), max((input.shape[-1] - n_fft) // hop + 1, 0), *frame.shape[2:]
    links = [(*aligned(len(lead)), Strided(len(lead) + 1, hop, n_fft))]

    def run(crop: Tensor) -> Tensor:
        return folded(lambda signals: torch.stft(signals, n_fft, **options), crop, 2)

    step = Step([input], shape, links, run, dtype=frame.dtype, work=math.log2(2 * n_fft))
    step.linear_in = (0,)
    return step


@footprint("", torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft)
def fourier(func: Any, input: Tensor, n: Any = None, dim: int = -1, norm: Any = None) -> Step:
    (axis,), shape = axes_of(dim, input.ndim), list(input.shape)
    line = func(torch.zeros(shape[axis], dtype=input.dtype, device=input.device), n, 0, norm)
    shape[axis], links = len(line), [aligned(input.ndim, but=(axis,))]
    step = Step([input], shape, links, lambda crop: func(crop, n, axis + 1, norm), dtype=line.dtype)
    step.linear_in, step.work = (0,), math.log2(2 * len(line))
    return step
