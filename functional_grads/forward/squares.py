"""Sums over columns: of each row's square, or of the products within each block of rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..reduce.reduction import Index
from ..rows import Partition, spans


class Squares:
    """For one evaluation. `rows` pairs spans of the call's rows with the evaluation's own."""

    least = 1
    """How many columns are worth adding at once."""

    def __init__(self, rows: list[tuple[slice, slice]]) -> None:
        self.shape: tuple[int, ...] = (sum(own.stop - own.start for _, own in rows),)
        self.place: Index = rows[0][0] if len(rows) == 1 else _index(_numbers(rows))
        """Where its sums belong among the call's."""

    def of(self, columns: Tensor) -> Tensor:
        """From `(k, rows)`."""
        return columns.square().sum(0)

    def add(self, total: Tensor, columns: Tensor) -> None:
        total += self.of(columns)

    def put(self, out: Tensor, sums: Tensor) -> Tensor:
        """A new `out` with the sums in their place: a transform's tensors cannot be written in."""
        if isinstance(self.place, slice):
            return torch.cat([out[: self.place.start], sums, out[self.place.stop :]])
        return out.index_put((self.place.to(out.device),), sums)

    @contextmanager
    def within(self, out: Tensor) -> Iterator[Tensor]:
        """The sums' part of `out`, to write in."""
        yield (own := out[self.place])
        if isinstance(self.place, Tensor):
            out[self.place] = own

    def spread(self, mean: Tensor, probes: int) -> Tensor:
        """The standard error of a mean over that many probes."""
        # A Gaussian's variance bounds that of signs; few probes also misjudge their own error.
        return self._deviation(mean) * (probes**-0.5 * (1 + 4 / probes))

    def _deviation(self, mean: Tensor) -> Tensor:
        return mean * 2**0.5


class BlockProducts(Squares):
    def __init__(self, rows: list[tuple[slice, slice]], partition: Partition) -> None:
        blocks, self.members = partition.among(rows)
        self.shape, self.place = (*self.members.shape, partition.size), _index(blocks)
        self.least = min(32, 2 * partition.size)

    def of(self, columns: Tensor) -> Tensor:
        rows = columns.T[self.members]
        return rows @ rows.mT

    def add(self, total: Tensor, columns: Tensor) -> None:
        for span in spans(len(total), 8 * total.shape[1] * max(len(columns), total.shape[1])):
            members = self.members[span].to(columns.device)
            rows = (
                columns.index_select(1, members.flatten()).T.contiguous().view(*members.shape, -1)
            )
            total[span].baddbmm_(rows, rows.mT)

    def _deviation(self, mean: Tensor) -> Tensor:
        # Var(x y) = C_xx C_yy + C_xy²
        norms = mean.diagonal(dim1=1, dim2=2).sqrt()
        return torch.hypot(norms.unsqueeze(2) * norms.unsqueeze(1), mean)


def _numbers(rows: list[tuple[slice, slice]]) -> Tensor:
    return torch.cat([torch.arange(own.start, own.stop, device="cpu") for own, _ in rows])


def _index(numbers: Tensor) -> Index:
    """Rising numbers, as a slice if they have no gaps."""
    first, last = (int(numbers[0]), int(numbers[-1])) if len(numbers) else (0, -1)
    return slice(first, last + 1) if last - first + 1 == len(numbers) else numbers
