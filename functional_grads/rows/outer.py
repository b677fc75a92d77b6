"""Rows that are sums over tokens, whose inner products need no dense row."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .arithmetic import has_tensor_cores, joined, product, spans, widened, workspace
from .dense import Dense, Rows
from .sketch import Sketch


class OverTokens(Rows):
    """`row = Σ_t left_t right_tᵀ`."""

    tokens: int
    one_hot = False
    """Whether each `left_t` is one-hot, and held as its index."""

    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """`left` and `right`, each with a first axis of `count`."""

    def explicit_inner(self, other: Rows) -> Tensor:
        if isinstance(other, type(self)) and _cheaper_by_tokens(self, other):
            return _by_tokens(self, other)
        return super().explicit_inner(other)


def _cheaper_by_tokens(a: OverTokens, b: OverTokens) -> bool:
    same, left = a is b, 0 if a.one_hot else a.height
    by_tokens = a.count * b.count * a.tokens * b.tokens * (left + a.width + 16)
    making = (a.count * (a.tokens + 8) + (0 if same else b.count * (b.tokens + 8))) * bool(left)
    return by_tokens * (0.6 if same else 1) < (making + a.count * b.count) * a.size


def _by_tokens(a: OverTokens, b: OverTokens) -> Tensor:
    """`⟨Σ_s g_s a_sᵀ, Σ_t h_t b_tᵀ⟩ = Σ_st (g_s·h_t)(a_s·b_t)`, a block of rows at a time."""
    (a_left, a_right), (b_left, b_right) = a.factors(), b.factors()
    out = a_right.new_empty(a.count, b.count)
    side = max(1, math.isqrt(workspace.get() // 16))  # tokens on each side of a block
    for rows in _blocks(a, side):
        for columns in _blocks(b, side):
            if a is b and columns.start < rows.start:
                out[rows, columns] = out[columns, rows].T
                continue
            terms = a_right[rows].flatten(0, 1) @ b_right[columns].flatten(0, 1).T
            if a.one_hot:
                terms *= a_left[rows].reshape(-1, 1) == b_left[columns].reshape(1, -1)
            else:
                terms *= a_left[rows].flatten(0, 1) @ b_left[columns].flatten(0, 1).T
            terms = terms.view(-1, a.tokens, columns.stop - columns.start, b.tokens)
            out[rows, columns] = terms.sum(1).sum(2)
    if a is b and a.tokens > 1:  # `squares` guards against cancellation
        torch.diagonal(out).copy_(a.squares())
    return out


def _blocks(rows: OverTokens, side: int) -> list[slice]:
    step = max(1, side // rows.tokens)
    return [slice(start, min(start + step, rows.count)) for start in range(0, rows.count, step)]


# `‖Σ_t g_t a_tᵀ‖² = Σ_st (g_s·g_t)(a_s·a_t)`, with the dense row's accuracy where terms cancel.
#
# Rounded Gram matrices lose twice the digits that the dense row does. A CPU looks which rows have
# lost any, and makes those densely. On another device looking would be a wait, so there the Gram
# matrices are made without that rounding in the first place. The same goes for factors so large or
# small that their squares leave float32, though the row's do not.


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


# Rows that are sums of outer products: the gradients of a linear map's weight.


_GRAM_START = {True: 2**21, False: 2**31}
"""On a CPU and elsewhere, the multiply-adds that take as long as starting a Gram norm's kernels."""


