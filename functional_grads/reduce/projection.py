"""A random projection of each row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakSet

from torch import Tensor

from ..errors import warn
from ..parameter_names import out_of_order
from ..rows import Layout, Rows, Sketch
from .metric import Measured
from .reduction import Chunk, Reduction, require_count

_sketch = lru_cache(maxsize=1024)(Sketch.draw)
_warned: WeakSet[Project] = WeakSet()


@dataclass(frozen=True, repr=False, eq=False)
class Project(Measured):
    dim: int
    seed: int

    def __repr__(self) -> str:
        return self.spelled("project", str(self.dim), f"seed={self.seed}")

    def bind(self, layout: Layout) -> Project:
        if self not in _warned and (name := out_of_order(layout.template)) is not None:
            _warned.add(self)
            warn(
                f"project: {name!r} comes in another order than in the model, so this projection "
                "cannot be compared with one of make_pure's own `params`. To restore the order, "
                "pass {name: params[name] for name in original}."
            )
        return super().bind(layout)

    def result_bytes(self, layout: Layout) -> int:
        return layout.count * self.dim * layout.wide.itemsize

    def sketch(self, layout: Layout, leaf: int) -> Sketch:
        spec = layout.leaves[leaf]
        return _sketch(spec.height, spec.width, self.dim, f"{self.seed} {leaf}", spec.device)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        sketch = self.sketch(chunk.layout, leaf)
        chunk.accumulate(0, self.measured(leaf, rows, lambda r: r.sketch(sketch), symmetric=True))

    def close(self, chunk: Chunk) -> list[Tensor]:
        return [chunk.pieces[0]]


def project(dim: int, seed: int = 0, *, metric: Any = None) -> Reduction:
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
        metric: `M`, as in `norm`. It projects `M^½ @ row`, so products estimate `r_i @ M @ r_j`.
    """
    dim, seed = require_count(dim, "dim", "project"), require_count(seed, "seed", "project", 0)
    return Project(dim, seed, metric=metric)
