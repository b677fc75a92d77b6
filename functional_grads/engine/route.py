"""What a route is: one way to make a call's rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ..errors import Unsupported
from .chunks import Sink, Values
from .memory import Cost
from .recompute import Part

if TYPE_CHECKING:
    from .driver import Run


class Backward(NamedTuple):
    """How to differentiate one reduction's values."""

    tensors: list[Tensor]
    """What the parts make again."""
    parts: Callable[[], Iterable[Part]]
    finish: Callable[[list[Tensor]], list[Tensor]] | None = None
    """The values, from the tensors. Without it, the tensors are the first of the values."""


class Route(ABC):
    """One way to make a call's rows. It needs only a `name` and `fill`.

    It raises `Unsupported` if it cannot run, and the driver then takes the next.
    """

    name: str
    """What `explain` calls it."""
    warning: str | None = None
    """What it costs to have stepped down to this route, if that is worth a warning."""
    explains = True
    """Whether a later route's warning may give this one's refusal as its cause."""
    strict = False
    """Whether it must run whatever the next route can, so that a refusal of its own is a fault."""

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

    def notes(self) -> list[str]:
        """For `explain`: what the route does, once it has run."""
        return []

    # For a route that has a way to the values other than row by row, in order

    def compute_all(self, run: Run) -> Values | None:
        """The values for all the rows."""
        return None

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward | None:
        """How to differentiate the `values` of `run.reductions[place]`, if not by rows."""
        return None

    def plan(self, run: Run) -> tuple[int, int] | None:
        """For `explain`: the chunk size and the peak bytes, if not those of the driver's rows."""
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


class AllAtOnce(Route):
    """A route that has only `compute_all`."""

    def prepare(self) -> None:
        raise Unsupported("it gives all the values at once, and makes no rows")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()
