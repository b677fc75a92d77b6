"""`explain` and `check`: a few of a call's rows show its plan, and are compared with the loop's."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..reduce.reduction import Reduction
from ..rows import Layout
from .call import Call, Route
from .chunks import Accumulator, Fan, Values, fill_chunk, length
from .driver import Run
from .memory import spelled

# What `explain` and `check` return.


class _Table:
    def _lines(self) -> list[tuple[str, str]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        width = max(len(key) for key, _ in self._lines())
        body = [f"  {key:<{width}}  {value}" for key, value in self._lines()]
        return "\n".join([type(self).__name__, *body])

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = "".join(
            f"<tr>{cell('th', html.escape(key))}{cell('td', html.escape(value))}</tr>"
            for key, value in self._lines()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


@dataclass(frozen=True, repr=False)
class Plan(_Table):
    """How a transform would run."""

    route: str
    chunk_size: int
    peak_bytes: int
    """An upper estimate of the memory that it takes, above inputs and result."""
    why: str
    """What the route does and what forced any step down, a line for each."""

    def _lines(self) -> list[tuple[str, str]]:
        reasons = [("" if n else "why", line) for n, line in enumerate(self.why.splitlines())]
        peak = f"{self.peak_bytes} ({spelled(self.peak_bytes)})"
        return [
            ("route", self.route),
            ("chunk_size", str(self.chunk_size)),
            ("peak_bytes", peak),
            *reasons,
        ]


@dataclass(frozen=True, repr=False)
class Check(_Table):
    """A few rows of a transform, against its reference."""

    max_error: float
    """The largest difference, relative to the reference's largest value."""
    tolerance: float
    route: str
    rows: int
    adds_up: bool | None = None
    """Whether the rows' sum or mean is the whole batch's gradient; None where it does not apply."""
    cautions: tuple[str, ...] = ()
    """Ways in which the loop itself may not be what is meant, such as coupled samples."""

    @property
    def ok(self) -> bool:
        """Whether the rows match the loop's, and there are no cautions."""
        return self.max_error <= self.tolerance and not self.cautions

    def __bool__(self) -> bool:
        return self.ok

    def _lines(self) -> list[tuple[str, str]]:
        lines = [
            ("ok", str(self.ok)),
            ("max_error", f"{self.max_error:.2g} (tolerance {self.tolerance:.2g})"),
            ("route", self.route),
            ("rows", f"{self.rows} compared with the loop"),
        ]
        if self.max_error > self.tolerance > 1e-3:
            lines.append(("rounding", "to rule it out, check again with all tensors in float64"))
        if self.adds_up is not None:
            verdict = (
                "True: the rows add up to the whole batch's gradient"
                if self.adds_up
                else "False: the rows do not add up to the whole batch's gradient, so `fn` couples "
                "its samples or weighs them unevenly"
            )
            lines.append(("adds_up", verdict))
        return lines + [("caution", caution) for caution in self.cautions]


_CHECKED_ROWS, _TRIED_ROWS = 3, 8
_NUDGES, _MOST_NOISE = 3, 0.3
_MASKED = (
    "The loop gives NaN where this route gives a number: a branch that `torch.where` or a mask "
    "discards has an infinite or NaN slope, and reverse mode multiplies that by zero. Give that "
    "branch a safe input, as in sqrt(where(x > 0, x, 1))."
)


def explain(call: Call) -> Plan:
    run = Run.of(call, call.reductions, False, keeps=False)

    def try_out(route: Route) -> tuple[int, int]:
        if (own := route.plan(run)) is not None:
            return own
        run.cost_of(route, afresh=True)
        peak = run.peak(route)
        if rows := min(run.size(route), _TRIED_ROWS, call.layout.count):
            route.fill(slice(0, rows), Fan([]))
        return run.size(route), peak

    size, peak = run.first(try_out)
    run.report_faults()
    call.require_reached(finished=False)
    steps = [f"not {name}: {reason}" for name, reason in dict(run.steps).items()]
    return Plan(run.route.name, size, peak, "\n".join(run.route.notes() + steps))


