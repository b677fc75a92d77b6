"""The routes of `receptive_field_grad`: a cone for each position, shared passes, or the loop."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.call import Call
from ..engine.collect import Sink, index_of
from ..engine.driver import Run
from ..engine.meter import measure
from ..engine.passes import Pass
from ..engine.route import Route
from ..errors import Unsupported
from ..ops.footprints import windows as w
from .field_grid import Grid, Sight
from .geometry import Unknown
from .graph import Node, compute, missing
from .patch_route import require_unchanged
from .patches import PatchCone
from .positions import Position, Positions
from .trace import Trace

PASSES_IN_A_GRAPH = 4
"""How many passes share a forward pass when a result is differentiated."""
_CHUNK_BYTES = {"cpu": 2**25}
_WHOLE = "the pass over the whole input"


def compute_statistics(call: Call, trace: Trace, output: Node) -> None:
    """A global statistic that the function detached is computed once, for all the chunks."""
    few = math.prod(output.shape[2:])
    statistics = [
        node
        for node in missing(trace.nodes, [output])
        if isinstance(node.step, Unknown) or (not node.live and node.shape.numel() < few)
    ]
    with call.budget.limited(_WHOLE):
        compute(trace.nodes, statistics)


def spoilt(call: Call, trace: Trace, output: Node) -> Tensor | None:
    """Autograd multiplies zeros by derivatives everywhere, so one infinite derivative puts NaN
    into windows whose cones never meet it. The gradient of zeros holds exactly those."""
    zeros = torch.zeros((), dtype=output.dtype, device=output.device).expand(output.shape)
    cone = PatchCone(trace, w.whole(trace.root.shape), {output: zeros})
    grad = cone.run(call.budget.room_for(4 * cone.peak_bytes) / 4)[0]  # the kernels take as much
    return grad if grad.isnan().any() else None


class FieldRoute(Route):
    """Many rows share a forward pass, and the route makes its own batches among them."""

    most_rows = 2**13

    def __init__(self, call: Call, grid: Grid) -> None:
        self.call, self.grid = call, grid

    def own_size(self, run: Run) -> int:
        run.require_room()  # before the pass over the whole input
        self.prepare()
        call, rows = self.call, self.most_rows
        if not call.settings.automatic:
            return call.settings.fixed_size(call.layout.count)
        if run.streams:
            most = _CHUNK_BYTES.get(call.device.type, 2**29)
            held = min(most, call.budget.room_for(8 * most) // 8)
            rows = min(rows, held // call.layout.row_bytes)
        return max(1, min(call.layout.count, rows))

    def dearest(self, size: int) -> slice:
        count = self.call.layout.count
        first = max(0, count - size) // 2
        return slice(first, min(first + size, count))

    def plan(self, run: Run) -> tuple[int, int]:
        cost = measure(lambda: run.collect(self.fill, n := self.own_size(run), self.dearest(n)))
        return self.own_size(run), self.call.budget.peak(cost, 0)

    def give(self, sink: Sink, first: int, numbers: Sequence[int], found: Tensor) -> None:
        fold = sink.open(index_of([first + number for number in numbers]))
        fold.add(0, self.call.leaves[0].rows(found))
        fold.close()


class FieldCones(FieldRoute):
    """Each position's gradient goes back through its own cone, many positions in a batch."""

    name = "cone"
    positions: Positions | None = None

    def __init__(self, call: Call, grid: Grid, sight: Sight) -> None:
        super().__init__(call, grid)
        self.sight = sight

    def notes(self) -> list[str]:
        return ["each position's backward pass runs on its own windows"]

    def prepare(self) -> None:
        if self.positions is not None:
            return
        trace, output = self.sight.trace, self.sight.output
        if self.sight.doubt is not None or output is None:
            raise Unsupported(self.sight.doubt)
        compute_statistics(self.call, trace, output)
        self.positions = Positions(trace, output, self.grid.fields, self.call.budget)
        self.spoilt = spoilt(self.call, trace, output)

    @torch.no_grad()
    def fill(self, rows: slice, sink: Sink) -> None:
        assert self.positions is not None
        trace, grid, positions = self.sight.trace, self.grid, self.grid.positions(rows)
        require_unchanged(self.call, trace)
        for (numbers, cone), seeds, values in self.positions.passes(positions):
            own = [positions[number] for number in numbers]
            if (grad := cone.pull(seeds, values).get(trace.root)) is None:
                found = self.call.leaves[0].zeros(len(own))
            else:
                found = grid.cut(grad, own)
            if self.spoilt is not None:
                found = found.reshape(-1, *grid.row_shape) + grid.cut(w.dense(self.spoilt), own)
            self.give(sink, rows.start, numbers, found)


class FieldLoop(FieldRoute):
    """The reference: one backward pass for each row.

    With `shared`, positions whose windows do not overlap go in one pass.
    """

    warning = "runs the loop, one backward pass for each position, which is slow"
    forward: Pass | None = None

    def __init__(
        self, call: Call, grid: Grid, create_graph: bool = False, shared: bool = False
    ) -> None:
        super().__init__(call, grid)
        self.create_graph, self.shared = create_graph, shared
        self.name = "coloured" if shared else "loop"
        self.most_rows = grid.count if create_graph else 64  # so that a progress bar moves

    def notes(self) -> list[str]:
        return ["one backward pass for " + ("many positions" if self.shared else "each position")]

    def dearest(self, size: int) -> slice:
        return super().dearest(1)

    def prepare(self) -> None:
        if self.forward is None:
            with self.call.budget.limited(_WHOLE):
                self.forward = Pass(self.call, [0], create_graph=self.create_graph)

    def groups(self, positions: Sequence[Position]) -> list[list[int]]:
        if not self.shared:
            return [[number] for number in range(len(positions))]
        gaps = [math.ceil(field.size / abs(field.stride)) for field in self.grid.fields]
        colours = defaultdict(list)
        for number, (_, channel, *places) in enumerate(positions):
            colour = [(place or 0) % gap for place, gap in zip(places, gaps, strict=True)]
            colours[(channel, *colour)].append(number)
        return list(colours.values())

    def gradients(self, positions: Sequence[Position]) -> Tensor:
        """One pass, for positions that may share it."""
        assert self.forward is not None
        (output,) = self.forward.outputs
        seed = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
        along = zip(*positions, strict=True)
        seed[
            tuple(slice(None) if own[0] is None else w.indices(own, seed.device) for own in along)
        ] = 1
        grad = self.forward.pull({0: seed}).get(0)
        grad = torch.zeros_like(self.call.arguments.differentiated[0]) if grad is None else grad
        if self.create_graph:  # one at a time: gathering uses strides, which `vmap` hides
            return torch.cat([self.grid.cut(w.dense(grad), [one]) for one in positions])
        return self.grid.cut(w.dense(grad), positions)

    def fill(self, rows: slice, sink: Sink) -> None:
        positions = self.grid.positions(rows)
        for group in self.groups(positions):
            self.give(sink, rows.start, group, self.gradients([positions[n] for n in group]))
