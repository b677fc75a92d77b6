"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from ..engine.call import nested
from ..engine.chunks import Progress
from ..errors import warn
from ..interpreter import DefaultAutogradMode
from ..reduce.reduction import require_count

Product = Callable[[Tensor], Tensor]
"""A matrix's products with the rows of a `(k, columns)` tensor, as `(k, rows)`."""

_NAME = "Operator.solve"


def solve(
    product: Product, b: Tensor, damping: Any, precondition: Product, tol: float, steps: int | None
) -> Tensor:
    """`(A + damping·I)⁻¹` of each row of `b`, differentiable if `b`, `A` or `damping` is."""
    for name, value in ("damping", damping), ("tol", tol):
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim)
        if not (is_number and 0 <= value < math.inf):
            raise (ValueError if is_number else TypeError)(
                f"{_NAME}: `{name}` is {value!r}. Pass one finite number, at least zero."
            )
    steps = min(10 * b.shape[1] + 10, 10_000) if steps is None else steps
    steps = require_count(steps, "max_steps", _NAME)

    def damped(x: Tensor) -> Tensor:
        return product(x).to(x) + damping * x

    solved = partial(_solved, damped, precondition, tol, steps)
    if nested():  # the enclosing transform follows the iterations
        return solved(b)[0]
    x, residual = solved(b)
    return _Implicit.apply(residual, x, solved) if residual.requires_grad else x


class _Implicit(torch.autograd.Function):
    """The solution `x`, with its derivative `dx = A⁻¹ d(b - A x)`, in which `x` is a constant."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, solved: Any) -> Tensor:
        ctx.solved = solved
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{_NAME}: its result can be differentiated only once. Leave out create_graph=True."
            )
        return ctx.solved(grad)[0], None, None


def _solved(A: Product, M: Product, tol: float, steps: int, b: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `b - A x`. Where rounding leaves that above `tol`, the iterations start anew."""
    scale = vector_norm(b.detach(), dim=1, keepdim=True)
    scale = torch.where(scale == 0, 1, scale)
    x, residual, error, left = torch.zeros_like(b), b, math.inf, steps
    with Progress(_NAME, None, None, unit="step") as progress:
        while True:
            with DefaultAutogradMode(nested() and torch.is_grad_enabled()):
                step, bent = _iterated(A, M, residual / scale, tol, left, progress)
                x, left = x + scale * step, steps - progress.done
            residual, before = b - A(x), error
            errors = vector_norm(residual.detach() / scale, dim=1)
            error = float(errors.max()) if len(b) else 0.0
            if bent or not (left and tol < error < before / 2):
                break
    if bent:
        cause = "it has met negative curvature, so the matrix is not positive definite"
        remedy = "Raise `damping`, or take gauss_newton_operator in place of a Hessian"
    elif not math.isfinite(error):
        cause, remedy = "`b` or a product is not finite", "Look for a NaN in `b` and in `fn`"
    elif left:
        cause, remedy = "rounding keeps it from converging", "Raise `tol` or `damping`"
    else:
        cause = "it did not converge"
        remedy = "Raise `max_steps` or `damping`, or pass a `preconditioner`; A must be symmetric"
    if bent or not error <= tol:
        warn(
            f"{_NAME}: {cause}. After {steps - left} steps the relative residual is {error:.3g}, "
            f"and `tol` is {tol:.3g}. {remedy}."
        )
    return x, residual


def _iterated(
    A: Product, M: Product, r: Tensor, tol: float, steps: int, progress: Progress
) -> tuple[Tensor, bool]:
    """`A⁻¹ r`, and whether any direction had no positive curvature. A row that is done rests."""
    x, p, bent = torch.zeros_like(r), M(r), torch.zeros_like(r[:, 0], dtype=torch.bool)
    rz = vecdot(r, p)
    for _ in range(steps):
        live = ((vector_norm(r, dim=1) > tol) & (rz > 0) & ~bent).nonzero()[:, 0]
        if not len(live):
            break
        Ap = torch.zeros_like(p).index_copy(0, live, A(p[live])) if len(live) < len(p) else A(p)
        curvature = vecdot(p, Ap)
        bent = bent.index_copy(0, live, curvature[live] <= 0)
        alpha = _ratio(rz, curvature)
        x, r = x.addcmul(alpha, p), r.addcmul(alpha, Ap, value=-1)
        z, before = M(r), rz
        rz = vecdot(r, z)
        p = z.addcmul(_ratio(rz, before), p)
        progress.advance(1)
    return x, bool(bent.any())


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """A column of quotients, with zero where `below` is not positive."""
    stops = below <= 0
    return (above / below.masked_fill(stops, 1)).masked_fill(stops, 0)[:, None]
