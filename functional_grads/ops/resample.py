"""Padding, resizing, flips and rolls: along each axis, every output is a few weighted taps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from .footprints.links import Link, Strided, Table, aligned
from .footprints.step import Cut, Step, axes_of, each
from .footprints.windows import count, indices
from .registry import footprint
from .reshapes import Shift

T = TypeVar("T")

_COMB = 8
"""Further apart than any resize's taps, so that one output reads at most one tooth of a comb."""


def _remembered(build: Callable[..., T]) -> Callable[..., T]:
    """A table follows from its arguments alone, so a cached one cannot go stale."""

    @lru_cache(maxsize=128, typed=True)
    def cached(*args: Any) -> T:
        with torch_private.outside_transforms(), torch.inference_mode(False):
            return build(*args)

    return cached


class _Resample(Step):
    def __init__(self, input: Tensor, tables: Sequence[Table]) -> None:
        shape, links = list(input.shape), list(aligned(input.ndim))
        for table in tables:
            shape[table.axis], links[table.axis] = len(table.taps), table
        work = sum(len(table.taps[0]) for table in tables)
        super().__init__([input], shape, [tuple(links)], linear=True, work=work)
        self.tables = tables

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        data = each(crops[0], max(len(crops[0]), count(cut.window)))
        for table in self.tables:
            axis, device = table.axis, data.device
            starts, size = cut.window[axis]
            shape = [len(starts)] + [size if a == axis else 1 for a in range(len(self.shape))]
            taps = indices([table.taps[start : start + size] for start in starts], device)
            taps = taps - indices(cut.needs[0][axis].starts, device)[:, None, None]
            target = [*data.shape[: axis + 1], size, *data.shape[axis + 2 :]]
            terms = [
                data.gather(axis + 1, tap.view(shape).expand(target)) for tap in taps.unbind(2)
            ]
            if table.weights is not None:
                rows = [table.weights[start : start + size] for start in starts]
                weights = torch.tensor(rows, dtype=data.dtype, device="cpu")
                columns = weights.to(device, non_blocking=True).unbind(2)
                terms = [term * w.view(shape) for term, w in zip(terms, columns, strict=True)]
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
        if value or input.ndim - len(margins) not in (1, 2):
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


@_remembered
def _padded(axis: int, extent: int, before: int, after: int, mode: str) -> Table:
    positions = torch.arange(extent, dtype=torch.float64, device="cpu")[None]
    taps = F.pad(positions, (before, after), mode)[0].long().tolist()
    return Table(axis, extent, tuple(zip(taps)), pad=before, wraps=mode == "circular")


@_remembered
def _rolled(axis: int, extent: int, shift: int) -> Table:
    taps = [(position - shift) % extent for position in range(extent)]
    return Table(axis, extent, tuple(zip(taps)), wraps=shift % extent != 0)


@_remembered
def _flipped(axis: int, extent: int) -> Table:
    return Table(axis, extent, tuple(zip(reversed(range(extent)))), scale=Fraction(-1))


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
) -> Step | None:
    axes = input.ndim - 2
    if antialias or mode == "area" or (size is None) == (scale_factor is None):
        return None
    if input.dtype not in (torch.float32, torch.float64):
        return None
    given = scale_factor if size is None else size
    given = tuple(given) if isinstance(given, (tuple, list)) else (given,) * axes
    amounts = [float(amount) if size is None else int(amount) for amount in given]
    options = mode, align_corners, recompute_scale_factor
    tables = [
        _resized(axis, axes, extent, amount, options, input.dtype)
        for axis, (extent, amount) in enumerate(zip(input.shape[2:], amounts, strict=True), 2)
    ]
    return None if None in tables else _Resample(input, tables)  # type: ignore[arg-type]


@_remembered
def _resized(
    axis: int, axes: int, extent: int, amount: float, options: tuple[Any, ...], dtype: torch.dtype
) -> Table | None:
    """Measure the taps on torch's own kernel, whose rounding no formula of ours would follow."""

    def resize(errors: Tensor) -> Tensor:
        shape = [extent if other == axis else 1 for other in range(2, axes + 2)]
        amounts = [amount if other == axis else type(amount)(1) for other in range(2, axes + 2)]
        target = (amounts, None) if isinstance(amount, int) else (None, amounts)
        resized = F.interpolate(errors.reshape(-1, 1, *shape), *target, *options)  # type: ignore[arg-type]
        return resized.flatten(1)

    positions = torch.arange(extent, device="cpu")
    teeth = torch.arange(_COMB, device="cpu")
    with torch.enable_grad():
        ramp = positions.to(dtype).requires_grad_()
        centres = resize(ramp)[0]
        labels = torch.arange(len(centres), dtype=dtype, device="cpu") % 7 + 1
        (pulled,) = torch.autograd.grad(centres, ramp, labels)
    weights = resize((positions % _COMB == teeth[:, None]).to(dtype)).t()  # (outputs, teeth)
    first = centres.detach().round().long()[:, None] - _COMB // 2
    taps = first + (teeth - first) % _COMB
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
    table = Table(axis, extent, tuple(map(tuple, taps.tolist())), scale=scale)
    if bool((weights == 1).all()):
        return table
    return dataclasses.replace(table, weights=tuple(map(tuple, weights.tolist())))
