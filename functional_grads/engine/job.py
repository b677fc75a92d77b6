"""What the executor needs of a job and of its routes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ..interpreter import AutogradState, RNGState
from ..reduce.base import Index, Reduction
from ..rows import Layout, Rows
from .budget import Cost, Settings

if TYPE_CHECKING:
    from .runner import Runner


class Fold(Protocol):
    def add(self, leaf: int, rows: Rows) -> None:
        """Every leaf comes once, in any order, as soon as its rows are known."""

    def close(self) -> None: ...


class Sink(Protocol):
    def open(self, index: Index) -> Fold:
        """Begin some rows."""


class Route(ABC):
    """One way to make a job's rows."""

    name: str
    warning: str | None = None
    """What it costs to have stepped down to this route, if that is worth a warning."""
    probe_rows = 1
    """How many rows to make when measuring what one costs."""
    rows_per_pass = 1
    """How many rows share the memory that the probe measured for one."""
    rehearses = True
    """Whether a chunk is quick enough to run for a plan."""

    def piles_up(self) -> int:
        """The bytes that it comes to hold only after its first chunk."""
        return 0

    def fastest_rows(self, cost: Cost) -> int | None:
        """The chunk size beyond which the route only gets slower, if it knows of one."""
        return None

    @property
    def label(self) -> str:
        """The name that the plan shows, once the route has run."""
        return self.name

    def prepare(self) -> None:  # noqa: B027
        """Do the work that all chunks share. It may be called more than once."""

    @abstractmethod
    def fill(self, rows: slice, sink: Sink) -> None:
        """Give the sink these rows, in one fold or several."""

    def whole(self, runner: Runner) -> list[list[Tensor]] | None:
        """Each of the runner's reductions' values for all rows, if the route has a way to them
        other than row by row."""
        return None

    def sizing(self, runner: Runner) -> tuple[int, int] | None:
        """The chunk size and peak bytes of `whole`, where that is how the route would run."""
        return None

    def attach(self, runner: Runner) -> list[list[Tensor]] | None:
        """What `whole` gave, made differentiable, if the route has a way other than by rows."""
        return None

    def notes(self) -> list[str]:
        """For the plan: what it does, once it has run."""
        return []


class Job(ABC):
    """One call of a transform that makes rows."""

    settings: Settings
    device: torch.device
    autograd_state: AutogradState
    rng: RNGState
    memo: dict[Hashable, Any]
    measured: set[Hashable]
    """The keys of `memo` whose costs are known to be up to date."""
    closed: dict[int, Tensor]
    """Tensors that require grad and that the function closes over, found as it runs."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def routes(self, reductions: Sequence[Reduction], create_graph: bool) -> Iterator[Route]:
        """From the fastest to the surest. `traced` ones keep their graph and give dense rows."""

    @abstractmethod
    def signature(self) -> Hashable:
        """What the cost of a row depends on, as far as the arguments tell."""

    @property
    @abstractmethod
    def inputs(self) -> list[Tensor]:
        """The tensors among the arguments."""

    @abstractmethod
    def with_inputs(self, inputs: list[Tensor]) -> Job:
        """The same job, random draws included, on stand-ins for `inputs`."""

    def start_afresh(self) -> None:  # noqa: B027
        """Drop any work that an earlier route left for the next."""

    def traced_cost(self, cost: Cost | None) -> Cost:
        """A guess at a chunk that keeps its graph, which cannot be measured under a transform."""
        return Cost(0, 4 * self.layout.row_bytes + (3 * cost.per_row if cost else 2**20))
