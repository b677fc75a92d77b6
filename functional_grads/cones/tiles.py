"""Cones that neighbouring positions share.

Behind a downsampling, a tile of outputs goes back through the very same windows. Its positions
then need one plan and one crop of each activation between them, and no gathering at all.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..ops.footprints import windows as w
from ..ops.footprints.windows import Block
from .cones import Blocks, Cone
from .patches import around
from .positions import Batch, Position, Positions
from .values import Values

_STEP_OVERHEAD = {"cpu": 200_000}
"""Launching one step of one batch, in pointwise operations."""
_GATHERING = 2.5
"""What a cone costs when every activation is gathered and unfolded for it alone."""


class Tiles(Positions):
    """Positions with every axis indexed, in tiles wherever enough of a tile is asked for."""

    @cached_property
    def overhead(self) -> float:
        return len(self.trace.nodes) * _STEP_OVERHEAD.get(self.output.device.type, 10**7)

    @cached_property
    def most(self) -> int:
        """Rows in a tile. They share their crops, so more of them fit in a cache than boxes do."""
        room = self.budget.room_for(8 * self.size * self.row_bytes) // (2 * self.row_bytes)
        return max(1, min(4 * self.size, room))

    @cached_property
    def tile(self) -> tuple[list[int], list[int], float]:
        """The cheapest tile's sizes, a corner of one, and the work of its cone."""
        shape = self.output.shape
        corner, sizes = [extent // 2 for extent in shape], [1] * len(shape)

        def cost(corner: list[int], sizes: list[int]) -> float:
            return self._work(corner, sizes) + self.overhead / math.prod(sizes)

        while True:
            options = [
                (
                    [*corner[:axis], start, *corner[axis + 1 :]],
                    [*sizes[:axis], size, *sizes[axis + 1 :]],
                )
                for axis, extent in enumerate(shape)
                if axis and (size := min(2 * sizes[axis], extent)) > sizes[axis]
                if math.prod(sizes) // sizes[axis] * size <= self.most
                for start in {
                    min(max(corner[axis] - shift, 0), extent - size)
                    for shift in range(min(size, 8))
                }
            ]
            best = min(options, key=lambda option: cost(*option), default=None)
            if best is None or cost(*best) >= cost(corner, sizes):
                return sizes, corner, self._work(corner, sizes)
            corner, sizes = best

    def _work(self, corner: Sequence[int], sizes: Sequence[int]) -> float:
        window = tuple(w.Span((start,), size) for start, size in zip(corner, sizes, strict=True))
        return Cone(self.trace.nodes, {self.output: window}).work()

    def order(self, flat: Tensor) -> Tensor:
        """The numbers of some flat positions, so that each tile's are together."""
        shape, (sizes, corner, _) = self.output.shape, self.tile
        key = torch.zeros_like(flat)
        for axis in (0, *range(2, len(shape)), 1):
            along = flat // shape[axis + 1 :].numel() % shape[axis]
            key = key * (shape[axis] + 1) + (along + -corner[axis] % sizes[axis]) // sizes[axis]
        return key.argsort(stable=True)

    def values(self, cones: Sequence[Cone]) -> Values:
        """The cone around all single-box cones reads all that they do, and is one to plan."""
        boxes = [cone.windows[self.output] for cone in cones]
        others = [cone for cone, box in zip(cones, boxes, strict=True) if w.count(box) > 1]
        if single := [box for box in boxes if w.count(box) == 1]:
            others.append(Cone(self.trace.nodes, {self.output: around(single)}))
        return super().values(others)

    def batches(self, positions: Sequence[Position], numbers: Sequence[int]) -> Iterator[Batch]:
        (sizes, corner, work), tiles, rest = self.tile, defaultdict(list), []
        for number in numbers:
            key = zip(positions[number], corner, sizes, strict=True)
            tiles[tuple([((at or 0) - start) // size for at, start, size in key])].append(number)
        alone = _GATHERING * self.row_work + self.overhead / self.size
        for tile in tiles.values():
            if work + self.overhead / len(tile) < alone:
                box = w.hull(self.window([positions[number] for number in tile]))
                yield Batch(tile, Cone(self.trace.nodes, {self.output: box}))
            else:
                rest += tile
        yield from super().batches(positions, sorted(rest))

    def seeds(self, positions: Sequence[Position], cone: Cone) -> Blocks:
        output, window = self.output, cone.windows[self.output]
        if w.volume(window) == 1:
            return super().seeds(positions, cone)
        shape = len(positions), *w.sizes(window)
        seeds = torch.zeros(shape, dtype=output.dtype, device=output.device)
        places = [
            [(at or 0) - span.starts[0] for at in along]
            for along, span in zip(zip(*positions, strict=True), window, strict=True)
        ]
        seeds[w.indices([range(len(positions)), *places], output.device).unbind()] = 1
        return {output: Block(seeds, window)}
