"""Outputs that are combinations of the same few narrow elements, grouped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..rows import workspace
from ..rows.mixed import CANCELLATION


class Tiles:
    """Output `i` is `Σ_c weight[i, c] * narrow.flat[index[i, c]]`; `box` holds each one's terms.

    `blocks`, `(n, K)`, are outputs that must stay together. After `split`, a tile is a box of the
    narrow tensor, with the numbers of its blocks. Neighbouring tiles overlap where boxes do.
    """

    def __init__(
        self,
        index: Tensor,
        weight: Tensor,
        shape: Sequence[int],
        box: Sequence[int],
        blocks: Tensor,
    ) -> None:
        unused, beyond = weight == 0, math.prod(shape)
        self.blocks, self.shape, self.weight = blocks.to(index.device), shape, weight
        corner = index.masked_fill(unused, beyond).amin(1)[self.blocks]
        corner = torch.where(corner == beyond, corner.amin(1, keepdim=True), corner).clamp(
            max=beyond - 1
        )
        spare = torch.empty_like(index[:, 0]).index_put_((self.blocks,), corner).unsqueeze(1)
        self.index = torch.where(unused, spare, index, out=index)
        self.corners, self.box = [], []
        for axis, side in enumerate(box):
            low, high = (corner.long() // math.prod(shape[axis + 1 :]) % shape[axis]).aminmax(dim=1)
            self.corners.append(low.int())
            self.box.append(min(shape[axis], side + int((high - low).max())))

    def split(self, size: int, small: int) -> None:
        """Tiles of at most `size` elements if one box fits in that; `small`, where none overlap."""
        tile = torch.zeros_like(self.blocks[:, 0])
        steps = _steps(self.shape, self.box, size, small)
        for length, corners, step in zip(self.shape, self.corners, steps, strict=True):
            tile = tile * length + corners // step
        tile, order = tile.sort(stable=True)
        self.members = order.split(tile.unique_consecutive(return_counts=True)[1].tolist())
        self.elements = [self.index[self.blocks[own]].unique().long() for own in self.members]

    @property
    def rows(self) -> int:
        """How many narrow rows all the tiles need."""
        return sum(map(len, self.elements))

    def mix(self, tile: int, outputs: Tensor) -> Tensor:
        """`(*outputs.shape, s)`: some of a tile's outputs as combinations of its elements."""
        columns = torch.searchsorted(self.elements[tile], self.index[outputs].long())
        mix = self.weight.new_zeros(*outputs.shape, len(self.elements[tile]))
        return mix.scatter_add_(-1, columns, self.weight[outputs])

    def products(self, tile: int, grams: Callable[..., Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of a tile's blocks at a time, and their `(layers, n, K, K)` inner products.

        They come from `grams(elements)`, or where their terms cancel, `grams(elements, mixes)`.
        """
        elements, size = self.elements[tile], self.blocks.shape[1]
        gram = grams(elements)
        each = 4 * size * max(size, len(elements)) * len(gram)
        for own in self.members[tile].split(max(1, workspace.get() // each)):
            mix = self.mix(tile, self.blocks[own])
            moved = (mix.flatten(0, 1) @ gram).unflatten(1, mix.shape[:2])
            found = (moved * mix).sum(-1, keepdim=True) if size == 1 else moved @ mix.mT
            terms = torch.tensordot(gram.diagonal(dim1=1, dim2=2), mix.square(), ([1], [2]))
            cancelled = found.diagonal(dim1=2, dim2=3) * CANCELLATION < terms
            doubtful = cancelled.any(0).any(1).nonzero().squeeze(1)
            for some in doubtful.split(max(1, len(elements) // size)) if len(doubtful) else ():
                exact = grams(elements, mix[some].flatten(0, 1))
                exact = exact.view(-1, len(some), size, len(some), size)
                found[:, some] = exact.diagonal(dim1=1, dim2=3).movedim(-1, 1)
            yield own, found


def _steps(shape: Sequence[int], box: Sequence[int], size: int, small: int) -> list[int]:
    """How many boxes' corners a tile spans on each axis; overlapping axes grow first."""
    steps = [length if side == length else 1 for length, side in zip(shape, box, strict=True)]

    def elements() -> int:
        return math.prod(min(n, s + b - 1) for n, s, b in zip(shape, steps, box, strict=True))

    overlapping = [axis for axis, side in enumerate(box) if 1 < side < shape[axis]]
    for axes in (overlapping, *([axis] for axis in reversed(range(len(shape))))):
        while growing := [axis for axis in axes if steps[axis] < shape[axis]]:
            axis = min(growing, key=steps.__getitem__)
            steps[axis] += 1
            if elements() > (size if axes is overlapping else min(size, small)):
                steps[axis] -= 1
                break
    return steps
