"""Rows that are sums of outer products: the gradients of a linear map's weight."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .base import Rows
from .pairs import OverTokens
from .pieces import spans, widened, workspace
from .sketch import Sketch

CANCELLATION = 8.0
"""A squared norm this many times smaller than its terms' is computed again, from the dense row."""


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
        left, right = self.factors()
        left = left[:, :, span].mT
        return left * right if self.tokens == 1 else torch.bmm(left, right)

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

    def gram_cost(self) -> float:
        """Multiply-adds for a row's norm from Gram matrices; the dense row takes `tokens·size`."""
        sides = self.height + (0 if self.shares else self.width)
        return self.tokens**2 * sides * _gram_penalty(self.left.device)

    def prefers_gram(self) -> bool:
        # A dense row is also written and read, which costs about as much as 8 tokens.
        return self.gram_cost() < (self.tokens + 8) * self.size

    def squares(self) -> Tensor:
        if self.tokens == 1:
            left, right = self._wide()
            lengths = vector_norm(left, dim=(1, 2)) * vector_norm(right, dim=(1, 2))
            return lengths.square_()
        if not self.prefers_gram():
            return super().squares()
        wide = self.tokens * (self.height + self.width) * 2 if self.left.is_cuda else 0
        return self.per_row(Outer._squares_by_gram, 2 * self.tokens**2 + wide)  # type: ignore[arg-type]

    def _squares_by_gram(self) -> Tensor:
        left, right = self._wide()
        dtype = left.dtype
        if left.is_cuda:  # float64 has the digits to spare, so nothing waits for a check
            left, right = left.double(), right.double()
        if (rights := self.shared.get("gram")) is None:
            rights = self.shared["gram"] = torch.bmm(right, right.mT)
        # ‖Σ_t g_t a_tᵀ‖² = Σ_st (g_s·g_t)(a_s·a_t)
        terms = torch.bmm(left, left.mT).mul_(rights)
        squares = terms.sum((1, 2))
        if not self.shares:
            self.shared.clear()
        if left.dtype != dtype:
            return squares.clamp_min_(0).to(dtype)
        return redone_where_cancelled(self, squares, terms.diagonal(dim1=1, dim2=2).sum(1))

    def dot(self, matrix: Tensor) -> Tensor:
        def of(part: Outer) -> Tensor:
            left, right = part._wide()
            return (left * (right @ matrix.to(right.dtype).T)).sum((1, 2))

        return self.per_row(of, 2 * self.tokens * self.height)  # type: ignore[arg-type]

    def weighted(self, weights: Tensor) -> Tensor:
        left, right = self._wide()
        weights = weights.to(left).view(-1, 1, 1)
        if self.shares:
            left = (weights.view(1, -1) @ left.flatten(1)).view(1, self.tokens, self.height)
        elif self.height <= self.width:
            left = left * weights
        else:
            right = right * weights
        return left.flatten(0, 1).T @ right.flatten(0, 1)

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


def redone_where_cancelled(rows: Rows, squares: Tensor, terms: Tensor) -> Tensor:
    """`squares`, with the dense form's value wherever `terms`, their own squares, cancelled."""
    doubtful = (squares * CANCELLATION < terms).nonzero().squeeze(1)
    if len(doubtful):
        squares[doubtful] = Rows.squares(rows[doubtful])
    return squares


@cache
def _gram_penalty(device: torch.device) -> float:
    """What float64 costs on a GPU: data-centre chips have it at full speed, and others do not."""
    if device.type != "cuda":
        return 1.0
    major, minor = torch.cuda.get_device_capability(device)
    return 1.5 if minor == 0 and major <= 10 else 32.0
