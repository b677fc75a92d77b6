"""Products of rows with each other, on every form: inner products within many small blocks
of rows, and the two sides of their second moment.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .combined import as_outer, tokens_of, unfolded_size
from .dense import Rows, joined, needs_graph, product, spans, total, workspace
from .mixed import CANCELLATION, Mixed
from .outer import Lookup, Outer
from .whitening import Metric


def block_products(pieces: Sequence[Rows], places: Tensor, metric: Metric | None) -> Tensor:
    """`(n, K, K)`: the inner products within `n` blocks of `K` rows. `places`, `(n, K)`, numbers
    each block's rows through the pieces end to end."""
    size, starts = places.shape[1], [0, *accumulate(piece.count for piece in pieces)]
    whiten = (lambda rows: rows) if metric is None else metric.whitener()
    each = max(_scratch(piece, size, metric) for piece in pieces)

    def of(span: slice) -> Tensor:
        wanted = places[span].flatten()
        if len(pieces) == 1:
            return _products([whiten(_taken(pieces[0], wanted))], None, size)
        wanted, order = wanted.sort()
        ends = torch.searchsorted(wanted, torch.tensor(starts, device="cpu")).tolist()
        parts = [
            whiten(_taken(piece, wanted[low:high] - start))
            for piece, start, low, high in zip(pieces, starts, ends, ends[1:], strict=False)
            if low < high
        ]
        return _products(parts, order.argsort(), size)

    return joined([of(span) for span in spans(len(places), size * each)])


def _taken(rows: Rows, numbers: Tensor) -> Rows:
    first = int(numbers[0])
    in_a_run = numbers.tolist() == list(range(first, first + len(numbers)))
    return rows[slice(first, first + len(numbers)) if in_a_run else numbers]


def _scratch(rows: Rows, size: int, metric: Metric | None) -> int:
    """The elements that one row takes on its way into its block."""
    tokens, own = tokens_of(rows), rows.scratch
    if tokens is not None and _cheaper_by_tokens(rows, tokens, size):
        sides = rows.width + (0 if isinstance(rows, Lookup) else rows.height)
        own = unfolded_size(rows) + tokens * (sides + 2 * size * tokens)
    return own if metric is None else max(own, metric.scratch(rows))


def _cheaper_by_tokens(rows: Rows, tokens: int, size: int) -> bool:
    one_hot = isinstance(rows, Lookup)
    sides = rows.width + 16 + (0 if one_hot else rows.height)
    return (size + 1) * tokens**2 * sides < (size + 8 + tokens * (not one_hot)) * rows.size


def _products(parts: list[Rows], order: Tensor | None, size: int) -> Tensor:
    """The products within blocks of `size` rows, once `order` has put the parts' rows in blocks."""

    def lined_up(values: Sequence[Tensor]) -> Tensor:
        whole = joined(list(values))
        return (whole if order is None else whole[order]).unflatten(0, (-1, size))

    def gram(values: Tensor) -> Tensor:
        return values @ values.mT

    first, tokens = parts[0], tokens_of(parts[0])
    alike = all(type(part) is type(first) and tokens_of(part) == tokens for part in parts)
    if tokens is not None and alike and _cheaper_by_tokens(first, tokens, size):
        # ⟨Σ_s g_s a_sᵀ, Σ_t h_t b_tᵀ⟩ = Σ_st (g_s·h_t)(a_s·b_t)
        forms = [part if isinstance(part, Lookup) else as_outer(part) for part in parts]
        factors = [form.factors() for form in forms if form is not None]
        left, right = (lined_up(side).flatten(1, 2) for side in zip(*factors, strict=True))
        same = left.unsqueeze(2) == left.unsqueeze(1) if left.dim() == 2 else gram(left)
        terms = gram(right).mul_(same).view(len(left), size, tokens, size, tokens)
        out = terms.sum(2).sum(3)
        if tokens > 1:  # `squares` guards against cancellation
            squares = lined_up([form.squares() for form in forms if form is not None])
            out.diagonal(dim1=1, dim2=2).copy_(squares)
        return out
    bands = list(spans(first.height, sum(part.count for part in parts) * first.width))
    if len(bands) < 2:
        return gram(lined_up([part.dense() for part in parts]).flatten(2))
    parts = [part.explicit() for part in parts]
    return total(gram(lined_up([part.band(band) for part in parts]).flatten(2)) for band in bands)


