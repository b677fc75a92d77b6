"""What `explain` and `check` return."""

from __future__ import annotations

import html
from dataclasses import dataclass

from .memory import spelled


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
