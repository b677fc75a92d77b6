"""How a call would run."""

from __future__ import annotations

from .budget import free_bytes, with_unseen
from .call import Call
from .collect import Fan
from .rehearsal import rehearsed
from .reports import Plan
from .route import Route
from .runner import Runner

_TRIED_ROWS = 8


def explain(call: Call) -> Plan:
    runner = Runner(call, call.reductions, keeps=False)

    def try_out(route: Route) -> tuple[int, int]:
        if (sizing := route.plan(runner)) is not None:
            return sizing
        runner.cost_of(route, afresh=True)
        peak = runner.chunk_peak(route) + with_unseen(_held_bytes(runner), call.device)
        if rows := min(runner.size(route), _TRIED_ROWS, call.layout.count):
            route.fill(slice(0, rows), Fan([]))
        return runner.size(route), peak

    with runner.working():
        size, peak = runner.fallback.first(try_out)
    call.require_reached(finished=False)
    route = runner.fallback.route
    why = "\n".join(route.notes() + runner.fallback.reasons())
    return Plan(route.label, size, _rehearsed(runner, peak), why)


def _held_bytes(runner: Runner, but_chunks: int = 0) -> int:
    """The rows that wait in a panel for their inner products with later chunks."""
    route = runner.fallback.route
    size, each = runner.size(route), runner.cost_of(route).held_per_row
    each *= runner.in_panels(runner.cost)
    held = min((runner.layout.count - 1) // size * size * each, runner.room_to_hold())
    return max(0, held - but_chunks * size * each)


def _rehearsed(runner: Runner, derived: int) -> int:
    """The peak of the first chunks, where they can be run for nothing; or else `derived`."""
    call, route, result = runner.call, runner.fallback.route, runner.result_bytes()
    harmless = route.rehearses and not any(r.calls_the_user for r in runner.asked)
    if not harmless or derived + result > free_bytes(call.device) // 2:
        return derived
    with runner.working():
        panels = runner.cost is not None and runner.in_panels(runner.cost)
        later = _held_bytes(runner, 2) if panels else route.piles_up()
    call.forget_evaluations()
    chunks = 1 if all(reduction.kind == "rows" for reduction in runner.asked) else 2
    return rehearsed(Runner(call, runner.asked).values, call.device, chunks, result, later)
