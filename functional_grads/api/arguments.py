"""From `argnums`, `in_dims` and a call's arguments to checked, flattened `Arguments`."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from .. import trees
from ..engine.arguments import Arguments, Axis
from ..interpreter import current
from ..parameter_names import are_parameters
from .in_dims import batch_axes, dims_of, flatten_by, refuse_unbatched
from .unsplit import require_shared_on_purpose, require_split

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
    dims = dims_of(owner, args, kwargs, in_dims, shared) if split else [None] * len(given)

    values: list[Any] = []
    axes: list[Axis] = []
    specs: list[trees.Spec] = []
    for name, tree, dim in zip(names, given, dims, strict=True):
        leaves, spec, own = flatten_by(owner, name, tree, dim)
        values, axes, specs = values + leaves, axes + own, [*specs, spec]
    starts = [0, *accumulate(spec.num_leaves for spec in specs)]

    def label(place: int) -> str:
        number = bisect_right(starts, place) - 1
        return names[number] + "".join(
            f"[{k!r}]" for k in specs[number].paths()[place - starts[number]]
        )

    count = None
    if split:
        first_guess = (shared or 0) if in_dims is ... else len(args)
        axes, count = batch_axes(owner, label, values, axes, starts[first_guess])
        for number, (name, tree, dim) in enumerate(zip(names, given, dims, strict=True)):
            guessed = number >= first_guess
            if guessed and dim is None and count is not None:
                require_shared_on_purpose(owner, name, tree, count, len(args))
            elif dim is not None:
                require_split(owner, name, tree, dim, count, guessed)
        if count is None:
            refuse_unbatched(owner, values)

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
    if axis == "items" or getattr(value, "is_nested", False):
        kind = 'list of "items"' if axis == "items" else "nested tensor"
        raise ValueError(
            f"{owner}: {label(place)} is a {kind}, whose gradients would not stack into "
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
