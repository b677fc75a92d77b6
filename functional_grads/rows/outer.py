"""Rows that are sums of outer products, `Σ_t left_t right_tᵀ`: a linear map's weight gradients.

`t` counts *tokens*, the places at which one sample uses the weight. Inner products then need no
dense row: `⟨Σ_s g_s a_sᵀ, Σ_t h_t b_tᵀ⟩ = Σ_st (g_s·h_t)(a_s·b_t)`.
"""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .dense import (
    Dense,
    Rows,
    capability,
    has_tensor_cores,
    keeps_bfloat16,
    product,
    spans,
    total,
    unrounded,
    widened,
    workspace,
)
from .layout import Leaf

_CANCELLATION = 8.0
"""A squared norm this many times smaller than its terms' is computed again, from the dense row."""
_GRAM_START = {True: 2**21, False: 2**31}
"""On a CPU and elsewhere, the multiply-adds that take as long as starting a Gram norm's kernels."""


class OverTokens(Rows):
    """The base of `Outer` and of `Lookup`, whose `left_t` is one-hot and held as its index."""

    tokens: int
    one_hot = False

    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """`left` and `right` in float32 or better, each with a first axis of `count`."""

    def explicit_inner(self, other: Rows) -> Tensor:
        if not (isinstance(other, type(self)) and self._pairs_tokens(other)):
            return super().explicit_inner(other)
        (left, right), (other_left, other_right) = self.factors(), other.factors()
        out = right.new_empty(self.count, other.count)
        side = math.isqrt(workspace.get() // 16)  # tokens on each side of a block
        for rows in self._blocks(side):
            for columns in other._blocks(side):
                if other is self and columns.start < rows.start:
                    out[rows, columns] = out[columns, rows].T
                    continue
                terms = right[rows].flatten(0, 1) @ other_right[columns].flatten(0, 1).T
                g, h = left[rows].flatten(0, 1), other_left[columns].flatten(0, 1)
                terms *= g.unsqueeze(1) == h if self.one_hot else g @ h.T
                terms = terms.view(-1, self.tokens, columns.stop - columns.start, other.tokens)
                out[rows, columns] = terms.sum(1).sum(2)
        if other is self and self.tokens > 1:  # `squares` guards against cancellation
            torch.diagonal(out).copy_(self.squares())
        return out

    def _pairs_tokens(self, other: OverTokens) -> bool:
        """Whether inner products cost less from pairs of tokens than from dense rows."""
        left, pairs = 0 if self.one_hot else self.height, self.count * other.count
        by_tokens = pairs * self.tokens * other.tokens * (left + self.width + 16)
        making = sum(rows.count * (rows.tokens + 8) for rows in {self, other}) * bool(left)
        return by_tokens * (0.6 if other is self else 1) < (making + pairs) * self.size

    def _blocks(self, tokens: int) -> list[slice]:
        step = max(1, tokens // self.tokens)
        return [slice(start, min(start + step, self.count)) for start in range(0, self.count, step)]


class Outer(OverTokens):
    """Rows from `left`, `(count, T, height)`, and `right`, `(count, T, width)`.

    `right` may have a first axis of 1: all pixels of one forward pass share their layer's input.
    What depends on it alone is then kept in `shared`, from chunk to chunk.
    """

    def __init__(
        self, left: Tensor, right: Tensor, shared: dict[str, Tensor] | None = None
    ) -> None:
        (lefts, self.tokens, self.height), (rights, _, self.width) = left.shape, right.shape
        self.count = max(lefts, rights)
        self.left = left if lefts == self.count else left.expand(self.count, -1, -1)
        self.right, self.shares = right, rights < self.count
        self.shared = shared if self.shares and shared is not None else {}

    def __getitem__(self, rows: slice | Tensor) -> Outer:
        return Outer(self.left[rows], self.right if self.shares else self.right[rows], self.shared)

    def tensors(self) -> list[Tensor]:
        return [self.right, self.left]

    def factors(self) -> tuple[Tensor, Tensor]:
        left, right = self.wide()
        return left, right.expand(self.count, -1, -1) if self.shares else right

    def wide(self) -> tuple[Tensor, Tensor]:
        """Both factors in one dtype, float32 or better. A shared `right` is not expanded."""
        left, right = widened(self.left), self.right
        return left, right if right.dtype == left.dtype else right.to(left.dtype)

    def transposed(self) -> Outer:
        return Outer(self.right, self.left)

    def dense(self) -> Tensor:
        return self.band(slice(None))

    def band(self, span: slice) -> Tensor:
        left = self.left if span == slice(None) else self.left[:, :, span]
        if self.tokens == 1:
            return widened(left).mT * self.right
        right = self.right.expand(self.count, -1, -1) if self.shares else self.right
        return product(left.mT, right)

    def write(self, out: Tensor) -> None:
        left, right = self.factors()
        if out.dtype != left.dtype or out.stride()[1:] != (self.width, 1) or unrounded.get():
            super().write(out)
        elif self.tokens == 1:
            torch.mul(left.mT, right, out=out)
        elif out.is_contiguous() or out.is_cuda:
            torch.bmm(left.mT, right, out=out)
        elif self.size >= 2**16:
            for row in range(self.count):
                torch.mm(left[row].mT, right[row], out=out[row])
        else:
            super().write(out)

    def prefers_gram(self) -> bool:
        """Whether norms cost less from the tokens' Gram matrices than from dense rows."""
        on_cpu, sides = self.left.is_cpu, self.height + (0 if self.shares else self.width)
        # A dense row is also written and read, which costs as much as some more tokens.
        dense = (self.tokens + (8 if on_cpu else 64)) * self.size
        by_gram = cost_of_gram(self.left, self.tokens) * self.tokens * sides
        at_once = 4 * self.count * self.size <= workspace.get()
        return by_gram + at_once * _GRAM_START[on_cpu] / max(self.count, 1) < dense

    def squares(self) -> Tensor:
        if self.tokens == 1:  # ‖g aᵀ‖ = ‖g‖‖a‖, where one factor's square may leave float32
            wide = torch.float32 if self.left.is_mps else torch.float64
            left, right = (vector_norm(t, dim=(1, 2), dtype=wide) for t in (self.left, self.right))
            squares = (left * right).square_()
            return squares if self.left.dtype == wide else squares.float()
        if not self.prefers_gram():
            return super().squares()
        copies = 0 if self.left.is_cpu else self.tokens + self.height + self.width
        return self.per_row(Outer._squares_by_gram, 2 * self.tokens * (self.tokens + copies))

    def _squares_by_gram(self) -> Tensor:
        of_right = self.shared["gram"] if "gram" in self.shared else gram(self.right)
        if self.shares:
            self.shared["gram"] = of_right
        return squares_by_gram(self.left, self.right, of_right)

    def dots(self, matrices: Tensor) -> Tensor:
        def of_one(part: Outer) -> Tensor:
            left, right = part.wide()
            return (left * (right @ matrices[0].to(right.dtype).T)).sum((1, 2)).unsqueeze(1)

        if len(matrices) == 1:
            return self.per_row(of_one, 2 * self.tokens * self.height)
        # Factors would meet each query with every token. A dense band is made once for them all.
        bands = [*spans(self.height, self.count * self.width)] or [slice(0, 0)]
        return total(Dense(self.band(span)).dots(matrices[:, span]) for span in bands)

    def weighted(self, weights: Tensor) -> Tensor:
        halves = keeps_bfloat16(self.left, self.right) and self.count * self.tokens >= 256
        if not halves and self.tokens >= 64 and not self.shares and has_tensor_cores(self.left):
            return super().weighted(weights)  # a scaled factor would need float32, and lose them
        left, right = (self.left, self.right) if halves else self.wide()
        weights = weights.to(left.device, torch.promote_types(left.dtype, torch.float32))
        if self.shares:
            left = product(weights, left.flatten(1)).view(1, self.tokens, self.height)
        elif self.height <= self.width:
            left = left * weights.view(-1, 1, 1)
        else:
            right = right * weights.view(-1, 1, 1)
        left, right = left.flatten(0, 1), right.flatten(0, 1)
        if halves:
            return product(left.bfloat16().T[None], right.bfloat16()[None])[0]
        return product(left.T, right)

    def terms(self) -> Tensor | None:
        if self.tokens == 1:
            return None
        wide = torch.promote_types(self.left.dtype, torch.float32)
        return (_lengths(self.left, wide) * _lengths(self.right, wide)).square_().sum(1)

    def spread(self, mean: Tensor) -> Tensor:
        # A band at a time: a few lines of every row stay in cache, where whole rows would not.
        (left, right), out = self.factors(), torch.zeros_like(mean)
        room = left.new_empty(min(self.count * self.size, max(self.width, workspace.get() // 4)))
        for band in spans(self.height, min(self.count, 32) * self.width):
            for span in spans(self.count, mean[band].numel()):
                lefts = left[span, :, band].mT
                gaps = room[: len(lefts) * mean[band].numel()].view(len(lefts), *mean[band].shape)
                if self.tokens == 1:
                    torch.addcmul(mean[band], lefts, right[span], value=-1, out=gaps)
                else:
                    torch.bmm(lefts, right[span], out=gaps).sub_(mean[band])
                out[band] += gaps.square_().sum(0)
        return out


def _lengths(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`(count, T)`. The kernel for norms is slow where a token's elements lie apart."""
    if factor.stride(2) == 1:
        return vector_norm(factor, dim=2, dtype=dtype)
    return factor.to(dtype).square().sum(2).sqrt_()


def gram(factor: Tensor) -> Tensor:
    """`(count, T, T)`: the inner products of each row's tokens."""
    factor = factor if factor.is_cpu else factor.double()
    return product(factor, factor.mT)


def squares_by_gram(left: Tensor, right: Tensor, of_right: Tensor) -> Tensor:
    """`Σ_st (g_s·g_t)(a_s·a_t)`, as accurate as the dense row where its terms cancel.

    Rounded Gram matrices lose twice the digits that the dense row does. A CPU looks which rows have
    lost any. On another device looking would be a wait, so there `gram` is in float64. `right` is
    read only for such rows, and may have any shape that flattens to `(count or 1, T, width)`.
    """
    if left.is_cpu:
        return torch.ops.functional_grads.checked_squares(gram(left), of_right, left, right)
    squares = (gram(left) * of_right).sum((1, 2)).clamp_min_(0)
    return squares.to(torch.promote_types(left.dtype, torch.float32))


def cost_of_gram(factor: Tensor, tokens: int) -> float:
    """The cost of a Gram matrix for each element of a factor, in a dense row's multiply-adds."""
    if factor.is_cpu or factor.dtype == torch.float64:
        return tokens
    if factor.is_mps:  # it has no float64
        return math.inf
    # Only data-centre GPUs are fast in float64. A pass over memory counts as 64.
    slowdown = 2 if capability(factor.device) in ((7, 0), (8, 0), (9, 0), (10, 0)) else 32
    return slowdown * tokens * (16 if has_tensor_cores(factor) else 1) + 3 * 64


def _checked_squares(of_left: Tensor, of_right: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Squared norms from two Gram matrices, and from dense rows where those have lost digits."""
    squares = (of_left * of_right).sum((1, 2))
    lefts, rights = of_left.diagonal(dim1=1, dim2=2), of_right.diagonal(dim1=1, dim2=2)
    underflow = torch.finfo(squares.dtype).tiny * 2.0**40  # what it may hide, with room to spare
    least = torch.add(lefts * rights, lefts + rights, alpha=underflow).sum(1).div_(_CANCELLATION)
    doubtful = (~((squares >= least) & (squares < torch.inf))).nonzero().squeeze(1)
    if len(doubtful):  # rows that are plainly zero are common, and right as they are
        doubtful = doubtful[left[doubtful].flatten(1).any(1) | (squares[doubtful] != 0)]
    right = right.expand(len(left), *right.shape[1:])
    for span in spans(len(doubtful), right[0].numel() * (1 + left.shape[2] // left.shape[1])):
        g, a = widened(left[doubtful[span]]), right[doubtful[span]]
        squares[doubtful[span]] = Dense(product(g.mT, a.reshape(*g.shape[:2], -1))).squares()
    return squares


# A CPU kernel of its own, so that a recording holds the choice of rows and not one outcome of it.
_library = torch.library.Library("functional_grads", "FRAGMENT")
_library.define(
    "checked_squares(Tensor of_left, Tensor of_right, Tensor left, Tensor right) -> Tensor"
)
_library.impl("checked_squares", _checked_squares, "CPU")
_library.impl("checked_squares", lambda of_left, *_: of_left.new_empty(of_left.shape[:1]), "Meta")


# Rows that are zero but for a few lines, as an embedding's are, or for a few elements.


class Lookup(OverTokens):
    """`row = Σ_t onehot(index_t) right_tᵀ`, from `(count, T)` and `(count, T, width)`."""

    one_hot = True

    def __init__(self, index: Tensor, right: Tensor, height: int) -> None:
        self.index, self.right, self.height = index, right, height
        self.count, self.tokens, self.width = right.shape

    def __getitem__(self, rows: slice | Tensor) -> Lookup:
        return Lookup(self.index[rows], self.right[rows], self.height)

    def tensors(self) -> list[Tensor]:
        return [self.index, self.right]

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.index, widened(self.right)

    def dense(self) -> Tensor:
        return self.band(slice(0, self.height))

    def band(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self.height)
        right = widened(self.right)
        out = right.new_zeros(self.count, stop - start, self.width)
        if stop - start < self.height:
            outside = (self.index < start) | (self.index >= stop)
            right = right.masked_fill(outside.unsqueeze(-1), 0)
        return _add_at(out, (self.index - start).clamp(0, stop - start - 1), right)

    def write(self, out: Tensor) -> None:
        self.add_to(out.zero_())

    def add_to(self, out: Tensor) -> None:
        merged = self if out.element_size() >= 4 else self.merged()
        _add_at(out, merged.index, merged.right.to(out.dtype))

    def merged(self) -> Lookup:
        """The same rows with one token for each line that they touch, in rising order. The places
        that this frees repeat the first line, with zeros."""
        entries, order = self.index.sort(1)
        ranks = (entries.diff(dim=1, prepend=entries[:, :1]) != 0).cumsum(1)
        places = torch.empty_like(ranks).scatter_(1, order, ranks)
        right = widened(self.right)
        index = entries[:, :1].expand_as(entries).scatter(1, ranks, entries)
        return Lookup(index, _add_at(right.new_zeros(right.shape), places, right), self.height)

    def spare(self) -> Tensor:
        """`(count, T)`: which places of `merged` rows hold no line of their own."""
        return self.index.diff(dim=1, prepend=self.index[:, :1] - 1) <= 0

    def squares(self) -> Tensor:
        return self.merged().right.square_().sum((1, 2))

    def dots(self, matrices: Tensor) -> Tensor:
        def of(part: Lookup) -> Tensor:
            index, right = part.factors()
            return (matrices[:, index].to(right.dtype) * right).sum((2, 3)).T

        return self.per_row(of, 2 * len(matrices) * self.tokens * self.width)

    def weighted(self, weights: Tensor) -> Tensor:
        right = widened(self.right)
        scaled = (right * weights.to(right).view(-1, 1, 1)).flatten(0, 1)
        return right.new_zeros(self.height, self.width).index_add_(0, self.index.flatten(), scaled)

    def terms(self) -> Tensor:
        return Dense(self.right).squares()

    def spread(self, mean: Tensor) -> Tensor:
        merged = self.merged()
        index, right = merged.index.flatten(), merged.right.flatten(0, 1)
        real = ~merged.spare().flatten()
        touched = mean.new_zeros(self.height).index_add_(0, index, real.to(mean.dtype))
        spread = mean.square().mul_((self.count - touched).unsqueeze(1))
        return spread.index_add_(0, index, (right - mean[index]).square_() * real.unsqueeze(1))


def _add_at(out: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return out.scatter_add_(1, index.unsqueeze(-1).expand_as(values), values)


class Scattered(Rows):
    """Row `n` of the flattened leaf has `values[n]` at `columns[n]`; both are `(count, entries)`.

    Among the values that are not zero, a row's columns rise.
    """

    def __init__(self, values: Tensor, columns: Tensor, leaf: Leaf) -> None:
        self.values, self.columns, self.leaf = values, columns, leaf
        self.count, self.height, self.width = len(values), leaf.height, leaf.width

    def __getitem__(self, rows: slice | Tensor) -> Scattered:
        return Scattered(self.values[rows], self.columns[rows], self.leaf)

    def tensors(self) -> list[Tensor]:
        return [self.columns, self.values]

    def dense(self) -> Tensor:
        values = widened(self.values)
        flat = values.new_zeros(self.count, self.size).scatter_add(1, self.columns, values)
        return flat.view(self.count, self.height, self.width)

    def squares(self) -> Tensor:
        return widened(self.values).square().sum(1)
