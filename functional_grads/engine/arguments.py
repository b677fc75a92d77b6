"""A call's arguments, split into samples; and the samples' aux values, joined again."""

from __future__ import annotations

import copy
import gc
import inspect
import sys
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import warn
from ..interpreter import DefaultAutogradMode, current
from ..parameter_names import are_parameters
from ..rows import Leaf, indices

Axis = int | str | None
"""Where a leaf has its samples: on an axis, as the `"items"` of a list, or nowhere."""


class Arguments:
    """`(args, kwargs)`, flattened. A list of items is one leaf."""

    doubt: str | None = None
    """An error to raise if `fn` cannot take a batch of another length: its first argument may be
    a batch, though it is taken to be shared."""

    def __init__(
        self,
        values: list[Any],
        specs: list[trees.Spec],
        keywords: list[str],
        axes: list[Axis],
        chosen: list[int | None],
        chosen_spec: trees.Spec,
        count: int | None,
    ) -> None:
        self.values, self.specs, self.keywords, self.axes = values, specs, keywords, axes
        self.count = count
        """The number of samples, or None if the call is not split."""
        self.wrt = [place for place in chosen if place is not None]
        """The places, among `values`, of the differentiated leaves."""
        self._chosen, self._chosen_spec = chosen, chosen_spec

    @property
    def differentiated(self) -> list[Tensor]:
        return [self.values[place] for place in self.wrt]

    def tree(self, leaves: Sequence[Any]) -> Any:
        """One value for each differentiated leaf, in the tree of the differentiated arguments."""
        own = iter(leaves)
        return self._chosen_spec.unflatten([None if p is None else next(own) for p in self._chosen])

    def leaves(self) -> list[Leaf]:
        """A row's leaves: a batched one has lost its batch axis."""
        found = []
        for place in self.wrt:
            tensor, axis = self.values[place], self.axes[place]
            shape = tensor.shape
            if isinstance(axis, int):
                shape = shape[:axis] + shape[axis + 1 :]
            found.append(Leaf(shape, tensor.dtype, tensor.device))
        return found

    def unflatten(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        start, parts = 0, []
        for spec in self.specs:
            parts.append(spec.unflatten(values[start : start + spec.num_leaves]))
            start += spec.num_leaves
        positional = len(parts) - len(self.keywords)
        return parts[:positional], dict(zip(self.keywords, parts[positional:], strict=True))

    def tensors(self) -> list[Tensor]:
        if "items" in self.axes:
            return trees.tensors(self.values)
        return [value for value in self.values if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Arguments:
        twin, own = copy.copy(self), iter(tensors)
        twin.values = trees.map_tensors(lambda _: next(own), self.values)
        return twin

    def saveable(self) -> Arguments:
        """With copies of the tensors made in inference mode, which autograd may not save."""
        tensors = self.tensors()
        if not any(map(_is_inference, tensors)):
            return self
        with DefaultAutogradMode():
            return self.with_tensors([t.clone() if _is_inference(t) else t for t in tensors])

    def obstacle(self) -> str | None:
        """Why the samples cannot go under `vmap`, if they cannot."""
        for value, axis in zip(self.values, self.axes, strict=True):
            if axis == "items":
                return 'an argument is a list of "items"'
            if axis is not None and not isinstance(value, Tensor):
                return "an argument is a NumPy array"
            if axis is not None and not trees.is_dense(value):
                return "a batched argument is sparse or nested"
        return None

    def of_samples(
        self, samples: Sequence[int], detach: bool, unseen: Collection[int] = ()
    ) -> list[Any]:
        """The leaves, each batched one cut to these samples. The function may mark or fill in a
        detached leaf without touching the caller's. It never gets those at `unseen` places."""
        pairs = enumerate(zip(self.values, self.axes, strict=True))
        values = [value if axis is None else self.take(n, samples) for n, (value, axis) in pairs]
        if not detach:
            return values
        plain = {place for place in unseen if not values[place].requires_grad}
        return [value if n in plain else _detached(value) for n, value in enumerate(values)]

    def stacked(self, values: Sequence[Any]) -> dict[int, Tensor]:
        """The batched ones among `values`, by place, as stacks of one-sample batches for `vmap`."""
        return {
            place: (values[place].movedim(axis, 0) if axis else values[place]).unsqueeze(axis + 1)
            for place, axis in enumerate(self.axes)
            if isinstance(axis, int)
        }

    def take(self, place: int, samples: Sequence[int]) -> Any:
        """A batched leaf's entries for these samples, in its own form."""
        value, axis = self.values[place], self.axes[place]
        if not isinstance(axis, int):
            return type(value)(value[sample] for sample in samples)
        if not isinstance(value, Tensor):
            return value.take(list(samples), axis)
        if value.is_nested:
            return _nested(value, samples)
        if not self.count:  # a blank sample, to show the shapes of an empty result
            return value.new_zeros(*value.shape[:axis], 1, *value.shape[axis + 1 :])
        run = range(samples[0], samples[0] + len(samples))
        if value.layout == torch.strided and (samples == run or samples == list(run)):
            return value.narrow(axis, samples[0], len(samples))
        if value.layout in (torch.strided, torch.sparse_coo):
            return value.index_select(axis, indices(samples, value.device))
        return _compressed(value, axis, samples)


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _nested(value: Tensor, samples: Sequence[int]) -> Tensor:
    parts = [value[sample] for sample in samples]
    if value.layout == torch.strided:
        return torch.nested.as_nested_tensor(parts)
    ragged = next(axis for axis, size in enumerate(value.shape) if not isinstance(size, int))
    ends = accumulate((part.shape[ragged - 1] for part in parts), initial=0)
    offsets = torch.tensor(list(ends), device=value.device)
    values = torch.cat(parts, ragged - 1)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=ragged)


def _compressed(value: Tensor, axis: int, samples: Sequence[int]) -> Tensor:
    """CSR and its relatives cannot be indexed, so a few samples go through their dense form."""
    dense = torch.stack([torch.select_copy(value, axis, n).to_dense() for n in samples], axis)
    first, block = value.ndim - value.dense_dim() - 2, None
    if value.layout in (torch.sparse_bsr, torch.sparse_bsc):
        sides = value.values().shape[first + 1 : first + 3]
        block = [1 if first + n == axis else side for n, side in enumerate(sides)]
    return dense.to_sparse(layout=value.layout, blocksize=block, dense_dim=value.dense_dim())


def _is_inference(tensor: Tensor) -> bool:
    return torch_private.level_of(tensor) == -1 and tensor.is_inference()


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    return trees.map_tensors(Tensor.detach, value) if isinstance(value, (list, tuple)) else value


class Aux:
    """Each evaluation's aux leaves. Where the call is split, a tensor's axis 0 is the samples."""

    def __init__(self, split: bool) -> None:
        self.split = split
        self.spec: trees.Spec | None = None
        self.differentiable: set[int] = set()
        """The leaves that had a graph."""
        self._pieces: list[list[Any]] = []
        self._places: dict[int, tuple[int, int]] = {}

    def missing(self, samples: Sequence[int]) -> list[int]:
        return [sample for sample in samples if sample not in self._places]

    def record(
        self, samples: Sequence[int], leaves: list[Any], spec: trees.Spec, create_graph: bool
    ) -> None:
        if self.spec is not None and spec != self.spec:
            raise ValueError(
                f"`fn` returned aux values of different structures: {self.spec} and {spec}. "
                "Return the same structure for every sample."
            )
        self.spec = spec
        if self.missing(samples):
            for place, sample in enumerate(samples):
                self._places.setdefault(sample, (len(self._pieces), place))
            pairs = [(n, leaf) for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
            self.differentiable |= {n for n, leaf in pairs if leaf.requires_grad}
            self._pieces.append(
                leaves if create_graph else trees.map_tensors(Tensor.detach, leaves)
            )

    def forget(self, samples: Sequence[int]) -> None:
        for sample in samples:
            self._places.pop(sample, None)
        for piece in set(range(len(self._pieces))) - {p for p, _ in self._places.values()}:
            self._pieces[piece] = []

    def leaves(self, samples: Sequence[int]) -> list[Any]:
        """The aux of these samples together."""
        places = [self._places[sample] for sample in samples]
        if not self.split:
            return self._pieces[places[0][0]]
        count = len(self._pieces[places[0][0]])
        if places == [(places[0][0], n) for n in range(len(places))]:
            piece = self._pieces[places[0][0]]
            if all(isinstance(leaf, Tensor) for leaf in piece):
                return [_joined(leaf[: len(places)]) for leaf in piece]
        return [
            _together([_of_place(self._pieces[piece][leaf], place) for piece, place in places])
            for leaf in range(count)
        ]


def _of_place(leaf: Any, place: int) -> Any:
    return leaf[place] if isinstance(leaf, Tensor) else leaf


def _joined(stacked: Tensor) -> Tensor:
    """A sample's leading axis of length one is its batch axis."""
    return stacked.squeeze(1) if stacked.dim() > 1 else stacked


def _together(values: list[Any]) -> Any:
    first = values[0]
    if all(isinstance(value, Tensor) for value in values):
        same = all(value.shape == first.shape for value in values)
        return _joined(torch.stack(values)) if same else values
    if all(isinstance(value, (bool, int, float)) for value in values):
        dtype = torch.float64 if any(isinstance(value, float) for value in values) else None
        return torch.tensor(values, dtype=dtype, device="cpu")
    return None if all(value is None for value in values) else values


# From `argnums` and `in_dims` to checked `Arguments`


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

    count = doubt = None
    if split:
        first_guess = (shared or 0) if in_dims is ... else len(args)
        axes, count = batch_axes(owner, label, values, axes, starts[first_guess])
        for number, (name, tree, dim) in enumerate(zip(names, given, dims, strict=True)):
            guessed = number >= first_guess
            if guessed and dim is None and count is not None:
                doubt = _doubt_of_shared(owner, name, tree, count, len(args))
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
    arguments = Arguments(values, specs, list(kwargs), axes, chosen, spec, count)
    arguments.doubt = doubt
    return arguments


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


# Where each argument has its samples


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


# Arguments that look as if they had an entry for each sample, and that would not be split.
#
# Every sample would see all of such a batch, and its row would be wrong with no sign of it.


_MOST_OBJECTS = 2000
"""How much of an object to look through. A tokenizer has a whole vocabulary inside."""
_GRAPHS = "For a batch of graphs, take pixel_jacobian of the vector of the graphs' losses."


def _doubt_of_shared(owner: str, name: str, tree: Any, count: int, args: int) -> str | None:
    """The first argument is shared unless `in_dims` says otherwise, and may look like a batch.
    A lone tensor is then refused. A container may be weights with as many outputs as samples."""
    if not (tensors := trees.tensors(tree)):
        require_split(owner, name, tree, 0, count, guessed=True)
        return None
    weights = are_parameters(tree) or all(isinstance(t, nn.Parameter) for t in tensors)
    if weights or not all(t.dim() and t.size(0) == count for t in tensors):
        return None
    doubt = (
        f"{owner}: {name} would be shared by all samples, but its length is the batch's, {count}. "
        f"Say which you mean: in_dims=0 batches every argument, and "
        f"in_dims={(None, *[0] * (args - 1))} shares the first."
    )
    if isinstance(tree, Tensor):
        raise ValueError(doubt)
    return doubt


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
    if isinstance(tree, list) and len(tree) == count:  # a loader gives a record's fields as a list
        tensors, leaves = trees.tensors(tree), trees.flatten(tree)[0]
        return "list" if not tensors or (guessed and len(tensors) < len(leaves)) else None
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
