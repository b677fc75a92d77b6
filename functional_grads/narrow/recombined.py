"""The narrow route. If `out = L z`, a row of `out` is a few rows of `z`, recombined:

    J_i = L_i J_z + ∂out_i / ∂(the leaves after z)

So it takes a backward pass for each element of `z`. Norms and blocks then need only small blocks
of those rows' Gram matrix; other reductions get the combinations as `Mixed` rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.call import AllAtOnce, Reductions, Routes
from ..engine.chunks import Sink, Values, chunks
from ..engine.driver import Run
from ..engine.memory import Cost, Meter, keep_freed_pages, measure, with_unseen
from ..engine.passes import Pass
from ..errors import Unsupported
from ..reduce.estimate import NormEstimate
from ..reduce.measures import Norm
from ..reduce.metric import Measured
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Reduction
from ..routes.pixels import PixelCall
from ..rows import Metric, Partition, Rows, block_products
from ..rows.mixed import Mixed
from .tail import Entries, NumberedPass, Tail, read_tail
from .tiles import ROOT_WORKSPACES, Each, Grams, HeldGrams, Tiles, pull

_FEWEST_ROWS = 256
_LEAST_GAIN = 1.5
_LEAST_SAVING = 1.1  # of rows, for which it is worth holding some
_TILE = {"cpu": 64, "cuda": 256}  # elements: a Gram block's cost for each grows with their number
_BOXES = 4  # in a tile of blocks, whose boxes are large and overlap


def narrow_routes(call: PixelCall, reductions: Reductions, create_graph: bool) -> Routes:
    """The narrow route, where every sample has the same pixels."""
    few = call.preview is not None and call.preview.rows < _FEWEST_ROWS
    if reductions and not (few or create_graph or call.warnings or call.is_ragged):
        yield Narrow(call)


class Narrow(AllAtOnce):
    name = "narrow"

    def __init__(self, call: PixelCall) -> None:
        self.call, self.rows = call, 0
        """How many backward passes the last sample took."""

    def notes(self) -> list[str]:
        return [f"a sample's pixels are combinations of {self.rows} rows of a narrow tensor"]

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
        return analysis.chunk_size, analysis.peak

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
        self.rows = found.rows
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
    for own, found in tiles.products(tile.start, analysis.grams):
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


@dataclass
class Analysis:
    """One evaluation's narrow point, in tiles that fit in memory."""

    forward: Pass
    """Its output is the narrow tensor."""
    tiles: Tiles
    grams: Grams
    tail: dict[int, Entries]
    numbers: Tensor
    """The call's numbers for the evaluation's rows."""
    blocks: Tensor
    """The call's numbers for the tiles' blocks. Without a partition, each row is a block."""
    rows: int
    """How many backward passes it takes."""
    chunk_size: int
    peak: int


def require_many(call: PixelCall) -> None:
    if call.rows_each(True, False) < _FEWEST_ROWS or _key(call) in call.memo:
        raise Unsupported(call.memo.get(_key(call), "there are few pixels"))


