"""Every output position's gradient, over its own receptive field."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..engine import Fallback, Settings, chunks, nested, recomputed
from ..engine import refuse_if_too_large as require_room
from ..engine.budget import ChunkSize, Memory
from ..engine.recompute import Part, pairing
from ..engine.rehearsal import rehearsed
from ..interpreter import Neutral
from ..locality.geometry import AxisField
from ..ops.footprints.windows import indices
from ..routes.cone_fields import FieldCones, FieldLoop, Grid, Sight, look
from ..routes.cone_function import LocalFunction
from .base import Call, Transform
from .receptive_field import of_an_image, require_one
from .reports import Check, Plan, relative_error, tolerance_for

T = TypeVar("T")

_NAME = "receptive_field_grad"
_CHUNK = 2**13
_CHUNK_BYTES = {"cpu": 2**25}
_PASSES_IN_A_GRAPH = 4

Route = FieldCones | FieldLoop


class FieldGradients(NamedTuple):
    """What `receptive_field_grad` returns.

    Attributes:
        values: `(B, *positions, C, *field)`, zero where a window leaves the input.
        origins: `(*positions, axes)`: each window's first input position, negative in the padding.
    """

    values: Tensor
    origins: Tensor


def receptive_field_grad(
    fn: Callable[..., Any],
    argnums: int = 0,
    *,
    channels: Literal["sum", "each"] = "sum",
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform:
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
    require_one(_NAME, argnums)
    if channels not in ("sum", "each"):
        raise ValueError(f'{_NAME}: `channels` is {channels!r}. Pass "sum" or "each".')
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    return ReceptiveFieldGrad(fn, settings, argnums, channels == "each")


class ReceptiveFieldGrad(Transform):
    def __init__(
        self, fn: Callable[..., Any], settings: Settings, argnums: int, each_channel: bool
    ) -> None:
        super().__init__(fn, settings, argnums=argnums or None, channels=each_channel and "each")
        self.argnums, self.each_channel = argnums, each_channel

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> FieldCall:
        function = of_an_image(self.fn, self.settings, self.argnums, args, kwargs)
        return FieldCall(function, self.each_channel, empty=not len(args[self.argnums]))

    def join_batches(self, results: list[Any], join: Callable[[list[Any]], Any]) -> FieldGradients:
        """Inputs of one size have the same origins."""
        origins = results[0].origins
        return FieldGradients(join([results.pop(0).values for _ in results[:]]), origins)


def _local_fields(function: LocalFunction, sight: Sight) -> list[AxisField]:
    (x,), (samples, _, *spatial) = function.images, sight.fields
    fields = []
    for axis, field in enumerate(spatial, 2):
        if isinstance(field, str):
            raise function.refusal(
                ValueError,
                f"`{field}` makes the receptive field global, or wraps it around, along axis "
                f"{axis}. Cut the network before it, or use pixel_jacobian for whole gradients.",
            )
        fields.append(field)
    if len(sight.shape) != x.ndim or [field.axis for field in fields] != [*range(2, x.ndim)]:
        problem = f"`fn` maps {tuple(x.shape)} to {tuple(sight.shape)}, and moves a spatial axis"
        raise function.refusal(ValueError, f"{problem}. Return a channels-first tensor.")
    if sight.shape[0] != len(x) or (len(x) > 1 and samples[:4] != (0, 1, 1, 0)):
        cause = f"`{samples}`" if isinstance(samples, str) else "`fn`"
        problem = f"{cause} mixes or moves the samples, so a field is not one window of one sample"
        raise function.refusal(ValueError, f"{problem}. Pass one sample at a time.")
    return fields


class FieldCall(Call):
    def __init__(self, function: LocalFunction, each_channel: bool, empty: bool) -> None:
        self.function, self.create_graph, (self.x,) = function, nested(), function.images
        with Neutral():
            self.sight = look(function)
        self.grid = grid = Grid(self.sight, _local_fields(function, self.sight), each_channel)
        self.shape = (0 if empty else grid.shape[0], *grid.shape[1:])
        self.count = math.prod(self.shape)
        self.row_bytes = math.prod(grid.row_shape) * self.x.element_size()
        routes: list[Route] = [FieldCones(function, self.sight, grid), FieldLoop(function, grid)]
        self.fallback = Fallback(
            [self.with_graph(function)] if self.create_graph else routes, _NAME, function.memo
        )

    def with_graph(self, function: LocalFunction) -> FieldLoop:
        return FieldLoop(function, self.grid, create_graph=True, shared=self.sight.doubt is None)

    def open(self) -> Route:
        with Neutral(self.function.autograd_state.grad or not self.create_graph):
            self.fallback.climb(lambda route: route.open())
        return self.fallback.route

    def climbed(self, then: Callable[[Route], T]) -> T:
        """`then` of the first route that opens and gets through it."""

        def work(route: Route) -> T:
            with Neutral(self.function.autograd_state.grad or not self.create_graph):
                route.open()
            self.fallback.warn("runs the loop, one backward pass for each position, which is slow")
            return then(route)

        found = self.fallback.climb(work)
        self.function.rng.commit()
        return found

    def size(self, held: bool = False) -> int:
        """Many rows share a forward pass; the route makes its own batches among them.

        `held` says that a chunk has a result of its own, and is not written into the whole.
        """
        settings = self.function.settings
        if not settings.automatic or self.create_graph:
            return settings.fixed_size(self.count)
        most = _CHUNK_BYTES.get(self.x.device.type, 2**29)
        rows = (
            min(most, self.function.room_for(8 * most) // 8) // self.row_bytes if held else _CHUNK
        )
        if isinstance(self.fallback.route, FieldLoop):  # so that a progress bar moves
            rows = min(rows, 64)
        return max(1, min(self.count, rows, _CHUNK))

    def blank(self, rows: int) -> Tensor:
        return self.x.new_empty(rows, *self.grid.row_shape, requires_grad=False)

    def rows(self, route: Route, span: slice, out: Tensor | None = None) -> Tensor:
        with Neutral(self.function.autograd_state.grad and self.create_graph):
            if self.create_graph and isinstance(route, FieldLoop):
                return route.rows(span)
            out = self.blank(span.stop - span.start) if out is None else out[span]
            route.fill(span, out)
            return out

    def run(self) -> FieldGradients:
        require_room(_NAME, self.count * self.row_bytes, self.x.device)
        return self.climbed(self.everything)

    def everything(self, route: Route) -> FieldGradients:
        settings = self.function.settings
        with Neutral():
            out = None if self.create_graph and self.count else self.blank(self.count)
        work = partial(self.rows, route, out=out)
        parts = [part for _, part in chunks(range(self.count), self.size(), work, settings)]
        values = torch.cat(parts) if out is None else out
        values = values.view(*self.shape, *self.grid.row_shape)
        return FieldGradients(self.attached(values, 0), self.grid.origins(self.x.device))

    def stream(self) -> Iterator[tuple[slice, Any]]:
        route = self.climbed(lambda route: route)
        origins = self.grid.origins(self.x.device).flatten(0, -2)

        def work(span: slice) -> FieldGradients:
            places = torch.arange(span.start, span.stop, device=origins.device) % len(origins)
            return FieldGradients(
                self.attached(self.rows(route, span), span.start), origins[places]
            )

        yield from chunks(range(self.count), self.size(held=True), work, self.function.settings)

    def attached(self, values: Tensor, first: int) -> Tensor:
        """Rows from `first` on, differentiable: a backward pass makes them again, with a graph."""
        function, grid = self.function, self.grid
        if self.create_graph or not function.autograd_state.grad or not self.count:
            return values
        count, route = values.numel() // math.prod(grid.row_shape), self.with_graph

        def share(
            groups: list[list[int]], inputs: list[Tensor], cotangents: list[Tensor]
        ) -> Tensor:
            again, weights = route(function.with_inputs(inputs)), cotangents[0]
            again.open()
            weights = weights.reshape(count, *grid.row_shape)
            rows = [[grid.positions(slice(first + n, first + n + 1))[0] for n in g] for g in groups]
            picked = [weights[indices(group, weights.device)] for group in groups]
            return pairing(map(again.gradients, rows), picked)

        def parts() -> Iterator[Part]:
            groups = route(function).groups(grid.positions(slice(first, first + count)))
            for start in range(0, len(groups), _PASSES_IN_A_GRAPH):
                yield partial(share, groups[start : start + _PASSES_IN_A_GRAPH])

        closed = list(function.closed.values())
        return recomputed(
            [values], function.arguments.tensors(), closed, parts, [function.autograd_state]
        )[0]

    def plan(self) -> Plan:
        def middle_chunk() -> Tensor:
            route = self.open()
            rows = 1 if isinstance(route, FieldLoop) else min(self.size(), self.count)
            first = (self.count - rows) // 2
            return self.rows(route, slice(first, first + rows)) if rows else self.blank(0)

        peak, route = rehearsed(middle_chunk, self.x.device), self.fallback.route
        return Plan(
            route.name, self.size(), peak, "\n".join([route.note, *self.fallback.reasons()])
        )

    def check(self) -> Check:
        route, reference = self.open(), FieldLoop(self.function.without_budget(), self.grid)
        with Neutral():
            reference.open()
        middle = self.count // 2 + self.shape[-1] // 2
        starts = {start for start in (0, middle, self.count - 3) if 0 <= start < self.count}
        spans = [slice(start, min(start + 3, self.count)) for start in starts]
        ours, theirs = ([self.rows(own, span) for span in spans] for own in (route, reference))
        dtypes = [self.x.dtype, *self.function.autograd_state.autocast.values()]
        rows = sum(map(len, ours))
        return Check(relative_error(ours, theirs), tolerance_for(dtypes), route.name, rows)
