"""`‖Σ_t g_t a_tᵀ‖² = Σ_st (g_s·g_t)(a_s·a_t)`, with the dense row's accuracy where terms cancel.

Rounded Gram matrices lose twice the digits that the dense row does. A CPU looks which rows have
lost any, and makes those densely. On another device looking would be a wait, so there the Gram
matrices are made without that rounding in the first place.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .base import Dense
from .pieces import joined, spans, widened
from .products import has_tensor_cores, product

_CANCELLATION = 8.0
"""A squared norm this many times smaller than its terms' is computed again."""
_GRID = 2.0**-11
"""A vector of length 1 on this grid is exact in TF32, and its inner products are in float32."""


def cost_of_gram(factor: Tensor, tokens: int) -> float:
    """Multiply-adds for each element of a factor; on a GPU, a pass over memory counts as 64."""
    if factor.is_mps:  # it has no float64 to add the parts up in
        return float("inf")
    return 4 * tokens + 8 * 64 if _is_sliced(factor) else tokens


def scratch_of_gram(factor: Tensor, tokens: int, sides: int) -> int:
    """The elements of temporaries for one row."""
    return 10 * tokens**2 + 5 * tokens * sides if _is_sliced(factor) else 2 * tokens**2


def gram(factor: Tensor) -> Tensor:
    """`(count, T, T)`: the inner products of each row's tokens."""
    return sliced_gram(widened(factor)) if _is_sliced(factor) else product(factor, factor.mT)


def squares_by_gram(left: Tensor, right: Tensor, of_right: Tensor) -> Tensor:
    """`(count,)`, from both factors and `gram(right)`."""
    terms = gram(left).mul_(of_right)
    squares = terms.sum((1, 2))
    if _is_sliced(left):
        return squares.clamp_min_(0).float()
    apart = terms.diagonal(dim1=1, dim2=2).sum(1)
    if left.is_cpu:
        return torch.ops.functional_grads.redo_cancelled(squares, apart, left, right)
    # Float64 has digits to spare. Half-precision factors have lost more than this margin, which
    # keeps the norm from falling short where tensor cores truncate their sums.
    margin = (left.shape[2] + right.shape[2]) * 2.0**-28 if has_tensor_cores(left) else 0
    return squares.add_(apart, alpha=margin).clamp_min_(0)


def sliced_gram(factor: Tensor) -> Tensor:
    """`gram` in float64, to about 37 bits, from four float32 products (Ozaki's scheme)."""
    high = _leading(factor)
    rest = factor - high
    middle = _leading(rest)
    exact = torch.bmm(high, high.mT).double()
    cross = torch.bmm(high, middle.mT).double()
    cross += torch.bmm(high, (rest - middle).mT)
    return exact.add_(cross).add_(cross.mT).add_(torch.bmm(rest, rest.mT))


def _leading(factor: Tensor) -> Tensor:
    """Each token rounded to `_GRID` times the power of two above its length."""
    lengths = vector_norm(factor, dim=2, keepdim=True).clamp_min_(2.0**-100)
    step = (lengths / torch.frexp(lengths).mantissa).mul_(_GRID)
    return (factor / step).round_().mul_(step)


def _is_sliced(factor: Tensor) -> bool:
    return not (factor.is_cpu or factor.dtype == torch.float64 or has_tensor_cores(factor))


def _redo_cancelled(squares: Tensor, apart: Tensor, left: Tensor, right: Tensor) -> Tensor:
    doubtful, squares = (squares * _CANCELLATION < apart).nonzero().squeeze(1), squares.clone()
    if len(doubtful):
        right, size = right.expand(len(left), -1, -1), left.shape[2] * right.shape[2]
        groups = [doubtful[span] for span in spans(len(doubtful), size)]
        squares[doubtful] = joined([Dense(product(left[g].mT, right[g])).squares() for g in groups])
    return squares


# A CPU kernel of its own, so that a recording holds the choice of rows and not one outcome of it.
_library = torch.library.Library("functional_grads", "FRAGMENT")
_library.define("redo_cancelled(Tensor squares, Tensor apart, Tensor left, Tensor right) -> Tensor")
_library.impl("redo_cancelled", _redo_cancelled, "CPU")
_library.impl("redo_cancelled", lambda squares, *_: torch.empty_like(squares), "Meta")
