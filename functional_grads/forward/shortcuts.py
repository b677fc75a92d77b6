"""Arithmetic on dual numbers with one new tensor for the tangent, where torch's rules make several.

On a large image the time goes into passes over memory, and these are most of a renderer's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import torch_private

_PLAIN = {"radd": "add", "rmul": "mul", "truediv": "div"}
_SERVED = frozenset({"add", "sub", "rsub", "mul", "div", "pow", "sqrt"})


def shortcut(name: str, func: Callable[..., Any], args: Any) -> Tensor | None:
    """`func(*args)` with its tangent, or None to leave it to torch."""
    name = _PLAIN.get(name, name)
    if name not in _SERVED or len(args) != (1 if name == "sqrt" else 2):
        return None
    if not all(isinstance(arg, (int, float)) or _is_plain(arg) for arg in args):
        return None
    (a, da), (b, db) = map(_parts, (args[0], args[-1]))
    if (da is None and db is None) or (name in ("div", "pow") and db is not None):
        return None
    if name == "pow" and (isinstance(b, Tensor) or b != 2):
        return None
    y = func(*(a, b)[: len(args)])
    with torch.no_grad():
        tangent = _tangent(name, a, da, b, db, y)
        if tangent.shape != y.shape or tangent.dtype != y.dtype or tangent is da or tangent is db:
            tangent = torch.empty_like(y).copy_(tangent)
    return torch_private.make_dual(y, tangent)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex()


def _parts(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Tensor) and value.requires_grad:
        return forward_ad.unpack_dual(value)
    return value, None


def _tangent(name: str, a: Any, da: Any, b: Any, db: Any, y: Tensor) -> Tensor:
    if name == "sqrt":
        return torch.addcdiv(da.new_zeros(()), da, y, value=0.5)
    if name == "pow":
        return torch.addcmul(da.new_zeros(()), da, a, value=2)
    if name == "div":
        return da / b
    if name == "mul":
        if da is None or db is None:
            return da * b if db is None else db * a
        return (da * b).addcmul_(db, a)
    if name == "rsub":
        da, db = db, da
    if db is None:
        return da
    if name == "add":
        return db if da is None else da + db
    return -db if da is None else da - db
