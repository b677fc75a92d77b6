"""Taps on small operations, where Python would take longer than the arithmetic.

They add no node to the graph. The backward pass returns their outputs' gradients, and the factors
of those that are alike, as a stack of layers has them, are then made together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import torch_private
from ...errors import Unsupported
from ...rows.alike import Alike
from ...rows.pieces import spans

_SMALL = 2**13
"""The most elements of weights, output and saved input together, for one sample."""
_requires_grad = attrgetter("requires_grad")


class SmallTap(NamedTuple):
    node: Node
    kind: int
    """Taps of one kind have the same shapes, and each one's factors serve for all."""
    shape: torch.Size
    saved: Sequence[Tensor]
    versions: list[int]
    uses: list[Any]


class SmallTaps(list[SmallTap]):
    """Those of one pass. They may hold `room` bytes, until its backward pass ends."""

    def __init__(self, room: int = 0) -> None:
        self.room: float = room
        self._kinds: dict[Hashable, tuple[int, float, torch.Size]] = {}

    def take(self, kind: Hashable, out: Tensor, saved: Sequence[Tensor], uses: list[Any]) -> bool:
        """False where the operation is large, or the backward pass may not come to it by itself."""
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
            yield from ((tap.uses[place][0], alike[n]) for n, tap in enumerate(taps))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) > 1:
        return torch.cat(tuple(parts))
    return parts[0].detach() if parts[0].requires_grad else parts[0]
