"""Random bits from a counter (SplitMix64), so that all samples get theirs in a few operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

_STEP = 0x9E3779B97F4A7C15
_STRETCH = _STEP << 32
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


@lru_cache(maxsize=4096)
def mix(number: int) -> int:
    """63 bits that tell nothing of those of a nearby number."""
    word = (number + 1) * _STEP % 2**64
    for shift, factor in _ROUNDS:
        word = (word ^ word >> shift) * factor % 2**64
    return word >> 1


def stretches(samples: int) -> int:
    """How far these many samples move the counter."""
    return _signed(samples * _STRETCH)


class Streams:
    """Some samples' own stretches of the stream that `counter` starts.

    They are made once, as far as they are read. Each draw scrambles them with a key of its own.
    """

    def __init__(self, counter: Tensor, samples: Sequence[int], device: torch.device) -> None:
        self.samples, self.device = samples, device
        if isinstance(samples, range):  # a list would be copied to the device, which is a wait
            numbers = torch.arange(samples.start, samples.stop, samples.step, device=device)
        else:
            numbers = torch.tensor(samples, device=device)
        self._starts = (numbers * _signed(_STRETCH) + counter).unsqueeze(1)
        self._words = self._starts[:, :0]

    def bits(self, key: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`(samples, *shape)`: uniform over all of int32 or int64."""
        count = math.prod(shape)
        length = -(-count * dtype.itemsize // 8)
        if length > self._words.shape[1]:
            self._words = self._made(length)
        words = self._words if length == self._words.shape[1] else self._words[:, :length]
        bits = (words ^ mix(key)).mul_(mix(~key) | 1).view(dtype)
        return (bits if bits.shape[1] == count else bits[:, :count]).view(-1, *shape)

    def _made(self, length: int) -> Tensor:
        words = self._starts + torch.arange(length, device=self.device) * _signed(_STEP)
        for shift, factor in _ROUNDS:
            words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # `>>` copies the sign
            if factor != 1:
                words *= _signed(factor)
        return words


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63