def analysed(
    call: PixelCall,
    sample: int,
    reductions: Reductions,
    partition: Partition | None,
    mixes_rows: bool,
    measured: bool = False,
) -> Analysis:
    """A sample's analysis, if the route pays.

    `mixes_rows` says that the reductions take rows, and not only the narrow rows' products.
    """
    settings, device = call.settings, call.device

    def stop_at_the_budget(live: int) -> None:
        if settings.memory is not None and with_unseen(live, device) > settings.memory:
            raise Unsupported("finding the narrow point does not fit in `memory`")

    meter = Meter(stop_at_the_budget)
    norms_only = not (mixes_rows or partition or _metrics(reductions))
    with meter if measured or settings.memory is not None else nullcontext():
        tail = read_tail(call, sample, norms_only)
    if isinstance(tail, str):
        raise Unsupported(call.memo.setdefault(_key(call), tail))
    forward, cost = _measured(call, sample, tail, reductions, mixes_rows, meter)

    spans = list(call.rows_of(sample))
    numbers = torch.cat([torch.arange(own.start, own.stop, device="cpu") for own, _ in spans])
    alone = numbers, torch.arange(len(numbers), device="cpu").unsqueeze(1)
    blocks, members = alone if partition is None else partition.among(spans)
    tiles = Tiles(tail.places, tail.weight, tail.narrow.shape, tail.box, members)
    width, small = math.prod(tiles.box), _TILE.get(device.type, 64)
    size = call.budget.size(max(width * (_BOXES if partition else 1), small), cost)
    tiles.split(max(size, width), small if settings.automatic else size)
    grams, rows = Grams(forward, reductions, tail.entries), tiles.rows
    if not mixes_rows and settings.automatic and (size < small or width > small):
        # Tiles of large rows or of large boxes overlap much. So hold the rows that they share.
        chunk = min(size, small // 2)
        held = HeldGrams(forward, reductions, tail.entries, tiles.elements, chunk)
        holding = cost._replace(fixed=cost.fixed + held.nbytes)
        if held.rows * _LEAST_SAVING < rows and holding.peak(chunk, device) < call.budget.total():
            grams, rows, cost, width, size = held, held.rows, holding, chunk, chunk
    if settings.memory is not None and cost.peak(width, device) > settings.memory:
        raise Unsupported(f"the {width} narrow rows of a pixel do not fit in `memory`")
    if size < width and not settings.automatic:
        raise Unsupported(f"the {width} narrow rows of a pixel do not fit in a chunk")
    if rows * _LEAST_GAIN > len(numbers):
        raise Unsupported(f"{rows} narrow rows save too little")

    largest = min(max(size, width), max(map(len, tiles.elements)))
    if mixes_rows:
        cost = _with_rows(call, cost, tiles, tail, reductions)
        if cost.peak(largest, device) > call.budget.total():
            raise Unsupported("the narrow rows that the reductions hold do not fit in memory")
    keep_freed_pages()
    call.forget_evaluations()
    peak = cost.peak(largest, device)
    return Analysis(forward, tiles, grams, tail.entries, numbers, blocks, rows, largest, peak)


def _key(call: PixelCall) -> tuple[object, ...]:
    return Analysis, call.signature(), call.settings.memory


def _metrics(reductions: Reductions) -> list[tuple[Metric, ...]]:
    return [r.metrics for r in reductions if isinstance(r, Measured) and r.metrics]


def _measured(
    call: PixelCall, sample: int, tail: Tail, reductions: Reductions, mixes_rows: bool, meter: Meter
) -> tuple[Pass, Cost]:
    """A pass up to the narrow tensor, and what its rows cost."""
    made: list[Pass] = []
    held, whitened = [0], [0]
    metrics = _metrics(reductions)

    def weigh(leaf: int, rows: Rows) -> None:
        held.append(min(rows.nbytes // rows.count, call.leaves[leaf].nbytes))
        whitened.extend(own[leaf].scratch(rows) * call.layout.wide.itemsize for own in metrics)

    def two_rows() -> None:
        pull(made[0], torch.arange(2, device="cpu"), Each(weigh))

    found = measure(lambda: made.append(_up_to(call, tail, sample)), lambda: [(2, two_rows)], meter)
    # Inner products take one leaf of the whole tile, or a band of it that fills the workspace.
    scales = max(leaf.nbytes for leaf in call.leaves) * 2 + ROOT_WORKSPACES * call.budget.workspace
    fixed = found.fixed + 2 * call.budget.workspace + scales * bool(metrics)
    per_row = 3 * found.per_row // 2 + max(whitened)
    holds = mixes_rows and any(reduction.holds for reduction in reductions)
    return made[0], Cost(fixed, per_row + holds * sum(held), held_per_row=sum(held))


def _with_rows(
    call: PixelCall, cost: Cost, tiles: Tiles, tail: Tail, reductions: Reductions
) -> Cost:
    """`cost` with a tile's combinations, a few dense rows, and the reductions' shares."""
    layout, each = call.layout, max(map(len, tiles.elements))
    each += sum(entries.elements_each for entries in tail.entries.values())
    outputs = max(map(len, tiles.members)) * tiles.blocks.shape[1]
    fixed = cost.fixed + 4 * layout.row_bytes + 2 * outputs * each * layout.wide.itemsize
    for reduction in reductions:
        result = reduction.result_bytes(layout)
        if reduction.paired:  # every tile is held until the last
            rows = tiles.rows * cost.held_per_row + tiles.blocks.numel() * each * 8
            fixed += rows * len(call.samples) + result * 3 * outputs // layout.count
        elif not reduction.writes_rows:
            fixed += (
                2 * result if reduction.kind == "total" else 3 * result * outputs // layout.count
            )
    return cost._replace(fixed=fixed)


def _up_to(call: PixelCall, tail: Tail, sample: int) -> Pass:
    """A pass with taps whose output is the narrow tensor."""
    forward, expected = NumberedPass(call, sample, tail.number), tail.narrow
    found, slack = forward.outputs, torch.finfo(expected.dtype).eps ** 0.4
    same = len(found) == 1 and found[0].shape == (expected.numel(),)
    if not (same and (found[0] - expected.flatten()).norm() <= slack * expected.norm()):
        raise Unsupported("`fn` gives another result each time")
    return forward
