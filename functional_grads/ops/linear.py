"""`F.linear` and matrix products. A weight's row is `Σ_t g_t a_tᵀ`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..rows import Dense, Outer, Rows, onednn, widened, workspace
from .pointwise import broadcast_shape
from .registry import Context, Func, Operation, footprint, functions, rule, spellings
from .steps import PRODUCTS_PER_ELEMENT, Cut, Link, Step, Tensors, aligned, broadcast, lifted
from .taps import Function, Site, WithBackward, shares_forward


class Linear(NamedTuple):
    func: Func
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None


LINEAR = Operation({Linear: spellings("linear")})


@LINEAR.factors
def factors(context: Context, call: Linear, flipped: bool = False) -> Any:
    """`flipped` says that the weight is `(inputs, outputs)`, as in `input @ weight`."""
    _, input, weight, bias = call
    if weight.dim() != 2:
        return NotImplemented
    outputs, inputs = reversed(weight.shape) if flipped else weight.shape
    if bias is not None and bias.shape != (outputs,):
        return NotImplemented
    site = Site.of(context, weight, bias, twice=True)
    if site is None or not site.takes(input) or not input.numel():
        return NotImplemented
    matrix, shift = site.values
    shared: dict[str, Tensor] = {}

    def of_weight(g: Tensor, a: Tensor) -> Rows:
        rows = Outer(_tokens(g, outputs), _tokens(a, inputs), shared)
        return rows.transposed() if flipped else rows

    with site:
        x = site.enter(input)
        own = matrix.t() if flipped else matrix
        if site.batch is not None:
            out = _linear(x, own, shift)
        elif shares_forward(context, x) and _are_constant(own, shift) and _pulls_faster(x, own):
            out = F.linear(x.detach(), own, shift)
            out = WithBackward.apply([out], lambda grads: [_linear(grads, own.T, None)], x)
        else:
            out = F.linear(x, own, shift)
        saved = [] if site.weights[0].leaf is None else [x]
        if saved and x.dtype != out.dtype:  # under autocast
            saved = [x.to(out.dtype)]
        return site.leave(out, (of_weight, bias_rows), *saved, kind=("linear", flipped))


def _pulls_faster(x: Tensor, matrix: Tensor) -> bool:
    """Whether oneDNN's products of many cotangents repay a backward pass in Python."""
    return matrix.numel() >= 2**12 and onednn.is_faster(x, matrix)


def _are_constant(matrix: Tensor, bias: Tensor | None) -> bool:
    return not matrix.requires_grad and (bias is None or not bias.requires_grad)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN where that is faster and only `x` is differentiated."""
    constant = _are_constant(matrix, bias)
    alike = bias is None or (bias.dtype == x.dtype and bias.is_cpu)
    if constant and alike and onednn.suits(x, matrix, workspace.get()):
        return _ThroughOneDnn.apply(x, matrix, bias)
    return F.linear(x, matrix, bias)


class _ThroughOneDnn(Function):
    """A linear map with constant weights, whose kernel has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(matrix)
        return onednn.linear(x, matrix, bias).detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _linear(grad, ctx.saved_tensors[0].T, None), None, None


