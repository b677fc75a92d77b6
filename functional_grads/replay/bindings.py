"""The quickest way to call an operator from Python. Small kernels take less time than the call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import torch_private
from ..errors import Signal

_found: dict[Any, Callable[..., Any]] = {}


def quickest(op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`torch.<name>` if these arguments take it to this very overload; else the operator."""
    key = op, *map(_kind, args), *kwargs, *map(_kind, kwargs.values())
    if key not in _found:
        name = op.__name__.partition(".")[0]
        bindings = torch_private.bindings_of(name) if op.namespace == "aten" else []
        same = (binding for binding in bindings if _reaches(binding, op, args, kwargs))
        _found[key] = next(same, torch_private.kernel_of(op))
    return _found[key]


def _kind(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return len(argument) > 1, frozenset(map(type, argument))
    return type(argument)


def _reaches(binding: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    with suppress(_Stop, TypeError, RuntimeError), _FirstCall() as first:
        binding(*args, **kwargs)
    return first.call == [op, _by_identity(args), {k: _by_identity(v) for k, v in kwargs.items()}]


def _by_identity(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return list(map(_by_identity, argument))
    return id(argument) if hasattr(argument, "shape") else (type(argument), argument)


class _Stop(Signal):
    pass


class _FirstCall(torch_private.DispatchMode):
    """Notes the first operation, and does not run it."""

    call: Any = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.call = [
            op,
            _by_identity(args),
            {k: _by_identity(v) for k, v in (kwargs or {}).items()},
        ]
        raise _Stop
