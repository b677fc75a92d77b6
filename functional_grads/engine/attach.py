"""Making a call's values differentiable, by recomputing its rows chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

from torch import Tensor

from ..gram.panels import first_members
from ..interpreter import DefaultAutogradMode
from ..reduce.pairs import Gram
from ..reduce.reduction import Reduction
from .budget import Budget, Cost
from .call import Call
from .collect import Accumulator
from .passes import Pass
from .recompute import Part, pairing, recomputed
from .route import Values
from .runner import Runner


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
        [_attached_gram(runner, reduction, own[0], span), *own[1:]]
        if isinstance(reduction, Gram)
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


def _attached_gram(runner: Runner, gram: Gram, products: Tensor, span: slice) -> Tensor:
    """A stream's `span` counts blocks."""
    if (blocks := gram.blocks) is None:
        return attached_products(products, [(runner, gram)], [(runner, gram)])
    call, cost, size = runner.call, runner.cost, max(1, blocks.size)
    first = span.start if runner.streams else 0

    def share(rows: slice, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        own = slice(-(-rows.start // size), -(-rows.stop // size))  # the blocks that start there
        if own.start == own.stop:
            return products.new_zeros(())
        twin, which = _graphed(call.with_inputs(inputs), gram.flat()), range(own.start, own.stop)
        with twin.working():
            flat = Accumulator(gram.flat(), twin.layout, slice(0, twin.layout.count), True)
            twin.run_through([flat], which, blocks)
        numbers = blocks.numbers[own]
        found = flat.values()[0][numbers.flatten().argsort().argsort().view_as(numbers)]
        return pairing([found @ found.mT], [cotangents[0][own.start - first : own.stop - first]])

    def parts() -> Iterator[Part]:
        rows = slice(first * size, (first + len(products)) * size)
        return (partial(share, own) for own in _spans(call, cost, rows))

    return differentiable(call, [products], parts)[0]


class _Strip(NamedTuple):
    """Some of a call's rows, with their groups and their places among those groups' members."""

    call: Call
    gram: Gram
    rows: slice
    groups: Tensor
    members: Tensor


def attached_products(
    products: Tensor, left: Sequence[tuple[Runner, Gram]], right: Sequence[tuple[Runner, Gram]]
) -> Tensor:
    """`rows(left) @ rows(right).T`, differentiable if the rows are."""
    calls = list(dict.fromkeys(runner.call for runner, _ in (*left, *right)))
    if not any(call.wants_graph for call in calls):
        return products
    starts = dict(zip(calls, [0, *accumulate(len(call.inputs) for call in calls)], strict=False))
    sides = [
        [(r.call, r.cost, gram, n) for (r, gram), n in zip(side, first_members(side), strict=False)]
        for side in (left, right)
    ]

    def strips(side: list[tuple[Call, Cost | None, Gram, int]]) -> Iterator[_Strip]:
        for call, cost, gram, first in side:
            for rows in _spans(call, cost, slice(0, call.layout.count)):
                groups, members = gram.locate(rows)
                yield _Strip(call, gram, rows, groups, members + first)

    def share(a: _Strip, b: _Strip, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        def flat(strip: _Strip) -> Tensor:
            twin = strip.call.with_inputs(inputs[starts[strip.call] :][: len(strip.call.inputs)])
            return _with_graph(twin, strip.gram.flat(), strip.rows)[0]

        matrix = (a.groups[:, None],) if a.gram.blocks else ()
        weights = cotangents[0][(*matrix, a.members[:, None], b.members)]
        paired = (a.groups[:, None] == b.groups).to(weights.device)
        return pairing([flat(a) @ flat(b).T], [weights * paired])

    def parts() -> Iterator[Part]:
        return (partial(share, a, b) for a, b in product(*map(strips, sides)))

    inputs = [tensor for call in calls for tensor in call.inputs]
    closed = list({key: t for call in calls for key, t in call.findings.closed.items()}.values())
    return recomputed([products], inputs, closed, parts, [c.autograd_state for c in calls])[0]


def attached_aux(call: Call, leaves: list[Any], samples: Sequence[int]) -> list[Any]:
    """An aux value such as the loss may be trained on too, so it must not lose its gradient."""
    places = [n for n in call.findings.aux.differentiable if isinstance(leaves[n], Tensor)]

    def share(sample: int, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        twin = call.with_inputs(inputs)
        with DefaultAutogradMode():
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


def _graphed(call: Call, bound: Reduction) -> Runner:
    settings = replace(call.settings, chunk_size=None, memory=None, progress=False)
    runner = Runner(replace(call, settings=settings), [bound], create_graph=True)
    runner.reductions = [bound]
    return runner


def _with_graph(call: Call, bound: Reduction, rows: slice) -> list[Tensor]:
    runner = _graphed(call, bound)
    with runner.working():
        return runner.values_of(rows)[0]
