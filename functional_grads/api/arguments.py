"""From `argnums`, `in_dims` and a call's arguments to checked, flattened `Arguments`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from .. import trees
from ..engine.arguments import Arguments, Axis
from ..interpreter import current
from .make_pure import are_parameters

Argnums = int | tuple[int, ...]


def checked_argnums(argnums: Any, owner: str) -> Argnums:
    numbers = argnums if isinstance(argnums, (tuple, list)) else (argnums,)
    if not all(isinstance(number, int) and not isinstance(number, bool) for number in numbers):
        raise TypeError(
            f"{owner}: `argnums` is a {type(argnums).__name__}. Pass an int, or a tuple of ints; "
            f"the function's arguments go in a second call, as in {owner}(fn, ...)(x)."
        )
    if not numbers:
        raise ValueError(f"{owner}: `argnums` is empty. Name at least one argument.")
    return tuple(numbers) if numbers is argnums else argnums


def flattened(
    owner: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: Argnums,
    in_dims: Any = None,
    split: bool = False,
    shared: int | None = None,
) -> Arguments:
    """With `split`, the arguments are batched as `in_dims` says; `...` is the default rule.

    That rule guesses whether the first argument is shared, unless `shared` says how many are.
    """
    if (outer := current()) is not None and outer.trace is not None:
        outer.trace.give_up(f"the function calls {owner} itself")
    given = [*args, *kwargs.values()]
    names = [*(f"argument {number}" for number in range(len(args))), *(f"`{k}`" for k in kwargs)]
    dims = _dims(owner, args, kwargs, in_dims, shared) if split else [None] * len(given)

    values: list[Any] = []
    axes: list[Axis] = []
    specs: list[trees.Spec] = []
    for name, tree, dim in zip(names, given, dims, strict=True):
        leaves, spec, own = _flatten(owner, name, tree, dim)
        values, axes, specs = values + leaves, axes + own, [*specs, spec]
    starts = [0, *accumulate(spec.num_leaves for spec in specs)]

    def label(place: int) -> str:
        number = max(n for n, start in enumerate(starts[:-1]) if start <= place)
        return names[number] + "".join(
            f"[{k!r}]" for k in specs[number].paths()[place - starts[number]]
        )

    count = None
    if split:
        first_guess = (shared or 0) if in_dims is ... else len(args)
        axes = [
            _axis(owner, label, place, value, axis, place >= starts[first_guess])
            for place, (value, axis) in enumerate(zip(values, axes, strict=True))
        ]
        count = _count(owner, label, values, axes)
        _refuse_slips(owner, names, given, dims, count, first_guess, len(args))

    numbers = _numbers(owner, argnums, len(args))
    places = [place for n in numbers for place in range(starts[n], starts[n + 1])]
    for place in places:
        _require_differentiable(owner, label, place, values[place], axes[place])
    chosen = [None if values[place] is None else place for place in places]
    if all(place is None for place in chosen):
        raise ValueError(
            f"{owner}: the argument that `argnums` picks holds no tensor. If it came from "
            "make_pure, the module has no trainable parameter; to differentiate an input, set "
            "`argnums`."
        )
    one = isinstance(argnums, int)
    spec = specs[numbers[0]] if one else trees.flatten(tuple(args[n] for n in numbers))[1]
    return Arguments(values, specs, list(kwargs), axes, chosen, spec, count)


def _dims(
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


def _flatten(owner: str, name: str, tree: Any, dim: Any) -> tuple[list[Any], trees.Spec, list[Any]]:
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


def _axis(owner: str, label: Any, place: int, value: Any, axis: Any, guessed: bool) -> Axis:
    if axis is None or axis == "items":
        return axis
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(
            f'{owner}: `in_dims` has {axis!r} for {label(place)}. Pass an axis, None or "items".'
        )
    if not (isinstance(value, Tensor) or (_is_array(value) and not guessed)):
        return None
    if not -value.ndim <= axis < value.ndim:
        raise ValueError(
            f"{owner}: {label(place)} has the shape {tuple(value.shape)}, so it has no batch axis "
            f"{axis}. If all samples share it, pass it by position, with None for it in `in_dims`."
        )
    return axis % value.ndim


def _count(owner: str, label: Any, values: list[Any], axes: list[Axis]) -> int:
    lengths: dict[int, int] = {}
    for place, (value, axis) in enumerate(zip(values, axes, strict=True)):
        if axis is not None:
            lengths.setdefault(value.shape[axis] if isinstance(axis, int) else len(value), place)
    if not lengths and any(map(_is_array, values)):
        raise ValueError(
            f"{owner}: no argument is batched, since a NumPy array is not split unless `in_dims` "
            "says so. Convert it with torch.as_tensor."
        )
    if not lengths:
        raise ValueError(
            f"{owner}: no argument is batched. Left out, `in_dims` shares the first of several "
            "arguments; say where the samples are, as in in_dims=(0, None)."
        )
    if len(lengths) > 1:
        (a, first), (b, second) = list(lengths.items())[:2]
        raise ValueError(
            f"{owner}: batch lengths differ: {label(first)} has {a} samples, but {label(second)} "
            f"has {b}. If one of them is shared by all samples, give it None in `in_dims`."
        )
    return next(iter(lengths))


def _refuse_slips(
    owner: str,
    names: list[str],
    given: list[Any],
    dims: list[Any],
    count: int,
    first: int,
    args: int,
) -> None:
    """Sharing something that has an entry for each sample would give wrong rows in silence."""
    for number, (name, tree, dim) in enumerate(zip(names, given, dims, strict=True)):
        guessed = number >= first
        if guessed and dim is None:
            tensors = trees.tensors(tree)
            batch_like = tensors and all(t.dim() and t.shape[0] == count for t in tensors)
            if batch_like and not _are_parameters(tree, tensors):
                raise ValueError(
                    f"{owner}: {name} would be shared by all samples, but its length is the "
                    f"batch's, {count}. Say which you mean: in_dims=0 batches every argument, and "
                    f"in_dims={(None, *[0] * (args - 1))} shares the first."
                )
            if tensors:
                continue
        if (guessed or isinstance(dim, int)) and (kind := _unbatched(tree, count, guessed)):
            remedy = (
                'Make it a tensor, or pass it by position with "items", 0 or None in `in_dims`.'
            )
            raise ValueError(
                f"{owner}: {name} holds a {kind} as long as the batch, {count}, which would not be "
                f"split into samples. {remedy}"
            )


def _unbatched(tree: Any, count: int, guessed: bool) -> str | None:
    """The kind of a list or array in `tree` that looks as if it had an entry for each sample."""
    if isinstance(tree, Tensor):
        return None
    if _is_array(tree):
        return "NumPy array" if guessed and tree.shape[:1] == (count,) else None
    if isinstance(tree, list) and len(tree) == count and (guessed or not trees.tensors(tree)):
        return "list"
    if type(tree) is tuple and len(tree) == count and all(isinstance(x, str) for x in tree):
        return "tuple"
    if (children := trees.children(tree)) is None:
        fields = () if callable(tree) or not guessed else getattr(tree, "__dict__", {}).values()
        held = any(isinstance(field, Tensor) and field.shape[:1] == (count,) for field in fields)
        return (
            f"{type(tree).__name__}, which is no dict or dataclass, with a tensor" if held else None
        )
    kinds = (_unbatched(child, count, guessed) for _, child in children)
    return next(filter(None, kinds), None)


def _are_parameters(tree: Any, tensors: list[Tensor]) -> bool:
    return are_parameters(tree) or all(isinstance(tensor, nn.Parameter) for tensor in tensors)


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _numbers(owner: str, argnums: Argnums, count: int) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-count <= number < count for number in numbers):
        raise ValueError(
            f"{owner}: `argnums` is {argnums}, but the call has {count} positional arguments. "
            "Pass the differentiated argument by position."
        )
    numbers = [number % count for number in numbers]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"{owner}: `argnums` is {argnums}, which names an argument twice.")
    return numbers


def _require_differentiable(owner: str, label: Any, place: int, value: Any, axis: Axis) -> None:
    if axis == "items":
        raise ValueError(
            f'{owner}: {label(place)} is a list of "items", whose gradients would not stack into '
            "rows. Pad it into one tensor, or point `argnums` at another argument."
        )
    if value is None or (
        isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    ):
        return
    if isinstance(value, nn.Module):
        kind, remedy = "module", "Pass the `params` that make_pure(module) returns"
    elif isinstance(value, Tensor):
        kind, remedy = f"tensor of {value.dtype}", "Convert it with .float()"
    else:
        kind, remedy = type(value).__name__, "Make it a floating-point tensor"
    raise TypeError(
        f"{owner}: {label(place)} is a {kind}, which has no gradient. {remedy}, or point "
        "`argnums` at another argument."
    )


def refuse_parameters(owner: str, args: Sequence[Any], argnums: Argnums) -> None:
    for number in [argnums] if isinstance(argnums, int) else argnums:
        tree = args[number]
        if isinstance(tree, Tensor):
            continue
        if are_parameters(tree) or all(isinstance(t, nn.Parameter) for t in trees.tensors(tree)):
            raise TypeError(
                f"{owner}: argument {number} holds a module's parameters, but it should be the "
                "image. Say which argument that is: argnums=1 for f(params, x)."
            )
