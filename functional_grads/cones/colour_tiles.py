"""Backward passes from many positions of the output at once, a tile of the image at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.footprints import windows as w
from ..ops.footprints.step import channels_last
from ..ops.footprints.windows import Block, Span, Window
from .cones import UNSEEN, Cone, window_bytes
from .graph import Node
from .pattern import unravelled
from .schedule import Budget, batch_size
from .trace import Trace
from .values import Values

ENTRY_BYTES = 64
"""An entry of a row with its column and its place, and their copies on the way to a reduction."""
_TILE_BYTES = {"cpu": 2**25}
_WORTH_HALVING = 0.6
"""For speed alone a tile is halved only while its margins leave a half this share of the work."""


class Tile:
    """The cone of a box of the output. One forward pass on it serves any number of seeds."""

    def __init__(self, trace: Trace, output: Node, window: Window) -> None:
        self.root, self.output, self.window = trace.root, output, window
        self.cone = Cone(trace.nodes, {output: window})
        self.values = Values(trace.nodes, self.cone.reads())
        reads = w.volume(self.cone.windows.get(self.root, window))
        self.pass_bytes = (
            self.cone.peak_bytes() + window_bytes(output, window) + ENTRY_BYTES * reads
        )
        self._blocks: dict[Node, Block] | None = None

    def peak_bytes(self, passes: int = 1) -> int:
        backward = self.values.kept_bytes() + passes * self.pass_bytes
        return int(UNSEEN * max(self.values.peak_bytes(), backward))

    @torch.no_grad()
    def pull(self, elements: Tensor, passes: Tensor) -> Block:
        """Gradient `n` is that of the sum of the output's `elements[passes == n]`."""
        output, root = self.output, self.root
        if self._blocks is None:
            self._blocks = self.values.run()
            for node, (data, window) in self._blocks.items():
                if node.value is None:
                    self._blocks[node] = Block(channels_last(data[0])[None], window)
        shape = int(passes.max()) + 1, *w.sizes(self.window)
        seeds = torch.zeros(shape, dtype=output.dtype, device=output.device)
        places = zip(unravelled(elements, output.shape), self.window, strict=True)
        seeds[(passes, *[own - span.starts[0] for own, span in places])] = 1
        grads = self.cone.pull({output: Block(seeds, self.window)}, self._blocks)
        if root in grads:
            return grads[root]
        return w.dense(torch.zeros([1] * len(root.shape), dtype=root.dtype, device=root.device))


class Combs:
    """Tiles of the output that fit in the budget, and on a CPU in the cache.

    Attributes:
        size: The elements in a tile.
        passes: How many backward passes of one tile to run at once.
    """

    def __init__(self, trace: Trace, output: Node, budget: Budget) -> None:
        self.trace, self.output = trace, output
        self.sizes = list(output.shape)
        tile, fastest = self._dearest(self.sizes), _TILE_BYTES.get(output.device.type, math.inf)
        room = budget.room_for(3 * tile.peak_bytes()) // 3
        while tile.peak_bytes() > min(room, fastest):
            options = [
                [*self.sizes[:axis], (size + 1) // 2, *self.sizes[axis + 1 :]]
                for axis, size in enumerate(self.sizes)
                if size > 1
            ]
            half = min(map(self._dearest, options), key=lambda t: t.cone.work(), default=tile)
            pays = half.cone.work() <= _WORTH_HALVING * tile.cone.work()
            if half.peak_bytes() > 0.9 * tile.peak_bytes() or not (
                pays or tile.peak_bytes() > room
            ):
                break
            tile, self.sizes = half, w.sizes(half.window)
        budget.require(tile.peak_bytes(), "the backward pass of one tile")
        spare = max(room - tile.peak_bytes(), 0) // int(UNSEEN * tile.pass_bytes)
        self.passes = min(batch_size(tile.pass_bytes, output.device, budget), 1 + spare)
        self.size, self.peak_bytes = math.prod(self.sizes), tile.peak_bytes(self.passes)

    def _dearest(self, sizes: Sequence[int]) -> Tile:
        """A tile in the middle has every margin, and one in a corner may wrap around."""
        pairs = list(zip(sizes, self.output.shape, strict=True))
        windows = {tuple(Span(((n - size) // 2 * k,), size) for size, n in pairs) for k in (0, 1)}
        return max((Tile(self.trace, self.output, own) for own in windows), key=Tile.peak_bytes)

    def numbers(self, elements: Tensor) -> Tensor:
        """The tile that each element of the flattened output is in."""
        shape, found = self.output.shape, torch.zeros_like(elements)
        for places, size, extent in zip(
            unravelled(elements, shape), self.sizes, shape, strict=True
        ):
            found = found * extent + places // size
        return found

    def around(self, elements: Tensor) -> Tile:
        bounds = [map(int, own.aminmax()) for own in unravelled(elements, self.output.shape)]
        window = tuple(w.spanning([(low, high + 1)]) for low, high in bounds)
        return Tile(self.trace, self.output, window)
