"""From a call to its result, at once or chunk by chunk. Every transform comes through here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..gram.blocks import Blocks
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Reduction
from ..rows import Partition
from .attach import attached, attached_aux
from .call import Call
from .collect import Accumulator, length
from .options import repack
from .passes import Pass
from .recompute import nested
from .route import Route, Values
from .runner import Runner

_STREAMED_ROWS = 2**16


def run(call: Call) -> Any:
    runner, values = values_of(runner_for(call, call.reductions))
    call.require_reached()
    result = _result(runner, values, None)
    call.rng.commit()
    return result


def runner_for(call: Call, reductions: Sequence[Reduction], **options: bool) -> Runner:
    """Rows are made with no graph, unless another transform or a reduction's tensors need one."""
    weighted = any(t.requires_grad for reduction in reductions for t in reduction.tensors())
    return Runner(call, reductions, nested() or (weighted and call.autograd_state.grad), **options)


def values_of(runner: Runner) -> tuple[Runner, Values]:
    """Each reduction's values, differentiable where they should be, and the runner used."""
    call, values = runner.call, runner.values()
    if not runner.create_graph and any(value.requires_grad for own in values for value in own):
        # A reduction's own function closes over something that requires grad.
        if call.autograd_state.grad:
            return values_of(Runner(call, runner.asked, create_graph=True))
        values = [[value.detach() for value in own] for own in values]
    values = attached(runner, values, slice(0, runner.layout.count))
    return runner, [r.share(own) for r, own in zip(runner.reductions, values, strict=True)]


def aux_of(runner: Runner, samples: Sequence[int]) -> Any:
    call, aux, taken = runner.call, runner.call.findings.aux, samples or range(1)
    with runner.working():
        for sample in aux.missing(taken):
            Pass(call, [sample], create_graph=runner.create_graph)
        leaves = aux.leaves(taken)
        if call.split and not samples:
            leaves = [leaf[:0] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if not runner.create_graph and call.wants_graph:
        leaves = attached_aux(call, leaves, taken)
    assert aux.spec is not None
    return aux.spec.unflatten(leaves)


def _result(runner: Runner, values: Values, span: slice | None) -> Any:
    """What the user gets for a stream's `span`, or for all the rows."""
    call = runner.call
    layout = call.layout if span is None else call.layout.flat(length(span))
    with runner.working():
        finished = [
            (r.finish_blocks if span and isinstance(r, Gram) else r.finish)(layout, own)
            for r, own in zip(runner.reductions, values, strict=True)
        ]
        result = repack(call.reduce, [call.finish(own, span) for own in finished])
    return (result, aux_of(runner, _samples_in(runner, span))) if call.has_aux else result


def _samples_in(runner: Runner, span: slice | None) -> Sequence[int]:
    call = runner.call
    if span is None:
        return range(call.arguments.count or 0)
    if (blocks := _blocks(runner)) is not None:
        span = slice(int(blocks.numbers[span].min()), int(blocks.numbers[span].max()) + 1)
    return sorted({sample for segment in call.segments(span) for sample in segment.samples})


def stream(call: Call) -> Iterator[tuple[slice, Any]]:
    grams = [reduction for reduction in call.reductions if isinstance(reduction, Gram)]
    for gram in grams:
        across = gram.kind == "pairs" and call.offset is not None
        if gram.block is None or gram.trace is not None or across:
            raise ValueError(
                f"stream: `{gram}` has no value for a chunk on its own. Call the transform, or "
                "take blocks of it with fg.cross_gram."
            )
    if len({getattr(reduction, "block", None) for reduction in call.reductions}) > 1:
        raise ValueError(
            f"stream: a chunk of `{grams[0]}` is some blocks, which the other reductions do not "
            "share. Stream it alone; its diagonal holds the squared norms."
        )
    return _stream(runner_for(call, call.reductions, keeps=False, streams=True))


def _blocks(runner: Runner) -> Partition | None:
    """What a stream's spans count, if not rows."""
    return runner.grams[0].blocks if runner.pairs else None


def _stream(runner: Runner) -> Iterator[tuple[slice, Any]]:
    call, values = runner.call, small_values(runner)
    for span, part in _chunk_by_chunk(runner) if values is None else _in_slices(runner, values):
        last = span.stop == (_blocks(runner) or call.layout).count
        call.require_reached(finished=values is not None or last)
        call.rng.commit()
        result = [_result(runner, part, span)]
        part.clear()
        if call.split:
            call.findings.aux.forget(_samples_in(runner, span)[:-1])
        yield span, result.pop()  # no name holds it while the next chunk is made


def _chunk_by_chunk(runner: Runner) -> Iterator[tuple[slice, Values]]:
    current: list[Accumulator | Blocks] = []

    def collectors(span: slice) -> list[Accumulator | Blocks]:
        blocks = [Blocks(gram, runner.layout, span) for gram in runner.grams]
        current[:] = blocks or runner.accumulators(span, runner.reductions)
        return current

    with runner.working():
        runner.fallback.first(runner.size)
    blocks = _blocks(runner)
    for span in runner.sweep(collectors, range((blocks or runner.layout).count), blocks):
        yield span, attached(runner, [current.pop(0).values() for _ in runner.reductions], span)


def _in_slices(runner: Runner, values: Values) -> Iterator[tuple[slice, Values]]:
    blocks, settings = _blocks(runner), runner.settings
    count = (blocks or runner.layout).count
    pairs = list(zip(runner.reductions, attached(runner, values, slice(0, count)), strict=True))
    size = _STREAMED_ROWS if settings.automatic else settings.fixed_size(runner.layout.count)
    size = max(1, size // max(1, blocks.size)) if blocks else size
    for start in range(0, count, size):
        span = slice(start, min(start + size, count))
        yield span, [reduction.select(own, span) for reduction, own in pairs]


def small_values(runner: Runner) -> Values | None:
    """Every row's values, if they are small and a route has them for less than rows would cost."""

    def whole(route: Route) -> Values | None:
        nbytes = 8 * runner.result_bytes() * all(r.exact for r in runner.asked)
        values = route.compute_all(runner) if nbytes <= runner.budget.room_for(nbytes) else None
        if values is None:
            route.prepare()  # one that cannot run gives way to the next
        return values

    if any(r.writes_rows or (r.kind != "rows" and not in_blocks(r)) for r in runner.asked):
        return None
    with runner.working():
        return runner.fallback.first(whole)
