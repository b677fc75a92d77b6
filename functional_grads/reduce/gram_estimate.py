"""Every block of inner products, from random directions that all the rows share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..rows import Layout
from .estimate import Estimate, rounding
from .pairs import Gram, require_axis
from .reduction import Reduction, require_count


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GramEstimate(Gram):
    """Given rows, it multiplies them exactly. Forward mode makes its values without any rows."""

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

    def additive(self, values: list[Tensor]) -> int:
        return 1

    def finish_blocks(self, layout: Layout, values: list[Tensor]) -> Any:
        value, stderr = values
        norms = value.detach().diagonal(dim1=1, dim2=2).abs().sqrt()
        slack = 2 * rounding(layout)
        stderr = torch.addcmul(stderr, norms.unsqueeze(2), norms.unsqueeze(1), value=slack)
        return layout.per_row([value, stderr], Estimate._make)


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
