"""`receptive_field_grad` through cones: the fields, the grid of rows, and a cone for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.call import Call, Route
from ..engine.chunks import Sink, index_of
from ..engine.driver import Run
from ..engine.memory import measure
from ..errors import Unsupported, why_not
from ..ops import windows as w
from ..ops.windows import Block, Span, Window
from .cone import UNSEEN, Node, compute, missing
from .geometry import AxisField, Cause, ForwardTrace, ShapeTrace, Unknown, fields_of
from .patch_route import require_unchanged
from .tiler import PatchTile, Position, PositionTiler
from .trace import Trace

PASSES_IN_A_GRAPH = 4
"""How many passes share a forward pass when a result is differentiated."""
_CHUNK_BYTES = {"cpu": 2**25}
WHOLE_PASS = "the pass over the whole input"


class FieldTrace(NamedTuple):
    """A function's trace, with its output's node and shape, and its receptive fields."""

    trace: Trace
    output: Node | None
    shape: torch.Size
    fields: list[AxisField | Cause]
    """For each axis of the input, its field or the operation that makes it global."""
    doubt: str | None
    """Why the gradients cannot be taken from the trace, if they cannot."""


def trace_fields(call: Call) -> FieldTrace:
    """Trace what gradients reach or, where the backward pass is hidden, what the forward reads."""
    try:
        try:
            return _traced(call, ShapeTrace, None)
        except Unsupported as doubt:
            return _traced(call, ForwardTrace, str(doubt))
    except (Exception, Unsupported) as error:
        if (reason := why_not(error)) is None:
            raise
    with call.context() as context:  # an error of the function's own surfaces as itself
        call.evaluate(context, call.arguments.of_samples([0], detach=True))
    problem = f"the receptive field of `fn` cannot be traced: {reason}."
    call.refuse(ValueError, f"{problem} Use input_patch_grad or pixel_jacobian.")


def _traced(call: Call, kind: type[Trace], doubt: str | None) -> FieldTrace:
    values, (place,) = call.arguments.of_samples([0], detach=True), call.arguments.wrt
    with call.context() as context, kind(values[place]) as trace:
        values[place] = trace.input()
        result, _ = call.evaluate(context, values)
        trace.verify()
        (output,) = call.outputs(result)
        if (fields := fields_of(trace, output)) is None:
            call.refuse_unreached()
        call.findings.reached = True
        if call.autograd_state.grad:
            call.findings.close_over(context.survey(trace.constants.tensors(), []).closed)
        return FieldTrace(trace, trace.node_of(output), output.shape, fields, doubt)


class Grid:
    """The rows: a sample, perhaps a channel, and a position, each with its window of the input."""

    def __init__(self, traced: FieldTrace, fields: Sequence[AxisField], each_channel: bool) -> None:
        self.fields, self.each_channel, self.outputs = fields, each_channel, traced.shape
        self.shape = (*traced.shape[: 1 + each_channel], *traced.shape[2:])
        self.row_shape = (traced.trace.root.shape[1], *[field.size for field in fields])
        self.count = math.prod(self.shape)

    def positions(self, rows: slice) -> list[Position]:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        numbers = range(rows.start, rows.stop)
        along: list[Any] = [
            [number // stride % extent for number in numbers]
            for stride, extent in zip(strides, self.shape, strict=True)
        ]
        if not self.each_channel:
            along.insert(1, [None] * len(numbers))
        return list(zip(*along, strict=True))

    def window(self, positions: Sequence[Position]) -> Window:
        samples, _, *along = zip(*positions, strict=True)
        spatial = [
            w.spanning([(start, start + field.size) for start in map(field.origin, places)])
            for field, places in zip(self.fields, along, strict=True)
        ]
        return w.spanning([(b, b + 1) for b in samples]), Span((0,), self.row_shape[0]), *spatial

    def cut(self, block: Block, positions: Sequence[Position]) -> Tensor:
        """`(len(positions), *row_shape)`."""
        return w.move(block, self.window(positions))[:, 0].expand(len(positions), *self.row_shape)

    def origins(self, device: torch.device) -> Tensor:
        """`(*positions, axes)`."""
        starts = [
            w.indices([field.origin(place) for place in range(extent)], device)
            for field, extent in zip(self.fields, self.outputs[2:], strict=True)
        ]
        return torch.stack(torch.meshgrid(*starts, indexing="ij"), -1)


def compute_statistics(call: Call, trace: Trace, output: Node) -> None:
    """A global statistic that the function detached is computed once, for all the chunks."""
    few = math.prod(output.shape[2:])
    statistics = [
        node
        for node in missing(trace.nodes, [output])
        if isinstance(node.step, Unknown) or (not node.live and node.shape.numel() < few)
    ]
    with call.budget.limited(WHOLE_PASS):
        compute(trace.nodes, statistics)


def nonfinite_gradient(call: Call, trace: Trace, output: Node) -> Tensor | None:
    """The input's gradient for a cotangent of zeros, if it holds a NaN.

    Autograd multiplies zeros by derivatives everywhere, so one infinite derivative puts NaN into
    windows whose cones never meet it. This gradient holds exactly those.
    """
    zeros = torch.zeros((), dtype=output.dtype, device=output.device).expand(output.shape)
    cone = PatchTile(trace, w.whole(trace.root.shape), {output: zeros})
    grad = cone.run(call.budget.room_for(4 * cone.peak_bytes) / 4)[0]  # the kernels take as much
    return grad if grad.isnan().any() else None


class FieldRoute(Route):
    """A route whose chunks of rows share a forward pass, and that keeps to the budget itself."""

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

    def give(self, sink: Sink, first: int, numbers: Sequence[int], found: Tensor) -> None:
        """Hand the sink the rows with these `numbers`, counted from `first`."""
        fold = sink.open(index_of([first + number for number in numbers]))
        fold.add(0, self.call.leaves[0].rows(found))
        fold.close()


class FieldCones(FieldRoute):
    """Each position's gradient goes back through its own cone, many positions in a batch."""

    name = "cone"
    tiler: PositionTiler | None = None

    def __init__(self, call: Call, grid: Grid, traced: FieldTrace) -> None:
        super().__init__(call, grid)
        self.traced = traced

    def notes(self) -> list[str]:
        return ["each position's backward pass runs on its own windows"]

    def prepare(self) -> None:
        if self.tiler is not None:
            return
        trace, output, _, _, doubt = self.traced
        if doubt is not None or output is None:
            raise Unsupported(doubt)
        compute_statistics(self.call, trace, output)
        self.tiler = PositionTiler(trace, output, self.grid.fields, self.call.budget)
        self.nonfinite = nonfinite_gradient(self.call, trace, output)

    def plan(self, run: Run) -> tuple[int, int]:
        shared = self.call.budget.peak(measure(self.prepare), 0)
        size, count = self.own_size(run), self.call.layout.count
        first = max(0, count - size) // 2  # the middle rows have the widest cones
        positions = self.grid.positions(slice(first, min(first + size, count)))
        assert self.tiler is not None
        return size, max(shared, int(UNSEEN * self.tiler.peak_bytes(positions)) if count else 0)

    @torch.no_grad()
    def fill(self, rows: slice, sink: Sink) -> None:
        assert self.tiler is not None
        trace, grid, positions = self.traced.trace, self.grid, self.grid.positions(rows)
        require_unchanged(self.call, trace)
        for (numbers, cone), seeds, values in self.tiler.passes(positions):
            own = [positions[number] for number in numbers]
            if (grad := cone.pull(seeds, values).get(trace.root)) is None:
                found = self.call.leaves[0].zeros(len(own))
            else:
                found = grid.cut(grad, own)
            if self.nonfinite is not None:
                nans = grid.cut(w.dense(self.nonfinite), own)
                found = found.reshape(-1, *grid.row_shape) + nans
            self.give(sink, rows.start, numbers, found)
