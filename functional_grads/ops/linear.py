"""`F.linear`: a row is `Σ_t g_t a_tᵀ`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..rows import Dense, Outer, Rows, onednn, widened, workspace
from .footprints.links import aligned
from .footprints.step import PRODUCTS_PER_ELEMENT, Cut, Step
from .registry import Context, Operation, spellings
from .taps.function import Function
from .taps.tape import Site


class Linear(NamedTuple):
    func: Callable[..., Any]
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
        linear = F.linear if site.batch is None else _linear
        out = linear(x, matrix.t() if flipped else matrix, shift)
        saved = [] if site.weights[0].leaf is None else [x]
        if saved and x.dtype != out.dtype:  # under autocast
            saved = [x.to(out.dtype)]
        return site.leave(out, (of_weight, bias_rows), *saved, kind=("linear", flipped))


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN where that is faster and only `x` is differentiated."""
    constant = not matrix.requires_grad and (bias is None or not bias.requires_grad)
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

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        return [grad @ self.weight]

    def weights(self) -> Sequence[Tensor | None]:
        return self.weight, self.bias

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Rows | Tensor:
        grad, crop = (t.reshape(len(t), -1, t.shape[-1]) for t in (grad, crop))
        return grad.sum(1) if place else Outer(grad, crop)
