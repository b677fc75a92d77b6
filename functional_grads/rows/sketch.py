"""TensorSketch: one random linear map that applies to dense rows and to factors alike.

Element `(i, j)` of a leaf's matrix goes to bucket `(h(i) + k(j)) mod dim` with the sign
`s(i)·t(j)`. The sketch of an outer product is then the circular convolution of its factors'.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from .conv import Convolved
from .dense import Rows, spans, total
from .outer import Lookup, Outer


class Hash(NamedTuple):
    """A bucket and a sign for each place along one side of a leaf's matrix."""

    buckets: Tensor
    signs: Tensor

    @staticmethod
    def draw(length: int, dim: int, key: str) -> Hash:
        """Buckets are dealt out evenly, so that as few entries collide as can be."""
        slots = max(length, dim)
        stream = hashlib.shake_128(key.encode()).digest(4 * (slots + length + 1))
        words = torch.frombuffer(bytearray(stream), dtype=torch.int32).long()
        order, signs, shift = words.split([slots, length, 1])
        return Hash((order.argsort(stable=True)[:length] + shift) % dim, signs % 2 * 2.0 - 1)

    def apply(self, vectors: Tensor, dim: int) -> Tensor:
        """`(..., length) -> (..., dim)`."""
        out = vectors.new_zeros(*vectors.shape[:-1], dim)
        return out.scatter_add_(-1, self.buckets.expand(vectors.shape), vectors * self.signs)


@dataclass(frozen=True)
class Sketch:
    """The map from one leaf's `(height, width)` matrices to vectors of length `dim`."""

    dim: int
    down: Hash
    across: Hash

    @staticmethod
    def draw(height: int, width: int, dim: int, key: str, device: torch.device) -> Sketch:
        """Users compare stored projections with later ones, so this map must never change. It comes
        from a hash, since torch's generators may differ between devices and releases."""
        with torch_private.outside_transforms():
            hashes = Hash.draw(height, dim, f"{key} down"), Hash.draw(width, dim, f"{key} across")
            moved = (Hash(h.buckets.to(device), h.signs.to(device, torch.float32)) for h in hashes)
            return Sketch(dim, *moved)

    def __call__(self, rows: Rows) -> Tensor:
        """`(count, dim)`: each row's sketch."""

        def of_band(band: Rows, span: slice) -> Tensor:
            down = Hash(self.down.buckets[span], self.down.signs[span])
            return Sketch(self.dim, down, self.across)._of_one_use(band)

        return rows.linear(of_band)

    def _of_one_use(self, rows: Rows) -> Tensor:
        if isinstance(rows, Lookup):
            return rows.per_row(self._of_entries, 4 * rows.tokens * rows.width)
        if isinstance(rows, Outer) and self._prefers_factors(rows.tokens, rows.shares):
            return rows.per_row(self._of_factors, 5 * rows.tokens * self.dim)
        if (
            isinstance(rows, Convolved)
            and rows.geometry.groups == 1
            and self._prefers_factors(rows.tokens, rows.shares)
        ):
            return rows.per_row(lambda part: self(part.unfolded()), rows.unfolded_size + 1)
        return rows.per_row(lambda part: self._of_dense(part.dense()), rows.scratch + rows.size)

    def _prefers_factors(self, tokens: int, shares_right: bool) -> bool:
        """Whether transforming each token costs less than making and scattering a dense row."""
        size = len(self.down.buckets) * len(self.across.buckets)
        per_token = (1 if shares_right else 2) * 8 * self.dim * math.log2(self.dim + 1)
        return tokens * per_token < size * (tokens + 40)

    def _of_factors(self, rows: Outer) -> Tensor:
        left, right = rows.wide()
        spectra = torch.fft.rfft(self.down.apply(left, self.dim))
        spectra *= torch.fft.rfft(self.across.apply(right, self.dim))
        return torch.fft.irfft(spectra.sum(1), self.dim)

    def _of_dense(self, rows: Tensor) -> Tensor:
        def of_band(span: slice) -> Tensor:
            buckets = self.down.buckets[span, None] + self.across.buckets
            values = rows[:, span] * (self.down.signs[span, None] * self.across.signs)
            return self._scatter(buckets.view(1, -1), values.flatten(1))

        if not rows.shape[1:].numel():
            return rows.new_zeros(len(rows), self.dim)
        return total(map(of_band, spans(rows.shape[1], (len(rows) + 3) * rows.shape[2])))

    def _of_entries(self, rows: Lookup) -> Tensor:
        index, values = rows.factors()
        buckets = self.down.buckets[index].unsqueeze(-1) + self.across.buckets
        signed = values * self.down.signs[index].unsqueeze(-1) * self.across.signs
        return self._scatter(buckets.flatten(1), signed.flatten(1))

    def columns(self, span: slice, dtype: torch.dtype) -> Tensor:
        """`(len(span), height, width)`: the matrices whose inner products with a row give
        `span` of its sketch."""
        buckets = (self.down.buckets[:, None] + self.across.buckets) % self.dim
        wanted = torch.arange(span.start, span.stop, device=buckets.device).view(-1, 1, 1)
        return (buckets == wanted) * (self.down.signs[:, None] * self.across.signs).to(dtype)

    def _scatter(self, buckets: Tensor, values: Tensor) -> Tensor:
        # Buckets run to 2·dim and are wrapped afterwards, which saves a division for each element.
        out = values.new_zeros(len(values), 2 * self.dim)
        out = out.scatter_add(1, buckets.expand(values.shape), values)
        return out[:, : self.dim] + out[:, self.dim :]
