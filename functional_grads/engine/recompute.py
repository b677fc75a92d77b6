"""Results that are made with no graph, and are differentiable all the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interpreter import (
    AutogradState,
    DefaultAutogradMode,
    ModuleState,
    substituted,
    substitutes_of,
)

_SUMS = 251

verifies: ContextVar[bool] = ContextVar("verifies", default=True)
"""False while a result is made whose backward pass follows at once, as when both are recorded."""

Part = Callable[[list[Tensor], list[Tensor]], Tensor]
"""`(inputs, cotangents) ->` one chunk's share of `Σ ⟨cotangent, value⟩`, with its graph."""


def pairing(values: Iterable[Tensor], cotangents: Iterable[Tensor]) -> Tensor:
    """`Σ ⟨cotangent, value⟩`, as autograd means it."""
    terms = [(c.conj() * v).real.sum() for v, c in zip(values, cotangents, strict=True)]
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


class Witness(NamedTuple):
    """How a backward pass makes sure that the function is still the one that gave the values."""

    values: Sequence[Tensor]
    remake: Callable[[list[Tensor]], Sequence[Tensor]]
    """Makes them from the inputs just as they were made, with no graph."""


def recomputed(
    values: Sequence[Tensor],
    inputs: Sequence[Tensor],
    closed: Sequence[Tensor],
    parts: Callable[[], Iterable[Part]],
    autograd_states: Iterable[AutogradState] = (),
    witness: Witness | None = None,
) -> list[Tensor]:
    """`values`, made differentiable for `inputs` and the `closed`-over tensors.

    A backward pass, if one comes, runs the parts one at a time. They get stand-ins for `inputs` as
    an argument, and those for `closed` through any context that they open. They find the modules
    of `autograd_states` as those are now.
    """
    if not values or not (closed or any(tensor.requires_grad for tensor in inputs)):
        return list(values)
    with DefaultAutogradMode():
        modules = ModuleState(module for state in autograd_states for module in state.modules())
        witness = witness if verifies.get() else None
        digest, remake = (_digest(witness.values), witness.remake) if witness else ([], None)
        count = len(inputs)

        def as_then(given: list[Tensor]) -> Iterable[Part]:
            if remake is not None:
                with modules.restored():
                    _require_unchanged(digest, partial(remake, given[:count]))
            return (partial(_within, modules, part) for part in parts())

        return list(_Recomputed.apply((list(values), count, as_then), *inputs, *closed))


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
        values, ctx.explicit, ctx.parts = note
        outputs = tuple(value.detach() for value in values)
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*(o for o in outputs if not has_derivatives(o)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors, explicit = list(ctx.saved_tensors), ctx.explicit
        inputs, closed = tensors[:explicit], tensors[explicit:]
        wanted = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]
        keep_graph, parts = torch.is_grad_enabled(), ctx.parts

        totals: dict[int, Tensor] = {}
        with DefaultAutogradMode():
            stand_ins = [t.detach().requires_grad_(t.requires_grad) for t in tensors]
            seeds = [cotangent.detach() for cotangent in cotangents]
            # A use that no context sees reaches the closed-over tensor itself.
            targets = [stand_ins[place] for place in wanted] + closed
            places = wanted + list(range(explicit, len(tensors)))
            for part in parts(stand_ins):
                with substituted(zip(closed, stand_ins[explicit:], strict=True)):
                    share = part(stand_ins[:explicit], seeds)
                with ending_at(closed):
                    found = _gradients(share, targets, False)
                for place, grad in zip(places, found, strict=True):
                    if grad is not None:
                        totals[place] = totals[place] + grad if place in totals else grad
                del share, found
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

            def second_parts() -> Iterable[Part]:
                return map(of_part, parts(stand_ins))

            grads = recomputed(grads, [*inputs, *cotangents], closed, second_parts)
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


def _digest(values: Iterable[Tensor]) -> list[Tensor]:
    """Each value folded into a few sums. Unlike the values, the user cannot change these."""
    found = []
    for value in values:
        flat = value.detach().flatten()
        if (whole := len(flat) - len(flat) % _SUMS) > _SUMS:
            flat = torch.cat([flat[:whole].view(-1, _SUMS).sum(0), flat[whole:]])
        found.append(flat if whole > _SUMS else flat.clone())
    return found


def _gap(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest difference between two digests, in units of what rounding may explain."""
    if [t.shape for t in ours] != [t.shape for t in theirs]:
        return math.inf
    pairs = [
        [t.to(torch.promote_types(t.dtype, torch.float32)).nan_to_num(0, 0, 0) for t in pair]
        for pair in zip(ours, theirs, strict=True)
        if pair[0].numel() and not pair[0].is_meta
    ]
    gaps = [(a - b).abs().max().item() / torch.finfo(a.dtype).eps ** 0.7 for a, b in pairs]
    scale = max((a.abs().max().item() for a, _ in pairs), default=0.0)
    return max(gaps, default=0.0) / max(scale, 1e-30)


def _require_unchanged(digest: list[Tensor], remake: Callable[[], Sequence[Tensor]]) -> None:
    """The same work gives the same values, bar kernels that add up in any order. A second run
    shows how much those move."""
    again = _digest(remake())
    if (gap := _gap(digest, again)) > 1 and gap > 4 * _gap(again, _digest(remake())):
        raise RuntimeError(
            "The backward pass of a transform's result runs `fn` again, and `fn` no longer gives "
            "what it gave: a value that it closes over has changed. Call backward before changing "
            "it, or pass it to `fn` as an argument."
        )
