"""Small blocks of the Gram matrix of a pass's rows."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.passes import Pass
from ...reduce.base import Reduction
from ...reduce.measures import Norm
from ...reduce.metric import Measured
from ...rows import Rows, shortened
from ..pixels import pull_rows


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


class Grams(NamedTuple):
    """Inner products of a pass's rows under some reductions' metrics, less the `skipped` leaves.

    They come as `(layers, s, s)`: a layer for each reduction, or for each leaf with `per_leaf`.
    """

    forward: Pass
    reductions: Sequence[Measured]
    skipped: Container[int]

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
                        whitened = shortened(reduction.whitened(leaf, rows))
                        by_metric[key] = whitened.inner(whitened).to(out)
                    out[own[leaf % len(own)]] += by_metric[key]

        pull(self.forward, elements, Each(add), mixes)
        return out