def side_moments(rows: Rows, whole: tuple[bool, bool]) -> list[Tensor]:
    """`Σ G Gᵀ` and `Σ Gᵀ G` over the rows `G`; of a side that is not `whole`, the diagonal."""
    rows = rows.fewest() if isinstance(rows, Mixed) else rows
    tokens = tokens_of(rows)
    if isinstance(rows, Lookup) and not whole[0]:
        return _of_entries(rows.merged(), whole[1])
    factored = tokens is not None and _cheaper_as_factors(rows, tokens, whole)
    each = rows.scratch + rows.size
    if tokens is not None and factored:
        each = unfolded_size(rows) + tokens * (2 * (rows.height + rows.width) + 2 * tokens)
    # Each part adds to two whole matrices, so parts are larger here than elsewhere.
    room = 4 if workspace.get() >= 2**23 else 1

    def of(part: Rows) -> list[Tensor]:
        outer = as_outer(part) if factored else None
        return _of_dense(part.dense(), whole) if outer is None else _of_factors(outer, whole)

    return _summed(of(part) for _, part in rows.parts(each // room))


def _summed(shares: Iterator[list[Tensor]]) -> list[Tensor]:
    sums = next(shares)
    for own in shares:
        sums = [a + b if needs_graph(b) else a.add_(b) for a, b in zip(sums, own, strict=True)]
    return sums


def _cheaper_as_factors(rows: Rows, tokens: int, whole: tuple[bool, bool]) -> bool:
    """Whether a row's moments take fewer multiply-adds from its factors than when dense."""
    height, width = rows.height, rows.width
    down, across = height * whole[0], width * whole[1]
    dense = rows.size * (tokens + 16 + down + across)
    return tokens * (2 * tokens * (height + width) + height * down + width * across) < dense


def _moment(x: Tensor, y: Tensor, whole: bool) -> Tensor:
    """`Σ_nt x_nt y_ntᵀ`, or its diagonal."""
    x, y = x.flatten(0, 1), y.flatten(0, 1)
    return product(x.T, y) if whole else torch.linalg.vecdot(x, y, dim=0)


def _of_dense(values: Tensor, whole: tuple[bool, bool]) -> list[Tensor]:
    columns = values.mT.contiguous() if whole[0] else values.mT
    return [_moment(columns, columns, whole[0]), _moment(values, values, whole[1])]


def _of_factors(rows: Outer, whole: tuple[bool, bool]) -> list[Tensor]:
    # For G = gᵀ a:  G Gᵀ = gᵀ (a aᵀ) g  and  Gᵀ G = aᵀ (g gᵀ) a.
    left, right = rows.factors()
    left, right = left.contiguous(), (right[:1] if rows.shares else right).contiguous()
    lefts, rights = left @ left.mT, right @ right.mT
    if rows.tokens > 1:
        terms = lefts * rights
        if terms.sum() * CANCELLATION < terms.diagonal(dim1=1, dim2=2).sum():
            return _summed(_of_dense(part.dense(), whole) for _, part in rows.parts(2 * rows.size))
    lefts = lefts.sum(0, keepdim=True) if rows.shares else lefts
    mix = torch.mul if rows.tokens == 1 else torch.matmul
    return [_moment(left, mix(rights, left), whole[0]), _moment(right, mix(lefts, right), whole[1])]


def _of_entries(rows: Lookup, whole: bool) -> list[Tensor]:
    """The moments of a `merged` lookup, whose left one is diagonal."""
    index, right = rows.factors()
    squares = right.square().sum(2).flatten()
    down = right.new_zeros(rows.height).index_add_(0, index.flatten(), squares)
    return [down, _moment(right, right, whole)]
