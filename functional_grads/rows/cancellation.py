"""`‖Σ_t g_t a_tᵀ‖² = Σ_st (g_s·g_t)(a_s·a_t)`, with the dense row's accuracy where terms cancel.

Rounded Gram matrices lose twice the digits that the dense row does. A CPU looks which rows have
lost any, and makes those densely. On another device looking would be a wait, so there the Gram
matrices are made without that rounding in the first place. The same goes for factors so large or
small that their squares leave float32, though the row's do not.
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


def squares_of_one_term(left: Tensor, right: Tensor) -> Tensor:
    """`(count,)`: `‖g aᵀ‖² = ‖g‖²‖a‖²`."""
    wide = torch.float32 if left.is_mps else torch.float64
    lengths = vector_norm(left, dim=(1, 2), dtype=wide) * vector_norm(right, dim=(1, 2), dtype=wide)
    return lengths.square_() if left.dtype == wide else lengths.square_().float()


def squares_by_gram(left: Tensor, right: Tensor, of_right: Tensor) -> Tensor:
    """`(count,)`, from both factors and `gram(right)`."""
    of_left = gram(left)
    if left.is_cpu and not _is_sliced(left):
        return torch.ops.functional_grads.checked_squares(of_left, of_right, left, right)
    squares = (of_left * of_right).sum((1, 2)).clamp_min_(0)
    if not has_tensor_cores(left):
        return squares.to(left.dtype)
    # Half-precision factors have lost more than this margin. It keeps the norm from falling short
    # where tensor cores truncate their sums, or these underflow.
    lefts, rights, sides = _diagonal(of_left), _diagonal(of_right), left.shape[2] + right.shape[2]
    margin = torch.add(lefts * rights, lefts + rights, alpha=2.0**-98).sum(1)
    return squares.add_(margin, alpha=sides * 2.0**-28)


def sliced_gram(factor: Tensor) -> Tensor:
    """`gram` in float64, to about 37 bits, from four float32 products (Ozaki's scheme)."""
    units = _power_of_two(vector_norm(factor, torch.inf, dim=2, keepdim=True))
    high = _leading(scaled := factor / units)
    rest = scaled.sub_(high)
    middle = _leading(rest)
    found = torch.bmm(high, high.mT).double()
    cross = torch.bmm(high, middle.mT).double()
    cross += torch.bmm(high, (rest - middle).mT)
    found.add_(cross).add_(cross.mT).add_(torch.bmm(rest, rest.mT))
    return found.mul_(units).mul_(units.mT)


def _leading(factor: Tensor) -> Tensor:
    """Each token rounded to `_GRID` times the power of two above its length."""
    step = _power_of_two(vector_norm(factor, dim=2, keepdim=True)).mul_(_GRID)
    return (factor / step).round_().mul_(step)


def _power_of_two(sizes: Tensor) -> Tensor:
    sizes = sizes.clamp_min(2.0**-100)
    return sizes / torch.frexp(sizes).mantissa


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)


def _is_sliced(factor: Tensor) -> bool:
    return not (factor.is_cpu or factor.dtype == torch.float64 or has_tensor_cores(factor))


def _checked_squares(of_left: Tensor, of_right: Tensor, left: Tensor, right: Tensor) -> Tensor:
    squares, lefts, rights = (
        (of_left * of_right).sum((1, 2)),
        _diagonal(of_left),
        _diagonal(of_right),
    )
    underflow = torch.finfo(squares.dtype).tiny * 2.0**40  # what it may hide, with room to spare
    least = torch.add(lefts * rights, lefts + rights, alpha=underflow).sum(1).div_(_CANCELLATION)
    doubtful = (~((squares >= least) & (squares < torch.inf))).nonzero().squeeze(1)
    if len(doubtful):  # rows that are plainly zero are common, and right as they are
        doubtful = doubtful[left[doubtful].flatten(1).any(1) | (squares[doubtful] != 0)]
    if len(doubtful):
        right, size = right.expand(len(left), -1, -1), left.shape[2] * right.shape[2]
        groups = [doubtful[span] for span in spans(len(doubtful), size)]
        squares[doubtful] = joined([Dense(product(left[g].mT, right[g])).squares() for g in groups])
    return squares


# A CPU kernel of its own, so that a recording holds the choice of rows and not one outcome of it.
_library = torch.library.Library("functional_grads", "FRAGMENT")
_library.define(
    "checked_squares(Tensor of_left, Tensor of_right, Tensor left, Tensor right) -> Tensor"
)
_library.impl("checked_squares", _checked_squares, "CPU")
_library.impl("checked_squares", lambda of_left, *_: of_left.new_empty(of_left.shape[:1]), "Meta")