def _tokens(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor.reshape(tensor.shape[0], -1, width)


def bias_rows(g: Tensor, *_: Tensor) -> Rows:
    rows, outputs = g.shape[0], g.shape[-1]
    if g.numel() > rows * outputs:
        g = _tokens(widened(g), outputs).sum(1)
    return Dense(g.reshape(rows, outputs, 1))


@LINEAR.footprint
def _footprint(call: Linear) -> Step | None:
    _, input, weight, bias = call
    return LinearStep(input, weight, bias) if bias is None or bias.ndim == 1 else None


class LinearStep(Step):
    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if weight.shape[1:] != input.shape[-1:] or weight.dtype != input.dtype:
            raise ValueError("not a matrix that fits the last axis")
        super().__init__(
            [input],
            (*input.shape[:-1], len(weight)),
            [(*aligned(input.ndim - 1), None)],
            lambda crop: F.linear(crop, weight, bias),
            linear=True,
            work=1 + weight.shape[1] / PRODUCTS_PER_ELEMENT,
        )
        self.weight, self.bias = weight, bias

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        return [grad @ self.weight]

    def weights(self) -> Sequence[Tensor | None]:
        return self.weight, self.bias

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Rows | Tensor:
        grad, crop = (t.reshape(len(t), -1, t.shape[-1]) for t in (grad, crop))
        return grad.sum(1) if place else Outer(grad, crop)


# Matrix products. Where one side is a weight they are linear maps, and they are local along every
# axis that they do not sum over.


class Product(NamedTuple):
    func: Func
    left: Tensor
    right: Tensor


def _signature(func: Func, input: Tensor, other: Any) -> Product | None:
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
def _matmul_footprint(call: Product) -> Step | None:
    _, left, right = call
    if type(right) in (Tensor, nn.Parameter) and right.ndim == 2:
        return LinearStep(left, right.t(), None)
    return _batched_product(torch.matmul, left, right)


@footprint("bmm")
def _batched_product(func: Any, left: Tensor, right: Tensor) -> Step | None:
    if left.shape[-1] != right.shape[max(right.ndim - 2, 0)]:
        return None
    rows, columns = ["row"][: left.ndim - 1], ["column"][: right.ndim - 1]
    labels = [*range(2 - left.ndim, 0), *rows, "sum"], [*range(2 - right.ndim, 0), "sum", *columns]
    output = [*range(2 - max(left.ndim, right.ndim), 0), *rows, *columns]
    return _contraction([left, right], labels, output)


@footprint("addmm baddbmm")
def _product_and_sum(
    func: Any, input: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = left @ right if alpha == 1 else alpha * (left @ right)
    return product.add(input, alpha=beta) if beta else product


@footprint("einsum")
def _einsum_footprint(func: Any, equation: str, *operands: Any) -> Step | None:
    operands = tuple(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    given, arrow, result = equation.replace(" ", "").partition("->")

    def labelled(term: str, ndim: int) -> list[Hashable]:
        """The axes of an ellipsis are numbered from its end, as they broadcast."""
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]

    labels = [labelled(term, t.ndim) for term, t in zip(given.split(","), operands, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    dots = max(sum(isinstance(label, int) for label in own) for own in labels)
    return _contraction(operands, labels, labelled(result, dots + len(result) - 3))


def _contraction(
    operands: Sequence[Tensor], labels: Sequence[Sequence[Hashable]], output: Sequence[Hashable]
) -> Step | None:
    """The step that multiplies labelled axes, and sums over those that `output` lacks."""
    extents: dict[Hashable, int] = {}
    for operand, own in zip(operands, labels, strict=True):
        if len(set(own)) != operand.ndim or operand.dtype != operands[0].dtype:
            return None
        for label, extent in zip(own, operand.shape, strict=True):
            (extents[label],) = broadcast_shape([(extents.get(label, 1),), (extent,)])
    if len(set(output) & extents.keys()) != len(output):
        return None
    links = [
        tuple(
            Link(output.index(label)) if label in output and extent == extents[label] else None
            for label, extent in zip(own, operand.shape, strict=True)
        )
        for operand, own in zip(operands, labels, strict=True)
    ]
    *given, result = ([0, *(1 + [*extents].index(n) for n in own)] for own in (*labels, output))

    def run(*crops: Tensor) -> Tensor:
        return torch.einsum(*(x for pair in zip(crops, given, strict=True) for x in pair), result)

    terms = math.prod(extent for label, extent in extents.items() if label not in output)
    shape = [extents[label] for label in output]
    step = Step(operands, shape, links, run, work=1 + terms / PRODUCTS_PER_ELEMENT)
    step.linear_in = range(len(operands))
    return step


@footprint("scaled_dot_product_attention")
def _attention_footprint(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Step | None:
    """Each window, or whatever else the leading axes count, attends to itself alone."""
    operands = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    if (
        dropout_p
        or options.get("enable_gqa")
        or key.shape[-2:] != (value.shape[-2], query.shape[-1])
    ):
        return None
    lead = broadcast_shape([operand.shape[:-2] for operand in operands[:3]])
    shape, keys = (*lead, query.shape[-2], value.shape[-1]), key.shape[-2]
    links = [(*broadcast(operand.shape[:-2], lead), None, None) for operand in operands[:3]]
    if not is_causal:  # where it is, a query must know its own position
        links[0] = (*links[0][:-2], Link(len(lead)), None)
    if attn_mask is not None:
        scores = torch.Size([*shape[:-1], keys])
        if is_causal or broadcast_shape([attn_mask.shape, scores]) != scores:
            return None
        links.append((*broadcast(attn_mask.shape, scores)[:-1], None))

    def run(*crops: Tensor) -> Tensor:
        given = [lifted(crop, len(shape)) for crop in crops]
        front = broadcast_shape([crop.shape[:-2] for crop in given])  # fused kernels take four axes
        flat = (t.expand(*front, -1, -1).reshape(-1, 1, *t.shape[-2:]) for t in given)
        out = func(*flat, is_causal=is_causal, **options)
        return out.reshape(*front, *out.shape[-2:])

    step = Step(operands, shape, links, run, work=1 + 2 * keys / PRODUCTS_PER_ELEMENT)
    step.unfolds = math.ceil(3 * keys / shape[-1])  # the scores, their softmax and its gradient
    return step


@rule(torch.addmm, Tensor.addmm)
def addmm(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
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
def einsum(context: Context, func: Func, *args: Any) -> Any:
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
    func: Func,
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
    return factors(context, Linear(F.linear, input, weight, bias), flipped)
