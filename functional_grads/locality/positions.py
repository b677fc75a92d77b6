"""Cones that start from single positions of the output, many at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from ..ops.footprints import windows as w
from ..ops.footprints.step import channels_last
from ..ops.footprints.windows import Block, Span, Window
from .cones import Blocks, Cone, Values, Windows
from .geometry import AxisField
from .graph import Node
from .schedule import Budget, batch_size
from .trace import Trace

Position = tuple[int | None, ...]
"""An index for each axis of the output; None takes the sum over that axis."""

_LONGEST_PERIOD = 8
"""Beyond it, sorting positions by phase leaves too few in a batch to be worth it."""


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

    def cone(self, positions: Sequence[Position]) -> Cone:
        window: Window = tuple(
            Span((0,), extent) if along[0] is None else w.spanning([(i, i + 1) for i in along])
            for along, extent in zip(zip(*positions, strict=True), self.output.shape, strict=True)
        )
        return Cone(self.trace.nodes, {self.output: window})

    def seeds(self, cone: Cone) -> Blocks:
        output, window = self.output, cone.windows[self.output]
        shape = w.count(window), *w.sizes(window)
        return {output: Block(torch.ones(shape, dtype=output.dtype, device=output.device), window)}

    def batches(self, positions: Sequence[Position], numbers: range) -> Iterator[list[int]]:
        """Cones that are shifts of each other go together: they need no gathering on the way."""
        groups = defaultdict(list)
        extents = self.trace.root.shape[2:]
        for number in numbers:
            phases, inside = [], True
            for field, extent in zip(self.fields, extents, strict=True):
                place = positions[number][field.axis] or 0
                phases.append(place % field.period if field.period <= _LONGEST_PERIOD else 0)
                inside &= 0 <= field.origin(place) <= extent - field.size
            # On a GPU a launch costs more than a gather.
            groups[(inside, *phases) if self.output.device.type == "cpu" else ()].append(number)
        for group in groups.values():
            parts = -(-len(group) // self.size)
            for part in range(parts):
                yield group[part * len(group) // parts : (part + 1) * len(group) // parts]

    def values(self, cones: Sequence[Cone]) -> Values:
        """One forward pass, on one box for each node, that serves all the cones."""
        wanted: Windows = {}
        for cone in cones:
            for node, window in cone.reads(self.reads).items():
                wanted[node] = w.union(wanted.get(node), w.hull(window), node.shape)
        return Values(self.trace.nodes, wanted)

    def plans(
        self, positions: Sequence[Position], numbers: range
    ) -> Iterator[tuple[list[list[int]], list[Cone], Values]]:
        """Batches and their forward pass, in as many parts as the budget takes."""
        batches = list(self.batches(positions, numbers))
        cones = [self.cone([positions[number] for number in batch]) for batch in batches]
        values = self.values(cones)
        peak = self._peak(cones, values)
        if len(numbers) > 1 and peak > self.budget.room_for(peak):
            del batches, cones, values
            yield from self.plans(positions, numbers[: len(numbers) // 2])
            yield from self.plans(positions, numbers[len(numbers) // 2 :])
        else:
            yield batches, cones, values

    def _peak(self, cones: Sequence[Cone], values: Values) -> int:
        backward = values.kept_bytes() + max(cone.peak_bytes() for cone in cones)
        return max(values.peak_bytes(), backward + self.size * self.extra)

    def peak_bytes(self, positions: Sequence[Position]) -> int:
        _, cones, values = next(self.plans(positions, range(len(positions))))
        return self._peak(cones, values)

    def passes(self, positions: Sequence[Position]) -> Iterator[tuple[list[int], Cone, Blocks]]:
        """Batch by batch: the positions' numbers, their cone, and the values that it reads."""
        for batches, cones, values in self.plans(positions, range(len(positions))):
            with torch.no_grad():
                blocks = values.run()
                for node, (data, window) in blocks.items():
                    if node.value is None:
                        blocks[node] = Block(channels_last(data[0])[None], window)
            for batch, cone in zip(batches, cones, strict=True):
                yield batch, cone, blocks
            blocks.clear()