def check(call: Call) -> Check:
    asked, run = call.reductions, Run.of(call, call.reductions, False, keeps=False)
    exact = [r for r in asked if r.exact and not (r.writes_rows or r.paired)]
    compared: list[Reduction] = []

    def sampled(route: Route, apart: bool = False) -> list[Values]:
        """For each few rows, those rows and their reductions. Together, those share dense rows."""
        route.prepare()
        compared[:] = compared or [r.bind(call.layout) for r in (call.dense_rows(), *exact)]
        found = []
        for span in few_rows(call.layout):
            collectors = [Accumulator(r, call.layout, span, False) for r in compared]
            for group in zip(collectors) if apart else [collectors]:
                fill_chunk(route.fill, span, group)
            found.append([collector.values() for collector in collectors])
        return found

    ours = run.first(lambda route: sampled(route, apart=True))
    run.report_faults()
    unbounded = replace(call, settings=replace(call.settings, memory=None))
    dtypes = {leaf.dtype for leaf in call.leaves}
    with run.working():
        with torch_private.OnKernels(partial(_noting_dtypes, dtypes)):
            theirs = sampled(unbounded.reference())
        call.review(afresh=True)
    call.require_reached()
    spans = few_rows(call.layout)
    pairs = [pair for a, b in zip(ours, theirs, strict=True) for pair in zip(a, b, strict=True)]
    at_once = Run.of(call, asked, False, keeps=False)  # some routes make the values and no rows
    if len(exact) == len(asked) and (values := at_once.small_values()) is not None:
        run.route = at_once.route
        for span, (_, *expected) in zip(spans, theirs, strict=True):
            found = [r.select(own, span) for r, own in zip(exact, values, strict=True)]
            pairs += zip(found, expected, strict=True)
    pairs += run.comparisons()
    error, route = max((relative_error(*pair) for pair in pairs), default=0.0), run.route
    shortcut = call.settings.shortcut and call.settings.shortcut(call)
    if shortcut and (gap := shortcut.error()) is not None:
        route, error = shortcut, max(error, gap)
    # In float32, batching alone moves a ReLU network's gradients by parts in a thousand.
    eps = max(torch.finfo(dtype).eps for dtype in dtypes)
    tolerance = 1e-6 if eps < 1e-10 else 1e-2 if eps < 1e-4 else 0.15
    rows, cautions = sum(map(length, spans)), tuple(call.flags.cautions)
    if any((a.isfinite() & b.isnan()).any() for pair in pairs for a, b in zip(*pair, strict=True)):
        cautions += (_MASKED,)
    for seed in range(_NUDGES if tolerance < error < math.inf else 0):
        # Rounding can tip a ReLU or a maximum. Does the loop itself move as much under some?
        generator = torch.Generator().manual_seed(seed)
        with run.working():
            twin = unbounded.with_inputs([_nudged(tensor, generator) for tensor in call.inputs])
            moved = sampled(twin.reference())
        noise = (
            relative_error(*pair)
            for both in zip(moved, theirs, strict=True)
            for pair in zip(*both, strict=True)
        )
        if error <= (tolerance := max(tolerance, min(_MOST_NOISE, 3 * max(noise)))):
            break
    return Check(error, tolerance, route.name, rows, call.adds_up(tolerance), cautions)


def _nudged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """The tensor as other rounding might have left it."""
    if not (tensor.is_floating_point() and trees.is_dense(tensor)):
        return tensor
    signs = torch.randint(2, tensor.shape, generator=generator, device="cpu").to(tensor) * 2 - 1
    return tensor.detach() * (1 + signs * min(2**-8, 32 * torch.finfo(tensor.dtype).eps))


def few_rows(layout: Layout) -> list[slice]:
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


def _noting_dtypes(dtypes: set[torch.dtype], op: Any, args: Any, kwargs: Any) -> Any:
    """Run a kernel, and note a narrow dtype that autocast or the function's own cast gave it."""
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16):
        dtypes.add(result.dtype)
    return result
