"""Cones that start from single positions of the output, many at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..ops.footprints import windows as w
from ..ops.footprints.step import channels_last
from ..ops.footprints.windows import Block, Span, Window
from .cones import UNSEEN, Blocks, Cone, Windows
from .geometry import AxisField
from .graph import Node
from .schedule import Budget, batch_size
from .trace import Trace
from .values import Values

Position = tuple[int | None, ...]
"""An index for each axis of the output; None takes the sum over that axis."""

_FEWEST = 24


class Batch(NamedTuple):
    """The numbers of some positions, in rising order, and their backward pass."""

    numbers: list[int]
    cone: Cone


class Positions:
    """The backward passes from single positions of `output`, with one forward pass for many.

    Args:
        fields: The receptive fields along the input's spatial axes.
        reads: Says which steps' operands are needed although the steps are linear.
        extra: The bytes that the caller needs for each position of a batch.
    """

    def __init__(
        self,
        trace: Trace,
        output: Node,
        fields: Sequence[AxisField],
        budget: Budget,
        reads: Callable[[Node], bool] | None = None,
        extra: int = 0,
    ) -> None:
        self.trace, self.output, self.fields = trace, output, fields
        self.budget, self.reads = budget, reads
        middle = [extent // 2 for extent in output.shape]
        cone = self.cone([(0, None if reads is None else middle[1], *middle[2:])])
        self.row_bytes, self.row_work, self.extra = cone.peak_bytes() + extra, cone.work(), extra
        budget.require(self.row_bytes + self.values([cone]).peak_bytes(), "one position's cone")
        self.size = batch_size(self.row_bytes, output.device, budget)

    def window(self, positions: Sequence[Position]) -> Window:
        return tuple(
            Span((0,), extent) if along[0] is None else w.spanning([(i, i + 1) for i in along])
            for along, extent in zip(zip(*positions, strict=True), self.output.shape, strict=True)
        )

    def cone(self, positions: Sequence[Position]) -> Cone:
        return Cone(self.trace.nodes, {self.output: self.window(positions)})

    def seeds(self, positions: Sequence[Position], cone: Cone) -> Blocks:
        output, window = self.output, cone.windows[self.output]
        shape = len(positions), *w.sizes(window)
        return {output: Block(torch.ones(shape, dtype=output.dtype, device=output.device), window)}

    def batches(self, positions: Sequence[Position], numbers: Sequence[int]) -> Iterator[Batch]:
        """Cones that are shifts of each other go together: they need no gathering on the way."""
        groups, rest = defaultdict(list), []
        extents = self.trace.root.shape[2:]
        for number in numbers:
            own = zip(self.fields, extents, strict=True)
            kinds = [_kind(field, positions[number][field.axis] or 0, n) for field, n in own]
            groups[tuple(kinds)].append(number)
        # A launch costs more than a gather on a GPU, and anywhere for a handful of positions.
        fewest = min(self.size // 2, _FEWEST) if self.output.device.type == "cpu" else len(numbers)
        for key in [key for key, group in groups.items() if len(group) < fewest]:
            rest += groups.pop(key)
        for group in [*groups.values(), sorted(rest)]:
            parts = -(-len(group) // self.size)
            for part in range(parts):
                some = group[part * len(group) // parts : (part + 1) * len(group) // parts]
                yield Batch(some, self.cone([positions[number] for number in some]))

    def values(self, cones: Sequence[Cone]) -> Values:
        """One forward pass, on one box for each node, that serves all the cones."""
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
            with torch.no_grad():
                blocks = values.run()
                for node, (data, window) in blocks.items():
                    if node.value is None:
                        blocks[node] = Block(channels_last(data[0])[None], window)
            for batch in batches:
                yield batch, self.seeds([positions[n] for n in batch.numbers], batch.cone), blocks
            blocks.clear()


def _kind(field: AxisField, place: int, extent: int) -> tuple[int, int, int]:
    """What decides a cone's shape along one axis: its phase, and how the edges cut it."""
    origin = field.origin(place)
    return place % field.period, min(origin, 0), max(origin + field.size - extent, 0)
