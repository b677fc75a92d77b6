"""Padding, resizing, flips, rolls and indexing: along an axis, outputs are a few weighted taps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from .pointwise import is_plain
from .registry import footprint
from .reshapes import Shift, is_basic, sliced
from .steps import Cut, Link, Step, Strided, Table, Tensors, aligned, axes_of
from .windows import along, places, take

_NUMPY_PADDING = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_WIDTH = 2
"""The other axes' length while one is measured. Some kernels mistake an axis of length one."""
_LONGEST_STEP = 8
"""An index that moves by no more than this from one output to the next has a stride."""


class _Resample(Step):
    def __init__(self, input: Tensor, tables: Sequence[Table]) -> None:
        shape, links = list(input.shape), list(aligned(input.ndim))
        for table in tables:
            shape[table.axis], links[table.axis] = len(table.taps), table
        work = sum(table.taps.shape[1] for table in tables)
        super().__init__([input], shape, [tuple(links)], linear=True, work=work)
        self.tables = tables

    def forward(self, crops: Tensors, cut: Cut) -> Tensor:
        (data,) = crops
        for table in self.tables:
            axis, outputs = table.axis, cut.cover[table.axis].positions()
            taps = np.moveaxis(table.taps[outputs], 2, 0)
            terms = [take(data, axis, places(own, cut.needs[0][axis])) for own in taps]
            if table.weights is not None:
                weights = [
                    along(own, axis, data) for own in np.moveaxis(table.weights[outputs], 2, 0)
                ]
                terms = [term * own for term, own in zip(terms, weights, strict=True)]
            data = sum(terms[1:], terms[0])
        return data


