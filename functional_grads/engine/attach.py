"""Making a job's values differentiable, by recomputing its rows chunk by chunk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from torch import Tensor

from ..reduce.base import Reduction
from ..reduce.whole import Flat
from .collect import shifted
from .job import Job
from .recompute import Part, pairing, recomputed
from .runner import Runner, real_rows


def wants_graph(job: Job) -> bool:
    return job.autograd_state.grad and bool(job.closed or any(t.requires_grad for t in job.inputs))


def attached(runner: Runner, values: list[list[Tensor]], span: slice) -> list[list[Tensor]]:
    """Each reduction's `values` for `span`, differentiable if they depend on anything that is."""
    if runner.create_graph or not wants_graph(runner.job):
        return values
    if (own_way := runner.fallback.route.attach(runner)) is not None:
        return own_way
    return [
        [attached_products(own[0], [runner], [runner])]
        if reduction.kind == "pairs"
        else _attached(runner, reduction, own, span)
        for reduction, own in zip(runner.reductions, values, strict=True)
    ]


def _attached(
    runner: Runner, reduction: Reduction, values: list[Tensor], span: slice
) -> list[Tensor]:
    job, carrying = runner.job, reduction.additive(values)

    def share(rows: slice, inputs: list[Tensor], cotangents: list[Tensor]) -> Tensor:
        found = _traced(job.with_inputs(inputs), reduction, rows)[:carrying]
        if reduction.kind == "rows":
            cotangents = [cotangent[shifted(rows, -span.start)] for cotangent in cotangents]
        return pairing(found, cotangents)

    spans = _Spans(runner, span)

    def parts() -> Iterator[Part]:
        return (partial(share, rows) for rows in spans)

    closed = list(job.closed.values())
    carried = recomputed(values[:carrying], job.inputs, closed, parts, [job.autograd_state])
    return carried + values[carrying:]


def attached_products(products: Tensor, left: Sequence[Runner], right: Sequence[Runner]) -> Tensor:
    """`rows(left) @ rows(right).T`, differentiable if the rows are."""
    jobs = list({id(runner.job): runner.job for runner in (*left, *right)}.values())
    if not any(map(wants_graph, jobs)):
        return products
    starts = dict(zip(map(id, jobs), [0, *accumulate(len(j.inputs) for j in jobs)], strict=False))

    def pieces(runners: Sequence[Runner]) -> list[tuple[Job, slice, slice]]:
        firsts = [0, *accumulate(runner.layout.count for runner in runners)]
        return [
            (runner.job, rows, slice(first + rows.start, first + rows.stop))
            for runner, first in zip(runners, firsts, strict=False)
            for rows in _Spans(runner, slice(0, runner.layout.count))
        ]

    def share(
        pair: tuple[tuple[Job, slice, slice], ...], inputs: list[Tensor], cotangents: list[Tensor]
    ) -> Tensor:
        a, b = (
            real_rows(
                _traced(
                    job.with_inputs(inputs[starts[id(job)] :][: len(job.inputs)]), Flat(), rows
                )[0]
            )
            for job, rows, _ in pair
        )
        return pairing([a @ b.T], [cotangents[0][pair[0][2], pair[1][2]]])

    downs, acrosses = pieces(left), pieces(right)

    def parts() -> Iterator[Part]:
        return (partial(share, (a, b)) for a in downs for b in acrosses)

    inputs = [tensor for job in jobs for tensor in job.inputs]
    closed = list({key: t for job in jobs for key, t in job.closed.items()}.values())
    return recomputed([products], inputs, closed, parts, [job.autograd_state for job in jobs])[0]


class _Spans:
    """The backward pass's chunks. Their size is chosen when it comes, from what is free then."""

    def __init__(self, runner: Runner, span: slice) -> None:
        self.job, self.span = runner.job, span
        self.cost = runner.job.traced_cost(runner.cost)

    def __iter__(self) -> Iterator[slice]:
        start, stop = self.span.start, self.span.stop
        settings = replace(self.job.settings, memory=None)
        size = settings.size(stop - start, self.cost, self.job.device)
        if settings.automatic and (memory := self.job.settings.memory):
            size = max(1, min(size, memory // 2 // self.cost.peak(1, self.job.device)))
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _traced(job: Job, reduction: Reduction, rows: slice) -> list[Tensor]:
    job.settings = replace(job.settings, chunk_size=None, progress=False)
    runner = Runner(job, [reduction], create_graph=True)
    runner.reductions = [reduction]  # it is bound already
    with runner.working():
        return runner.values_of(rows)[0]
