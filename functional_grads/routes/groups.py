"""A row for each group of samples: any route's rows, added up before a reduction sees them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..engine.call import Call, Route, Segment
from ..engine.chunks import Fold, Sink, length, numbers_of
from ..engine.driver import Run
from ..engine.memory import Cost
from ..errors import is_out_of_memory
from ..reduce.reduction import Index
from ..rows import Rows
from ..rows.mixed import Grouping, grouped, plus

_UNMEASURED = 4
"""Samples in a pass where no size has been asked for, as in `check`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Picked(Call):
    """A call whose row `n` is that of the sample `picked[n]`. They are set before each pass."""

    picked: list[int] = field(default_factory=list)
    largest: int = 1
    """The most samples that a group has."""

    def full_cost(self, cost: Cost) -> Cost:
        """With several chunks, a total has one more share, and a large group's row waits."""
        waiting = min(2 * self.layout.row_bytes, self.largest * cost.per_row)
        return cost._replace(share=2 * cost.share + waiting)

    def segments(self, rows: slice) -> Iterator[Segment]:
        segment = _Samples(0, self.picked[rows], range(1), 0, 1)  # type: ignore[arg-type]
        segment.numbers = {sample: n for n, sample in enumerate(segment.samples, rows.start)}
        yield segment


class _Samples(Segment):
    numbers: dict[int, int]

    def number(self, sample: int, pixel: int) -> int:
        return self.numbers[sample]


class InGroups(Route):
    """`inner` runs on as many whole groups as fit in a chunk, or on a larger one piece by piece.

    Args:
        samples: The call that `inner` works on.
        members: Each group's samples.
    """

    def __init__(self, inner: Route, samples: Picked, members: Sequence[list[int]]) -> None:
        self.inner, self.samples, self.members = inner, samples, members
        self.name, self.strict = inner.name, inner.strict
        settings = samples.settings
        self.size = _UNMEASURED if settings.automatic else settings.fixed_size(len(samples.samples))
        """The samples in a chunk."""

    def notes(self) -> list[str]:
        return [
            *self.inner.notes(),
            f"the samples' rows are added up in {len(self.members)} groups",
        ]

    def prepare(self) -> None:
        self.inner.prepare()

    def own_size(self, run: Run) -> int:
        self._sizer = Run.of(
            self.samples, run.asked, run.create_graph, keeps=False, streams=run.streams
        )
        self._sizer.reductions = run.reductions
        self.samples.picked[:] = self.samples.samples
        self.size = self._sizer.size(self.inner)
        self.probe_rows = max(1, self.size * len(self.members) // len(self.samples.samples))
        return self.probe_rows

    def plan(self, run: Run) -> tuple[int, int]:
        self.own_size(run)
        self._sizer.cost_of(self.inner, afresh=True)
        self.name = self.inner.name
        return self.size, self._sizer.peak(self.inner)

    def fill(self, rows: slice, sink: Sink) -> None:
        """The driver halves a chunk of several groups that runs out of memory, and we do one's."""
        while True:
            try:
                return self._fill(rows, sink)
            except (RuntimeError, MemoryError) as error:
                size = min(self.size, len(self.members[rows.start])) // 2
                alone = length(rows) == 1 and self.samples.settings.automatic
                if not (alone and size and is_out_of_memory(error)):
                    raise
                self.size = size

    def _fill(self, rows: slice, sink: Sink) -> None:
        for groups in self._chunks(rows):
            members = self.members[groups]
            adder = _Adder(self.samples, groups, list(map(len, members)), sink)
            picked = self.samples.picked
            picked[:] = [sample for group in adder.grouping.order for sample in members[group]]
            for start in range(0, len(picked), self.size):
                self.inner.fill(slice(start, min(start + self.size, len(picked))), adder)
            adder.finish()
        self.name, self.warning = self.inner.name, self.inner.warning

    def _chunks(self, rows: slice) -> Iterator[slice]:
        start, taken = rows.start, 0
        for group in range(rows.start, rows.stop):
            if taken and taken + len(self.members[group]) > self.size:
                yield slice(start, group)
                start, taken = group, 0
            taken += len(self.members[group])
        yield slice(start, rows.stop)


class _Adder:
    """A sink for the samples of some whole groups, which gives `sink` the groups' rows.

    If the samples come in one fold, each leaf goes on at once. Otherwise the groups' rows wait
    for their last samples.
    """

    def __init__(self, call: Call, groups: slice, sizes: list[int], sink: Sink) -> None:
        self.call, self.groups, self.sink = call, groups, sink
        self.grouping = Grouping(sizes, call.device)
        self.group_of = [group for group in self.grouping.order for _ in range(sizes[group])]
        self.waiting: dict[int, dict[int, Rows]] = {}
        """By group and leaf, the sum so far."""

    def open(self, index: Index) -> Fold:
        if length(index) == len(self.group_of):
            return _Whole(self.sink.open(self.groups), self.grouping)
        sizes = Counter(self.group_of[place] for place in numbers_of(index))
        ends = accumulate(sizes.values())
        self.parts = {g: slice(end - sizes[g], end) for g, end in zip(sizes, ends, strict=True)}
        return self

    def add(self, leaf: int, rows: Rows) -> None:
        for group, own in self.parts.items():
            part = grouped(rows[own], Grouping([length(own)], self.call.device)).compact()
            sums = self.waiting.setdefault(group, {})
            if leaf in sums:
                part = plus(sums[leaf], part, self.call.leaves[leaf].zeros(1))
            sums[leaf] = part

    def close(self) -> None:
        pass

    def finish(self) -> None:
        for group in sorted(self.waiting):
            row, sums = self.groups.start + group, self.waiting.pop(group)
            fold = self.sink.open(slice(row, row + 1))
            for leaf in list(sums):
                fold.add(leaf, sums.pop(leaf))
            fold.close()


class _Whole:
    def __init__(self, fold: Fold, grouping: Grouping) -> None:
        self.fold, self.grouping, self.close = fold, grouping, fold.close

    def add(self, leaf: int, rows: Rows) -> None:
        self.fold.add(leaf, grouped(rows, self.grouping))


def checked_ids(groups: Any, count: int) -> Tensor:
    """An id for each sample, as int64 on the CPU."""
    try:
        ids = torch.as_tensor(groups)
    except (TypeError, ValueError, RuntimeError):
        ids = None
    whole = ids is not None and not (ids.is_floating_point() or ids.is_complex())
    if ids is None or (ids.numel() and (not whole or ids.dtype == torch.bool)):
        kind = type(groups).__name__ if ids is None else f"tensor of {ids.dtype}"
        raise TypeError(
            f"per_sample_grad: `groups` gives a {kind}. Pass a tensor of integer ids, or a "
            "function of the call's arguments that returns one."
        )
    if ids.shape != (count,):
        raise ValueError(
            f"per_sample_grad: `groups` has the shape {tuple(ids.shape)}, but the call has {count} "
            f"samples. Pass one id for each, of shape ({count},). Where batches differ, pass a "
            "function that takes the ids from the arguments."
        )
    return ids.to("cpu", torch.int64)


class Seen:
    """The ids of the groups that have had their rows."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def add(self, ids: Tensor | None, where: str) -> None:
        new = [] if ids is None else ids.tolist()
        if again := self.ids.intersection(new):
            raise ValueError(
                f"`groups`: the id {min(again)} comes again in {where}, so that group would have "
                "two rows, and be clipped twice. Keep each group's samples in one batch, on one "
                "rank."
            )
        self.ids.update(new)
