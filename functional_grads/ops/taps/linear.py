"""Linear maps, however they are spelled: a row is `Σ_t g_t a_tᵀ`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...rows import Dense, Outer, Rows, widened
from ..context import Context
from ..registry import rule
from .one_forward import FewTokens, WithBackward, shares_forward
from .tape import Site


def _is_weight(context: Context, tensor: Any) -> bool:
    return context.tape is not None and context.tape.weight(tensor) is not None


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def bias_rows(g: Tensor, *_: Tensor) -> Rows:
    rows, outputs = g.shape[0], g.shape[-1]
    if g.numel() > rows * outputs:
        g = widened(g).reshape(rows, -1, outputs).sum(1)
    return Dense(g.reshape(rows, outputs, 1))


@rule(F.linear, first=True)
def linear(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Any:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    site = Site.of(context, weight, bias)
    if site is None or not site.takes(input) or not input.numel():
        return NotImplemented
    outputs, inputs = weight.shape
    shared: dict[str, Tensor] = {}
    few = None
    if site.tapped and shares_forward(context, input) and not any(map(_requires_grad, site.values)):
        few = FewTokens(site.values[0])

    def of_weight(g: Tensor, a: Tensor) -> Rows:
        g, a = g.reshape(len(g), -1, outputs), a.reshape(len(a), -1, inputs)
        return (few and few.rows(g, a)) or Outer(g, a, shared)

    with site:
        x = site.enter(input)
        out = F.linear(x if few is None else x.detach(), *site.values)
        if few is not None:
            out = WithBackward.apply([out], few.pull, x)
        saved = [] if site.weights[0].leaf is None else [x.to(out.dtype)]
        return site.leave(out, (of_weight, bias_rows), *saved)


@rule(
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.mm,
    Tensor.mm,
    torch.mv,
    Tensor.mv,
    first=True,
)
def matmul(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if context.tape is None or kwargs or len(args) != 2:
        return NotImplemented
    left, right = args
    if not (isinstance(left, Tensor) and isinstance(right, Tensor) and left.dim() and right.dim()):
        return NotImplemented
    if _is_weight(context, right) and right.dim() == 2:
        return linear(context, func, left, context.run(Tensor.t, right))
    if _is_weight(context, left) and left.dim() == 2:
        if right.dim() == 1:
            return linear(context, func, right, left)
        out = linear(context, func, right.mT, left)
        return out if out is NotImplemented else out.mT.contiguous()
    return NotImplemented


@rule(torch.addmm, Tensor.addmm, first=True)
def addmm(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or "out" in kwargs:
        return NotImplemented
    bias, input, weight = args
    if not kwargs and bias.shape == weight.shape[1:] and input.dim() == weight.dim() == 2:
        return linear(context, func, input, context.run(Tensor.t, weight), bias)
    product = matmul(context, func, input, weight) if kwargs.get("beta", 1) else NotImplemented
    if product is NotImplemented:
        return product
    return (kwargs.get("beta", 1) * bias + kwargs.get("alpha", 1) * product).to(product.dtype)


@rule(torch.einsum, first=True)
def einsum(context: Context, func: Callable[..., Any], *args: Any) -> Any:
    """Two operands, of which one is a weight whose every axis is either summed or new."""
    if context.tape is None or not isinstance(args[0], str):
        return NotImplemented
    operands = args[1] if len(args) == 2 and isinstance(args[1], (list, tuple)) else args[1:]
    given, arrow, result = args[0].replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow or given.count(",") != 1:
        return NotImplemented
    pairs = list(zip(given.split(","), operands, strict=True))
    (x_axes, x), (w_axes, weight) = pairs if _is_weight(context, operands[1]) else pairs[::-1]
    new = "".join(axis for axis in w_axes if axis not in x_axes)
    summed = "".join(axis for axis in w_axes if axis in x_axes)
    kept = "".join(axis for axis in x_axes if axis not in summed)
    plain = w_axes.isalpha() and len(set(w_axes)) == len(w_axes) == weight.dim()
    plain = plain and all(x_axes.count(axis) == 1 for axis in x_axes if axis != ".")
    if not (_is_weight(context, weight) and plain and new and summed) or set(summed) & set(result):
        return NotImplemented

    x = torch.einsum(f"{x_axes}->{kept}{summed}", x)
    weight = context.run(Tensor.permute, weight, [w_axes.index(axis) for axis in new + summed])
    new_shape, summed_shape = weight.shape[: len(new)], weight.shape[len(new) :]
    if x.shape[-len(summed) :] != summed_shape:
        return NotImplemented
    matrix = context.run(Tensor.reshape, weight, new_shape.numel(), summed_shape.numel())
    out = linear(context, func, x.flatten(-len(summed)), matrix)
    if out is NotImplemented:
        return out
    return torch.einsum(f"{kept}{new}->{result}", out.unflatten(-1, new_shape))
