"""A random projection of each row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from ..rows import Layout, Rows, Sketch
from .base import Chunk, Reduction, require_count

_sketch = lru_cache(maxsize=1024)(Sketch.draw)


@dataclass(frozen=True, repr=False)
class Project(Reduction):
    dim: int
    seed: int

    def __repr__(self) -> str:
        return f"project({self.dim}, seed={self.seed})"

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * self.dim * layout.wide.itemsize

    def sketch(self, layout: Layout, leaf: int) -> Sketch:
        spec = layout.leaves[leaf]
        return _sketch(spec.height, spec.width, self.dim, f"{self.seed} {leaf}", spec.device)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.accumulate(0, rows.sketch(self.sketch(chunk.layout, leaf)))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0]]


def project(dim: int, seed: int = 0) -> Reduction:
    """A random projection of each row, `row @ P`, that keeps inner products in expectation.

    The result is `(*R, dim)`. `P` is a TensorSketch, which is never built. It depends only on
    `dim`, `seed` and the leaves' order and shapes, so projections from different calls, chunk
    sizes, routes and devices can be compared. A cosine is off by about `dim ** -0.5`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(300, 1))
        >>> fg.per_sample_grad(f, reduce=fg.reduce.project(16))(params, torch.randn(5, 300)).shape
        torch.Size([5, 16])

    Args:
        dim: The length of a projected row. Powers of two are fastest.
        seed: Which projection.
    """
    return Project(require_count(dim, "dim", "project"), require_count(seed, "seed", "project", 0))
