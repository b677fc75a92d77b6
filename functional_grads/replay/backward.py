"""Making a replay's outputs differentiable.

The backward pass runs the work eagerly and differentiates it. That is a request like any other, so
it too is recorded and replayed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.recompute import ending_at, has_derivatives, pairing
from ..errors import Unsupported
from ..interpreter import DefaultAutogradMode, ModuleState
from .recording import Recording
from .request import Request, Trial


def differentiable(
    outputs: list[Tensor],
    request: Request,
    recording: Recording,
    closed: list[Tensor],
    replay: Callable[[Request], Any],
) -> list[Tensor]:
    places = recording.differentiable
    with DefaultAutogradMode():
        modules = ModuleState({id(own): own for own, _ in recording.modes.values()}.values())
        note = [outputs[n] for n in places], request, recording, modules, replay
        by_place = dict(zip(places, _Replayed.apply(note, *request.tensors, *closed), strict=True))
    return [by_place.get(place, output) for place, output in enumerate(outputs)]


class _Replayed(torch.autograd.Function):
    is_ours = True

    @staticmethod
    def forward(ctx: Any, note: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        values, ctx.request, ctx.recording, ctx.modules, ctx.replay = note
        ctx.save_for_backward(*tensors)
        ctx.values = [(value, torch_private.version_of(value)) for value in values]
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        forward, tensors, create_graph = ctx.request, ctx.saved_tensors, torch.is_grad_enabled()
        count, values = len(forward.tensors), intact(ctx.values)
        arguments = forward.with_tensors(tensors[:count]), cotangents, values
        work = partial(_gradients, forward, ctx.recording, tensors[count:], create_graph)
        with DefaultAutogradMode(), ctx.modules.restored():
            request = Request(ctx.recording, arguments, work, rng=forward.rng)
            if not create_graph and not any(cotangent.requires_grad for cotangent in cotangents):
                try:
                    return None, *ctx.replay(request)[1]
                except Unsupported:
                    pass
            return None, *Trial(request).run()


def _gradients(
    forward: Request,
    recording: Recording,
    closed: Sequence[Tensor],
    create_graph: bool,
    arguments: Any,
    prepared: Any,
) -> list[Tensor | None]:
    given, cotangents, values = arguments
    own = [
        t.view_as(t) if create_graph else t.detach().requires_grad_(t.requires_grad)
        for t in trees.tensors(given)
    ]
    found = trees.tensors(forward.run(forward.with_tensors(own), prepared))
    outputs = [found[n] for n in recording.differentiable]
    wanted = [t for t in (*own, *closed) if t.requires_grad]
    if values is not None:
        with torch.no_grad():
            require_same(values, cotangents, pairing(outputs, cotangents))
    # An argument may have been computed from a closed-over tensor, in the caller's graph.
    with ending_at(own):
        grads = iter(
            torch.autograd.grad(
                outputs, wanted, cotangents, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(grads) if t.requires_grad else None for t in (*own, *closed)]


def intact(values: list[tuple[Tensor, int]] | None) -> list[Tensor] | None:
    """The values, unless one is no longer at the version that it comes with."""
    if values is None or any(torch_private.version_of(v) != version for v, version in values):
        return None
    return [value for value, _ in values]


def require_same(values: Sequence[Tensor], seeds: Sequence[Tensor], measured: Any) -> None:
    """`measured` is the `pairing` of `seeds` with the values that a backward pass made again."""
    pairs = [(v, c) for v, c in zip(values, seeds, strict=True) if has_derivatives(v)]
    expected = pairing(*zip(*pairs, strict=True))
    eps = max(torch.finfo(v.dtype).eps for v, _ in pairs)
    relative = 1e-4 if eps < 1e-10 else 0.05 if eps < 1e-4 else 0.25
    slack = pairing([v.abs() * relative + eps**0.5 for v, _ in pairs], [c.abs() for _, c in pairs])
    if abs(measured - expected) > slack:
        raise RuntimeError(
            "The backward pass of a transform's result runs `fn` again, and `fn` no longer gives "
            "what it gave: a value that it closes over has changed. Call backward before changing "
            "it, or pass it to `fn` as an argument."
        )
