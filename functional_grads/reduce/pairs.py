"""Inner products between rows. `engine.panels` decides which rows to hold for them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..rows import Layout, Rows
from .base import Chunk, Reduction


class Gram(Reduction):
    kind = "pairs"
    holds = paired = True

    def __repr__(self) -> str:
        return "gram()"

    def result_bytes(self, layout: Layout) -> int:
        return layout.count**2 * layout.wide.itemsize

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.accumulate(0, rows.inner(rows))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0]]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        return values[0]


def gram() -> Reduction:
    """Every pair of rows' inner product, `rows @ rows.T`: the empirical NTK.

    The result is `(N, N)`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=fg.reduce.gram())(x)
        tensor([[25.,  4.],
                [ 4.,  1.]])
    """
    return Gram()
