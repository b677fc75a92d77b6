"""Pytrees, through optree. Dicts keep their order, and None is a leaf."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from . import torch_private

Spec = optree.PyTreeSpec

_NAMESPACE = "functional_grads"
# The switch is scoped to our namespace, so it is turned on once and left on.
_KEEP_ORDER = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_KEEP_ORDER.__enter__()

_SCALARS = frozenset({type(None), int, float, bool, str})
_seen: set[type] = {Tensor, torch.nn.Parameter, torch.Size, *_SCALARS}


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Spec]:
    """The leaves and the structure. Container classes are learnt when they first appear."""
    while True:
        leaves, spec = optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
        learnt = [_learn(kind) for kind in set(map(type, leaves)) - _seen]
        if not any(learnt):
            return leaves, spec


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    leaves, spec = flatten(tree)
    return spec.unflatten([fn(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def operands(value: Any, kind: type = Tensor) -> list[Any]:
    """The instances of `kind` in an operation's arguments or result. It knows built-in containers
    alone, and so is much quicker than `tensors`."""
    if isinstance(value, kind):
        return [value]
    if isinstance(value, (list, tuple, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [t for part in parts if type(part) not in _SCALARS for t in operands(part, kind)]
    return []


def map_operands(fn: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """An operation's arguments or result, with `fn` of each instance of `kind` in its place."""
    own = type(value)
    if issubclass(own, kind):
        return fn(value)
    if own is dict:
        return dict(zip(value, map_operands(fn, list(value.values()), kind), strict=True))
    if issubclass(own, (list, tuple)) and own is not torch.Size:
        parts = [p if type(p) in _SCALARS else map_operands(fn, p, kind) for p in value]
        return getattr(own, "_make", own)(parts)
    return value


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def is_dtensor(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")  # which is slow to import
    return library is not None and isinstance(value, library.DTensor)


def children(tree: Any) -> list[tuple[Any, Any]] | None:
    """A container's `(key, child)` pairs, or None for a leaf."""
    spec = flatten(tree)[1]
    if spec.is_leaf():
        return None
    return list(zip(spec.entries(), spec.one_level().flatten_up_to(tree), strict=True))  # type: ignore[union-attr]


def one_level(tree: Any) -> Any:
    """A container with a placeholder for each of its children."""
    spec = flatten(tree)[1]
    return spec.one_level().unflatten([0] * spec.num_children)  # type: ignore[union-attr]


def paths(tree: Any) -> list[str]:
    """Each leaf's place, as in `['layer.weight']` or `[0]['boxes']`, for messages."""
    return ["".join(f"[{key!r}]" for key in path) for path in flatten(tree)[1].paths()]


def mirror(
    option: Any, tree: Any, name: str, is_leaf: Callable[[Any], bool] | None = None
) -> list[Any]:
    """One value of `option` for each leaf of `tree`.

    `option` follows the tree as far as it likes: a leaf of it serves the whole subtree. Keyed
    containers match by key, so a dict mirrors a dataclass or a `ModelOutput`.
    """
    branches = children(tree)
    if branches is None:
        return [option]
    given = None if is_leaf is not None and is_leaf(option) else children(option)
    if given is None:
        return [option] * len(flatten(tree)[0])
    keys = [key for key, _ in branches]
    by_key = dict(given)
    if isinstance(option, (tuple, list)) and len(option) == len(keys):
        by_key = dict(zip(keys, option, strict=True))
    if set(by_key) != set(keys):
        raise ValueError(
            f"`{name}` has the entries {list(by_key)}, but the {type(tree).__name__} that it "
            f"describes has {keys}. Give one entry for each."
        )
    return [value for key, child in branches for value in mirror(by_key[key], child, name, is_leaf)]


def _learn(kind: type) -> bool:
    """Register a class if it is a container, and say whether it was."""
    _seen.add(kind)
    if optree.register_pytree_node.get(kind, namespace=_NAMESPACE) is not None:  # type: ignore[attr-defined]
        return False
    if issubclass(kind, (Tensor, torch.nn.Module)):
        return False
    if hasattr(kind, "to_tensordict") and hasattr(kind, "batch_dims"):
        functions: tuple[Any, Any] = _split_tensordict, _join_tensordict
    elif (known := torch_private.registered_container(kind)) is not None:
        functions = _from_torch(*known)
    elif issubclass(kind, (dict, UserDict)):
        functions = _split_mapping, _join_mapping
    elif dataclasses.is_dataclass(kind):
        functions = _split_dataclass, _join_dataclass
    else:
        return False
    optree.register_pytree_node(kind, *functions, namespace=_NAMESPACE)  # type: ignore[arg-type]
    return True


class _Template:
    """An emptied copy of a container, which keeps whatever else its class stores."""

    def __init__(self, empty: Any, keys: tuple[Any, ...]) -> None:
        self.empty, self.keys = empty, keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and self.keys == other.keys

    def __hash__(self) -> int:
        return hash(self.keys)


def _from_torch(split: Callable[..., Any], join: Callable[..., Any]) -> tuple[Any, Any]:
    def with_keys(node: Any) -> tuple[Any, ...]:
        parts, context = split(node)
        keyed = isinstance(node, Mapping) and len(node) == len(parts)
        return parts, context, tuple(node) if keyed else None

    return with_keys, lambda context, parts: join(list(parts), context)


def _split_mapping(node: Any) -> tuple[Any, ...]:
    keys, empty = tuple(node.keys()), copy.copy(node)
    if isinstance(empty, UserDict):
        empty.data = {}
    else:
        empty.clear()
    return [node[key] for key in keys], _Template(empty, keys), keys


def _join_mapping(template: _Template, parts: Iterable[Any]) -> Any:
    node = copy.copy(template.empty)
    if isinstance(node, UserDict):
        node.data = {}
    for key, part in zip(template.keys, parts, strict=True):
        node[key] = part
    return node


def _split_dataclass(node: Any) -> tuple[Any, ...]:
    keys = tuple(field.name for field in dataclasses.fields(node) if hasattr(node, field.name))
    empty = _join_dataclass(_Template(node, keys), [None] * len(keys))
    return [getattr(node, key) for key in keys], _Template(empty, keys), keys


def _join_dataclass(template: _Template, parts: Iterable[Any]) -> Any:
    # Not through __init__: a __post_init__ may check shapes that gradients do not have.
    node = copy.copy(template.empty)
    for key, part in zip(template.keys, parts, strict=True):
        object.__setattr__(node, key, part)
    return node


def _split_tensordict(node: Any) -> tuple[Any, ...]:
    is_tensorclass = dataclasses.is_dataclass(node)
    entries = node.to_tensordict(retain_none=True) if is_tensorclass else node
    keys = tuple(entries.keys())
    return [entries[key] for key in keys], (type(node), keys, node.batch_dims, node.device), keys


def _join_tensordict(context: Any, parts: Iterable[Any]) -> Any:
    """Its batch axes are as many as they were, and as long as its new entries say."""
    kind, keys, batch_dims, device = context
    node = sys.modules["tensordict"].TensorDict(dict(zip(keys, parts, strict=True)))
    if batch_dims:
        node.auto_batch_size_(batch_dims)
    if device is not None and all(t.device == device for t in node.values(True, True)):
        node = node.to(device)
    is_tensorclass = dataclasses.is_dataclass(kind)
    return kind.from_tensordict(node) if is_tensorclass else node
