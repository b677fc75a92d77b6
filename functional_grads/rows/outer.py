"""Rows that are sums of outer products: the gradients of a linear map's weight."""

from __future__ import annotations

import torch
from torch import Tensor

from .cancellation import cost_of_gram, gram, scratch_of_gram, squares_by_gram, squares_of_one_term
from .pairs import OverTokens
from .pieces import spans, widened, workspace
from .products import has_tensor_cores, product
from .sketch import Sketch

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
