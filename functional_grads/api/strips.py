"""A Gram matrix in strips of rows, each of which is stored once it is finished."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..engine.call import Call
from ..reduce.pairs import Gram
from ..store.part import Part
from .products import products

_ROWS = 512
"""In a strip. The other rows are made again for each, which is then a small share of the work."""


def in_strips(
    part: Part,
    name: str,
    gram: Gram,
    left: Sequence[Call],
    right: Sequence[Call] | None,
    owner: str,
) -> Tensor:
    """`products`. With no `right`, a strip begins at the diagonal, and the rest is its mirror."""

    def strip(start: int, stop: int) -> Tensor:
        if right is not None:
            return products(gram, left[start:stop], right, owner)
        sides = [None, left[stop:]] if left[stop:] else [None]
        return torch.cat([products(gram, left[start:stop], own, owner) for own in sides], -1)

    def stored(start: int, stop: int) -> Tensor:
        found = part.kept(f"{name}-{start}-of-{len(right or left)}", partial(strip, start, stop))
        left[start].findings.reached |= bool(found.any())
        return found

    strips = [stored(*bounds) for bounds in _bands(left)]
    if right is not None:
        return torch.cat(strips, -2)
    count = strips[0].shape[-1]
    out = strips[0].new_empty(*strips[0].shape[:-2], count, count)
    for own in strips:
        first = count - own.shape[-1]
        rows = slice(first, first + own.shape[-2])
        out[..., first:, rows], out[..., rows, first:] = own.mT, own
    return out


def _bands(calls: Sequence[Call]) -> Iterator[tuple[int, int]]:
    start = rows = 0
    for stop, call in enumerate(calls, 1):
        rows += call.layout.count
        if rows >= _ROWS or stop == len(calls):
            yield start, stop
            start, rows = stop, 0
