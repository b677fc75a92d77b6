"""Matrix products, which are linear maps wherever one side is a weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import linear
from .footprints.step import Step
from .registry import Operation, functions, rule
from .rule_context import Context
from .taps.one_forward import WithBackward, shares_forward


class Product(NamedTuple):
    func: Callable[..., Any]
    left: Tensor
    right: Tensor


def _signature(func: Callable[..., Any], input: Tensor, other: Any) -> Product | None:
    return Product(func, input, other) if isinstance(other, Tensor) else None


MATMUL = Operation({_signature: functions("matmul mm mv __matmul__")})
SPARSE_MM = Operation({_signature: [torch.sparse.mm, torch.spmm]})


@MATMUL.factors
def matmul(context: Context, call: Product) -> Any:
    _, left, right = call
    if context.tape is None:
        return NotImplemented
    if _is_weight(context, right) and right.dim() == 2 and left.dim():
        return _as_linear(context, left, right, flipped=True)
    if _is_weight(context, left) and left.dim() == 2 and right.dim():
        if right.dim() == 1:
            return _as_linear(context, right, left)
        out = _as_linear(context, right.mT, left)
        return out if out is NotImplemented else out.mT.contiguous()
    return NotImplemented


@MATMUL.form
@SPARSE_MM.form
def sparse_product(context: Context, call: Product) -> Any:
    """A graph's adjacency times its features. `vmap` cannot batch a sparse operand."""
    func, matrix, dense = call
    if matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.requires_grad:
        return NotImplemented
    plain = dense.layout == torch.strided and matrix.dim() == dense.dim() == 2
    if not plain or not shares_forward(context, dense):
        return NotImplemented
    transposed = matrix.to_sparse_coo().t().coalesce()

    def pull(grads: Tensor) -> list[Tensor]:
        found = torch.sparse.mm(transposed, grads.transpose(0, 1).flatten(1))
        return [found.view(len(found), len(grads), -1).transpose(0, 1)]

    return WithBackward.apply([func(matrix, dense.detach())], pull, dense)


@MATMUL.footprint
def _footprint(call: Product) -> Step | None:
    _, left, right = call
    plain = type(right) in (Tensor, nn.Parameter)
    return linear.LinearStep(left, right.t(), None) if plain and right.ndim == 2 else None


@rule(torch.addmm, Tensor.addmm)
def addmm(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or kwargs.keys() - {"beta", "alpha"}:
        return NotImplemented
    bias, input, weight = args
    if not kwargs and bias.shape == weight.shape[1:] and input.dim() == weight.dim() == 2:
        return _as_linear(context, input, weight, bias, flipped=True)
    beta, alpha = kwargs.get("beta", 1), kwargs.get("alpha", 1)
    product = matmul(context, Product(torch.mm, input, weight)) if beta else NotImplemented
    if product is NotImplemented:
        return product
    return (beta * bias + alpha * product).to(product.dtype)


@rule(torch.einsum)
def einsum(context: Context, func: Callable[..., Any], *args: Any) -> Any:
    """Two operands, of which one is a weight whose every axis is either summed or new."""
    if context.tape is None or not args or not isinstance(args[0], str):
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
    out = _as_linear(context, x.flatten(-len(summed)), matrix)
    if out is NotImplemented:
        return out
    return torch.einsum(f"{kept}{new}->{result}", out.unflatten(-1, new_shape))


@rule(F.bilinear)
def bilinear(
    context: Context,
    func: Callable[..., Any],
    input1: Tensor,
    input2: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Any:
    if not context.vmap_safe or input1.shape[:-1] != input2.shape[:-1]:
        return NotImplemented
    halfway = context.run(F.linear, input2, context.run(Tensor.flatten, weight, 0, 1))
    out = (halfway.unflatten(-1, weight.shape[:2]) @ input1.unsqueeze(-1)).squeeze(-1)
    return out if bias is None else out + bias.to(out.dtype)


def _is_weight(context: Context, tensor: Any) -> bool:
    return context.tape is not None and context.tape.weight(tensor) is not None


def _as_linear(
    context: Context,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    flipped: bool = False,
) -> Any:
    return linear.factors(context, linear.Linear(F.linear, input, weight, bias), flipped)
