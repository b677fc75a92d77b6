"""Tiles of outputs that combine the same few narrow elements, and their rows' Gram matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.passes import Pass
from ..reduce.reduction import Reduction
from ..routes.pixels import pull_rows
from ..rows import Dense, Outer, Rows, spans, workspace
from ..rows.mixed import CANCELLATION
from ..rows.whitening import Scaled

Key = tuple[int, int]
"""A leaf, and the id of a metric."""
Cell = tuple[int, int]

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

    def products(self, tile: int, grams: Grams) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of a tile's blocks at a time, and their `(layers, n, K, K)` inner products.

        They come from the tile's Gram matrix, or where its terms cancel, from rows of their own.
        """
        elements, size = self.elements[tile], self.blocks.shape[1]
        gram, most = grams.of_tile(tile, elements), max(1, grams.most_mixes(elements) // size)
        each = 4 * size * max(size, len(elements)) * len(gram)
        for own in self.members[tile].split(max(1, workspace.get() // each)):
            mix = self.mix(tile, self.blocks[own])
            moved = (mix.flatten(0, 1) @ gram).unflatten(1, mix.shape[:2])
            found = (moved * mix).sum(-1, keepdim=True) if size == 1 else moved @ mix.mT
            terms = torch.tensordot(gram.diagonal(dim1=1, dim2=2), mix.square(), ([1], [2]))
            cancelled = found.diagonal(dim1=2, dim2=3) * CANCELLATION < terms
            doubtful = cancelled.any(0).any(1).nonzero().squeeze(1)
            for some in doubtful.split(most) if len(doubtful) else ():
                exact = grams.of(elements, mix[some].flatten(0, 1))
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


class Grams:
    """Inner products of a pass's rows under some reductions' metrics, less the `skipped` leaves.

    They come as `(layers, s, s)`: a layer for each reduction, or for each leaf with `per_leaf`.
    """

    def __init__(self, forward: Pass, reductions: Sequence[Any], skipped: Container[int]) -> None:
        self.forward, self.reductions, self.skipped = forward, reductions, skipped
        self.roots: dict[Key, Tensor] = {}
        """What `_shortened` keeps for the pass's later tiles."""

    @staticmethod
    def layers(reductions: Sequence[Reduction], leaves: int) -> list[range]:
        """Which layers each reduction has."""
        counts = (leaves if getattr(r, "per_leaf", False) else 1 for r in reductions)
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def of_tile(self, tile: int, elements: Tensor) -> Tensor:
        return self.of(elements)

    def of(self, elements: Tensor, mixes: Tensor | None = None) -> Tensor:
        """The products of some elements' rows, or of the combinations `mixes` of them."""
        side = len(elements if mixes is None else mixes)
        out = self._zeros(side, side)

        def add(key: Key, rows: Rows) -> None:
            rows = self._shortened(rows, key)
            self._add(out, key, rows.inner(rows))

        self._pull(elements, add, mixes)
        return out

    def most_mixes(self, elements: Tensor) -> int:
        return len(elements)

    def _pull(
        self, elements: Tensor, take: Callable[[Key, Rows], None], mixes: Tensor | None = None
    ) -> None:
        """Give `take` each leaf's rows, once in each metric's coordinates."""
        by_metric = {id(reduction.metric): reduction for reduction in self.reductions}

        def add(leaf: int, rows: Rows) -> None:
            for metric, reduction in () if leaf in self.skipped else by_metric.items():
                take((leaf, metric), reduction.whitened(leaf, rows))

        pull(self.forward, elements, Each(add), mixes)

    def _zeros(self, height: int, width: int) -> Tensor:
        layout = self.forward.call.layout
        layers = self.layers(self.reductions, len(layout.leaves))[-1].stop
        return torch.zeros(layers, height, width, dtype=layout.wide, device=layout.device)

    def _add(self, out: Tensor, key: Key, products: Tensor) -> None:
        layers = self.layers(self.reductions, len(self.forward.call.leaves))
        for reduction, own in zip(self.reductions, layers, strict=True):
            if id(reduction.metric) == key[1]:
                out[own[key[0] % len(own)]] += products.to(out)

    def _shortened(self, rows: Rows, key: Key) -> Rows:
        """Rows with the same inner products: `Gᵀ A = Gᵀ Rᵀ Qᵀ`, and the shared `Q` drops out.

        Under a scale for each element, each line of the leaf has an `A` of its own.
        """
        outer = rows.rows if isinstance(rows, Scaled) else rows
        if not (isinstance(outer, Outer) and outer.shares and outer.tokens < outer.width):
            return rows
        left, (right,) = outer.wide()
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


class HeldGrams(Grams):
    """Gram matrices of overlapping tiles, for which each row and each product is made only once.

    Elements with the same first and last tile are a *cell*. Its rows are made `size` at a time,
    and held densely until that last tile.
    """

    def __init__(
        self,
        forward: Pass,
        reductions: Sequence[Any],
        skipped: Container[int],
        tiles: Sequence[Tensor],
        size: int,
    ) -> None:
        super().__init__(forward, reductions, skipped)
        lives: dict[int, Cell] = {}
        for tile, elements in enumerate(tiles):
            lives |= {n: (lives.get(n, (tile,))[0], tile) for n in elements.tolist()}
        self.size, self.rows, self.cell_of = size, len(lives), lives
        self.cells: dict[Cell, list[int]] = {}
        change = [0] * (len(tiles) + 1)
        for element, (first, last) in lives.items():
            self.cells.setdefault((first, last), []).append(element)
            change[first], change[last + 1] = change[first] + 1, change[last + 1] - 1
        layout, metrics = forward.call.layout, len({id(own.metric) for own in reductions})
        row = sum(x.height * x.width for n, x in enumerate(layout.leaves) if n not in skipped)
        self.nbytes = max(accumulate(change)) * metrics * row * layout.wide.itemsize
        self._held: dict[Cell, dict[Key, Tensor]] = {}
        self._products: dict[tuple[Cell, Cell], Tensor] = {}

    def of_tile(self, tile: int, elements: Tensor) -> Tensor:
        self._held = {cell: rows for cell, rows in self._held.items() if cell[1] >= tile}
        self._products = {p: g for p, g in self._products.items() if min(p[0][1], p[1][1]) >= tile}
        cells = sorted({self.cell_of[element] for element in elements.tolist()})
        gram = torch.cat([torch.cat([self._between(a, b) for b in cells], 2) for a in cells], 1)
        order = elements.new_tensor([element for cell in cells for element in self.cells[cell]])
        places = (elements[:, None] == order).int().argmax(1)
        return gram[:, places[:, None], places]

    def most_mixes(self, elements: Tensor) -> int:
        return self.size

    def _between(self, a: Cell, b: Cell) -> Tensor:
        if a > b:
            return self._between(b, a).mT
        if (a, b) not in self._products:
            left, right = self._rows(a), self._rows(b)
            out = self._zeros(len(self.cells[a]), len(self.cells[b]))
            for key in left:
                self._add(out, key, Dense(left[key]).inner(Dense(right[key])))
            self._products[a, b] = out
        return self._products[a, b]

    def _rows(self, cell: Cell) -> dict[Key, Tensor]:
        if cell not in self._held:
            elements, held = torch.tensor(self.cells[cell], device="cpu"), dict[Key, Tensor]()

            def write(start: int, key: Key, rows: Rows) -> None:
                if key not in held:
                    held[key] = self._zeros(0, 0).new_empty(len(elements), rows.height, rows.width)
                rows.write(held[key][start : start + rows.count])

            for start in range(0, len(elements), self.size):
                self._pull(elements[start : start + self.size], partial(write, start))
            self._held[cell] = held
        return self._held[cell]


def _root(tokens: Tensor) -> Tensor:
    """`R` with `Rᵀ R = tokens @ tokensᵀ`."""
    return torch.linalg.qr(tokens.mT, mode="r").R
