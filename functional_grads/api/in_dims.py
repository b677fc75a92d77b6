"""The `in_dims=` option: where each argument has its samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from .. import trees
from ..engine.arguments import Axis, is_array


def dims_of(
    owner: str, args: Sequence[Any], kwargs: Mapping[str, Any], in_dims: Any, shared: int | None
) -> list[Any]:
    if in_dims is ...:
        lone = len(args) == 1 and not (kwargs and trees.tensors(kwargs))
        shared = (0 if lone else 1) if shared is None else shared
        own = [None if number < shared else 0 for number in range(len(args))]
    elif isinstance(in_dims, (tuple, list)):
        own = list(in_dims)
        if len(own) != len(args):
            raise ValueError(
                f"{owner}: `in_dims` has {len(own)} entries, but the call has {len(args)} "
                "positional arguments. Give one entry for each."
            )
    else:
        own = [in_dims] * len(args)
    return own + [0] * len(kwargs)


def flatten_by(
    owner: str, name: str, tree: Any, dim: Any
) -> tuple[list[Any], trees.Spec, list[Any]]:
    if dim is None or isinstance(dim, int):
        leaves, spec = trees.flatten(tree)
        return leaves, spec, [dim] * len(leaves)
    lists: list[Any] = []

    def find_items(option: Any, part: Any) -> None:
        if isinstance(option, str):
            if option != "items" or not isinstance(part, (list, tuple)):
                raise ValueError(
                    f"{owner}: `in_dims` has {option!r} for a {type(part).__name__} in {name}. An "
                    'entry is an axis, None, or "items" for a list with one entry for each sample.'
                )
            lists.append(part)
        elif (options := trees.children(option)) and (parts := trees.children(part)):
            by_key = dict(options)
            for position, (key, child) in enumerate(parts):
                find_items(by_key.get(key, by_key.get(position)), child)

    find_items(dim, tree)
    leaves, spec = trees.flatten(tree, lambda node: any(node is items for items in lists))
    skeleton = spec.unflatten([0] * len(leaves))
    return leaves, spec, trees.mirror(dim, skeleton, "in_dims")


def batch_axes(
    owner: str, label: Any, values: list[Any], given: list[Any], first_guess: int
) -> tuple[list[Axis], int | None]:
    """Each leaf's checked axis, and the number of samples. From `first_guess` on, `in_dims` did
    not name the axes."""
    axes = [
        _axis(owner, label, place, value, axis, place >= first_guess)
        for place, (value, axis) in enumerate(zip(values, given, strict=True))
    ]
    return axes, _count(owner, label, values, axes)


def _axis(owner: str, label: Any, place: int, value: Any, axis: Any, guessed: bool) -> Axis:
    if axis is None or axis == "items":
        return axis
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(
            f'{owner}: `in_dims` has {axis!r} for {label(place)}. Pass an axis, None or "items".'
        )
    if not (isinstance(value, Tensor) or (is_array(value) and not guessed)):
        return None
    if not -value.ndim <= axis < value.ndim:
        raise ValueError(
            f"{owner}: {label(place)} has the shape {tuple(value.shape)}, so it has no batch axis "
            f"{axis}. If all samples share it, pass it by position, with None for it in `in_dims`."
        )
    if getattr(value, "is_nested", False) and axis % value.ndim:
        raise ValueError(f"{owner}: {label(place)} is a nested tensor. Give it 0 in `in_dims`.")
    return axis % value.ndim


def _count(owner: str, label: Any, values: list[Any], axes: list[Axis]) -> int | None:
    lengths: dict[int, int] = {}
    for place, (value, axis) in enumerate(zip(values, axes, strict=True)):
        if axis is not None:
            lengths.setdefault(_length(value, axis), place)
    if len(lengths) > 1:
        (a, first), (b, second) = list(lengths.items())[:2]
        raise ValueError(
            f"{owner}: batch lengths differ: {label(first)} has {a} samples, but {label(second)} "
            f"has {b}. If one of them is shared by all samples, give it None in `in_dims`."
        )
    return next(iter(lengths), None)


def _length(value: Any, axis: Axis) -> int:
    if not isinstance(axis, int):
        return len(value)
    return value.size(axis) if isinstance(value, Tensor) else value.shape[axis]


def refuse_unbatched(owner: str, values: list[Any]) -> NoReturn:
    if any(map(is_array, values)):
        raise ValueError(
            f"{owner}: no argument is batched, since a NumPy array is not split unless `in_dims` "
            "says so. Convert it with torch.as_tensor."
        )
    raise ValueError(
        f"{owner}: no argument is batched. Left out, `in_dims` shares the first of several "
        "arguments; say where the samples are, as in in_dims=(0, None)."
    )
