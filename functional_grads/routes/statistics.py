"""The pass over the whole batch that `batch_norm="batch"` takes its statistics from."""

from __future__ import annotations

from contextlib import suppress

import torch

from ..errors import Signal
from ..interpreter import Batch, Context, RNGState
from .call import Problem


def record_statistics(call: Problem) -> None:
    if call.independent:
        raise ValueError(
            f'{call.settings.owner}: with batch_norm="batch" one sample moves every row, so '
            'clipped_sum would not bound its influence. Pass batch_norm="running" to '
            "make_pure, call model.eval(), or use GroupNorm."
        )
    whole = RNGState(call.rng.generators)
    _record(call, whole, batch=False)
    if whole.used and call.arguments.obstacle() is None:
        # Side by side, the samples draw the masks that their rows will be made with.
        with suppress(Exception, Signal):
            _record(call, call.rng, batch=True)


def _record(call: Problem, rng: RNGState, batch: bool) -> None:
    from .passes import own_values

    statistics, arguments = call.statistics, call.arguments
    assert statistics is not None
    before, statistics.recorded, statistics.recording = statistics.recorded, {}, True
    samples = range(arguments.count or 1)
    values = own_values(call, samples, batch, create_graph=False)
    context = Context(
        call.autograd_state, rng, flags=call.flags, statistics=statistics, vmap_safe=batch
    )
    places = [place for place, axis in enumerate(arguments.axes) if axis is not None]

    def side_by_side(*mapped: torch.Tensor) -> tuple[()]:
        context.batch, own = Batch(samples, rng), dict(zip(places, mapped, strict=True))
        call.evaluate(context, [own.get(place, value) for place, value in enumerate(values)])
        return ()

    try:
        with context, torch.no_grad():
            if batch:
                torch.func.vmap(side_by_side, randomness=rng.under_vmap)(
                    *(values[p] for p in places)
                )
            else:
                call.evaluate(context, values)
    except BaseException:
        statistics.recorded = before
        raise
    finally:
        statistics.recording = False
