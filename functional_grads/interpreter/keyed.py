"""Dicts outside a model that are keyed by weights, and so would not find the weights' stand-ins."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from inspect import getattr_static
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from .snapshot import Snapshot
from .variables import variables_of


def keyed_by(tensors: Iterable[Tensor], functions: Iterable[Any]) -> str | None:
    """A caution, if a function names a dict or set that has these or their ids as keys."""
    ids = set(map(id, tensors))
    for function, name, value in variables_of(functions):
        (snapshot := Snapshot()).walk(value, lambda _: None)
        keys = (key for keyed in snapshot.keyed for key in keyed)
        if any((key if type(key) is int else id(key)) in ids for key in keys):
            return (
                f"`{function.__qualname__}` uses `{name}`, which is keyed by weights. Inside a "
                "transform other tensors stand in for those, and it will not find them. Key it by "
                "the weights' names, or keep it as an attribute of the module."
            )
    return None


def code_of(modules: Iterable[nn.Module]) -> Iterator[Any]:
    for module in modules:
        yield getattr_static(type(module), "forward")
        for hooks in torch_private.forward_hooks(module):
            yield from hooks.values()
