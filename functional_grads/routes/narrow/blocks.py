"""Small blocks of the Gram matrix of a pass's rows."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ...engine.passes import Pass
from ...rows import Rows, shortened
from ..pixels import pull_rows

Scope = Callable[[], AbstractContextManager[None]]


class _GramFold:
    def __init__(self, total: Tensor, skipped: Container[int], aside: Scope) -> None:
        self.total, self.skipped, self.aside = total, skipped, aside

    def add(self, leaf: int, rows: Rows) -> None:
        if leaf not in self.skipped:
            with self.aside():
                rows = shortened(rows)
                self.total[leaf if len(self.total) > 1 else 0] += rows.inner(rows).to(self.total)

    def close(self) -> None:
        pass


def gram(
    forward: Pass,
    elements: Tensor,
    skipped: Container[int],
    apart: bool,
    aside: Scope = nullcontext,
    mixes: Tensor | None = None,
) -> Tensor:
    """`(leaves or 1, s, s)`: the inner products of the rows of `s` elements of the output.

    The products are taken inside `aside()`, so that a meter can count them apart. With
    `mixes`, `(n, s)`, they are of those `n` combinations of the rows.
    """
    call, (output,) = forward.call, forward.outputs
    seeds = torch.zeros(len(elements), len(output), dtype=output.dtype, device=output.device)
    seeds.scatter_(1, elements.to(output.device).unsqueeze(1), 1)
    seeds = seeds if mixes is None else mixes.to(seeds) @ seeds
    shape = len(call.leaves) if apart else 1, len(seeds), len(seeds)
    fold = _GramFold(torch.zeros(shape, dtype=call.layout.wide, device=call.device), skipped, aside)
    pull_rows(forward, 0, seeds, fold)
    return fold.total
