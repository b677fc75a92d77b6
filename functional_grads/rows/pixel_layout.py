"""The layout of rows that belong to elements of a function's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Layout

Picks = Tensor | list[Tensor] | None
"""The chosen elements of a flattened output: some, a list of each sample's own, or all."""


@dataclass(frozen=True)
class PixelLayout(Layout):
    outputs: Sequence[torch.Size] = ()
    """For each output that has rows, its shape in one evaluation."""
    picks: Sequence[Picks] = ()
    split: bool = False
    """Whether each sample has an evaluation of its own."""

    @property
    def ragged(self) -> bool:
        """Whether the samples differ in which elements have rows."""
        return any(isinstance(picks, list) for picks in self.picks)

    def elements(self, output: int, sample: int) -> Tensor:
        """The element that each of one evaluation's rows belongs to, on the CPU."""
        picks = self.picks[output]
        if picks is None:
            return torch.arange(self.outputs[output].numel(), device="cpu")
        return (picks[sample] if isinstance(picks, list) else picks).cpu()
