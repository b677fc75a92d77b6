"""The narrow route. If `out = L z`, a row of `out` is a few rows of `z`, recombined:

    J_i = L_i J_z + ∂out_i / ∂(the leaves after z)

So it takes a backward pass for each element of `z`. Norms and blocks then need only small blocks
of those rows' Gram matrix; other reductions get the combinations as `Mixed` rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.chunks import chunks
from ..engine.collect import Sink, Values
from ..engine.driver import Run
from ..engine.route import AllAtOnce
from ..reduce.estimate import NormEstimate
from ..reduce.measures import Norm
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Reduction
from ..routes.pixels import PixelCall
from ..rows import Partition, Rows, block_products
from ..rows.mixed import Mixed
from .analysis import Analysis, analysed, require_many
from .blocks import Each, Grams, pull


class Narrow(AllAtOnce):
    name = "narrow"

    @staticmethod
    def serves(reductions: Sequence[Reduction]) -> bool:
        return bool(reductions)

    def __init__(self, call: PixelCall, reductions: Sequence[Reduction]) -> None:
        self.call, self._note = call, ""

    def notes(self) -> list[str]:
        return [self._note]

    def compute_all(self, run: Run) -> Values:
        require_many(self.call)
        run.require_room()
        if not self._by_gram(run):
            return run.at_once(lambda _, sink: self._each_tile(run, partial(_fill, sink)))
        layout, partition = run.layout, self._partition(run)
        layers = Grams.layers(run.reductions, len(layout.leaves))
        size = partition.size if partition else 1
        shape = layers[-1].stop, layout.count // size, size, size
        out = torch.empty(shape, dtype=layout.wide, device=layout.device)
        self._each_tile(run, partial(_multiply, run.reductions, out))
        pairs = zip(run.reductions, layers, strict=True)
        return [_values(reduction, out[own.start : own.stop]) for reduction, own in pairs]

    def plan(self, run: Run) -> tuple[int, int]:
        try:
            require_many(self.call)
            analysis = self._analysed(run, 0, measured=True)
        finally:
            self.call.forget_evaluations()
        return max(map(len, analysis.tiles.elements)), analysis.peak

    def _partition(self, run: Run) -> Partition | None:
        """The blocks that tiles keep whole, if each lies in one evaluation."""
        found = (r.blocks for r in run.reductions if isinstance(r, Gram) and r.blocks)
        return next((own for own in found if not (self.call.split and 0 in own.axes)), None)

    def _by_gram(self, run: Run) -> bool:
        """Whether the reductions are all norms, or all blocks along one axis."""
        if self._partition(run) is None:
            return all(isinstance(r, (Norm, NormEstimate)) for r in run.reductions)
        axes = {getattr(reduction, "block", None) for reduction in run.reductions}
        return len(axes) == 1 and all(map(in_blocks, run.reductions))

    def _analysed(self, run: Run, sample: int, measured: bool = False) -> Analysis:
        partition, mixes_rows = self._partition(run), not self._by_gram(run)
        found = analysed(self.call, sample, run.reductions, partition, mixes_rows, measured)
        rows, shape = found.tiles.rows, tuple(found.tiles.shape)
        self._note = f"{len(found.numbers)} pixels from {rows} rows of a tensor of shape {shape}"
        return found

    def _each_tile(self, run: Run, work: Callable[[Analysis, slice], None]) -> None:
        for sample in self.call.samples:
            analysis = self._analysed(run, sample)
            tiles = range(len(analysis.tiles.elements))
            for _ in chunks(tiles, 1, partial(work, analysis), self.call.settings, "tile"):
                pass
            del analysis


def _multiply(reductions: Sequence[Any], out: Tensor, analysis: Analysis, tile: slice) -> None:
    """Write a tile's blocks into `out`, which is `(layers, blocks, K, K)`."""
    tiles, layers = analysis.tiles, Grams.layers(reductions, len(analysis.forward.call.leaves))
    for own, found in tiles.products(
        tile.start, Grams(analysis.forward, reductions, analysis.tail, analysis.roots)
    ):
        outputs = tiles.blocks[own]
        places = torch.arange(outputs.numel(), device="cpu").view(outputs.shape)
        for leaf, entries in analysis.tail.items():
            rows = entries.rows(outputs.flatten())
            for reduction, its in zip(reductions, layers, strict=True):
                if reduction.paired:
                    metric = reduction.metrics[leaf] if reduction.metrics else None
                    products = block_products([rows], places, metric)
                else:
                    products = reduction.squares(leaf, rows).view(-1, 1, 1)
                found[its[leaf % len(its)]] += products.to(found)
        out[:, analysis.blocks[own.cpu()]] = (found + found.mT) / 2


def _values(reduction: Reduction, layers: Tensor) -> list[Tensor]:
    if isinstance(reduction, Gram):
        return reduction.values(layers[0])
    norms = list(layers.flatten(1).sqrt())
    return norms if reduction.exact else [*norms, torch.zeros_like(norms[0])]


def _fill(sink: Sink, analysis: Analysis, tile: slice) -> None:
    tiles = analysis.tiles
    outputs = tiles.blocks[tiles.members[tile.start]].flatten().sort().values
    mix, fold = tiles.mix(tile.start, outputs), sink.open(analysis.numbers[outputs.cpu()])

    def add(leaf: int, rows: Rows) -> None:
        entries = analysis.tail.get(leaf)
        fold.add(leaf, entries.rows(outputs) if entries else Mixed(rows.compact(), mix))

    pull(analysis.forward, tiles.elements[tile.start], Each(add))
    fold.close()
