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
from .arithmetic import spans, total


class Hash(NamedTuple):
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

    def band(self, span: slice) -> Sketch:
        return Sketch(self.dim, Hash(self.down.buckets[span], self.down.signs[span]), self.across)

    def prefers_factors(self, tokens: int, shares_right: bool = False) -> bool:
        """Whether transforming each token costs less than making and scattering a dense row."""
        size = len(self.down.buckets) * len(self.across.buckets)
        per_token = (1 if shares_right else 2) * 8 * self.dim * math.log2(self.dim + 1)
        return tokens * per_token < size * (tokens + 40)

    def of_factors(self, left: Tensor, right: Tensor) -> Tensor:
        """`Σ_t left_t right_tᵀ`, from `(n, T, height)` and `(n or 1, T, width)`."""
        spectra = torch.fft.rfft(self.down.apply(left, self.dim))
        spectra *= torch.fft.rfft(self.across.apply(right, self.dim))
        return torch.fft.irfft(spectra.sum(1), self.dim)

    def of_dense(self, rows: Tensor) -> Tensor:
        """From `(n, height, width)`."""

        def of_band(span: slice) -> Tensor:
            buckets = self.down.buckets[span, None] + self.across.buckets
            values = rows[:, span] * (self.down.signs[span, None] * self.across.signs)
            return self._scatter(buckets.view(1, -1), values.flatten(1))

        if not rows.shape[1:].numel():
            return rows.new_zeros(len(rows), self.dim)
        return total(map(of_band, spans(rows.shape[1], (len(rows) + 3) * rows.shape[2])))

    def of_entries(self, index: Tensor, values: Tensor) -> Tensor:
        """`Σ_t onehot(index_t) values_tᵀ`, from `(n, T)` and `(n, T, width)`."""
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
