"""The parameters that `make_pure` has seen, so that a dict of them can be recognised later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_shapes: set[tuple[str, tuple[int, ...]]] = set()
_orders: set[tuple[str, ...]] = set()


def remember(parameters: Mapping[str, Tensor]) -> None:
    _shapes.update((name, tuple(tensor.shape)) for name, tensor in parameters.items())
    _orders.add(tuple(parameters))


def are_parameters(tree: Any) -> bool:
    """Whether a dict looks like a module's parameters, perhaps after some training steps."""
    return isinstance(tree, Mapping) and all(
        isinstance(name, str)
        and isinstance(tensor, Tensor)
        and ("." in name or (name, tuple(tensor.shape)) in _shapes)
        for name, tensor in tree.items()
    )


def out_of_order(tree: Any) -> str | None:
    """If `tree` holds a module's parameters in another order, the first one that is misplaced."""
    if not are_parameters(tree) or (names := tuple(tree)) in _orders:
        return None
    orders = (tuple(name for name in order if name in tree) for order in _orders.copy())
    known = [order for order in orders if len(order) == len(names)]
    if not known or names in known:
        return None
    return next(name for name, expected in zip(names, known[0], strict=True) if name != expected)
