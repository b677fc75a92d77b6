"""Totals over all the ranks' rows. A sum is scattered leaf by leaf, so no rank holds all of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..datasets.accumulate import Total
from ..engine.chunks import Accumulator, numbers_of
from ..reduce.clipping import ClippedSum
from ..reduce.reduction import Chunk, Reduction
from ..reduce.totals import MomentsOf, Sum
from ..rows import Layout, Leaf, Rows
from .lazy_weights import ShardedWeights, is_small, shard_of

LIKE_THE_WEIGHTS = (Sum, ClippedSum, MomentsOf)
"""The totals whose results are trees shaped like one row."""


class RankTotal:
    """One rank's part of a total. The ranks' values are merged at the end."""

    def __init__(self, reduction: Reduction, sharded: ShardedWeights) -> None:
        self.reduction, self.sharded, self.ranks = reduction, sharded, sharded.ranks
        self.layout: Layout | None = None
        self.rows: set[int] = set()
        """The rows that have been added, which a chunk that is tried again must leave out."""
        self._total = Total(reduction)

    def add(self, bound: Any, chunk: Chunk, rows: dict[int, Rows], trial: bool) -> None:
        """Reduce a chunk's rows, and let go of each as it is done. A trial changes nothing."""
        for leaf in sorted(rows):
            bound.step(chunk, leaf, rows.pop(leaf))
        values, self._total.reduction = bound.close(chunk), bound
        if not trial:
            self._total.add(values, chunk.count)

    def result(self, layout: Layout) -> Any:
        """The total over all the ranks. They all call this, once every one has finished."""
        parts = self.ranks.everyones(([v.cpu() for v in self._total.values], len(self.rows)))
        layout = _of_all(layout, sum(count for _, count in parts))
        total = Total(bound := self.reduction.bind(layout))
        for values, count in parts:
            total.add([value.to(layout.device) for value in values], count)
        values = total.values or Accumulator(bound, layout, slice(0, 0), False).values()
        return bound.finish(layout, values)


class ShardedTotal(RankTotal):
    """One of `LIKE_THE_WEIGHTS`, whose shards grow as any rank's chunks are done.

    Args:
        weights: The differentiated DTensors, by the ids of their stand-ins.
    """

    def __init__(
        self, reduction: Reduction, sharded: ShardedWeights, weights: Mapping[int, Any]
    ) -> None:
        super().__init__(reduction, sharded)
        self.weights, self.moments = weights, isinstance(reduction, MomentsOf)
        large = [key for key, weight in weights.items() if not is_small(weight)]
        self._requests = {key: n for n, key in enumerate(large, len(self.ranks.offers))}
        self.ranks.offers += [partial(self._scatter, key, None) for key in large]
        self._sums: dict[int, list[Tensor]] = {}
        """For a leaf with a request, shards of all ranks' sums; for another, this rank's sums."""

    def add(self, bound: Any, chunk: Chunk, rows: dict[int, Rows], trial: bool) -> None:
        keys = _keys(chunk.layout)
        for number in sorted(rows):
            for leaf, share in bound.shares(chunk, number, rows.pop(number)):
                sums, key = _in_float64(share, chunk.count) if self.moments else [share], keys[leaf]
                if not trial and key in self._requests:
                    self.ranks.run(self._requests[key], partial(self._scatter, key, sums))
                elif not trial:
                    self._keep(key if key in self.weights else leaf, sums)
                del share, sums

    def _scatter(self, key: int, sums: list[Tensor] | None) -> None:
        from torch.distributed.tensor import DTensor, Partial

        weight, shards = self.weights[key], []
        for own in sums or self._zeros(Leaf(weight.shape, weight.dtype, self.ranks.device)):
            own = own.to(self._dtype(weight.dtype)).reshape(weight.shape)
            mesh = weight.device_mesh
            terms = DTensor.from_local(own, mesh, [Partial()] * mesh.ndim)
            shards.append(terms.redistribute(placements=weight.placements).to_local())
        self._keep(key, shards)

    def _keep(self, key: int, sums: list[Tensor]) -> None:
        old = self._sums.get(key)
        self._sums[key] = list(map(Tensor.add_, old, sums)) if old else sums

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        least = torch.float64 if self.moments else torch.float32
        return torch.promote_types(dtype.to_real(), least)

    def _zeros(self, leaf: Leaf) -> list[Tensor]:
        options: dict[str, Any] = {"dtype": self._dtype(leaf.dtype), "device": leaf.device}
        return [torch.zeros(leaf.height, leaf.width, **options) for _ in range(1 + self.moments)]

    def result(self, layout: Layout) -> Any:
        keys, shapes = _keys(layout), [leaf.shape for leaf in layout.leaves]
        counts, others = zip(*self.ranks.everyones((len(self.rows), shapes)), strict=True)
        if any(theirs != shapes for theirs in others):
            raise ValueError(
                f"{self.ranks.owner}: the ranks' rows have different shapes, so {self.reduction} "
                "cannot add them up. Pad the samples to one shape."
            )
        layout, weights = _of_all(layout, sum(counts)), list(map(self.weights.get, keys))
        whole = {
            n: self._sums.pop(key if key in self.weights else n, []) or self._zeros(leaf)
            for n, (key, leaf) in enumerate(zip(keys, layout.leaves, strict=True))
            if key not in self._requests
        }
        summed = iter(self.ranks.summed([own for sums in whole.values() for own in sums]))
        leaves, columns = list(layout.leaves), []
        for n, weight in enumerate(weights):
            sums = [next(summed) for _ in whole[n]] if n in whole else self._sums.pop(keys[n], [])
            if weight is not None:
                leaves[n] = Leaf(weight.to_local().shape, weight.dtype, weight.device)
                if n in whole:
                    sums = [shard_of(own.view(weight.shape), weight).clone() for own in sums or ()]
            columns.append(self._values_of(leaves[n], sums or self._zeros(leaves[n]), layout.count))
        values = [value for kind in zip(*columns, strict=True) for value in kind]
        result = self.reduction.finish(replace(layout, leaves=leaves), values)
        return like_the_weights(result, weights)

    def _values_of(self, leaf: Leaf, sums: list[Tensor], count: int) -> list[Tensor]:
        if self.moments:
            sums = [*sums, (sums[1] - sums[0].square() / count).clamp_min_(0)]
        return [own.to(leaf.device, leaf.wide).reshape(leaf.height, leaf.width) for own in sums]


