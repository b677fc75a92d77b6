"""What a reduction is: a fold over one chunk's leaves, and a way to put the chunks together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torch import Tensor

from ..rows import Layout, Rows

Index = slice | Tensor
"""Some rows: a run of them, or their numbers on the CPU."""


@dataclass
class Chunk:
    """Some rows on their way through a reduction."""

    layout: Layout
    index: Index
    """Which of the job's rows they are."""
    count: int
    out: list[Tensor] | None = None
    """The result, where the reduction has allocated one to write straight into..."""
    place: Index = field(default_factory=lambda: slice(None))
    """...and these rows' place in it."""
    pieces: dict[Any, Any] = field(default_factory=dict)

    def accumulate(self, key: Any, term: Tensor) -> None:
        """Add a leaf's share to a sum over the leaves."""
        if term.dtype != self.layout.wide or term.device != self.layout.device:
            term = term.to(self.layout.device, self.layout.wide)
        self.pieces[key] = self.pieces[key] + term if key in self.pieces else term


class Reduction(ABC):
    kind: ClassVar[Literal["rows", "total", "pairs"]] = "rows"
    """Whether it has a value for each row, one for them all, or one for each pair."""
    holds: ClassVar[bool] = False
    """Whether it keeps every leaf's rows until the chunk closes."""
    writes_rows: ClassVar[bool] = False
    """Whether it writes whole rows into the result that it allocates."""
    calls_the_user: ClassVar[bool] = False
    """Whether it runs a function of the user's, which must see each row only once."""
    exact: ClassVar[bool] = True
    needs_independent_samples: ClassVar[bool] = False

    def bind(self, layout: Layout) -> Reduction:
        """The reduction for one job, with its options checked against the layout."""
        return self

    def tensors(self) -> list[Tensor]:
        """Its own tensors, which the result may be differentiated for."""
        return []

    def result_bytes(self, layout: Layout) -> int:
        """The result's size, where that can be large."""
        return 0

    def allocate(self, layout: Layout, count: int) -> list[Tensor] | None:
        """A result for `step` to write into, if it wants one."""
        return None

    @abstractmethod
    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        """Take in one leaf's rows. Every leaf comes once, in any order."""

    @abstractmethod
    def close(self, chunk: Chunk) -> list[Tensor]:
        """The chunk's values: each `(count, ...)`, or for a total, its share."""

    def merge(self, a: list[Tensor], rows_a: int, b: list[Tensor], rows_b: int) -> list[Tensor]:
        """Two shares of a total as one. It may write to `a` if no graph follows it."""
        raise NotImplementedError

    def additive(self, values: list[Tensor]) -> int:
        """How many of the values, from the first, carry derivatives, which add up over chunks."""
        return len(values)

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        """What the user gets."""
        return layout.per_row(values, lambda parts: parts[0])


def unpack(reduce: Any, owner: str) -> list[Reduction]:
    """The reductions in a `reduce=` option."""
    if isinstance(reduce, Reduction):
        return [reduce]
    if isinstance(reduce, Mapping) and reduce:
        return [one for part in reduce.values() for one in unpack(part, owner)]
    if reduce is None:
        from .whole import Whole

        return [Whole()]
    uncalled = callable(reduce) and getattr(reduce, "__module__", "").startswith(__package__ or "")
    remedy = (
        f"Call it: fg.reduce.{reduce.__name__}()."
        if uncalled
        else "Pass fg.reduce.norm() or another reduction, a dict of them, or fg.reduce.map(fn)."
    )
    raise TypeError(f"{owner}: `reduce` is {reduce!r}, which is not a reduction. {remedy}")


def repack(reduce: Any, results: list[Any]) -> Any:
    """The results of `unpack`'s reductions, in the option's own form. It empties `results`."""
    if isinstance(reduce, Mapping):
        return {key: repack(part, results) for key, part in reduce.items()}
    return results.pop(0)


def require_count(value: Any, name: str, owner: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{owner}: `{name}` is {value!r}. Pass an integer.")
    if value < least:
        raise ValueError(f"{owner}: `{name}` is {value}. Pass an integer of at least {least}.")
    return int(value)
