"""Whether one evaluation has a narrow point that pays, and tiles of it that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine.budget import keep_freed_pages
from ..engine.meter import Cost, Meter, measure, with_unseen
from ..engine.passes import Pass
from ..errors import Unsupported
from ..reduce.metric import Measured
from ..reduce.reduction import Reduction
from ..routes.pixels import PixelCall
from ..rows import Metric, Partition, Rows
from .blocks import ROOT_WORKSPACES, Each, pull
from .cut import NumberedPass
from .tail import Entries, Tail, read_tail
from .tiles import Tiles

_FEWEST_ROWS = 256
_LEAST_GAIN = 1.5
_TILE = {"cpu": 64, "cuda": 256}  # elements: a Gram block's cost for each grows with their number
_BOXES = 4  # in a tile of blocks, whose boxes are large and overlap


@dataclass
class Analysis:
    forward: Pass
    """Its output is the narrow tensor."""
    tiles: Tiles
    tail: dict[int, Entries]
    numbers: Tensor
    """The call's numbers for the evaluation's rows..."""
    blocks: Tensor
    """...and for the tiles' blocks. Without a partition, each row is a block."""
    peak: int
    roots: dict[tuple[int, int], Tensor] = field(default_factory=dict)


def require_many(call: PixelCall) -> None:
    if call.rows_each(True, False) < _FEWEST_ROWS or _key(call) in call.memo:
        raise Unsupported(call.memo.get(_key(call), "there are few pixels"))


def analysed(
    call: PixelCall,
    sample: int,
    reductions: Sequence[Reduction],
    partition: Partition | None,
    mixes_rows: bool,
    measured: bool = False,
) -> Analysis:
    """`mixes_rows` says that the reductions take rows, and not only the narrow rows' products."""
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
    if settings.memory is not None and cost.peak(width, device) > settings.memory:
        raise Unsupported(f"the {width} narrow rows of a pixel do not fit in `memory`")
    size = call.budget.size(max(width * (_BOXES if partition else 1), small), cost)
    if size < width and not settings.automatic:
        raise Unsupported(f"the {width} narrow rows of a pixel do not fit in a chunk")
    tiles.split(max(size, width), small if settings.automatic else size)
    if tiles.rows * _LEAST_GAIN > len(numbers):
        raise Unsupported(f"{tiles.rows} narrow rows save too little")

    largest = max(map(len, tiles.elements))
    if mixes_rows:
        cost = _with_rows(call, cost, tiles, tail, reductions)
        if cost.peak(largest, device) > call.budget.total():
            raise Unsupported("the narrow rows that the reductions hold do not fit in memory")
    keep_freed_pages()
    call.forget_evaluations()
    return Analysis(forward, tiles, tail.entries, numbers, blocks, cost.peak(largest, device))


def _key(call: PixelCall) -> tuple[object, ...]:
    return Analysis, call.signature(), call.settings.memory


def _metrics(reductions: Sequence[Reduction]) -> list[tuple[Metric, ...]]:
    return [r.metrics for r in reductions if isinstance(r, Measured) and r.metrics]


def _measured(
    call: PixelCall,
    sample: int,
    tail: Tail,
    reductions: Sequence[Reduction],
    mixes_rows: bool,
    meter: Meter,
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
    call: PixelCall, cost: Cost, tiles: Tiles, tail: Tail, reductions: Sequence[Reduction]
) -> Cost:
    """With a tile's combinations, a few dense rows, and the reductions' shares."""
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
