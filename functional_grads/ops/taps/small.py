"""Taps on small operations, where Python would take longer than the arithmetic.

They add no node to the graph: the backward pass returns their outputs' gradients. Taps that are
alike, as a stack of layers has them, then get their factors, norms and sums from one operation.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import torch_private
from ...errors import Unsupported
from ...rows import Outer, Rows, spans, widened
from ...rows.dense import product, unrounded

_SMALL = 2**13
"""The most elements of weights, output and saved input together, for one sample."""
_requires_grad = attrgetter("requires_grad")


class SmallTap(NamedTuple):
    """One small operation: its output's node, and what its weights' factors are made from."""

    node: Node
    kind: int
    """Taps of one kind have the same shapes, and each one's factors serve for all."""
    shape: torch.Size
    saved: Sequence[Tensor]
    versions: list[int]
    uses: list[Any]


class SmallTaps(list[SmallTap]):
    """The small taps of one pass. They may hold `room` bytes, until its backward pass ends."""

    def __init__(self, room: int = 0) -> None:
        self.room: float = room
        self._kinds: dict[Hashable, tuple[int, float, torch.Size]] = {}

    def take(self, kind: Hashable, out: Tensor, saved: Sequence[Tensor], uses: list[Any]) -> bool:
        """Tap an operation, unless it is large or the backward pass may not come to it."""
        key = kind, out.shape, out.dtype, out.device, *[(own.shape, own.dtype) for own in saved]
        if (known := self._kinds.get(key)) is None:
            elements = sum(own.numel() for own in (out, *saved))
            each = elements // len(out) + sum(weight.value.numel() for weight, _ in uses)
            nbytes = elements * out.element_size() if each <= _SMALL else math.inf
            known = self._kinds[key] = len(self._kinds), nbytes, out.shape
        number, nbytes, shape = known
        if nbytes > self.room or not all(map(_requires_grad, saved)):
            return False
        # A write to a view takes its node out of the graph, but leaves its base's.
        if (base := torch_private.base_of(out)) is None:
            base = out
        elif not (base.numel() == out.numel() and base.is_contiguous() and out.is_contiguous()):
            return False
        if (node := base.grad_fn) is None:
            return False
        self.room -= nbytes
        versions = list(map(torch_private.version_of, saved))
        self.append(SmallTap(node, number, shape, saved, versions, uses))
        return True


def rows_of(taps: Sequence[SmallTap], grads: list[Tensor | None]) -> Iterator[tuple[Any, Any]]:
    """Each use's weight and its rows. It empties `grads`, so that they go as they are used."""
    kinds: dict[Hashable, list[tuple[SmallTap, Tensor]]] = defaultdict(list)
    for tap, grad in zip(taps, grads, strict=True):
        if grad is not None:
            if tap.versions != list(map(torch_private.version_of, tap.saved)):
                raise Unsupported("`fn` writes to a layer's input after the layer has read it")
            kinds[tap.kind, grad.shape].append((tap, grad))
    grads.clear()
    while kinds:
        alike = kinds.popitem()[1]
        tap, grad = alike[0]  # the joined tensors should stay in a CPU's cache
        for span in spans(len(alike), sum(own.numel() for own in (grad, *tap.saved))):
            yield from _together(*zip(*alike[span], strict=True))


def _together(taps: Sequence[SmallTap], grads: Sequence[Tensor]) -> Iterator[tuple[Any, Any]]:
    grad = _joined(grads).reshape(-1, *taps[0].shape[1:])
    saved = [_joined(column) for column in zip(*(tap.saved for tap in taps), strict=True)]
    for place, (weight, factors) in enumerate(taps[0].uses):
        if len(taps) == 1:
            yield weight, factors(grad, *saved)
        else:
            alike = Alike(factors(grad, *saved), len(taps))
            yield from ((tap.uses[place][0], Member(alike, n)) for n, tap in enumerate(taps))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) > 1:
        return torch.cat(tuple(parts))
    return parts[0].detach() if parts[0].requires_grad else parts[0]


class Alike:
    """The rows of several leaves of one shape, one leaf's after another's."""

    def __init__(self, rows: Rows, leaves: int) -> None:
        self.rows, self.leaves, self.count = rows.explicit(), leaves, rows.count // leaves
        self.norms: dict[Any, Tensor] = {}
        self.sums: dict[Any, Tensor] = {}
        self.weights: Tensor | None = None
        """The weights of the last sum. If a second leaf asks with the same, all sums are made."""

    def take(self, made: dict[Any, Tensor], place: int, make: Callable[[], Tensor]) -> Tensor:
        """One leaf's entry of `make()`. It is given out once, since the taker may write to it."""
        exact = unrounded.get()
        if (exact, place) not in made:
            made.update(((exact, n), value) for n, value in enumerate(make().unbind()))
        return made.pop((exact, place))

    def squares(self) -> Tensor:
        return self.rows.squares().view(self.leaves, self.count)

    @cached_property
    def terms(self) -> Sequence[Tensor | None]:
        terms = self.rows.terms()
        return [None] * self.leaves if terms is None else terms.view(self.leaves, -1).unbind()

    def weighted(self) -> Tensor:
        """`(leaves, height, width)`: every leaf's sum under `weights`."""
        rows, leaves, count = self.rows, self.leaves, self.count
        assert self.weights is not None
        if not isinstance(rows, Outer):
            values = rows.dense().reshape(leaves, count, -1)
            return product(self.weights.to(values), values).view(leaves, rows.height, rows.width)
        left = widened(rows.left).reshape(leaves, count, -1)
        left = (left * self.weights.to(left).unsqueeze(1)).view(leaves, -1, rows.height)
        return product(left.mT, rows.right.reshape(leaves, -1, rows.width))


class Member(Rows):
    """One leaf of an `Alike`. Besides `squares` and `weighted`, its `plain` rows do the work."""

    def __init__(self, alike: Alike, place: int) -> None:
        self.alike, self.place = alike, place
        self.count, self.height, self.width = alike.count, alike.rows.height, alike.rows.width

    @cached_property
    def plain(self) -> Rows:
        return self.alike.rows[self.place * self.count : (self.place + 1) * self.count]

    def squares(self) -> Tensor:
        return self.alike.take(self.alike.norms, self.place, self.alike.squares)

    def weighted(self, weights: Tensor) -> Tensor:
        alike = self.alike
        if weights is not alike.weights:
            alike.weights, alike.sums = weights, {}
            return self.plain.weighted(weights)
        return alike.take(alike.sums, self.place, alike.weighted)

    def terms(self) -> Tensor | None:
        return self.alike.terms[self.place]

    def compact(self) -> Rows:
        return self

    def explicit(self) -> Rows:
        return self.plain

    def __getitem__(self, rows: slice | Tensor) -> Rows:
        return self.plain[rows]

    def tensors(self) -> list[Tensor]:
        return self.plain.tensors()

    def dense(self) -> Tensor:
        return self.plain.dense()

    def write(self, out: Tensor) -> None:
        self.plain.write(out)
