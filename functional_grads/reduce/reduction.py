"""What a reduction is: a fold over one chunk's leaves, and a way to put the chunks together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ..rows import Layout, Rows

Index = slice | Tensor
"""Some rows: a run of them, or their numbers on the CPU."""


@dataclass
class Chunk:
    """Some rows on their way through a reduction."""

    layout: Layout
    index: Index
    """These rows' numbers in the call."""
    count: int
    out: list[Tensor] | None = None
    """The whole result, if the reduction has allocated one to write straight into."""
    place: Index = field(default_factory=lambda: slice(None))
    """These rows' place in `out`."""
    pieces: dict[Any, Any] = field(default_factory=dict)
    """What the reduction keeps between its steps."""

    def accumulate(self, key: Any, term: Tensor) -> None:
        """Add a leaf's share to a sum over the leaves."""
        if term.dtype != self.layout.wide or term.device != self.layout.device:
            term = term.to(self.layout.device, self.layout.wide)
        self.pieces[key] = self.pieces[key] + term if key in self.pieces else term


class Reduction(ABC):
    """What to keep of a call's rows.

    For a reduction `r`, the engine does

        r = r.bind(layout)
        for chunk in chunks:
            for leaf, rows in backward_pass(chunk):
                r.step(chunk, leaf, rows)
            values = joined_or_merged(values, r.close(chunk))
        return r.finish(layout, values)

    `bind` reads the user's options afresh at each call, since the user may have changed them.
    """

    kind: ClassVar[Literal["rows", "total", "pairs"]] = "rows"
    """Whether it has a value for each row, one for them all, or one for each pair."""
    paired: ClassVar[bool] = False
    """Whether it multiplies rows with each other. `kind` is then how its batches go together."""
    holds: ClassVar[bool] = False
    """Whether it keeps every leaf's rows until the chunk closes."""
    writes_rows: ClassVar[bool] = False
    """Whether it keeps whole rows: in the result that it allocates, or else in values to `join`."""
    exact: ClassVar[bool] = True
    """False for an estimate, whose values are the estimates and then their standard errors."""
    needs_independent_samples: ClassVar[bool] = False
    """Whether it promises a bound on one sample's influence."""

    def bind(self, layout: Layout) -> Reduction:
        """The reduction for one call, with its options checked against the layout."""
        return self

    def tensors(self) -> list[Tensor]:
        """Its own tensors, which the result may be differentiated for."""
        return []

    def signature(self) -> Hashable:
        """What the memory that it works in depends on, besides the rows."""
        return type(self)

    def result_bytes(self, layout: Layout) -> int:
        """The result's size, where that can be large."""
        return 0

    def allocate(self, layout: Layout, count: int) -> list[Tensor] | None:
        """A result for `step` to write into, if it wants one."""
        return None

    @abstractmethod
    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        """Take in one leaf's rows. Every leaf comes once, in any order."""

    def close(self, chunk: Chunk) -> list[Tensor]:
        """The chunk's values: each `(count, ...)`, or for a total, its share."""
        return [chunk.pieces[key] for key in range(len(chunk.pieces))]

    def merge(self, a: list[Tensor], rows_a: int, b: list[Tensor], rows_b: int) -> list[Tensor]:
        """Two shares of a total as one. It may write to `a` if no graph follows it."""
        raise NotImplementedError

    def select(self, values: Sequence[Tensor], rows: slice) -> list[Tensor]:
        """The part of each row's values that belongs to `rows`."""
        return [value[rows] for value in values]

    def join(self, parts: Sequence[list[Tensor]], order: list[int]) -> list[Tensor]:
        """Chunks' values for each row, together. `order` lists the rows' places in them."""
        values = [torch.cat(column) for column in zip(*parts, strict=True)]
        return values if order == list(range(len(order))) else [value[order] for value in values]

    def additive(self, values: list[Tensor]) -> int:
        """How many of the values, from the first, carry derivatives, which add up over chunks."""
        return len(values) if self.exact else 1

    def pinned(self, values: list[Tensor]) -> Reduction:
        """The reduction that a backward pass from these values runs again."""
        return self

    def finish(self, layout: Layout, values: list[Tensor]) -> Any:
        """What the user gets."""
        return layout.per_row(values, lambda parts: parts[0])


def require_count(value: Any, name: str, owner: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{owner}: `{name}` is {value!r}. Pass an integer.")
    if value < least:
        raise ValueError(f"{owner}: `{name}` is {value}. Pass an integer of at least {least}.")
    return int(value)
