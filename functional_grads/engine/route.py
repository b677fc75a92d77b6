"""What a route is, and what it sees of the driver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from ..errors import Unsupported
from ..reduce.reduction import Index, Reduction
from ..rows import Layout, Rows
from .budget import Cost
from .rehearsal import rehearsed

Values = list[list[Tensor]]
"""For each reduction, its values."""


class Fold(Protocol):
    def add(self, leaf: int, rows: Rows) -> None:
        """Every leaf comes once, in any order, as soon as its rows are known."""

    def close(self) -> None: ...


class Sink(Protocol):
    def open(self, index: Index) -> Fold:
        """Begin some rows."""


Fill = Callable[[slice, Sink], None]


class Run(Protocol):
    """A call's reductions, on their way to their values."""

    streams: bool
    """Whether each chunk has a result of its own, which then counts against the budget."""

    @property
    def layout(self) -> Layout: ...

    @property
    def reductions(self) -> Sequence[Reduction]: ...

    def require_room(self) -> None:
        """Refuse a result that would not fit in memory."""

    def at_once(self, fill: Fill) -> Values:
        """The values of all the rows, which `fill` makes as one chunk, in any order."""

    def collect(self, fill: Fill, size: int, span: slice | None = None) -> Values:
        """The values of the rows that `fill` makes, `size` at a time."""


class Route(ABC):
    """One way to make a call's rows. It needs only a `name` and `fill`.

    It raises `Unsupported` if it cannot run, and the driver then takes the next.
    """

    name: str
    warning: str | None = None
    """What it costs to have stepped down to this route, if that is worth a warning."""

    @abstractmethod
    def fill(self, rows: slice, sink: Sink) -> None:
        """Give the sink these rows, in one fold or several."""

    def fill_some(self, numbers: Sequence[int], sink: Sink) -> None:
        """`fill` of any rows. Those that are neighbours in `numbers` are best given in one fold."""
        for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
            own = [number for _, number in run]
            self.fill(slice(own[0], own[-1] + 1), sink)

    def prepare(self) -> None:  # noqa: B027
        """Do the work that all chunks share. It may be called more than once."""

    # For a route that has a way to the values other than row by row, in order

    def compute_all(self, run: Run) -> Values | None:
        """The values for all the rows."""
        return None

    def attach(self, run: Run) -> Values | None:
        """What `whole` gave, made differentiable."""
        return None

    # The chunk size. By default the driver measures a few rows, and takes as many as fit.

    probe_rows = 1
    """How many rows to measure."""
    rows_per_pass = 1
    """How many rows share the memory that was measured for one."""
    rows_like: Callable[[int], int] | None = None
    """Set by the driver where `uneven` and under a budget: how many rows like this one fit."""

    @property
    def uneven(self) -> bool:
        """Whether later rows may cost more than the first."""
        return False

    def own_size(self, run: Run) -> int | None:
        """The chunk size, if the route keeps to the budget by itself."""
        return None

    def fastest_rows(self, cost: Cost) -> int | None:
        """The chunk size beyond which the route only gets slower."""
        return None

    # For `explain`

    rehearses = True
    """Whether to run the first chunks for the plan's peak."""

    @property
    def label(self) -> str:
        """The name that the plan shows, once the route has run."""
        return self.name

    def notes(self) -> list[str]:
        """What it does, once it has run."""
        return []

    def plan(self, run: Run) -> tuple[int, int] | None:
        """The chunk size and the peak bytes, where the driver's measurement would not give them."""
        return None

    def piles_up(self) -> int:
        """The bytes that it comes to hold only after its first chunk."""
        return 0


class AllAtOnce(Route):
    """A route that has only `whole`."""

    def prepare(self) -> None:
        raise Unsupported("it gives all the values at once, and makes no rows")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()


class SelfSized(Route):
    """A route that plans its own batches, inside the budget."""

    rehearses = False

    @abstractmethod
    def own_size(self, run: Run) -> int: ...

    @abstractmethod
    def dearest(self, size: int) -> slice:
        """The chunk of that size that takes the most memory."""

    def rehearsed(self, run: Run, device: torch.device) -> tuple[int, int]:
        """`sizing`, from that chunk."""

        def work() -> Values:
            size = self.own_size(run)
            return run.collect(self.fill, size, self.dearest(size))

        peak = rehearsed(work, device)
        return self.own_size(run), peak
