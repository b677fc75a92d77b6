"""The table of rules.

A rule is `rule(box, func, *args, **kwargs)`: it gives the operation's result, or `NotImplemented`
to leave it to the next rule. The sandbox's mode is off while a rule runs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import torch_private

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Callable[..., Any], list[Callable[..., Any]]] = {}

_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}


def rule(*funcs: Callable[..., Any], first: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule. A tap goes `first`, ahead of any other form of its operation."""

    def register(handler: Rule) -> Rule:
        for func in funcs:
            rules = RULES.setdefault(func, [])
            rules.insert(0 if first else len(rules), handler)
        return handler

    return register


def spellings(names: str) -> list[Callable[..., Any]]:
    """Operations as functions, as methods, and as the kernels of an exported program."""
    owners = torch, Tensor, torch.ops.aten
    found = [getattr(o, name) for name in names.split() for o in owners if hasattr(o, name)]
    return found + [packet.default for packet in found if hasattr(packet, "default")]


def opened(function: Any) -> Callable[..., Any]:
    """A mode sees a function of `torch.nn.functional` as one operation. This copy does not ask for
    modes, so we can run it under ours and see the operations inside."""
    blind = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    copy = FunctionType(
        function.__code__, function.__globals__ | blind, None, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def name_of(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        return f"Tensor.{getattr(getattr(func, '__self__', None), '__name__', name)}"
    return name


def writes(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operation writes to."""
    if _in_place(func) or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif places := _declared(func):
        target = [args[place] if place < len(args) else kwargs.get(name) for place, name in places]
    elif (target := kwargs.get("out")) is None:
        return []
    targets = target if isinstance(target, (list, tuple)) else [target]
    return [tensor for tensor in targets if isinstance(tensor, Tensor)]


_declared = lru_cache(maxsize=4096)(torch_private.written_arguments)


@lru_cache(maxsize=4096)
def _in_place(func: Callable[..., Any]) -> bool:
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return True
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.endswith("__"):
        return name in _WRITING_OPERATORS
    return name.endswith("_") and name != "requires_grad_"
