"""Cutting the work of many cones into tiles and batches that fit the budget and the cache.

Gradients are wanted on boxes of the input (`PatchTiler`), from single positions of the output
(`PositionTiler`), or from all the positions of one colour (`ColourTiler`). Work is counted in
elements of a pointwise operation.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..indexing import support
from ..ops import windows as w
from ..ops.windows import Block, Span, Window
from .cone import UNSEEN, Blocks, Cone, Node, Values, Windows, reach_of, window_bytes
from .geometry import AxisField, Cause
from .pattern import unravelled
from .trace import Trace

Position = tuple[int | None, ...]
"""An index for each axis of the output; None takes the sum over that axis."""

ENTRY_BYTES = 64
"""An entry of a sparse row with its column and place, and their copies for a reduction."""
_CACHE_BYTES = 2**24
"""On a CPU, larger batches lose more to cache misses than they save in Python."""
_STEP_WORK = 100_000
"""Planning and launching one step of one batch."""
_SIZE_CLASS = 1.25
"""Boxes whose sides differ by less than this factor may be grown to share a batch."""
_GATHERED_PATCH, _GATHERED_PIXEL = 1.3, 2.5
"""The cost of a cone whose activations are gathered for it alone, over that of one in place."""
_FEWEST_ALIKE = 24
"""Positions with cones of one shape get a batch of their own from this many on."""
_WORTH_HALVING = 0.6
"""For speed alone a tile is halved only while its margins leave a half this share of the work."""


class Budget(Protocol):
    def room_for(self, nbytes: int) -> int: ...

    def require(self, nbytes: int, what: str) -> None: ...


def _batch_size(each: int, device: torch.device, budget: Budget) -> int:
    """How many cones of `each` bytes to run at once."""
    most = _CACHE_BYTES if device.type == "cpu" else 2**30
    return max(1, min(most, budget.room_for(2 * most) // 2) // max(each, 1))


def _ones_at(output: Node, window: Window, rows: Tensor, places: Sequence[Tensor]) -> Blocks:
    """Cotangents on one box of the output: row `rows[n]` is one at element `n` of `places`."""
    shape = int(rows.max()) + 1, *w.sizes(window)
    seeds = torch.zeros(shape, dtype=output.dtype, device=output.device)
    seeds[(rows, *[own - span.starts[0] for own, span in zip(places, window, strict=True)])] = 1
    return {output: Block(seeds, window)}


# Boxes of the input


class PatchTile:
    """The forward and backward pass that give the gradient on one window of the input.

    Args:
        seeds: The gradients on the nodes where the trace ends; None while they are unknown.
        sparse: The seeds that are worth searching for zeros.
        known: For a plan that will not be run: nodes to count as computed.
        within: The part of each node that the window reaches, if that is known already.
    """

    def __init__(
        self,
        trace: Trace,
        window: Window,
        seeds: Mapping[Node, Tensor | None],
        sparse: Collection[Node] = (),
        known: Collection[Node] = (),
        within: Windows | None = None,
    ) -> None:
        self.trace, self.window, self.seeds, self.sparse = trace, window, seeds, sparse
        if within is None:
            within = {trace.root: window}
            for node in trace.nodes:
                if (reached := reach_of(node, within)) is not None:
                    within[node] = reached
        starts = {node: within[node] for node in seeds if node in within}
        self._plan(starts, within, known)
        narrow = {n: self._nonzero(n, own) if n in sparse else own for n, own in starts.items()}
        if narrow != starts and self._reads_finite_input():
            self._plan(narrow, within, known)

    def _plan(self, starts: Windows, within: Windows, known: Collection[Node]) -> None:
        self.cone = Cone(self.trace.nodes, starts, within)
        self.values = Values(self.trace.nodes, self.cone.reads(), known)

    def _nonzero(self, node: Node, window: Window) -> Window:
        seed, around = self.seeds[node], tuple(map(w.solid, w.hull(window), node.shape))
        assert seed is not None
        bounds = support(w.move(w.dense(seed), around)[0]) or [(0, 0)] * len(window)
        box = tuple(
            Span((span.starts[0] + low,), high - low)
            for span, (low, high) in zip(around, bounds, strict=True)
        )
        return w.overlap(window, box, node.shape)

    def _reads_finite_input(self) -> bool:
        """Zero times NaN is NaN, so zeros in a cotangent do not hide a NaN in the input."""
        root = self.trace.root
        if root not in self.values.windows or root.value is None:
            return True
        return bool(w.move(w.dense(root.value), self.values.windows[root]).isfinite().all())

    @cached_property
    def work(self) -> float:
        return self.values.work() + self.cone.work()

    def fits(self, budget: float) -> bool:
        """Most cones fit several times over with nothing ever freed, which is quick to see."""
        windows = [*self.values.windows.items(), *self.cone.windows.items()]
        total = sum([w.volume(window) * node.dtype.itemsize for node, window in windows])
        return 6 * total * w.count(self.window) <= budget or self.peak_bytes <= budget

    @cached_property
    def peak_bytes(self) -> int:
        backward = self.values.kept_bytes() + self.cone.peak_bytes()
        return int(UNSEEN * max(self.values.peak_bytes(), backward))

    def halves(self, out: Tensor) -> list[tuple[PatchTile, Tensor]]:
        """The two halves of the work, each with its part of the result."""
        window, boxes = self.window, len(out)
        if boxes > 1:
            axis, cuts = 0, (slice(boxes // 2), slice(boxes // 2, None))
            windows = [
                tuple(w.spanning(s.intervals()[cut]) if s.starts[1:] else s for s in window)
                for cut in cuts
            ]
        else:
            # Samples share nothing, so they part first; channels share all, so they part last.
            ranks: list[float] = [span.size for span in window]
            if len(window) > 2:
                ranks[0], ranks[1] = (ranks[0] - 1) * sum(ranks), min(ranks[1], 2) - 0.5
            axis = 1 + ranks.index(max(ranks))
            (start,), size = window[axis - 1]
            spans = Span((start,), size // 2), Span((start + size // 2,), size - size // 2)
            windows = [(*window[: axis - 1], span, *window[axis:]) for span in spans]
        parts = out.tensor_split([out.shape[axis] // 2], axis)
        cones = [PatchTile(self.trace, own, self.seeds, self.sparse) for own in windows]
        return list(zip(cones, parts, strict=True))

    def least_bytes(self) -> int:
        """What it takes when the window is cut into single elements."""
        middle = tuple(Span((starts[0] + size // 2,), 1) for starts, size in self.window)
        return PatchTile(self.trace, middle, self.seeds).peak_bytes

    @torch.no_grad()
    def run(self, budget: float, out: Tensor | None = None) -> Tensor:
        """The gradient on the window, `(P, *sizes)`, in as many parts as the budget takes."""
        root, shape = self.trace.root, (w.count(self.window), *w.sizes(self.window))
        out = torch.empty(shape, dtype=root.dtype, device=root.device) if out is None else out
        # Tiles cannot get below one element's cone, and ever smaller ones would take for ever.
        if not self.fits(budget) and self.peak_bytes > 1.25 * self.least_bytes():
            for half, part in self.halves(out):
                half.run(budget, part)
            return out
        seeds = {node: w.dense(seed) for node, seed in self.seeds.items() if seed is not None}
        grad = self.cone.pull(seeds, self.values.run()).get(root)
        return out.zero_() if grad is None else out.copy_(w.move(grad, self.window))


class PatchTiler:
    """The cheaper of a cone for each box, in batches, and one cone around them all.

    Args:
        tile: Plans the cone of a window.
        size: The boxes in a batch; None leaves it to the budget.
    """

    def __init__(
        self,
        tile: Callable[[Window], PatchTile],
        boxes: Sequence[Window],
        size: int | None,
        budget: Budget,
    ) -> None:
        self.tile, self.boxes, self.budget = tile, boxes, budget
        self.largest = shared = tile(w.around(boxes))
        self.work, self.size, self.classes = shared.work, len(boxes), [[*range(len(boxes))]]
        self.shared: PatchTile | None = shared
        self._planned: dict[Window, PatchTile] = {}
        self._whole: Block | None = None
        if len(boxes) == 1:
            return
        by_size = defaultdict(list)
        for number in sorted(range(len(boxes)), key=boxes.__getitem__):
            key = [math.ceil(math.log(span.size, _SIZE_CLASS)) for span in boxes[number]]
            by_size[tuple(key)].append(number)
        classes = list(by_size.values())
        samples = [tile(boxes[own[len(own) // 2]]) for own in classes]
        largest = max(samples, key=lambda sample: sample.peak_bytes)
        size = size or _batch_size(largest.peak_bytes, shared.trace.root.device, budget)
        launches = (sum(-(-len(own) // size) for own in classes) - 1) * len(shared.trace.nodes)
        work = sum(sample.work * len(own) for sample, own in zip(samples, classes, strict=True))
        work = work * _GATHERED_PATCH + launches * _STEP_WORK
        if self.pays(work, shared):
            self.shared, self.work, self.classes, self.largest = None, work, classes, largest
            self.size, self._planned = min(size, len(boxes)), {t.window: t for t in samples}

    def pays(self, work: float, shared: PatchTile) -> bool:
        """Whether separate cones, of `work` in all, beat the one that all boxes would share."""
        return work < shared.work or shared.peak_bytes > self.budget.room_for(shared.peak_bytes)

    def peak_bytes(self) -> int:
        boxes = self.size * _SIZE_CLASS**2 if self.shared is None else 1
        wanted = int(2 * self.largest.peak_bytes * boxes)  # gathered windows are copies
        return min(wanted, self.budget.room_for(wanted))

    def gradients(self, numbers: Sequence[int]) -> list[Tensor]:
        """The gradient on each of these boxes."""
        if self.shared is not None:
            self._whole = self._whole or self._run(self.shared)
            return [w.move(self._whole, self.boxes[number])[0] for number in numbers]
        found, asked, shape = {}, set(numbers), self.largest.trace.root.shape
        for batch in filter(None, ([n for n in own if n in asked] for own in self.classes)):
            spans = zip(*[self.boxes[number] for number in batch], strict=True)
            joined = [w.spanning([span.intervals()[0] for span in own]) for own in spans]
            window = tuple(map(w.fit, joined, shape))
            data = self._run(self._planned.get(window) or self.tile(window)).data
            for row, number in enumerate(batch):
                own = tuple(Span((starts[row % len(starts)],), size) for starts, size in window)
                found[number] = w.move(Block(data[None, row % len(data)], own), self.boxes[number])
        return [found[number][0] for number in numbers]

    def _run(self, tile: PatchTile) -> Block:
        room = self.budget.room_for(0)
        room = room if tile.fits(room) else self.budget.room_for(tile.peak_bytes)
        return Block(tile.run(0.85 * room), tile.window)  # an estimate may be a little low


# Single positions of the output


class Batch(NamedTuple):
    """The numbers of some positions, in rising order, and their backward pass."""

    numbers: list[int]
    cone: Cone


class PositionTiler:
    """The backward passes from single positions of `output`, with one forward pass for many.

    Behind a downsampling, a tile of positions goes back through the very same windows, and needs
    one plan and one crop of each activation. Where weights have rows, such tiles are used wherever
    enough of one is asked for. Other positions go in batches of gathered windows.

    Args:
        fields: The receptive fields along the input's spatial axes.
        reads: Says which steps have weights with rows, which need the step's operands.
        extra: The bytes that the caller needs for each position of a batch.
    """

    def __init__(
        self,
        trace: Trace,
        output: Node,
        fields: Sequence[AxisField | Cause],
        budget: Budget,
        reads: Callable[[Node], bool] | None = None,
        extra: int = 0,
    ) -> None:
        self.trace, self.output, self.fields = trace, output, fields
        self.budget, self.reads = budget, reads
        middle: list[int | None] = [extent // 2 for extent in output.shape]
        if reads is None:
            middle[1] = None
        cone = self.cone(self.window([tuple(middle)]))
        self.row_bytes, self.row_work, self.extra = cone.peak_bytes() + extra, cone.work(), extra
        budget.require(self.row_bytes + self.values([cone]).peak_bytes(), "one position's cone")
        self.size = _batch_size(self.row_bytes, output.device, budget)
        self.overhead = len(trace.nodes) * _STEP_WORK * (2 if output.device.type == "cpu" else 100)

    def window(self, positions: Sequence[Position]) -> Window:
        return tuple(
            Span((0,), extent) if along[0] is None else w.spanning([(i, i + 1) for i in along])
            for along, extent in zip(zip(*positions, strict=True), self.output.shape, strict=True)
        )

    def cone(self, window: Window) -> Cone:
        return Cone(self.trace.nodes, {self.output: window})

    def seeds(self, positions: Sequence[Position], cone: Cone) -> Blocks:
        output, window = self.output, cone.windows[self.output]
        if self.reads is not None and w.volume(window) > 1:
            places = torch.tensor(positions, device="cpu").unbind(1)
            return _ones_at(output, window, torch.arange(len(positions), device="cpu"), places)
        shape = len(positions), *w.sizes(window)
        return {output: Block(torch.ones(shape, dtype=output.dtype, device=output.device), window)}

    @cached_property
    def tile(self) -> tuple[list[int], list[int], float]:
        """The cheapest tile's sizes, a corner of one, and the work of its cone."""
        shape = self.output.shape
        corner, sizes = [extent // 2 for extent in shape], [1] * len(shape)
        # A tile's rows share their crops, so more of them fit in a cache than gathered ones do.
        room = self.budget.room_for(8 * self.size * self.row_bytes) // (2 * self.row_bytes)
        most = min(4 * self.size, room)

        def work(corner: list[int], sizes: list[int]) -> float:
            return self.cone(tuple(map(Span, zip(corner), sizes))).work()

        def cost(corner: list[int], sizes: list[int]) -> float:
            return work(corner, sizes) + self.overhead / math.prod(sizes)

        while True:
            options = [
                (
                    [*corner[:axis], start, *corner[axis + 1 :]],
                    [*sizes[:axis], size, *sizes[axis + 1 :]],
                )
                for axis, extent in enumerate(shape)
                if axis and (size := min(2 * sizes[axis], extent)) > sizes[axis]
                if math.prod(sizes) // sizes[axis] * size <= most
                for start in {
                    min(max(corner[axis] - shift, 0), extent - size)
                    for shift in range(min(size, 8))
                }
            ]
            best = min(options, key=lambda option: cost(*option), default=None)
            if best is None or cost(*best) >= cost(corner, sizes):
                return sizes, corner, work(corner, sizes)
            corner, sizes = best

    def order(self, flat: Tensor) -> Tensor:
        """The numbers of some flat positions, so that each tile's are together."""
        shape, (sizes, corner, _) = self.output.shape, self.tile
        key = torch.zeros_like(flat)
        for axis in (0, *range(2, len(shape)), 1)[: len(shape)]:
            along = flat // shape[axis + 1 :].numel() % shape[axis]
            key = key * (shape[axis] + 1) + (along + -corner[axis] % sizes[axis]) // sizes[axis]
        return key.argsort(stable=True)

    def batches(self, positions: Sequence[Position], numbers: Sequence[int]) -> Iterator[Batch]:
        if self.reads is not None:
            (sizes, corner, work), tiles = self.tile, defaultdict(list)
            for number in numbers:
                key = zip(positions[number], corner, sizes, strict=True)
                tiles[tuple([((at or 0) - low) // size for at, low, size in key])].append(number)
            alone, left = _GATHERED_PIXEL * self.row_work + self.overhead / self.size, []
            for tile in tiles.values():
                if work + self.overhead / len(tile) < alone:
                    yield Batch(tile, self.cone(w.hull(self.window([positions[n] for n in tile]))))
                else:
                    left += tile
            numbers = sorted(left)
        yield from self._gathered(positions, numbers)

    def _gathered(self, positions: Sequence[Position], numbers: Sequence[int]) -> Iterator[Batch]:
        """Cones that are shifts of each other go together: they need no gathering on the way."""
        groups, rest = defaultdict(list), []
        own = [
            (field, field.axis, extent)
            for field, extent in zip(self.fields, self.trace.root.shape[2:], strict=True)
            if isinstance(field, AxisField) and field.axis is not None
        ]
        for number in numbers:
            kinds = [_kind(field, positions[number][axis] or 0, n) for field, axis, n in own]
            groups[tuple(kinds)].append(number)
        # A launch costs more than a gather on a GPU, and anywhere for a handful of positions.
        on_cpu = self.output.device.type == "cpu"
        fewest = min(self.size // 2, _FEWEST_ALIKE) if on_cpu else len(numbers)
        for key in [key for key, group in groups.items() if len(group) < fewest]:
            rest += groups.pop(key)
        for group in [*groups.values(), sorted(rest)]:
            parts = -(-len(group) // self.size)
            for part in range(parts):
                some = group[part * len(group) // parts : (part + 1) * len(group) // parts]
                yield Batch(some, self.cone(self.window([positions[n] for n in some])))

    def values(self, cones: Sequence[Cone]) -> Values:
        """One forward pass, on one box for each node, that serves all the cones."""
        boxes = [cone.windows[self.output] for cone in cones]
        if self.reads is not None and (single := [box for box in boxes if w.count(box) == 1]):
            # The cone around all single boxes reads all that theirs do, and is one to plan.
            cones = [cone for cone, box in zip(cones, boxes, strict=True) if w.count(box) > 1]
            cones.append(self.cone(w.around(single)))
        wanted: Windows = {}
        for cone in cones:
            for node, window in cone.reads(self.reads).items():
                wanted[node] = w.union(wanted.get(node), w.hull(window), node.shape)
        return Values(self.trace.nodes, wanted)

    def plans(
        self, positions: Sequence[Position], numbers: range
    ) -> Iterator[tuple[list[Batch], Values, int]]:
        """Batches, their forward pass and its peak, in as many parts as the budget takes."""
        batches = list(self.batches(positions, numbers))
        values = self.values([cone for _, cone in batches])
        own, cone = max(batches, key=lambda batch: len(batch.numbers))
        rows = len(own) // w.count(cone.windows[self.output])  # for each box
        backward = max(cone.peak_bytes() * rows + len(own) * self.extra, len(own) * self.row_bytes)
        peak = max(values.peak_bytes(), values.kept_bytes() + backward)
        if len(numbers) > 1 and UNSEEN * peak > self.budget.room_for(peak):
            del batches, values
            yield from self.plans(positions, numbers[: len(numbers) // 2])
            yield from self.plans(positions, numbers[len(numbers) // 2 :])
        else:
            yield batches, values, peak

    def peak_bytes(self, positions: Sequence[Position]) -> int:
        return next(self.plans(positions, range(len(positions))))[2]

    def passes(self, positions: Sequence[Position]) -> Iterator[tuple[Batch, Blocks, Blocks]]:
        """Each batch, its seeds, and the values that its cone reads."""
        for batches, values, _ in self.plans(positions, range(len(positions))):
            blocks = values.run_for_many()
            for batch in batches:
                yield batch, self.seeds([positions[n] for n in batch.numbers], batch.cone), blocks
            blocks.clear()


def _kind(field: AxisField, place: int, extent: int) -> tuple[int, int, int]:
    """What decides a cone's shape along one axis: its phase, and how the edges cut it."""
    origin = field.origin(place)
    return place % field.period, min(origin, 0), max(origin + field.size - extent, 0)


# Colours of the output


class _OutputTile:
    """The cone of a box of the output. One forward pass on it serves any number of seeds."""

    def __init__(self, trace: Trace, output: Node, window: Window) -> None:
        self.window, self.cone = window, Cone(trace.nodes, {output: window})
        self.values = Values(trace.nodes, self.cone.reads())
        reads = w.volume(self.cone.windows.get(trace.root, window))
        self.pass_bytes = (
            self.cone.peak_bytes() + window_bytes(output, window) + ENTRY_BYTES * reads
        )

    def peak_bytes(self, passes: int = 1) -> int:
        backward = self.values.kept_bytes() + passes * self.pass_bytes
        return int(UNSEEN * max(self.values.peak_bytes(), backward))


class ColourTiler:
    """Boxes of the output whose cones fit in the budget, and on a CPU in the cache.

    Attributes:
        size: The elements in a tile.
        passes: How many backward passes of one tile to run at once.
    """

    def __init__(self, trace: Trace, output: Node, budget: Budget) -> None:
        self.trace, self.output = trace, output
        self.sizes = list(output.shape)
        tile, fastest = (
            self._largest(self.sizes),
            2 * _CACHE_BYTES if output.device.type == "cpu" else math.inf,
        )
        room = budget.room_for(3 * tile.peak_bytes()) // 3
        while tile.peak_bytes() > min(room, fastest):
            options = [
                [*self.sizes[:axis], (size + 1) // 2, *self.sizes[axis + 1 :]]
                for axis, size in enumerate(self.sizes)
                if size > 1
            ]
            half = min(map(self._largest, options), key=lambda t: t.cone.work(), default=tile)
            pays = half.cone.work() <= _WORTH_HALVING * tile.cone.work()
            if half.peak_bytes() > 0.9 * tile.peak_bytes() or not (
                pays or tile.peak_bytes() > room
            ):
                break
            tile, self.sizes = half, w.sizes(half.window)
        budget.require(tile.peak_bytes(), "the backward pass of one tile")
        spare = max(room - tile.peak_bytes(), 0) // int(UNSEEN * tile.pass_bytes)
        self.passes = min(_batch_size(tile.pass_bytes, output.device, budget), 1 + spare)
        self.size, self.peak_bytes = math.prod(self.sizes), tile.peak_bytes(self.passes)

    def _largest(self, sizes: Sequence[int]) -> _OutputTile:
        """The dearest tile of these sizes: one in the middle, or in a corner, where it may wrap."""
        pairs = list(zip(sizes, self.output.shape, strict=True))
        windows = {tuple(Span(((n - size) // 2 * k,), size) for size, n in pairs) for k in (0, 1)}
        return max(
            (_OutputTile(self.trace, self.output, own) for own in windows),
            key=_OutputTile.peak_bytes,
        )

    def numbers(self, elements: Tensor) -> Tensor:
        """The tile that each element of the flattened output is in."""
        shape, found = self.output.shape, torch.zeros_like(elements)
        for places, size, extent in zip(
            unravelled(elements, shape), self.sizes, shape, strict=True
        ):
            found = found * extent + places // size
        return found

    def pullback(self, elements: Tensor) -> Callable[[Tensor, Tensor], Block]:
        """Run the forward pass of the tile around some elements of the flattened output.

        Row `n` of `pull(some, passes)` is then the gradient of the sum of `some[passes == n]`.
        """
        root, output = self.trace.root, self.output
        along = unravelled(elements, output.shape)
        window = w.box((int(own.min()), int(own.max()) + 1) for own in along)
        tile = _OutputTile(self.trace, output, window)
        values = tile.values.run_for_many()

        @torch.no_grad()
        def pull(some: Tensor, passes: Tensor) -> Block:
            seeds = _ones_at(output, window, passes, unravelled(some, output.shape))
            zero = torch.zeros([1] * len(root.shape), dtype=root.dtype, device=root.device)
            grads = tile.cone.pull(seeds, values).get(root) or w.dense(zero)
            box = tuple(map(w.solid, grads.window, root.shape))
            return Block(w.move(grads, box), box)

        return pull
