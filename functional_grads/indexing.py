"""Spelling and checking indices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Interval = tuple[int, int]


class _At:
    def __getitem__(self, index: T) -> T:
        return index

    def __repr__(self) -> str:
        return "fg.at"


at = _At()
"""Spells an index, as `numpy.s_` does: `x[fg.at[:, 3]]` is `x[:, 3]`, of the same shape.

Examples:
    >>> import functional_grads as fg
    >>> fg.at[0, 2:5]
    (0, slice(2, 5, None))
"""


def positions(index: Any, shape: torch.Size, name: str) -> Tensor:
    """The flat positions that `index` picks from a tensor of `shape`, in the picked shape.

    The result is on the CPU, and costs memory for the picked elements only.
    """
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(part.cpu() if isinstance(part, Tensor) else part for part in parts)
    try:
        flat = torch.zeros((), dtype=torch.long, device="cpu").expand(shape)[parts]
        stride = 1
        for axis in reversed(range(len(shape))):
            along = torch.arange(shape[axis], device="cpu") * stride
            flat = flat + along.view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)[parts]
            stride *= shape[axis]
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        kind = IndexError if isinstance(error, IndexError) else ValueError
        message = f"`{name}` cannot index a tensor of shape {tuple(shape)}: {error}."
        raise kind(f"{message} Spell it as you would in brackets, with fg.at[...].") from None
    return flat


class Patch(NamedTuple):
    """An index, as the `bounds` of the box around what it picks, and an index into that box."""

    bounds: list[Interval]
    local: tuple[Any, ...]

    def picked(self, box: Tensor, alone: bool = False) -> Tensor:
        """`box[local]`, as a copy unless it is all of a box that is `alone` in its memory."""
        found = box[self.local]
        return found if alone and found.numel() == box.numel() else found.clone()


def is_several(patch: Any) -> bool:
    """A list of tuples, slices or masks is several patches; a list of integers is one index."""
    return isinstance(patch, list) and any(
        item is ... or isinstance(item, (tuple, slice)) or _is_mask(item) for item in patch
    )


def _is_mask(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0 and str(item.dtype).endswith(("bool", "uint8"))


def locate(index: Any, shape: Sequence[int], name: str = "patch") -> Patch:
    """Check an index against a shape, and find the box around what it picks."""
    parts = [_part(part, name) for part in (index if isinstance(index, tuple) else (index,))]
    used = sum(map(_axes_used, parts))
    where = f"a tensor of shape {tuple(shape)}"
    if used > len(shape) or sum(part is ... for part in parts) > 1:
        raise IndexError(f"`{name}` has {used} indices, too many for {where}.")
    bounds: list[Interval] = []
    local: list[Any] = []
    for part in parts:
        axis = len(bounds)
        width = len(shape) - used if part is ... else _axes_used(part)
        try:
            own, within = _bounds(part, shape[axis : axis + width])
        except (IndexError, ValueError) as error:
            raise type(error)(f"`{name}` {error} on axis {axis} of {where}.") from None
        bounds += own
        local.append(within)
    bounds += [(0, extent) for extent in shape[len(bounds) :]]
    patch = Patch(bounds, tuple(local))
    if sum(isinstance(part, Tensor) for part in local) > 1:
        picked = [(int(p.sum()),) if _is_mask(p) else p.shape for p in local if hasattr(p, "shape")]
        try:
            torch.broadcast_shapes(*picked)
        except RuntimeError:
            shapes = ", ".join(str(tuple(own)) for own in picked)
            raise IndexError(
                f"`{name}` has index arrays that do not broadcast: {shapes}."
            ) from None
    return patch


def _part(part: Any, name: str) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if not isinstance(part, (bool, str)):
        try:
            tensor = torch.as_tensor(part, device=getattr(part, "device", "cpu"))
        except (TypeError, ValueError, RuntimeError):
            pass
        else:
            tensor = tensor.bool() if _is_mask(tensor) else tensor
            if not tensor.numel():
                raise ValueError(f"`{name}` is empty: it holds an index with no entries.")
            if _is_mask(tensor):
                return tensor
            if not (
                tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
            ):
                return tensor.long() if tensor.ndim else int(tensor)
    raise TypeError(
        f"`{name}` holds {part!r:.60}, which is no index. Use integers, slices, integer tensors "
        "or a boolean mask, as in fg.at[:, :, 100:132, 200:232]."
    )


def _axes_used(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if _is_mask(part) else 1


def _bounds(part: Any, extents: Sequence[int]) -> tuple[list[Interval], Any]:
    """The intervals that one part of an index touches, and the part relative to them."""
    if part is None or part is ...:
        return [(0, extent) for extent in extents], part
    if _is_mask(part):
        if tuple(part.shape) != tuple(extents):
            raise IndexError(f"has a mask of shape {tuple(part.shape)}, which does not fit")
        bounds = support(part)
        if bounds is None:
            raise ValueError("is empty: its mask has no True")
        return bounds, part[tuple(slice(*bound) for bound in bounds)]
    (extent,) = extents
    if isinstance(part, slice):
        if part.step is not None and operator.index(part.step) < 1:
            raise ValueError(f"has the step {part.step}, where torch takes only positive ones,")
        if not extent:  # an empty batch has an empty gradient
            return [(0, 0)], part
        picked = range(extent)[part]
        if not picked:
            raise ValueError(f"is empty: {part} picks nothing, or is out of range,")
        return [(picked[0], picked[-1] + 1)], slice(None, None, picked.step)
    low, high = (part, part) if isinstance(part, int) else map(int, part.aminmax())
    if low < -extent or high >= extent:
        raise IndexError(f"has the index {high if high >= extent else low}, which is out of range")
    part = part % extent
    low, high = (part, part) if isinstance(part, int) else map(int, part.aminmax())
    return [(low, high + 1)], part - low


def support(tensor: Tensor) -> list[Interval] | None:
    """The box around a tensor's non-zero elements, if it has any. This waits for the device."""
    nonzero = (tensor if tensor.dtype == torch.bool else tensor != 0).view(torch.uint8)
    if not tensor.ndim:
        return [] if nonzero else None
    others = [[a for a in range(tensor.ndim) if a != axis] for axis in range(tensor.ndim)]
    profiles = torch.cat([nonzero.amax(axes) if axes else nonzero for axes in others]).cpu()
    hits = [profile.nonzero() for profile in profiles.split(list(tensor.shape))]
    return [(int(hit[0]), int(hit[-1]) + 1) for hit in hits] if len(hits[0]) else None
