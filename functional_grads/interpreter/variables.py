"""What a function's code names, read before it runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch


def names_a_custom_function(fn: Any) -> bool:
    """If so, the patches go in at once, and a costly function is spared its retry."""
    return any(type(own) is type(torch.autograd.Function) for *_, own in variables_of([fn]))


def variables_of(functions: Iterable[Any]) -> Iterator[tuple[FunctionType, str, Any]]:
    """The closures and globals that functions name, and those of their helpers."""
    waiting = list({own: None for own in map(_code_of, functions) if type(own) is FunctionType})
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


def _code_of(fn: Any) -> Any:
    """The Python function behind a method or a callable object."""
    if type(fn) is MethodType:
        return fn.__func__
    if type(fn) is FunctionType or isinstance(fn, torch.nn.Module):
        return fn
    return type(fn).__call__
