"""The narrow route. If `out = L z`, a row of `out` is a few rows of `z`, recombined:

    ‖J_i‖² = L_i (J_z J_zᵀ) L_iᵀ + ‖∂out_i / ∂(the leaves after z)‖²

So it takes a backward pass for each element of `z`, and small blocks of their Gram matrix.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.budget import Cost
from ...engine.chunks import chunks
from ...engine.heap import keep_freed_pages
from ...engine.meter import Meter
from ...engine.passes import Pass
from ...engine.probe import measure
from ...engine.route import AllAtOnce, Run, Values
from ...errors import Unsupported
from ...reduce.base import Reduction
from ...reduce.measures import Norm
from ..pixels import PixelCall
from .blocks import gram
from .cut import NumberedPass
from .tail import Tail, read_tail
from .tiles import Tiles

_FEWEST_ROWS = 256
_LEAST_GAIN = 1.5
_NOT_WIDE = "the last operations do not widen a small tensor linearly"
_TILE = {"cpu": 64, "cuda": 256}  # elements: a Gram block's cost for each grows with their number


@dataclass
class _Analysis:
    """One evaluation, understood."""

    forward: Pass
    tiles: Tiles
    tail: dict[int, Tensor]
    """The squared norms for each leaf after the narrow point."""
    peak: int


class Narrow(AllAtOnce):
    name = "narrow"

    @staticmethod
    def serves(reductions: Sequence[Reduction]) -> bool:
        return bool(reductions) and all(
            isinstance(reduction, Norm) and reduction.metric is None for reduction in reductions
        )

    def __init__(self, call: PixelCall, reductions: Sequence[Any]) -> None:
        self.call, self._note = call, ""
        self.apart = any(reduction.per_leaf for reduction in reductions)

    def notes(self) -> list[str]:
        return [self._note]

    def whole(self, run: Run) -> Values:
        call, squares = self.call, None
        for sample in call.samples:
            own = self._squares(self._analysed(sample))
            if squares is None:
                squares = own.new_empty(len(own), call.layout.count)
            for rows, part in call.rows_of(sample):
                squares[:, rows] = own[:, part]
        assert squares is not None
        reductions: Sequence[Any] = run.reductions
        return [list(squares.sqrt()) if r.per_leaf else [squares.sum(0).sqrt()] for r in reductions]

    def sizing(self, run: Run) -> tuple[int, int]:
        try:
            analysis = self._analysed(0, measured=True)
        finally:
            self.call.forget_evaluations()
        return max(map(len, analysis.tiles.elements)), analysis.peak

    def _analysed(self, sample: int, measured: bool = False) -> _Analysis:
        call, settings, device = self.call, self.call.settings, self.call.device
        count, key = call.rows_each(True, False), (Narrow, call.signature(), settings.memory)
        if count < _FEWEST_ROWS or key in call.memo:
            raise Unsupported(call.memo.get(key, "there are few pixels"))
        meter = Meter()
        with meter if measured or settings.memory is not None else nullcontext():
            tail = read_tail(call, sample)
        if tail is None:
            raise Unsupported(call.memo.setdefault(key, _NOT_WIDE))
        made: list[Pass] = []

        def two_rows() -> None:
            gram(made[0], torch.arange(2, device="cpu"), tail.squares, self.apart, meter.aside)

        found = measure(
            lambda: made.append(self._up_to(tail, sample)), lambda: [(2, two_rows)], meter
        )
        # Inner products take one leaf of the whole tile, or a band of it that fills the workspace.
        cost = Cost(found.fixed + 2 * call.budget.workspace, 3 * found.per_row // 2)
        (forward,), width = made, math.prod(tail.box)
        if settings.memory is not None and cost.peak(width, device) > settings.memory:
            raise Unsupported(f"the {width} narrow rows of a pixel do not fit in `memory`")
        size = call.budget.size(max(width, _TILE.get(device.type, 64)), cost)
        if size < width and not settings.automatic:
            raise Unsupported(f"the {width} narrow rows of a pixel do not fit in a chunk")
        shape = tail.narrow.shape
        tiles = Tiles(tail.places, tail.weight, shape, tail.box, max(size, width))
        if tiles.rows * _LEAST_GAIN > count:
            raise Unsupported(f"{tiles.rows} narrow rows save too little")
        keep_freed_pages()
        call.forget_evaluations()
        self._note = f"{count} pixels from {tiles.rows} rows of a tensor of shape {tuple(shape)}"
        return _Analysis(
            forward, tiles, tail.squares, cost.peak(max(map(len, tiles.elements)), device)
        )

    def _up_to(self, tail: Tail, sample: int) -> Pass:
        """A pass with taps whose output is the narrow tensor."""
        forward = NumberedPass(self.call, sample, tail.number)
        expected = tail.narrow
        found, slack = forward.outputs, torch.finfo(expected.dtype).eps ** 0.4
        same = len(found) == 1 and found[0].shape == (expected.numel(),)
        if not (same and (found[0] - expected.flatten()).norm() <= slack * expected.norm()):
            raise Unsupported("`fn` gives another result each time")
        return forward

    def _squares(self, analysis: _Analysis) -> Tensor:
        """`(leaves, pixels)`, or `(1, pixels)` where the leaves need not be kept apart."""
        call, tiles = self.call, analysis.tiles
        out = tiles.weight.new_zeros(len(call.leaves) if self.apart else 1, len(tiles.weight))

        def work(span: slice) -> None:
            tile = span.start
            block = partial(gram, analysis.forward, tiles.elements[tile], analysis.tail, self.apart)
            out[:, tiles.outputs[tile]] = tiles.squares(
                tile,
                block(),
                lambda mixes: block(mixes=mixes).diagonal(dim1=1, dim2=2).clamp(min=0),
            )

        for _ in chunks(range(len(tiles.elements)), 1, work, call.settings, "tile"):
            pass
        for leaf, squares in analysis.tail.items():
            out[leaf if self.apart else 0] += squares
        return out
