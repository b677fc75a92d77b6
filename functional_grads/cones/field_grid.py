"""A function's receptive fields, and the grid of rows that they give."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.call import Call
from ..errors import Unsupported, why_not
from ..ops.footprints import windows as w
from ..ops.footprints.windows import Block, Span, Window
from .geometry import AxisField, ForwardTrace, ShapeTrace, fields_of
from .graph import Node
from .positions import Position
from .trace import Trace


class Sight(NamedTuple):
    """What a trace shows of a function."""

    trace: Trace
    output: Node | None
    shape: torch.Size
    fields: list[AxisField | str]
    """One for each axis of the input."""
    doubt: str | None
    """Why the gradients cannot be taken from the trace, if they cannot."""


def look(call: Call) -> Sight:
    """Trace what gradients reach or, where the backward pass is hidden, what the forward reads."""
    try:
        try:
            return _look(call, ShapeTrace, None)
        except Unsupported as doubt:
            return _look(call, ForwardTrace, str(doubt))
    except (Exception, Unsupported) as error:
        if (reason := why_not(error)) is None:
            raise
    with call.context() as context:  # an error of the function's own surfaces as itself
        call.evaluate(context, call.arguments.of_samples([0], detach=True))
    problem = f"the receptive field of `fn` cannot be traced: {reason}."
    call.refuse(ValueError, f"{problem} Use input_patch_grad or pixel_jacobian.")


def _look(call: Call, kind: type[Trace], doubt: str | None) -> Sight:
    values, (place,) = call.arguments.of_samples([0], detach=True), call.arguments.wrt
    with call.context() as context, kind(values[place]) as trace:
        values[place] = trace.input()
        result, _ = call.evaluate(context, values)
        trace.verify()
        (output,) = call.outputs(result)
        if (fields := fields_of(trace, output, range(len(trace.root.shape)))) is None:
            call.refuse_unreached()
        call.findings.reached = True
        if call.autograd_state.grad:
            call.findings.close_over(context.survey(trace.constants.tensors(), []).closed)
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
