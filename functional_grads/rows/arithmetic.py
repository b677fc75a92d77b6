"""Arithmetic on a few rows at a time, so that no temporary tensor is large."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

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


# Matrix products that add up in float32 or better, whatever their factors and torch's switches.


unrounded: ContextVar[bool] = ContextVar("unrounded", default=False)
_KEPT_BITS = {"tf32": 11, "bf16": 8}


@contextmanager
def full_precision() -> Iterator[None]:
    """Meanwhile, `squares` and `weighted` are not rounded to TF32, even where torch allows it.

    A row's norm and its share of a sum come from different products, and a bound needs them to
    agree. No switch of torch's is changed.
    """
    token = unrounded.set(True)
    try:
        yield
    finally:
        unrounded.reset(token)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`."""
    if a.dtype == b.dtype and a.dim() == 3 and len(a) == len(b) and has_tensor_cores(a):
        return torch.bmm(a, b, out_dtype=torch.float32)
    a = widened(a)
    if b.dtype != a.dtype:
        b = b.to(a.dtype)
    if not unrounded.get() or (bits := _kept_bits(a)) is None:
        return torch.bmm(a, b) if a.dim() == 3 and a.shape[0] == b.shape[0] else a @ b
    # The kernel's rounding leaves each part as it is. Products of two late parts are negligible.
    lefts, rights = _parts(a, bits), _parts(b, bits)
    return total(x @ y for n, x in enumerate(lefts) for y in rights[: len(rights) - n])


def has_tensor_cores(factor: Tensor) -> bool:
    """Whether a kernel multiplies this half-precision factor as it is, into float32."""
    return factor.is_cuda and factor.element_size() == 2 and _widens_products(factor.device)


@cache
def _widens_products(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def _kept_bits(factor: Tensor) -> int | None:
    """The bits of a factor that torch lets a matrix product keep, if not all."""
    backend = torch.backends.cuda if factor.is_cuda else torch.backends.mkldnn
    precision = backend.matmul.fp32_precision  # type: ignore[attr-defined]
    return _KEPT_BITS.get(precision) if factor.dtype == torch.float32 else None


def _parts(factor: Tensor, bits: int) -> list[Tensor]:
    """Tensors that add up to `factor`, each with the next `bits` of its significand."""
    parts = []
    for _ in range(22 // (bits + 1)):
        parts.append((factor.detach().view(torch.int32) & -(2 ** (24 - bits))).view(factor.dtype))
        factor = factor - parts[-1]
    return [*parts, factor]


# A square root that can be differentiated at zero.


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as `torch.norm`'s is."""
    if not needs_graph(squares):
        return squares.sqrt()
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())


# Matrix products that are known to be symmetric, of which torch has no kernel for half.


_STRIP = 64  # rows: thinner strips save more products, and run them more slowly


def symmetric_product(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T`, from strips of its upper triangle."""
    side, terms = x.shape
    if side < 3 * _STRIP or terms < 256 or not x.is_cpu or needs_graph(x) or needs_graph(y):
        return x @ y.T
    out, step = x.new_empty(side, side), max(_STRIP, side // 8) // 32 * 32
    for start in range(0, side, step):
        stop = start + step
        torch.mm(x[start:stop], y[start:].T, out=out[start:stop, start:])
        out[stop:, start:stop] = out[start:stop, stop:].T
    return out
