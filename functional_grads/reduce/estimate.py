"""Norms and blocks of inner products, estimated from random directions that all rows share.

Forward mode makes the estimates without any rows. Given rows, these reductions are exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rows import Layout, Rows, root
from .metric import Measured
from .pairs import Gram, require_axis
from .reduction import Chunk, Reduction, require_count


class Estimate(NamedTuple):
    """Estimated values and their standard errors, in one shape."""

    value: Tensor
    stderr: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class NormEstimate(Measured):
    exact = False
    probes: int
    seed: int

    def __repr__(self) -> str:
        return self.spelled("norm_estimate", f"probes={self.probes}", f"seed={self.seed}")

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.accumulate(0, self.squares(leaf, rows))

    def close(self, chunk: Chunk) -> list[Tensor]:
        value = root(chunk.pieces[0])
        return [value, torch.zeros_like(value)]

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        value, stderr = values
        return layout.per_row([value, stderr + value.detach() * _rounding(layout)], Estimate._make)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GramEstimate(Gram):
    exact = False
    probes: int
    seed: int

    def __repr__(self) -> str:
        options = str(self.block), f"probes={self.probes}", f"seed={self.seed}"
        return self.spelled("gram_estimate", *options)

    def result_bytes(self, layout: Layout) -> int:
        return 2 * super().result_bytes(layout)

    def values(self, products: Tensor) -> list[Tensor]:
        return [products, torch.zeros_like(products)]

    def finish_blocks(self, layout: Layout, values: list[Tensor]) -> Any:
        value, stderr = values
        norms = value.detach().diagonal(dim1=1, dim2=2).abs().sqrt()
        slack = 2 * _rounding(layout)
        stderr = torch.addcmul(stderr, norms.unsqueeze(2), norms.unsqueeze(1), value=slack)
        return layout.per_row([value, stderr], Estimate._make)


def _rounding(layout: Layout) -> float:
    """A norm's relative error where no probe adds any."""
    eps = max(torch.finfo(leaf.dtype).eps for leaf in layout.leaves)
    return min(eps**0.6, 4 * eps + 1e-4)


def norm_estimate(probes: int = 256, seed: int = 0, *, metric: Any = None) -> Reduction:
    """Each row's norm from random directions `v`: `mean(dot(row, v) ** 2 for v in probes).sqrt()`.

    The result has `.value` and `.stderr`, each of shape `R`. Under `pixel_jacobian` a direction
    serves every pixel at once, so the cost does not grow with their number. The directions that
    the rows share most are counted exactly, and the relative error is at most about
    `(2 * probes) ** -0.5`. Where making the rows costs less (few pixels, or `per_sample_grad`), the
    norms are exact and `.stderr` is only rounding.

    Examples:
        >>> import torch, functional_grads as fg
        >>> _ = torch.manual_seed(0)
        >>> f, params = fg.make_pure(torch.nn.Conv2d(16, 2, 3))
        >>> x = torch.randn(1, 16, 20, 20)
        >>> estimate = fg.pixel_jacobian(f, reduce=fg.reduce.norm_estimate(64))(params, x)
        >>> exact = fg.pixel_jacobian(f, reduce=fg.reduce.norm())(params, x)
        >>> bool(((estimate.value - exact).abs() < 2 * estimate.stderr).float().mean() > 0.9)
        True

    Args:
        probes: The budget: it costs as much as this many directions through all the leaves.
        seed: Which directions. They do not depend on the chunk size.
        metric: `M`, as in `norm`.
    """
    owner = "norm_estimate"
    probes, seed = require_count(probes, "probes", owner), require_count(seed, "seed", owner, 0)
    return NormEstimate(probes, seed, metric=metric)


def gram_estimate(block: int, probes: int = 256, seed: int = 0, *, metric: Any = None) -> Reduction:
    """`gram(block=block)` from random directions `v` of covariance `M`. For one block's rows `J`:

        mean(torch.outer(J @ v, J @ v) for v in probes)

    The result has `.value` and `.stderr`, each shaped like `gram`'s. Every block is positive
    semi-definite. It works as `norm_estimate` does, at about that cost and with twice its relative
    error on the diagonal, and is exact where making the rows costs less.

    Examples:
        >>> import torch, functional_grads as fg
        >>> _ = torch.manual_seed(0)
        >>> f, params = fg.make_pure(torch.nn.Conv2d(16, 2, 3))
        >>> x = torch.randn(1, 16, 20, 20)
        >>> value, stderr = fg.pixel_jacobian(f, reduce=fg.reduce.gram_estimate(1, 64))(params, x)
        >>> exact = fg.pixel_jacobian(f, reduce=fg.reduce.gram(block=1))(params, x)
        >>> value.shape, bool(((value - exact).abs() < 2 * stderr).float().mean() > 0.9)
        (torch.Size([1, 18, 18, 2, 2]), True)

    Args:
        block: The axis of the rows' shape along which a block's rows lie.
        probes: The budget: it costs as much as this many directions through all the leaves.
        seed: Which directions. They do not depend on the chunk size.
        metric: `M`, as in `norm`.
    """
    owner = "gram_estimate"
    probes, seed = require_count(probes, "probes", owner), require_count(seed, "seed", owner, 0)
    return GramEstimate(
        require_axis(block, "block", owner), probes=probes, seed=seed, metric=metric
    )
