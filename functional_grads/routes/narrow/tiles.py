"""Outputs that are combinations of the same few narrow elements, grouped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_CANCELLATION = 64.0
"""A squared norm this many times smaller than its terms' takes a backward pass of its own."""


class Tiles:
    """Output `i` is `Σ_c weight[i, c] * narrow.flat[index[i, c]]`; `box` holds each one's terms.

    A tile is a block of the narrow tensor, of at most `size` elements if one box fits in that.
    Neighbouring tiles overlap where boxes do.
    """

    def __init__(
        self, index: Tensor, weight: Tensor, shape: Sequence[int], box: Sequence[int], size: int
    ) -> None:
        unused, last = weight == 0, math.prod(shape) - 1
        corner = index.masked_fill(unused, last).amin(1, keepdim=True)
        self.index, self.weight = torch.where(unused, corner, index, out=index), weight
        steps = _steps(shape, box, size)
        place, tile, stride = corner.squeeze(1).long(), torch.zeros_like(corner[:, 0]).long(), 1
        for length, step in zip(reversed(shape), reversed(steps), strict=True):
            tile += place % length // step * stride
            place, stride = place // length, stride * length
        tile, order = tile.sort(stable=True)
        self.outputs = order.split(tile.unique_consecutive(return_counts=True)[1].tolist())
        self.elements = [self.index[outputs].unique().long() for outputs in self.outputs]

    @property
    def rows(self) -> int:
        """How many narrow rows all the tiles need."""
        return sum(map(len, self.elements))

    def squares(self, tile: int, gram: Tensor, exactly: Callable[[Tensor], Tensor]) -> Tensor:
        """The squared norms of a tile's outputs, from the `(leaves, s, s)` Gram of its elements.

        Where their terms cancel, `exactly` gives them from those outputs' `(n, s)` weights.
        """
        parts = []
        for mix in self._mixes(tile, gram):
            squares = ((mix @ gram) * mix).sum(-1)
            terms = gram.diagonal(dim1=1, dim2=2) @ mix.square().T
            doubtful = (squares * _CANCELLATION < terms).any(0).nonzero().squeeze(1)
            for own in doubtful.split(gram.shape[1]) if len(doubtful) else ():
                squares[:, own] = exactly(mix[own])
            parts.append(squares)
        return torch.cat(parts, -1)

    def _mixes(self, tile: int, like: Tensor) -> Iterator[Tensor]:
        elements = self.elements[tile]
        for outputs in self.outputs[tile].split(max(1, 2**22 // like[..., 0].numel())):
            columns = torch.searchsorted(elements, self.index[outputs].long())
            mix = like.new_zeros(len(outputs), len(elements))
            yield mix.scatter_add_(1, columns, self.weight[outputs].to(mix))


def _steps(shape: Sequence[int], box: Sequence[int], size: int) -> list[int]:
    """How many boxes' corners a tile spans on each axis; overlapping axes grow first."""
    steps = [length if side == length else 1 for length, side in zip(shape, box, strict=True)]

    def elements() -> int:
        return math.prod(min(n, s + b - 1) for n, s, b in zip(shape, steps, box, strict=True))

    overlapping = [axis for axis, side in enumerate(box) if 1 < side < shape[axis]]
    for axes in (overlapping, *([axis] for axis in reversed(range(len(shape))))):
        while growing := [axis for axis in axes if steps[axis] < shape[axis]]:
            axis = min(growing, key=steps.__getitem__)
            steps[axis] += 1
            if elements() > size:
                steps[axis] -= 1
                break
    return steps
