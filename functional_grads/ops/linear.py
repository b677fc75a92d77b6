"""`F.linear`: a row is `Σ_t g_t a_tᵀ`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Dense, Outer, Rows, widened
from .footprints.links import aligned
from .footprints.step import PRODUCTS_PER_ELEMENT, Cut, Step
from .registry import Operation, spellings
from .rule_context import Context
from .taps.one_forward import WithBackward, shares_forward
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
    site = Site.of(context, weight, bias)
    if site is None or not site.takes(input) or not input.numel():
        return NotImplemented
    matrix, shift = site.values
    matrix, few = matrix.t() if flipped else matrix, None
    shared: dict[str, Tensor] = {}
    if site.batch is None and shares_forward(context, input):
        few = None if any(map(_requires_grad, site.values)) else FewTokens(matrix)

    def of_weight(g: Tensor, a: Tensor) -> Rows:
        g, a = _tokens(g, outputs), _tokens(a, inputs)
        rows = (few and few.rows(g, a)) or Outer(g, a, shared)
        return rows.transposed() if flipped else rows

    with site:
        x = site.enter(input)
        out = F.linear(x if few is None else x.detach(), matrix, shift)
        if few is not None:
            out = WithBackward.apply([out], few.pull, x)
        saved = (
            [] if site.weights[0].leaf is None else [x if x.dtype == out.dtype else x.to(out.dtype)]
        )
        return site.leave(out, (of_weight, bias_rows), *saved, kind=("linear", flipped))


def _tokens(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor.reshape(tensor.shape[0], -1, width)


def bias_rows(g: Tensor, *_: Tensor) -> Rows:
    rows, outputs = g.shape[0], g.shape[-1]
    if g.numel() > rows * outputs:
        g = _tokens(widened(g), outputs).sum(1)
    return Dense(g.reshape(rows, outputs, 1))


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


class FewTokens:
    """A linear map's backward, where each cotangent may be zero at all but one token.

    That is so from a pixel back to the last layer that mixes tokens. Looking costs a wait on a
    GPU, and is given up after the first cotangents that are not so.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.looking = weight, weight.device.type == "cpu"
        self._found: tuple[Tensor, Tensor] | None = None

    def single(self, g: Tensor) -> tuple[Tensor, Tensor] | None:
        """From `(rows, T, outputs)`: each row's token and its `(rows, outputs)` cotangent there."""
        if self.looking and g.shape[1] > 1 and self._used(g[:1]).sum() <= 1:
            used = self._used(g)
            if used.sum(1).max() <= 1:
                tokens = used.byte().argmax(1)
                return tokens, g[torch.arange(len(g), device=g.device), tokens]
        self.looking = False
        return None

    @staticmethod
    def _used(g: Tensor) -> Tensor:
        return (g.amax(2) != 0) | (g.amin(2) != 0)

    def rows(self, g: Tensor, a: Tensor) -> Outer | None:
        """The weight's rows, as one outer product each. The tap asks just before `pull`."""
        self._found = self.single(g)
        if self._found is None:
            return None
        return Outer(self._found[1].unsqueeze(1), a[0, self._found[0]].unsqueeze(1))

    def pull(self, grads: Tensor) -> list[Tensor]:
        g = grads.reshape(len(grads), -1, grads.shape[-1])
        single, self._found = self._found or self.single(g), None
        if single is None:
            return [grads @ self.weight]
        out = g.new_zeros(*g.shape[:2], self.weight.shape[1])
        out[torch.arange(len(g), device=g.device), single[0]] = single[1] @ self.weight
        return [out.view(*grads.shape[:-1], -1)]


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
