"""The layout of rows that belong to elements of a function's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Layout


@dataclass(frozen=True)
class PixelLayout(Layout):
    outputs: Sequence[torch.Size] = ()
    """For each output that has rows, its shape in one evaluation."""
    picks: Sequence[Tensor | None] = ()
    """For each, the chosen elements of the flattened output, or None for all."""
    split: bool = False
    """Whether each sample has an evaluation of its own."""

    def elements(self, output: int) -> Tensor:
        """The element that each of one evaluation's rows belongs to, on the CPU."""
        picks = self.picks[output]
        return (
            torch.arange(self.outputs[output].numel(), device="cpu")
            if picks is None
            else picks.cpu()
        )
