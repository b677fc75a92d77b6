"""A few of a call's rows, against its reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..gram.blocks import Blocks
from ..reduce.pairs import Gram, in_blocks
from ..reduce.reduction import Reduction
from ..rows import Layout
from .call import Call
from .collect import fill_chunk, length
from .driver import small_values
from .reports import Check
from .route import Route, Values
from .runner import Runner

_CHECKED_ROWS = 3
_LARGEST_BLOCK = 64  # rows, each of which takes a backward pass of the loop


def check(call: Call) -> Check:
    asked, runner = call.reductions, Runner(call, call.reductions, keeps=False)
    exact = [r for r in asked if r.exact and not (r.writes_rows or r.paired)]
    compared: list[Reduction] = []

    def sampled(route: Route) -> list[Values]:
        """For each few rows, those rows and their reductions."""
        route.prepare()
        compared[:] = compared or [r.bind(call.layout) for r in (call.dense_rows(), *exact)]
        found = []
        for span in _few_rows(call.layout):
            collectors = runner.accumulators(span, compared)
            fill_chunk(route.fill, span, collectors)
            found.append([collector.values() for collector in collectors])
        return found

    with runner.working():
        ours = runner.fallback.first(sampled)
        with _HalfPrecision() as used:
            theirs = sampled(
                replace(call, settings=replace(call.settings, memory=None)).reference()
            )
    call.require_reached()
    spans, route = _few_rows(call.layout), runner.fallback.route
    pairs = [pair for a, b in zip(ours, theirs, strict=True) for pair in zip(a, b, strict=True)]

    at_once = Runner(call, asked, keeps=False)  # some routes make the values and no rows
    if len(exact) == len(asked) and (values := small_values(at_once)) is not None:
        route = at_once.fallback.route
        for span, (_, *expected) in zip(spans, theirs, strict=True):
            found = [r.select(own, span) for r, own in zip(exact, values, strict=True)]
            pairs += zip(found, expected, strict=True)

    for gram in filter(in_blocks, asked):
        route, own = _blocks_compared(call, gram, route)
        pairs += own

    error = max((relative_error(*pair) for pair in pairs), default=0.0)
    label = route.label
    if call.settings.replay and (gap := call.settings.replay(call).error()) is not None:
        label, error = "replay", max(error, gap)
    tolerance = _tolerance([leaf.dtype for leaf in call.leaves] + list(used.dtypes))
    rows, cautions = sum(map(length, spans)), tuple(call.flags.cautions)
    return Check(error, tolerance, label, rows, call.adds_up(tolerance), cautions)


def _blocks_compared(
    call: Call, reduction: Any, route: Route
) -> tuple[Route, list[tuple[list[Tensor], list[Tensor]]]]:
    """The route that makes blocks, and a few of them beside the reference's. An estimate's rows
    are compared exactly."""
    runner = Runner(
        call, [Gram(reduction.block, metric=reduction.metric)], keeps=False, streams=True
    )
    (gram,) = runner.grams
    assert gram.blocks is not None
    if gram.blocks.size > _LARGEST_BLOCK:
        return route, []
    values, pairs = small_values(runner) if reduction.exact else None, []
    reference = replace(call, settings=replace(call.settings, memory=None)).reference()
    for own in _few_rows(gram.blocks.layout):
        span = slice(own.start, own.start + 1)
        ours, theirs = (Blocks(gram, call.layout, span) for _ in range(2))
        if values is None:
            runner.run_through([ours], range(span.start, span.stop), gram.blocks)
        with runner.working():
            reference.prepare()
            numbers = gram.blocks.numbers[own.start].tolist()
            fill_chunk(lambda _, sink, own=numbers: reference.fill_some(own, sink), span, [theirs])  # type: ignore[misc]
        pairs.append((ours.values() if values is None else [values[0][0][span]], theirs.values()))
    return runner.fallback.route if reduction.exact else route, pairs


def _few_rows(layout: Layout) -> list[slice]:
    """The first rows of each output, and some from the middle and the end."""
    spans = []
    for own, shape in layout.groups():
        done, middle = own.start, (own.start + own.stop) // 2
        if len(shape) > 2:  # of an image, away from its edge
            middle = min(middle + shape[-1] // 2, own.stop - _CHECKED_ROWS)
        for start in (own.start, middle, own.stop - _CHECKED_ROWS):
            start = max(start, done)
            if (done := min(start + _CHECKED_ROWS, own.stop)) > start:
                spans.append(slice(start, done))
    return spans


def _tolerance(dtypes: Sequence[torch.dtype]) -> float:
    """In float32, batching alone moves a ReLU network's gradients by parts in a thousand."""
    eps = max(torch.finfo(dtype).eps for dtype in dtypes)
    return 1e-6 if eps < 1e-10 else 1e-2 if eps < 1e-4 else 0.15


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst tensor's largest difference over its largest value. Like NaNs are equal.

    A tensor that is tiny beside the others holds only rounding, and is judged on a larger scale.
    """
    gaps, scales = [0.0], [0.0]
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.numel():
            dtype = torch.promote_types(theirs.dtype, torch.float32)
            ours, theirs = ours.detach().to(dtype), theirs.detach().to(dtype)
            same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            gap = torch.where(same, 0, (ours - theirs).abs())
            gaps.append(gap.nan_to_num(torch.inf, torch.inf).max().item())
            scales.append(theirs.abs().nan_to_num(0, 0).max().item())
    floor = max(max(scales) * 1e-2, 1e-30)
    return max(gap / max(scale, floor) for gap, scale in zip(gaps, scales, strict=True))


class _HalfPrecision(torch_private.DispatchMode):
    """Notes the narrow dtypes that some work computes in, by autocast or by casts of its own."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.dtypes.add(result.dtype)
        return result
