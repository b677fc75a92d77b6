"""The pass over the whole batch that `batch_norm="batch"` takes its statistics from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import Disagreement, Unsupported, why_not
from ..interpreter import Batch, Context, RNGState
from .call import Call


def record_statistics(call: Call) -> None:
    if any(reduction.needs_independent_samples for reduction in call.reductions):
        call.refuse(
            ValueError,
            'with batch_norm="batch" one sample moves every row, so clipped_sum would not bound '
            'its influence. Pass batch_norm="running" to make_pure, call model.eval(), or use '
            "GroupNorm.",
        )
    arguments = call.arguments
    values = arguments.of_samples(call.samples, detach=True)
    whole = replace(call, rng=RNGState({tensor.device for tensor in call.inputs}))
    _record(whole, whole.context(), lambda context: whole.evaluate(context, values))
    if not whole.rng.used or arguments.obstacle() is not None:
        return

    def side_by_side(context: Context) -> None:
        def one_sample(own: dict[int, Tensor]) -> tuple[()]:
            context.batch = Batch(call.samples, call.rng)
            call.evaluate(context, [own.get(place, value) for place, value in enumerate(values)])
            return ()

        torch.func.vmap(one_sample, randomness=call.rng.under_vmap)(arguments.stacked(values))

    try:  # so that the samples draw the masks that their rows will be made with
        _record(call, call.context(vmap_safe=True), side_by_side)
    except (Exception, Unsupported, Disagreement) as error:
        if not isinstance(error, Disagreement) and why_not(error) is None:
            raise


def _record(call: Call, context: Context, run: Callable[[Context], Any]) -> None:
    statistics = call.statistics
    assert statistics is not None
    before, statistics.recorded, statistics.recording = statistics.recorded, {}, True
    try:
        with context, torch.no_grad():
            run(context)
    except BaseException:
        statistics.recorded = before
        raise
    finally:
        statistics.recording = False
