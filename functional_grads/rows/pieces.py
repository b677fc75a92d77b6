"""Arithmetic on a few rows at a time, so that no temporary tensor is large."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from .. import torch_private

workspace: ContextVar[int] = ContextVar("workspace", default=2**23)
"""The bytes that one temporary tensor may take. On a CPU, a size that stays in cache is fastest."""


def widened(tensor: Tensor) -> Tensor:
    """In float32 or better."""
    return tensor if tensor.element_size() >= 4 else tensor.float()


def spans(count: int, elements_each: int) -> Iterator[slice]:
    """Slices of `range(count)` whose temporaries fit in the workspace."""
    most = max(1, workspace.get() // max(1, 4 * elements_each))
    step = -(-count // -(-count // most)) if count else 1
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def total(terms: Iterator[Tensor]) -> Tensor:
    """The sum of new tensors, in place where no graph needs them."""
    result = next(terms)
    for term in terms:
        result = result + term if needs_graph(term) else result.add_(term)
    return result


def needs_graph(tensor: Tensor) -> bool:
    """Whether autograd or a `torch.func` transform is following a tensor."""
    return tensor.requires_grad or torch_private.transform_level() is not None