def _keys(layout: Layout) -> list[int]:
    """The ids of the differentiated tensors, which for a sharded weight is its stand-in."""
    return list(map(id, trees.tensors(layout.template)))


def _of_all(layout: Layout, count: int) -> Layout:
    return replace(layout.flat(count), offset=None)


def _in_float64(share: tuple[Tensor, ...], count: int) -> list[Tensor]:
    """`Σ row` and `Σ row²`, with the digits that a variance needs from their difference."""
    total, _, spread = (value.double() for value in share)
    return [total, torch.addcmul(spread, total, total, value=1 / count)]


def like_the_weights(result: Any, weights: list[Any], whole: bool = False) -> Any:
    """A total's trees of shards, or of `whole` tensors, with DTensors where there are weights."""
    from torch.distributed.tensor import DTensor

    each = cycle(weights)

    def distributed(tensor: Tensor) -> Tensor:
        if (weight := next(each)) is None:
            return tensor
        mesh, placements = weight.device_mesh, weight.placements
        if whole:
            return DTensor.from_local(tensor, mesh).redistribute(placements=placements)
        layout = {"shape": weight.shape, "stride": weight.stride()}
        return DTensor.from_local(tensor, mesh, placements, **layout).to(weight.device)

    return trees.map_tensors(distributed, result)


@dataclass(frozen=True, eq=False, repr=False)
class Scattered(Reduction):
    """What the engine runs in a total's place. Its chunks go to `total`, and it has no values.

    What is sent cannot be taken back, so the rows wait until their backward pass has ended well.
    """

    kind = "total"
    holds = True
    inner: Reduction
    total: RankTotal

    def __repr__(self) -> str:
        return repr(self.inner)

    @property
    def needs_independent_samples(self) -> bool:  # type: ignore[override]
        return self.inner.needs_independent_samples

    def signature(self) -> Hashable:
        return Scattered, self.inner.signature()

    def bind(self, layout: Layout) -> Reduction:
        self.total.layout = layout
        return replace(self, inner=self.inner.bind(layout))

    def result_bytes(self, layout: Layout) -> int:
        return self.inner.result_bytes(layout) // self.total.ranks.size

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces[leaf] = rows.compact()

    def close(self, chunk: Chunk) -> list[Tensor]:
        total, layout, index, rows = self.total, chunk.layout, chunk.index, chunk.pieces
        numbers, first = numbers_of(index), layout.offset or 0
        # A probe's rows have no place in a result.
        trial = isinstance(chunk.place, slice) and chunk.place.stop is None
        new = [n for n, row in enumerate(numbers) if trial or first + row not in total.rows]
        if not new:
            return []
        if len(new) < chunk.count:
            places = torch.tensor(new, device="cpu")
            index = torch.tensor(numbers, device="cpu")[places]
            rows = {leaf: own[places] for leaf, own in rows.items()}
        total.rows.update(() if trial else (first + row for row in numbers))
        total.sharded.release()
        try:
            total.add(self.inner, Chunk(layout, index, len(new)), rows, trial)
        except Exception as error:  # some leaves may have gone, so no retry may follow
            if trial:
                raise
            total.ranks.give_up(error)
        return []

    def merge(self, a: list[Tensor], rows_a: int, b: list[Tensor], rows_b: int) -> list[Tensor]:
        return []

    def finish(self, layout: Layout, values: list[Tensor]) -> None:
        return None
