"""Making a call's values differentiable, by recomputing its rows chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor

from ..interpreter import Neutral
from ..reduce.base import Reduction
from ..reduce.whole import Flat
from .budget import Budget, Cost
from .call import Call
from .passes import Pass
from .recompute import Part, pairing, recomputed
from .route import Values
from .runner import Runner, real_rows


def differentiable(
    call: Call, values: Sequence[Tensor], parts: Callable[[], Iterable[Part]], verify: bool = True
) -> list[Tensor]:
    """`values`, whose backward pass runs `parts` on stand-ins for the call's inputs."""
    closed = list(call.findings.closed.values())
    return recomputed(values, call.inputs, closed, parts, [call.autograd_state], verify)


def attached(runner: Runner, values: Values, span: slice) -> Values:
    """Each reduction's `values` for `span`, differentiable if they depend on anything that is."""
    if runner.create_graph or not runner.call.wants_graph:
        return values
    if (own_way := runner.fallback.route.attach(runner)) is not None:
        return own_way
    return [
        [attached_products(own[0], [runner], [runner])]
        if reduction.kind == "pairs"
        else _attached(runner.call, runner.cost, reduction, own, span)
        for reduction, own in zip(runner.reductions, values, strict=True)
    ]


def _attached(
    call: Call, cost: Cost | None, reduction: Reduction, values: list[Tensor], span: slice
) -> list[Tensor]:
    carrying, reduction = reduction.additive(values), reduction.pinned(values)

    def share(rows: slice, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        found = _with_graph(call.with_inputs(inputs), reduction, rows)[:carrying]
        if reduction.kind == "rows":
            own = slice(rows.start - span.start, rows.stop - span.start)
            cotangents = reduction.select(cotangents, own)
        return pairing(found, cotangents)

    def parts() -> Iterable[Part]:
        return call.backward_parts(span) or (partial(share, s) for s in _spans(call, cost, span))

    return differentiable(call, values[:carrying], parts) + values[carrying:]


def attached_products(products: Tensor, left: Sequence[Runner], right: Sequence[Runner]) -> Tensor:
    """`rows(left) @ rows(right).T`, differentiable if the rows are."""
    calls = list(dict.fromkeys(runner.call for runner in (*left, *right)))
    if not any(call.wants_graph for call in calls):
        return products
    starts = dict(zip(calls, [0, *accumulate(len(call.inputs) for call in calls)], strict=False))
    sides = [[(runner.call, runner.cost) for runner in side] for side in (left, right)]

    def pieces(side: list[tuple[Call, Cost | None]]) -> list[tuple[Call, slice, slice]]:
        firsts = [0, *accumulate(call.layout.count for call, _ in side)]
        return [
            (call, rows, slice(first + rows.start, first + rows.stop))
            for (call, cost), first in zip(side, firsts, strict=False)
            for rows in _spans(call, cost, slice(0, call.layout.count))
        ]

    def share(
        pair: tuple[tuple[Call, slice, slice], ...], inputs: list[Tensor], cotangents: list[Tensor]
    ) -> Tensor:
        def flat(call: Call, rows: slice) -> Tensor:
            twin = call.with_inputs(inputs[starts[call] :][: len(call.inputs)])
            return real_rows(_with_graph(twin, Flat(), rows)[0])

        a, b = (flat(call, rows) for call, rows, _ in pair)
        return pairing([a @ b.T], [cotangents[0][pair[0][2], pair[1][2]]])

    def parts() -> Iterator[Part]:
        downs, acrosses = map(pieces, sides)
        return (partial(share, (a, b)) for a in downs for b in acrosses)

    inputs = [tensor for call in calls for tensor in call.inputs]
    closed = list({key: t for call in calls for key, t in call.findings.closed.items()}.values())
    return recomputed([products], inputs, closed, parts, [c.autograd_state for c in calls])[0]


def attached_aux(call: Call, leaves: list[Any], samples: Sequence[int]) -> list[Any]:
    """An aux value such as the loss may be trained on too, so it must not lose its gradient."""
    places = [n for n in call.findings.aux.differentiable if isinstance(leaves[n], Tensor)]

    def share(sample: int, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        twin = call.with_inputs(inputs)
        with Neutral():
            Pass(twin, [sample], create_graph=True)
        found = twin.findings.aux.leaves([sample])
        if call.split:
            row = samples.index(sample)
            cotangents = [cotangent[row : row + 1] for cotangent in cotangents]
        return pairing([found[place] for place in places], cotangents)

    if not places or call.arguments.count == 0:
        return leaves
    values = differentiable(
        call, [leaves[n] for n in places], lambda: (partial(share, sample) for sample in samples)
    )
    by_place = dict(zip(places, values, strict=True))
    return [by_place.get(place, leaf) for place, leaf in enumerate(leaves)]


def _spans(call: Call, cost: Cost | None, span: slice) -> Iterator[slice]:
    """The backward pass's chunks. Their size is chosen when it comes, from what is free then."""
    settings, cost = call.settings, call.cost_with_graph(cost)
    size = Budget(replace(settings, memory=None), call.device).size(span.stop - span.start, cost)
    if settings.automatic and settings.memory:
        size = max(1, min(size, settings.memory // 2 // max(1, cost.peak(1, call.device))))
    return (slice(n, min(n + size, span.stop)) for n in range(span.start, span.stop, size))


def _with_graph(call: Call, bound: Reduction, rows: slice) -> list[Tensor]:
    settings = replace(call.settings, chunk_size=None, memory=None, progress=False)
    runner = Runner(replace(call, settings=settings), [bound], create_graph=True)
    runner.reductions = [bound]
    with runner.working():
        return runner.values_of(rows)[0]
