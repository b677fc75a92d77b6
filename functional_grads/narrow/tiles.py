"""Tiles of outputs that combine the same few narrow elements, and their rows' Gram matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.passes import Pass
from ..reduce.metric import Measured
from ..reduce.reduction import Reduction
from ..routes.pixels import pull_rows
from ..rows import Dense, Outer, Rows, spans, workspace
from ..rows.mixed import CANCELLATION
from ..rows.whitening import Scaled

ROOT_WORKSPACES = 6
"""The room for the roots of a metric that weighs each element in its own way."""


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
        """Which layers each reduction has."""
        counts = (leaves if getattr(r, "per_leaf", False) else 1 for r in reductions)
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
