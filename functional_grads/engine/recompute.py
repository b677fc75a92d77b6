"""Results that are made with no graph, and are differentiable all the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..interpreter import (
    AutogradState,
    DefaultAutogradMode,
    ModuleState,
    current,
    substituted,
    substitutes_of,
)

Part = Callable[[list[Tensor], list[Tensor]], Tensor]
"""`(inputs, cotangents) ->` one chunk's share of `Σ ⟨cotangent, value⟩`, with its graph."""


def under_transform() -> bool:
    """Whether a transform of torch's is following this call."""
    return torch_private.transform_level() is not None or torch_private.forward_ad_active()


def nested() -> bool:
    """Whether any transform is following this call, which must then keep its graph."""
    return under_transform() or current() is not None


def pairing(values: Iterable[Tensor], cotangents: Iterable[Tensor]) -> Tensor:
    """`Σ ⟨cotangent, value⟩`, as autograd means it."""
    terms = [(c.conj() * v).real.sum() for v, c in zip(values, cotangents, strict=True)]
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def recomputed(
    values: Sequence[Tensor],
    inputs: Sequence[Tensor],
    closed: Sequence[Tensor],
    parts: Callable[[], Iterable[Part]],
    autograd_states: Iterable[AutogradState] = (),
    verify: bool = True,
) -> list[Tensor]:
    """`values`, made differentiable for `inputs` and the `closed`-over tensors.

    A backward pass, if one comes, runs the parts one at a time. They get stand-ins for `inputs` as
    an argument, and those for `closed` through any context that they open. They find the modules
    of `autograd_states` as those are now. With `verify`, they must add up to what `values` give, or
    the function has changed in between.
    """
    if not values or not (closed or any(tensor.requires_grad for tensor in inputs)):
        return list(values)
    with DefaultAutogradMode():
        modules = ModuleState(
            module for autograd_state in autograd_states for module in autograd_state.modules()
        )

        def as_then() -> Iterable[Part]:
            return (partial(_within, modules, part) for part in parts())

        note = list(values), len(inputs), as_then, verify
        return list(_Recomputed.apply(note, *inputs, *closed))


def _within(
    modules: ModuleState, part: Part, inputs: list[Tensor], cotangents: list[Tensor]
) -> Tensor:
    with modules.restored():
        return part(inputs, cotangents)


@contextmanager
def ending_at(tensors: Iterable[Tensor]) -> Iterator[None]:
    """No gradient goes on from these into the caller's graph, whose own pass will take it there."""

    def stop(place: int, grads: Any) -> Any:
        return tuple(
            g if n != place or g is None else torch.zeros_like(g) for n, g in enumerate(grads)
        )

    with ExitStack() as hooks:
        for tensor in tensors:
            if tensor.grad_fn is not None:
                hooks.enter_context(
                    tensor.grad_fn.register_prehook(partial(stop, tensor.output_nr))
                )
        yield


class _Recomputed(torch.autograd.Function):
    is_ours = True

    @staticmethod
    def forward(ctx: Any, note: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        values, ctx.explicit, ctx.parts, verify = note
        outputs = tuple(value.detach() for value in values)
        ctx.save_for_backward(*tensors)
        # Not saved in the usual way: the user may change a result in place, and then we only
        # lose the check.
        ctx.values = [(v, torch_private.version_of(v)) for v in values] if verify else None
        ctx.mark_non_differentiable(*(o for o in outputs if not has_derivatives(o)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors, explicit = list(ctx.saved_tensors), ctx.explicit
        inputs, closed = tensors[:explicit], tensors[explicit:]
        wanted = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]
        keep_graph, parts = torch.is_grad_enabled(), ctx.parts

        totals: dict[int, Tensor] = {}
        measured = 0.0
        with DefaultAutogradMode():
            stand_ins = [t.detach().requires_grad_(t.requires_grad) for t in tensors]
            seeds = [cotangent.detach() for cotangent in cotangents]
            # A use that no context sees reaches the closed-over tensor itself.
            targets = [stand_ins[place] for place in wanted] + closed
            places = wanted + list(range(explicit, len(tensors)))
            for part in parts():
                with substituted(zip(closed, stand_ins[explicit:], strict=True)):
                    share = part(stand_ins[:explicit], seeds)
                with ending_at(closed):
                    found = _gradients(share, targets, False)
                for place, grad in zip(places, found, strict=True):
                    if grad is not None:
                        totals[place] = totals[place] + grad if place in totals else grad
                measured = share.detach() + measured
                del share, found
            if (values := intact(ctx.values)) is not None:
                require_same(values, seeds, measured)
        grads = [totals[p] if p in totals else torch.zeros_like(tensors[p]) for p in wanted]

        if keep_graph:

            def of_part(part: Part) -> Part:
                def share(given: list[Tensor], second: list[Tensor]) -> Tensor:
                    own = given[:explicit] + substitutes_of(closed)
                    value = part(given[:explicit], given[explicit:])
                    first = _gradients(value, [own[place] for place in wanted], True)
                    pairs = [(g, c) for g, c in zip(first, second, strict=True) if g is not None]
                    return pairing(*zip(*pairs, strict=True)) if pairs else value.detach() * 0

                return share

            grads = recomputed(grads, [*inputs, *cotangents], closed, lambda: map(of_part, parts()))
        by_place = dict(zip(wanted, grads, strict=True))
        return None, *map(by_place.get, range(len(tensors)))


def _gradients(value: Tensor, targets: list[Tensor], keep_graph: bool) -> Sequence[Tensor | None]:
    if not value.requires_grad:
        return [None] * len(targets)
    # The graph may run into an older one of the caller's, which is not ours to free.
    return torch.autograd.grad(
        value, targets, retain_graph=True, create_graph=keep_graph, allow_unused=True
    )


def has_derivatives(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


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
