"""Arguments that look as if they had an entry for each sample, and that would not be split.

Every sample would see all of such a batch, and its row would be wrong with no sign of it.
"""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import trees
from ..engine.arguments import is_array
from ..errors import warn
from ..parameter_names import are_parameters

_MOST_OBJECTS = 2000
"""How much of an object to look through. A tokenizer has a whole vocabulary inside."""
_GRAPHS = "For a batch of graphs, take pixel_jacobian of the vector of the graphs' losses."


def require_shared_on_purpose(owner: str, name: str, tree: Any, count: int, args: int) -> None:
    """For the argument that is shared because it comes first."""
    tensors = trees.tensors(tree)
    if not tensors:
        return require_split(owner, name, tree, 0, count, guessed=True)
    weights = are_parameters(tree) or all(isinstance(t, nn.Parameter) for t in tensors)
    if not weights and all(t.dim() and t.size(0) == count for t in tensors):
        raise ValueError(
            f"{owner}: {name} would be shared by all samples, but its length is the batch's, "
            f"{count}. Say which you mean: in_dims=0 batches every argument, and "
            f"in_dims={(None, *[0] * (args - 1))} shares the first."
        )


def require_split(
    owner: str, name: str, tree: Any, dim: Any, count: int | None, guessed: bool
) -> None:
    """For an argument and its part of `in_dims`, which is `guessed` if the user left it out."""
    if isinstance(tree, Tensor) or dim is None or dim == "items":
        return
    if isinstance(dim, int) and (kind := _list_of_samples(tree, count, guessed)):
        remedy = "0" if is_array(tree) else '"items"'
        raise ValueError(
            f"{owner}: {name} is a {kind} as long as the batch, {count}, which would not be split "
            f"into samples. Make it a tensor, or pass it by position and give it {remedy} in "
            "`in_dims`, or None if all samples share it."
        )
    if (children := trees.children(tree)) is not None:
        dims = dict(trees.children(dim) or ())
        for place, (key, child) in enumerate(children):
            own = dims.get(key, dims.get(place)) if dims else dim
            require_split(owner, f"{name}[{key!r}]", child, own, count, guessed)
    elif not is_array(tree) and (held := list(_held_by(tree))):
        what = f"{owner}: {name} is a {type(tree).__name__}, which cannot be split into samples"
        remedy = (
            "Pass what it holds in a dict or a dataclass. If all samples share it, pass it by "
            f"position and give it None in `in_dims`. {_GRAPHS}"
        )
        if count is None:
            raise ValueError(f"{what}, and no other argument is batched. {remedy}")
        if any(_has_samples(part, count) for part in (tree, *held)):
            raise ValueError(f"{what}, and holds something as long as the batch. {remedy}")
        if any(isinstance(part, Tensor) or is_array(part) for part in held):
            warn(f"{what}, so every sample sees all of its tensors. {remedy}")


def _list_of_samples(tree: Any, count: int | None, guessed: bool) -> str | None:
    if is_array(tree):
        return "NumPy array" if guessed and tree.shape[:1] == (count,) else None
    if isinstance(tree, list) and len(tree) == count and (guessed or not trees.tensors(tree)):
        return "list"
    if type(tree) is tuple and len(tree) == count and all(isinstance(x, str) for x in tree):
        return "tuple"
    return None


def _held_by(value: Any) -> Iterator[Any]:
    """The tensors and arrays in an object, and their lists, in attributes, slots or containers."""
    waiting, seen = [value], {id(value)}
    for part in waiting:
        if isinstance(part, Tensor) or is_array(part):
            if not isinstance(part, nn.Parameter):
                yield part
        elif not _is_code(part) and len(seen) < _MOST_OBJECTS:
            inside = [x for x in gc.get_referents(part)[:_MOST_OBJECTS] if id(x) not in seen]
            if isinstance(part, (list, tuple)) and trees.operands(part[:1]):
                yield part
            seen.update(map(id, inside))
            waiting += inside


def _is_code(value: Any) -> bool:
    code = isinstance(value, (type, nn.Module, partial))
    return code or inspect.isroutine(value) or inspect.ismodule(value)


def _has_samples(part: Any, count: int) -> bool:
    """Whether it has an entry for each sample, their offsets, or each entry's sample."""
    if not (isinstance(part, Tensor) or is_array(part)):
        try:
            return isinstance(part, Sized) and len(part) == count
        except (TypeError, NotImplementedError):
            return False
    if not part.ndim or not (length := part.size(0) if isinstance(part, Tensor) else len(part)):
        return False
    if length == count or part.ndim > 1 or "int" not in str(part.dtype):
        return length == count
    rising = bool((part[1:] >= part[:-1]).all()) and part[0] == 0
    return bool(rising and (length == count + 1 or part[-1] == count - 1))
