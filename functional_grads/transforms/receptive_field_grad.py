"""Every output position's gradient, over its own receptive field."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..cones.field_route import (
    PASSES_IN_A_GRAPH,
    WHOLE_PASS,
    FieldCones,
    FieldRoute,
    FieldTrace,
    Grid,
    trace_fields,
)
from ..cones.geometry import AxisField, Cause
from ..cones.tiler import Position
from ..engine.arguments import flattened, refuse_parameters
from ..engine.call import Call, Reductions, Route
from ..engine.chunks import Sink
from ..engine.driver import Run
from ..engine.memory import measure
from ..engine.options import ChunkSize, Memory, Settings
from ..engine.passes import Pass
from ..engine.recompute import Part, pairing
from ..interpreter import DefaultAutogradMode
from ..ops.windows import dense, indices
from ..rows import Layout, Leaf
from .transform import Args, Kwargs, P, Transform

_NAME = "receptive_field_grad"

ACCELERATORS = [FieldCones]
"""The routes that are tried before `FieldVjp`. Without them the numbers are the same."""


class FieldGradients(NamedTuple):
    """What `receptive_field_grad` returns.

    Attributes:
        values: `(B, *positions, C, *field)`, zero where a window leaves the input.
        origins: `(*positions, axes)`: each window's first input position, negative in the padding.
    """

    values: Tensor
    origins: Tensor


def receptive_field_grad(
    fn: Callable[P, Any],
    argnums: int = 0,
    *,
    channels: Literal["sum", "each"] = "sum",
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform[P, FieldGradients]:
    """The gradient of each output position, cut to that position's receptive field.

    With `top, left = origins[i, j]` and the input padded with zeros, `values[b, i, j]` equals

        grad = torch.autograd.grad(fn(x)[b, :, i, j].sum(), x)[0]
        grad[b, :, top : top + rf_h, left : left + rf_w]

    For an input `(B, C, H, W)` and an output `(B, K, H', W')`, `.values` is
    `(B, H', W', C, rf_h, rf_w)` and `.origins` is `(H', W', 2)`. Signals and volumes go the same
    way. A field that is global or wraps around is refused.

    Examples:
        >>> import torch, functional_grads as fg
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 2, 3))
        >>> values, origins = fg.receptive_field_grad(model)(torch.randn(1, 3, 32, 32))
        >>> values.shape, origins[0, 1].tolist()
        (torch.Size([1, 14, 14, 3, 7, 7]), [-1, 1])

    Args:
        fn: A function or a module from one channels-first tensor to another.
        argnums: Which positional argument is the input.
        channels: `"sum"` differentiates the sum of the output's channels. `"each"` keeps them
            apart, as axis 1 of `.values`.
        chunk_size: Positions at a time; None is all of them.
        memory: A budget above inputs and result, in bytes or as in `"2GB"`.
        progress: Show a bar; by default, once the work runs long.
    """
    require_one_argnum(_NAME, argnums)
    if channels not in ("sum", "each"):
        raise ValueError(f'{_NAME}: `channels` is {channels!r}. Pass "sum" or "each".')
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    options = {"argnums": argnums, "channels": channels}
    return ReceptiveFieldGrad(receptive_field_grad, fn, settings, **options)


class ReceptiveFieldGrad(Transform[P, FieldGradients]):
    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        call = bind_image(self._fn, self._settings, self._options["argnums"], args, kwargs)
        with DefaultAutogradMode():
            traced = trace_fields(call)
        grid = Grid(traced, _local_fields(call, traced), self._options["channels"] == "each")
        call.findings.outputs = traced, grid
        return call


class FieldVjp(FieldRoute):
    """The general route: `torch.func.vjp` of `fn`, pulled back from ones at chosen positions.

    Args:
        shared: Whether positions whose fields do not overlap go in one backward pass.
        plain: Use `torch.autograd.grad`, as the reference and differentiable results do.
    """

    warning = "runs a loop of backward passes over the whole input, which is slow"
    forward: Pass | None = None

    def __init__(self, call: Fields, shared: bool, plain: bool, create_graph: bool = False) -> None:
        super().__init__(call, call.grid)
        self.shared, self.plain, self.create_graph = shared, plain, create_graph
        self.name = "coloured" if shared else "loop"
        self.most_rows = call.grid.count if shared or create_graph else 64  # so that a bar moves

    def notes(self) -> list[str]:
        return ["one backward pass for " + ("many positions" if self.shared else "each position")]

    def prepare(self) -> None:
        if self.forward is None:
            vjp = None if self.plain else torch.func.vjp
            with self.call.budget.limited(WHOLE_PASS):
                self.forward = Pass(self.call, [0], vjp=vjp, create_graph=self.create_graph)

    def plan(self, run: Run) -> tuple[int, int]:
        def one_pass() -> None:
            self.prepare()
            self.gradients(self.grid.positions(slice(0, 1)))

        peak = self.call.budget.peak(measure(one_pass), 0)
        return self.own_size(run), peak

    def groups(self, positions: Sequence[Position]) -> list[list[int]]:
        """The numbers of the positions, in the groups that share a backward pass."""
        if not self.shared:
            return [[number] for number in range(len(positions))]
        gaps = [math.ceil(field.size / abs(field.stride)) for field in self.grid.fields]
        colours = defaultdict(list)
        for number, (_, channel, *places) in enumerate(positions):
            colour = [(place or 0) % gap for place, gap in zip(places, gaps, strict=True)]
            colours[(channel, *colour)].append(number)
        return list(colours.values())

    def gradients(self, positions: Sequence[Position]) -> Tensor:
        """The rows of one such group, from one backward pass."""
        assert self.forward is not None
        (output,) = self.forward.outputs
        seed = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
        along = zip(*positions, strict=True)
        seed[
            tuple(slice(None) if own[0] is None else indices(own, seed.device) for own in along)
        ] = 1
        grad = self.forward.pull({0: seed}).get(0)
        grad = torch.zeros_like(self.call.arguments.differentiated[0]) if grad is None else grad
        if self.create_graph:  # one at a time: gathering uses strides, which `vmap` hides
            return torch.cat([self.grid.cut(dense(grad), [one]) for one in positions])
        return self.grid.cut(dense(grad), positions)

    def fill(self, rows: slice, sink: Sink) -> None:
        positions = self.grid.positions(rows)
        for group in self.groups(positions):
            self.give(sink, rows.start, group, self.gradients([positions[n] for n in group]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Fields(Call):
    """A row for each output position. Its one leaf is a window of the input."""

    empty: bool
    """Whether the batch has no samples, and a blank one stands in to show the shapes."""

    unreached = "Check `argnums`, and look for a detach() or no_grad on the way."

    def reference(self) -> Route:
        return FieldVjp(self, shared=False, plain=True)

    def routes(self, reductions: Reductions, create_graph: bool) -> list[Route]:
        traced, grid = self.findings.outputs
        faster = [] if create_graph else [route(self, grid, traced) for route in ACCELERATORS]
        return [*faster, self._general(create_graph)]

    def _general(self, create_graph: bool) -> FieldVjp:
        """A backward pass that the trace cannot see may reach further than the fields."""
        shared = self.findings.outputs[0].doubt is None
        return FieldVjp(self, shared, plain=create_graph, create_graph=create_graph)

    @property
    def grid(self) -> Grid:
        return self.findings.outputs[1]

    @cached_property
    def leaves(self) -> list[Leaf]:
        (x,) = self.arguments.differentiated
        return [Leaf(torch.Size(self.grid.row_shape), x.dtype, x.device)]

    @cached_property
    def layout(self) -> Layout:
        samples, *rest = self.grid.shape
        return self.layout_of([torch.Size([0 if self.empty else samples, *rest])])

    def outputs(self, result: Any) -> list[Tensor]:
        if not isinstance(result, Tensor):
            problem = f"`fn` returned a {type(result).__name__}, but it must return one tensor."
            self.refuse(TypeError, f"{problem} Wrap it, as in lambda x: fn(x)[0].")
        return [result]

    def finish(self, result: Any, span: slice | None) -> FieldGradients:
        origins = self.grid.origins(self.device)
        if span is not None:
            origins, rows = origins.flatten(0, -2), torch.arange(span.start, span.stop)
            origins = origins[rows.to(self.device) % len(origins)]
        return FieldGradients(result, origins)

    def backward_parts(self, span: slice) -> Iterator[Part]:
        """Positions that share a backward pass lie all over the image, and in no one chunk."""
        positions = self.grid.positions(span)

        def share(groups: list[list[int]], inputs: list[Tensor], seeds: list[Tensor]) -> Tensor:
            route = self.with_inputs(inputs)._general(create_graph=True)
            route.prepare()
            found = (route.gradients([positions[n] for n in group]) for group in groups)
            return pairing(found, [seeds[0][indices(group, self.device)] for group in groups])

        groups = self._general(create_graph=True).groups(positions)
        for start in range(0, len(groups), PASSES_IN_A_GRAPH):
            yield partial(share, groups[start : start + PASSES_IN_A_GRAPH])


def require_one_argnum(owner: str, argnums: Any) -> None:
    if not isinstance(argnums, int) or isinstance(argnums, bool):
        raise TypeError(
            f"{owner}: `argnums` is a {type(argnums).__name__}. Pass one int, since a field is of "
            f"one input; the input goes in a second call, as in {owner}(fn)(x)."
        )


def bind_image(
    fn: Callable[..., Any], settings: Settings, argnums: int, args: Args, kwargs: Kwargs
) -> Fields:
    """The call of `fn` on arguments of which one is a batch of signals, images or volumes."""
    owner = settings.owner
    arguments = flattened(owner, args, kwargs, argnums)
    refuse_parameters(owner, args, argnums)
    x = args[argnums]
    if not isinstance(x, Tensor) or x.is_complex():
        kind = "complex tensor" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"{owner}: argument {argnums} is a {kind}. Point `argnums` at one real tensor."
        )
    if x.ndim < 3 or 0 in x.shape[1:]:
        raise ValueError(
            f"{owner}: the input has the shape {tuple(x.shape)}. Pass a channels-first batch: "
            "(B, C, L), (B, C, H, W) or (B, C, D, H, W)."
        )
    if not len(x):  # a blank sample shows the shapes of an empty result
        arguments.values[arguments.wrt[0]] = x.new_zeros(1, *x.shape[1:])
    return Fields.of(fn, arguments, settings=settings, empty=not len(x))


def _local_fields(call: Call, traced: FieldTrace) -> list[AxisField]:
    (x,), (samples, _, *spatial) = call.arguments.differentiated, traced.fields
    fields = []
    for axis, field in enumerate(spatial, 2):
        if isinstance(field, Cause):
            effect = "makes the receptive field global, or wraps it around,"
            call.refuse(
                ValueError,
                f"`{field.operation}` {effect if field.known else 'has no known receptive field'} "
                f"along axis {axis}. Cut the network before it, or use pixel_jacobian for whole "
                "gradients.",
            )
        fields.append(field)
    if len(traced.shape) != x.ndim or [field.axis for field in fields] != [*range(2, x.ndim)]:
        problem = f"`fn` maps {tuple(x.shape)} to {tuple(traced.shape)}, and moves a spatial axis"
        call.refuse(ValueError, f"{problem}. Return a channels-first tensor.")
    if traced.shape[0] != len(x) or (len(x) > 1 and samples[:4] != (0, 1, 1, 0)):
        cause = f"`{samples.operation}`" if isinstance(samples, Cause) else "`fn`"
        problem = f"{cause} mixes or moves the samples, so a field is not one window of one sample"
        call.refuse(ValueError, f"{problem}. Pass one sample at a time.")
    return fields