@footprint("pad constant_pad_nd")
def pad(
    func: Any, input: Tensor, pad: Sequence[int], mode: Any = "constant", value: Any = None
) -> Step | None:
    if func is torch.constant_pad_nd:
        mode, value = "constant", value if mode == "constant" else mode
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        return None
    margins = {
        input.ndim - 1 - i: (int(pad[2 * i]), int(pad[2 * i + 1])) for i in range(len(pad) // 2)
    }
    if mode != "constant":
        if value or mode not in _NUMPY_PADDING or input.ndim - len(margins) not in (1, 2):
            return None
        tables = [_padded(a, input.shape[a], *margins[a], mode) for a in margins if any(margins[a])]
        return _Resample(input, tables)
    shape, links = list(input.shape), list(aligned(input.ndim))
    for axis, (before, after) in margins.items():
        if min(before, after) < -shape[axis]:
            return None
        shape[axis] += before + after
        links[axis] = Strided(axis, pad=before) if before or after else Link(axis)
    return Shift([input], shape, [tuple(links)], linear=True, fill=value or 0.0)


def _padded(axis: int, extent: int, before: int, after: int, mode: str) -> Table:
    most = {"reflect": extent - 1, "replicate": math.inf, "circular": extent}[mode]
    if max(before, after) > most or (mode == "circular" and min(before, after) < 0):
        raise ValueError("torch refuses these margins, or crops before it wraps")
    margins = max(before, 0), max(after, 0)
    taps = np.pad(np.arange(extent, dtype=np.int32), margins, _NUMPY_PADDING[mode])  # type: ignore[call-overload]
    taps = taps[max(-before, 0) : max(len(taps) + min(after, 0), 0), None]
    return Table(axis, extent, taps, pad=before, wraps=mode == "circular")


def _rolled(axis: int, extent: int, shift: int) -> Table:
    return Table(
        axis, extent, np.roll(np.arange(extent), shift)[:, None], wraps=shift % extent != 0
    )


def _flipped(axis: int, extent: int) -> Table:
    return Table(axis, extent, np.arange(extent)[::-1, None], scale=Fraction(-1))


@footprint("roll")
def roll(func: Any, input: Tensor, shifts: Any, dims: Any) -> Step | None:
    axes = axes_of(dims, input.ndim)
    pairs = zip(axes, (shifts,) if isinstance(shifts, int) else shifts, strict=True)
    tables = [_rolled(axis, input.shape[axis], int(shift)) for axis, shift in pairs]
    return _Resample(input, tables) if len(set(axes)) == len(axes) else None


@footprint("flip")
def flip(func: Any, input: Tensor, *args: Any, dims: Any = None) -> Step | None:
    axes = axes_of(dims if not args else args[0] if len(args) == 1 else args, input.ndim)
    tables = [_flipped(axis, input.shape[axis]) for axis in axes]
    return _Resample(input, tables) if len(set(axes)) == len(axes) else None


@footprint("__getitem__")
def index(func: Any, input: Tensor, key: Any) -> Step | Tensor | None:
    """Constant index arrays on neighbouring axes are one index into those axes, flattened."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not (picking := [n for n, part in enumerate(parts) if not is_basic(part)]):
        return sliced(input, key)
    first, last = picking[0], picking[-1] + 1
    given = [_constant(part) for part in parts[first:last] if not is_basic(part)]
    if len(given) < last - first or (is_plain(input) and given):
        return None
    arrays = [own for part in given for own in (part.nonzero() if part.dtype == bool else [part])]
    before, after = parts[:first], parts[last:]
    if any(part not in (slice(None), ...) for part in (*before, *after)):
        input = input[(*before, *[slice(None)] * len(arrays), *after)]
        before, after = ([p for p in own if type(p) is not int] for own in (before, after))
    axis = input.ndim - len(after) - len(arrays) if ... in before else len(before)
    extents = input.shape[axis : axis + len(arrays)]
    shapes = [n for part in given for n in (part.shape if part.dtype == bool else [None])]
    if any(n not in (None, extent) for n, extent in zip(shapes, extents, strict=True)):
        return None
    arrays = [np.where(own < 0, own + n, own) for own, n in zip(arrays, extents, strict=True)]
    flat = np.ravel_multi_index(arrays, extents)  # it refuses what is out of range
    if len(parts) == axis + 1 and parts[:axis] == [slice(None)] * axis and given[0].ndim == 1:
        return _picked(input, axis, flat)
    chosen = torch.tensor(flat.ravel(), device="cpu")
    lines = input.flatten(axis, axis + len(arrays) - 1)[(slice(None),) * axis + (chosen,)]
    return lines.unflatten(axis, flat.shape)


@footprint("index_select")
def index_select(func: Any, input: Tensor, dim: int, index: Tensor) -> Step:
    return _picked(input, axes_of(dim, input.ndim)[0], _constant(index.view(-1)))


@footprint("repeat_interleave")
def repeat_interleave(
    func: Any, input: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Step | Tensor:
    if dim is None:
        return input.flatten().repeat_interleave(repeats, 0)
    (axis,) = axes_of(dim, input.ndim)
    taps = np.arange(input.shape[axis]).repeat(
        repeats if type(repeats) is int else _constant(repeats)
    )
    return _picked(
        input, axis, taps, Fraction(1, max(repeats, 1)) if type(repeats) is int else None
    )


def _constant(index: Any) -> np.ndarray:
    """The values of an index array or a mask that does not depend on the traced input."""
    if isinstance(index, Tensor):
        if not is_plain(index):
            raise TypeError("the index has no values yet")
        index = index.cpu().numpy(force=True) if index.ndim else None
    array = np.asarray(index)
    if not array.ndim or not array.size or array.dtype.kind not in "bi":
        raise TypeError("not an array of integers or a mask")
    return array


def _picked(input: Tensor, axis: int, taps: np.ndarray, scale: Fraction | None = None) -> Step:
    """The step whose output `i` along an axis is the operand's `taps[i]`."""
    if taps.ndim != 1 or taps.min() < 0 or taps.max() >= input.shape[axis]:
        raise IndexError("out of range")
    slope = Fraction(int(taps[-1] - taps[0]), len(taps) - 1) if len(taps) > 1 else Fraction(1)
    scale = scale or slope.limit_denominator(_LONGEST_STEP)
    jumps = not scale or bool((abs(np.diff(taps)) > _LONGEST_STEP).any())
    table = Table(axis, input.shape[axis], taps[:, None].copy(), scale=scale, wraps=jumps)
    return _Resample(input, [table])


@footprint("interpolate")
def interpolate(
    func: Any,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Step | Tensor | None:
    axes = input.ndim - 2
    if (size is None) == (scale_factor is None):
        return None
    options = mode, align_corners, recompute_scale_factor, antialias
    if input.dtype in (torch.float16, torch.bfloat16):  # torch's kernels add in float32 too
        return func(input.float(), size, scale_factor, *options).to(input.dtype)
    if input.dtype not in (torch.float32, torch.float64):
        return None
    given = scale_factor if size is None else size
    given = tuple(given) if isinstance(given, (tuple, list)) else (given,) * axes
    amounts = [float(amount) if size is None else int(amount) for amount in given]
    tables = [
        _resized(axis, axes, extent, amount, options, input.dtype)
        for axis, (extent, amount) in enumerate(zip(input.shape[2:], amounts, strict=True), 2)
    ]
    return None if None in tables else _Resample(input, tables)  # type: ignore[arg-type]


@lru_cache(maxsize=128, typed=True)  # a table follows from these arguments alone
@torch.inference_mode(False)
def _resized(
    axis: int, axes: int, extent: int, amount: float, options: tuple[Any, ...], dtype: torch.dtype
) -> Table | None:
    """Measure the taps on torch's own kernel, whose rounding no formula of ours would follow."""
    with torch_private.outside_transforms():
        return _measured(axis, axes, extent, amount, options, dtype)


def _measured(
    axis: int, axes: int, extent: int, amount: float, options: tuple[Any, ...], dtype: torch.dtype
) -> Table | None:
    """A ramp shows where each output reads, and combs with wide gaps show with what weights."""

    def resize(lines: Tensor) -> Tensor:
        others = range(2, axes + 2)
        shape = [extent if other == axis else 1 for other in others]
        wide = [extent if other == axis else _WIDTH for other in others]
        lines = lines.reshape(-1, 1, *shape).expand(-1, 1, *wide).contiguous()
        same = _WIDTH if isinstance(amount, int) else 1.0
        amounts = [amount if other == axis else same for other in others]
        target = (amounts, None) if isinstance(amount, int) else (None, amounts)
        resized = F.interpolate(lines, *target, *options)  # type: ignore[arg-type]
        return resized.movedim(axis, 1).reshape(len(lines), resized.shape[axis], -1)[..., 0]

    positions = torch.arange(extent, device="cpu")
    with torch.enable_grad():
        ramp = positions.to(dtype).requires_grad_()
        centres = resize(ramp)[0]
        labels = torch.arange(len(centres), dtype=dtype, device="cpu") % 7 + 1
        (pulled,) = torch.autograd.grad(centres, ramp, labels)
    averages = options[3] or options[0] == "area"  # then more taps, the more an axis shrinks
    gap = 8 * math.ceil(extent / len(centres) if averages else 1)
    if gap * extent > 2**24:
        return None
    teeth = torch.arange(gap, device="cpu")
    weights = resize((positions % gap == teeth[:, None]).to(dtype)).t()  # (outputs, teeth)
    first = centres.detach().round().long()[:, None] - gap // 2
    taps = first + (teeth - first) % gap
    order = weights.abs().argsort(1, descending=True)[:, : int((weights != 0).sum(1).max())]
    taps, weights = taps.gather(1, order), weights.gather(1, order)
    taps = torch.where(weights != 0, taps, taps[:, :1])
    # Some nearest-neighbour kernels round differently on the way back.
    adjoint = torch.zeros_like(pulled).index_add_(
        0, taps.flatten(), (weights * labels[:, None]).flatten()
    )
    if not torch.allclose(adjoint, pulled, rtol=1e-3, atol=1e-3):
        return None
    scale = Fraction(extent, len(taps))
    if isinstance(amount, float) and not options[1] and not options[2]:
        scale = 1 / Fraction(amount).limit_denominator(1000)
    plain = bool((weights == 1).all())
    return Table(axis, extent, taps.numpy(), None if plain else weights.numpy(), scale)
