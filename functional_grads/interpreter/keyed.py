"""Dicts outside a model that are keyed by weights, and so would not find the weights' stand-ins."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import getattr_static
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from .snapshot import Snapshot


def keyed_by(tensors: Iterable[Tensor], functions: Iterable[Any]) -> str | None:
    """A caution, if a function names a dict or set that has these or their ids as keys."""
    ids = set(map(id, tensors))
    for function, name, value in _variables(functions):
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


def _variables(functions: Iterable[Any]) -> Iterator[tuple[FunctionType, str, Any]]:
    """The closures and globals that functions name, and those of their helpers."""
    waiting = list({id(own): own for own in functions if type(own) is FunctionType}.values())
    for function in waiting:
        scope = function.__globals__
        named = {name: scope[name] for name in _names(function.__code__) if name in scope}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not assigned yet
                named[name] = cell.cell_contents
        for name, value in named.items():
            if type(value) is not FunctionType:
                yield function, name, value
            elif value.__globals__ is scope and value not in waiting:
                waiting.append(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
