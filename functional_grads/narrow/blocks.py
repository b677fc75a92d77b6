"""Small blocks of the Gram matrix of a pass's rows."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.passes import Pass
from ..reduce.measures import Norm
from ..reduce.metric import Measured
from ..reduce.reduction import Reduction
from ..routes.pixels import pull_rows
from ..rows import Dense, Outer, Rows, spans, workspace
from ..rows.whitening import Scaled

ROOT_WORKSPACES = 6
"""The room for the roots of a metric that weighs each element in its own way."""


class Each(NamedTuple):
    """A fold that is one function."""

    add: Callable[[int, Rows], None]

    def close(self) -> None:
        pass


def pull(forward: Pass, elements: Tensor, fold: Each, mixes: Tensor | None = None) -> None:
    """Give `fold` the rows of `s` elements of the output, or with `(n, s)` `mixes`, those `n`
    combinations of them."""
    (output,) = forward.outputs
    seeds = torch.zeros(len(elements), len(output), dtype=output.dtype, device=output.device)
    seeds.scatter_(1, elements.to(output.device).unsqueeze(1), 1)
    pull_rows(forward, 0, seeds if mixes is None else mixes.to(seeds) @ seeds, fold)


@dataclass(frozen=True)
class Grams:
    """Inner products of a pass's rows under some reductions' metrics, less the `skipped` leaves.

    They come as `(layers, s, s)`: a layer for each reduction, or for each leaf with `per_leaf`.
    """

    forward: Pass
    reductions: Sequence[Measured]
    skipped: Container[int]
    roots: dict[tuple[int, int], Tensor]
    """By leaf and metric, what `_shortened` keeps for the pass's later tiles."""

    @staticmethod
    def layers(reductions: Sequence[Reduction], leaves: int) -> list[range]:
        """Each reduction's."""
        counts = (leaves if isinstance(r, Norm) and r.per_leaf else 1 for r in reductions)
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def __call__(self, elements: Tensor, mixes: Tensor | None = None) -> Tensor:
        call, side = self.forward.call, len(elements if mixes is None else mixes)
        layers = self.layers(self.reductions, len(call.leaves))
        out = torch.zeros(layers[-1].stop, side, side, dtype=call.layout.wide, device=call.device)

        def add(leaf: int, rows: Rows) -> None:
            by_metric: dict[int, Tensor] = {}
            for reduction, own in zip(self.reductions, layers, strict=True):
                if leaf not in self.skipped:
                    if (key := id(reduction.metric)) not in by_metric:
                        whitened = self._shortened(reduction.whitened(leaf, rows), (leaf, key))
                        by_metric[key] = whitened.inner(whitened).to(out)
                    out[own[leaf % len(own)]] += by_metric[key]

        pull(self.forward, elements, Each(add), mixes)
        return out

    def _shortened(self, rows: Rows, key: tuple[int, int]) -> Rows:
        """Rows with the same inner products: `Gᵀ A = Gᵀ Rᵀ Qᵀ`, and the shared `Q` drops out.

        Under a scale for each element, each line of the leaf has an `A` of its own.
        """
        outer = rows.rows if isinstance(rows, Scaled) else rows
        if not (isinstance(outer, Outer) and outer.shares and outer.tokens < outer.width):
            return rows
        left, right = outer.factors()[0], outer.factors()[1][0]
        if not isinstance(rows, Scaled):
            if key not in self.roots:
                self.roots[key] = _root(right)
            return Dense(self.roots[key] @ left)
        if key not in self.roots:
            kept = sum(root.nbytes for root in self.roots.values() if root.dim() == 3)
            nbytes = outer.height * outer.tokens**2 * left.element_size()
            if 2 * outer.tokens > outer.width or kept + nbytes > ROOT_WORKSPACES * workspace.get():
                return rows
            bands = spans(outer.height, 2 * right.numel())
            self.roots[key] = torch.cat([_root(right * rows.scale[b, None]) for b in bands])
        lines = torch.bmm(left.permute(2, 0, 1).contiguous(), self.roots[key].mT)
        return Dense(lines.transpose(0, 1).contiguous())


def _root(tokens: Tensor) -> Tensor:
    """`R` with `Rᵀ R = tokens @ tokensᵀ`."""
    return torch.linalg.qr(tokens.mT, mode="r").R