class Outer(OverTokens):
    """`row = Σ_t left_t right_tᵀ`, from `(count, T, height)` and `(count, T, width)`.

    `right` may have a first axis of 1: all pixels of one forward pass share their layer's input.
    What depends on it alone is then kept in `shared`, from chunk to chunk.
    """

    def __init__(
        self, left: Tensor, right: Tensor, shared: dict[str, Tensor] | None = None
    ) -> None:
        (lefts, self.tokens, self.height), (rights, _, self.width) = left.shape, right.shape
        self.count = max(lefts, rights)
        self.left = left if lefts == self.count else left.expand(self.count, -1, -1)
        self.right, self.shares = right, rights < self.count
        self.shared = shared if self.shares and shared is not None else {}

    def __getitem__(self, rows: slice | Tensor) -> Outer:
        return Outer(self.left[rows], self.right if self.shares else self.right[rows], self.shared)

    def tensors(self) -> list[Tensor]:
        return [self.right, self.left]

    def factors(self) -> tuple[Tensor, Tensor]:
        """Both factors in one wide dtype, each with a first axis of `count`."""
        left, right = self._wide()
        return left, right.expand(self.count, -1, -1) if self.shares else right

    def _wide(self) -> tuple[Tensor, Tensor]:
        left, right = widened(self.left), self.right
        return left, right if right.dtype == left.dtype else right.to(left.dtype)

    def transposed(self) -> Outer:
        return Outer(self.right, self.left)

    def dense(self) -> Tensor:
        return self.band(slice(None))

    def band(self, span: slice) -> Tensor:
        left = self.left if span == slice(None) else self.left[:, :, span]
        if self.tokens == 1:
            return widened(left).mT * self.right
        return product(
            left.mT, self.right.expand(self.count, -1, -1) if self.shares else self.right
        )

    def write(self, out: Tensor) -> None:
        left, right = self.factors()
        if out.dtype != left.dtype or out.stride()[1:] != (self.width, 1):
            super().write(out)
        elif self.tokens == 1:
            torch.mul(left.mT, right, out=out)
        elif out.is_contiguous() or out.is_cuda:
            torch.bmm(left.mT, right, out=out)
        elif self.size >= 2**16:
            for row in range(self.count):
                torch.mm(left[row].mT, right[row], out=out[row])
        else:
            super().write(out)

    def prefers_gram(self) -> bool:
        """Whether norms cost less from the tokens' Gram matrices than from dense rows."""
        on_cpu, sides = self.left.is_cpu, self.height + (0 if self.shares else self.width)
        # A dense row is also written and read, which costs as much as some more tokens.
        dense = (self.tokens + (8 if on_cpu else 64)) * self.size
        by_gram = cost_of_gram(self.left, self.tokens) * self.tokens * sides
        at_once = 4 * self.count * self.size <= workspace.get()
        return by_gram + at_once * _GRAM_START[on_cpu] / max(self.count, 1) < dense

    def squares(self) -> Tensor:
        if self.tokens == 1:
            return squares_of_one_term(self.left, self.right)
        if not self.prefers_gram():
            return super().squares()
        scratch = scratch_of_gram(self.left, self.tokens, self.height + self.width)
        return self.per_row(Outer._squares_by_gram, scratch)  # type: ignore[arg-type]

    def _squares_by_gram(self) -> Tensor:
        left, right = (self.left, self.right) if self._on_tensor_cores() else self._wide()
        if (of_right := self.shared.get("gram")) is None:
            of_right = gram(right)
        if self.shares:
            self.shared["gram"] = of_right
        return squares_by_gram(left, right, of_right)

    def _on_tensor_cores(self) -> bool:
        return has_tensor_cores(self.left) and self.left.dtype == self.right.dtype

    def dot(self, matrix: Tensor) -> Tensor:
        def of(part: Outer) -> Tensor:
            left, right = part._wide()
            return (left * (right @ matrix.to(right.dtype).T)).sum((1, 2))

        return self.per_row(of, 2 * self.tokens * self.height)  # type: ignore[arg-type]

    def weighted(self, weights: Tensor) -> Tensor:
        if self.tokens >= 64 and not self.shares and self._on_tensor_cores():
            return super().weighted(weights)  # a scaled factor would need float32, and lose them
        left, right = self._wide()
        weights = weights.to(left).view(-1, 1, 1)
        if self.shares:
            left = product(weights.view(1, -1), left.flatten(1)).view(1, self.tokens, self.height)
        elif self.height <= self.width:
            left = left * weights
        else:
            right = right * weights
        return product(left.flatten(0, 1).T, right.flatten(0, 1))

    def sketch(self, sketch: Sketch) -> Tensor:
        if not sketch.prefers_factors(self.tokens, self.shares):
            return super().sketch(sketch)

        def of(part: Outer) -> Tensor:
            return sketch.of_factors(*part._wide())

        return self.per_row(of, 5 * self.tokens * sketch.dim)  # type: ignore[arg-type]

    def spread(self, mean: Tensor) -> Tensor:
        # A band at a time: a few rows of every sample stay in cache, where whole rows would not.
        (left, right), out = self.factors(), torch.zeros_like(mean)
        room = left.new_empty(min(self.count * self.size, max(self.width, workspace.get() // 4)))
        for band in spans(self.height, min(self.count, 32) * self.width):
            for span in spans(self.count, mean[band].numel()):
                lefts = left[span, :, band].mT
                gaps = room[: len(lefts) * mean[band].numel()].view(len(lefts), *mean[band].shape)
                if self.tokens == 1:
                    torch.addcmul(mean[band], lefts, right[span], value=-1, out=gaps)
                else:
                    torch.bmm(lefts, right[span], out=gaps).sub_(mean[band])
                out[band] += gaps.square_().sum(0)
        return out
