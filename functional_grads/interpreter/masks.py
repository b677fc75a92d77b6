"""Dropout masks from a counter (SplitMix64), so that all samples get theirs in a few operations."""

from __future__ import annotations

import torch
from torch import Tensor

_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def mix(number: int) -> int:
    """63 bits that tell nothing of those of a nearby number."""
    word = (number + 1) * _STEP % 2**64
    for shift, factor in _ROUNDS:
        word = (word ^ word >> shift) * factor % 2**64
    return word >> 1


def keep_masks(key: Tensor, samples: Tensor, like: Tensor, p: float) -> Tensor:
    """`(samples, *like.shape)`: True and, with probability `p`, False.

    Each sample reads its own stretch of the stream that `key` starts, 32 bits for each entry.
    """
    count = like.numel()
    starts = key + samples * _signed(_STEP << 32)
    words = starts[:, None] + torch.arange((count + 1) // 2, device=like.device) * _signed(_STEP)
    for shift, factor in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # `>>` copies the sign
        if factor != 1:
            words *= _signed(factor)
    lowest_kept = min(round(p * 2**32), 2**32 - 1) - 2**31
    kept = words.view(torch.int32)[:, :count] >= lowest_kept
    return kept.reshape(len(samples), *like.shape)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63
