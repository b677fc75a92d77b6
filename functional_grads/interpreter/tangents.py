"""Torch's forward mode ignores `no_grad`. Ours means what reverse mode means."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import trees


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and trees.tensors(value):
        items = [mapped(change, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


def without_tangents(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation under `no_grad`. One that returns its argument keeps that one's history."""
    originals: dict[int, Tensor] = {}

    def detached(tensor: Tensor) -> Tensor:
        originals[id(own := tensor.detach())] = tensor
        return own

    args, kwargs = mapped(detached, args), mapped(detached, kwargs)
    return mapped(lambda tensor: originals.get(id(tensor), tensor), func(*args, **kwargs))
