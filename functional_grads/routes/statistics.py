"""The pass over the whole batch that `batch_norm="batch"` takes its statistics from."""

from __future__ import annotations

from contextlib import nullcontext, suppress

import torch

from ..sandbox import Draws, Lanes, Sandbox
from ..signals import Signal, final
from .problem import Problem


def record_statistics(problem: Problem) -> None:
    if problem.independent:
        raise final(
            ValueError(
                f'{problem.settings.owner}: with batch_norm="batch" one sample moves every row, so '
                'clipped_sum would not bound its influence. Pass batch_norm="running" to '
                "make_pure, call model.eval(), or use GroupNorm."
            )
        )
    whole = Draws(problem.draws.generators)
    _record(problem, whole, lanes=False)
    if whole.used and problem.arguments.obstacle() is None:
        # Side by side, the samples draw the masks that their rows will be made with.
        with suppress(Exception, Signal):
            _record(problem, problem.draws, lanes=True)


def _record(problem: Problem, draws: Draws, lanes: bool) -> None:
    from .passes import own_values

    statistics, arguments = problem.statistics, problem.arguments
    assert statistics is not None
    before, statistics.recorded, statistics.recording = statistics.recorded, {}, True
    samples = range(arguments.count or 1)
    values = own_values(problem, samples, lanes, traced=False)
    box = Sandbox(
        problem.ambient, draws, habits=problem.habits, statistics=statistics, rewrite=lanes
    )
    side_by_side = box.lanes = Lanes(samples, draws) if lanes else None
    try:
        with box, side_by_side or nullcontext(), torch.no_grad():
            if side_by_side is not None:
                pairs = zip(values, arguments.axes, strict=True)
                values = [v if axis is None else side_by_side.wrap(v) for v, axis in pairs]
            problem.evaluate(box, values)
    except BaseException:
        statistics.recorded = before
        raise
    finally:
        statistics.recording = False
