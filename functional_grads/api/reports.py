"""What `explain` and `check` return."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..engine import spelled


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
    """The most memory that it takes, above inputs and result."""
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

    @property
    def ok(self) -> bool:
        return self.max_error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def _lines(self) -> list[tuple[str, str]]:
        lines = [
            ("ok", str(self.ok)),
            ("max_error", f"{self.max_error:.2g} (tolerance {self.tolerance:.2g})"),
            ("route", self.route),
            ("rows", f"{self.rows} compared with the loop"),
        ]
        if self.adds_up is not None:
            verdict = (
                "True: the rows add up to the whole batch's gradient"
                if self.adds_up
                else "False: the rows do not add up to the whole batch's gradient, so `fn` couples "
                "its samples or weighs them unevenly"
            )
            lines.append(("adds_up", verdict))
        return lines


def tolerance_for(dtypes: Sequence[torch.dtype]) -> float:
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


class HalfPrecision(torch_private.DispatchMode):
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
