"""From the uses of a leaf to its rows."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import pairwise

import torch
from torch import Tensor

from .base import Dense, Rows
from .combined import Bands, Strided, Sum, Window
from .lookup import Lookup
from .outer import Outer

__all__ = ["Window", "assemble"]


def assemble(uses: list[tuple[Rows, Window | None]], like: Tensor) -> Rows:
    """The sum of the uses' rows. `like` is an expanded zero in the dense rows' shape."""
    _, height, width = like.shape
    by_band: dict[tuple[int, int], list[Rows]] = defaultdict(list)
    for rows, window in uses:
        start, placed = (0, rows) if window is None else _place(rows, window, height, width)
        by_band[start, start + placed.height].append(placed)
    bands = [(slice(*band), _added(terms)) for band, terms in sorted(by_band.items())]
    if len(bands) == 1 and bands[0][1].height == height:
        return bands[0][1]
    if all(first.stop <= second.start for (first, _), (second, _) in pairwise(bands)):
        return Bands(bands, like)
    return Sum(
        [rows if rows.height == height else Bands([(span, rows)], like) for span, rows in bands]
    )


def _place(rows: Rows, window: Window, height: int, width: int) -> tuple[int, Rows]:
    """The rows of a view as a band of the leaf's matrix, and where that band starts."""
    start, misaligned = divmod(window.offset, width)
    if not misaligned:
        if _is_contiguous(window.shape, window.stride):
            if rows.width == width:
                return start, rows
            if isinstance(rows, Dense) and rows.size % width == 0:
                return start, Dense(rows.values.reshape(rows.count, -1, width))
        flipped = _is_contiguous(window.shape[::-1], window.stride[::-1])
        if flipped and isinstance(rows, Outer) and rows.height == width:
            return start, rows.transposed()
    return 0, Strided(rows, window, height, width)


def _is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    return all(n == 1 or stride[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def _added(terms: list[Rows]) -> Rows:
    """Uses of one kind become one use with more tokens, which has their cross terms."""
    if len(terms) == 1:
        return terms[0]
    merged = [term for term in terms if not isinstance(term, (Outer, Lookup, Dense))]
    if outers := [term for term in terms if isinstance(term, Outer)]:
        rows = max(len(term.right) for term in outers)
        rights = _along_tokens([term.right.expand(rows, -1, -1) for term in outers])
        merged.append(Outer(_along_tokens([term.left for term in outers]), rights))
    if lookups := [term for term in terms if isinstance(term, Lookup)]:
        index = _along_tokens([term.index for term in lookups])
        merged.append(Lookup(index, _along_tokens([t.right for t in lookups]), terms[0].height))
    if dense := [term.dense() for term in terms if isinstance(term, Dense)]:
        merged.append(Dense(sum(dense[1:], dense[0])))
    return merged[0] if len(merged) == 1 else Sum(merged)


def _along_tokens(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
