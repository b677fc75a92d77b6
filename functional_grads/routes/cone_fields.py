"""The routes of `receptive_field_grad`: a cone for each position, shared passes, or the loop."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Unsupported, is_out_of_memory
from ..locality.geometry import AxisField, ForwardTrace, ShapeTrace, Unknown, fields_of
from ..locality.graph import Node, compute, missing
from ..locality.patches import PatchCone
from ..locality.positions import Position, Positions
from ..locality.trace import Trace
from ..ops.footprints import windows as w
from ..ops.footprints.windows import Block, Span, Window
from .cone_function import LocalFunction, WholePass, kind_of


class Sight(NamedTuple):
    """What a trace shows of a function."""

    trace: Trace
    output: Node | None
    shape: torch.Size
    fields: list[AxisField | str]
    """One for each axis of the input."""
    doubt: str | None
    """Why the gradients cannot be taken from the trace, if they cannot."""


def look(function: LocalFunction) -> Sight:
    """Trace what gradients reach or, where the backward pass is hidden, what the forward reads."""
    try:
        try:
            return _look(function, ShapeTrace, None)
        except Unsupported as doubt:
            return _look(function, ForwardTrace, str(doubt))
    except (Exception, Unsupported) as error:
        if is_out_of_memory(error):
            raise
        failure = error
    with function.context() as context:  # an error of the function's own surfaces as itself
        function.evaluate(context, function.images)
    problem = f"the receptive field of `fn` cannot be traced: {failure}."
    raise function.refusal(ValueError, f"{problem} Use input_patch_grad or pixel_jacobian.")


def _look(function: LocalFunction, kind: type[Trace], doubt: str | None) -> Sight:
    (x,) = function.images
    with function.context() as context, kind(x.detach()) as trace:
        output, _ = function.evaluate(context, [trace.input()])
        trace.verify()
        if not isinstance(output, Tensor):
            problem = f"`fn` returned a {kind_of(output)}, but it must return one tensor."
            raise function.refusal(TypeError, f"{problem} Wrap it, as in lambda x: fn(x)[0].")
        fields = fields_of(trace, output, range(x.ndim))
        if fields is None:
            raise function.unreached()
        function.note_closed(context, trace.constants.tensors(), [])
        return Sight(trace, trace.node_of(output), output.shape, fields, doubt)


class Grid:
    """The rows: a sample, perhaps a channel, and a position, each with its window of the input."""

    def __init__(self, sight: Sight, fields: Sequence[AxisField], each_channel: bool) -> None:
        self.fields, self.each_channel, self.outputs = fields, each_channel, sight.shape
        self.shape = (*sight.shape[: 1 + each_channel], *sight.shape[2:])
        self.row_shape = (sight.trace.root.shape[1], *[field.size for field in fields])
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


class FieldCones:
    """Each position's gradient goes back through its own cone, many positions in a batch."""

    name = "cone"
    note = "each position's backward pass runs on its own windows"

    def __init__(self, function: LocalFunction, sight: Sight, grid: Grid) -> None:
        self.function, self.sight, self.grid = function, sight, grid

    def open(self) -> None:
        trace, output = self.sight.trace, self.sight.output
        if self.sight.doubt is not None or output is None:
            raise Unsupported(self.sight.doubt)
        # A global statistic that the function detached is computed once, for all the chunks.
        few = math.prod(self.grid.outputs[2:])
        statistics = [
            node
            for node in missing(trace.nodes, [output])
            if isinstance(node.step, Unknown) or (not node.live and node.shape.numel() < few)
        ]
        with self.function.limited():
            compute(trace.nodes, statistics)
        self.positions = Positions(trace, output, self.grid.fields, self.function)
        self.spoilt = self._spoilt(output)

    def _spoilt(self, output: Node) -> Tensor | None:
        """Autograd multiplies zeros by derivatives everywhere, so one infinite derivative puts NaN
        into windows whose cones never meet it. The gradient of zeros holds exactly those."""
        trace = self.sight.trace
        zeros = torch.zeros((), dtype=output.dtype, device=output.device).expand(output.shape)
        cone = PatchCone(trace, w.whole(trace.root.shape), {output: zeros})
        grad = cone.run(self.function.room_for(cone.peak_bytes) / 2)[0]
        return grad if grad.isnan().any() else None

    def fill(self, rows: slice, out: Tensor) -> None:
        trace, grid = self.sight.trace, self.grid
        self.function.require_unchanged(trace)
        positions = grid.positions(rows)
        for (numbers, cone), seeds, values in self.positions.passes(positions):
            own = [positions[number] for number in numbers]
            grad = cone.pull(seeds, values).get(trace.root)
            found = (
                out.new_zeros(len(own), *grid.row_shape) if grad is None else grid.cut(grad, own)
            )
            if self.spoilt is not None:
                found = found + grid.cut(w.dense(self.spoilt), own)
            out.index_copy_(0, w.indices(numbers, out.device), found)


class FieldLoop:
    """The reference: one backward pass for each row.

    With `shared`, positions whose windows do not overlap go in one pass.
    """

    def __init__(
        self, function: LocalFunction, grid: Grid, create_graph: bool = False, shared: bool = False
    ) -> None:
        self.function, self.grid, self.create_graph, self.shared = (
            function,
            grid,
            create_graph,
            shared,
        )
        self.name = "coloured" if shared else "loop"
        self.note = "one backward pass for " + ("many positions" if shared else "each position")

    def open(self) -> None:
        with self.function.limited():
            self.whole = WholePass(self.function, lambda output: [output], self.create_graph)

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
        (output,) = self.whole.outputs
        seed = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
        along = zip(*positions, strict=True)
        seed[
            tuple(slice(None) if own[0] is None else w.indices(own, seed.device) for own in along)
        ] = 1
        (grad,) = self.whole.gradients([seed], keep=True)
        if self.create_graph:  # one at a time: gathering uses strides, which `vmap` hides
            return torch.cat([self.grid.cut(w.dense(grad), [one]) for one in positions])
        return self.grid.cut(w.dense(grad), positions)

    def rows(self, rows: slice) -> Tensor:
        positions = self.grid.positions(rows)
        groups = self.groups(positions)
        found = torch.cat([self.gradients([positions[n] for n in group]) for group in groups])
        return found[w.indices(list(itertools.chain(*groups)), found.device).argsort()]

    def fill(self, rows: slice, out: Tensor) -> None:
        positions = self.grid.positions(rows)
        for group in self.groups(positions):
            found = self.gradients([positions[number] for number in group])
            out.index_copy_(0, w.indices(group, out.device), found)
