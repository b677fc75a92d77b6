"""`Rows`, the base of every form; `Dense`, the plain form; and the arithmetic that all forms share.

A form needs only `dense`: the base does the rest on a few dense rows at a time, so that no
temporary tensor is large. A form overrides whatever its structure makes cheaper.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from . import onednn

workspace: ContextVar[int] = ContextVar("workspace", default=2**23)
"""The bytes that one temporary tensor may take. On a CPU, a size that stays in cache is fastest."""
unrounded: ContextVar[bool] = ContextVar("unrounded", default=False)
"""Whether `full_precision` is in force."""

_KEPT_BITS = {"tf32": 11, "bf16": 8}
_LARGE = 2**21
"""The multiply-adds from which a CPU's product may take another kernel than float32's `mm`."""
_RUN = 2**10
"""So many terms can be added one after another in float32."""

Linear = Callable[["Rows", slice], Tensor]
"""`(rows, span) -> (count, n)`: values that are linear in a row, for rows that make up the lines
`span` of the leaf's matrix."""


class Rows(ABC):
    """`count` gradients of one leaf, each seen as a real `(height, width)` matrix.

    Results are in float32 or better. Only `Dense` and `Factors` are differentiable.
    """

    count: int
    height: int
    width: int

    @abstractmethod
    def __getitem__(self, rows: slice | Tensor) -> Rows: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """`(count, height, width)`. It may share memory with the rows: do not write to it."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """The tensors that these rows keep alive. The last has their dtype and device."""

    @property
    def size(self) -> int:
        return self.height * self.width

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors())

    @property
    def scratch(self) -> int:
        """The elements that making one dense row takes."""
        return self.size

    def parts(self, elements_each: int) -> Iterator[tuple[slice, Any]]:
        """The rows a few at a time, so that `elements_each` for each fit in the workspace."""
        for span in spans(self.count, elements_each):
            yield span, self if span == slice(0, self.count) else self[span]

    def per_row(self, measure: Callable[[Any], Tensor], elements_each: int) -> Tensor:
        """`measure(self)`, which has a value for each row, from `parts`."""
        return joined([measure(part) for _, part in self.parts(elements_each)])

    # The same rows in other forms

    @property
    def plain(self) -> Rows:
        """These rows apart from any other leaf's that they are stored with."""
        return self

    def densified(self) -> Dense:
        like = widened(self.tensors()[-1][:0])
        self.write(out := like.new_empty(self.count, self.height, self.width))
        return Dense(out)

    def compact(self) -> Rows:
        """The form for rows that are held or used twice: the dense one, if it is about as small."""
        return self.densified() if 4 * self.count * self.size <= 1.25 * self.nbytes else self

    def explicit(self) -> Rows:
        """A form whose `band` is cheap."""
        return self

    def write(self, out: Tensor) -> None:
        """Fill `out`, which is `(count, height, width)`."""
        for span, part in self.parts(self.scratch):
            out[span] = part.dense()

    def band(self, span: slice) -> Tensor:
        """`dense()[:, span]`: some lines of every row's matrix."""
        return self.per_row(lambda part: part.dense()[:, span].clone(), self.scratch)

    # Reductions

    def squares(self) -> Tensor:
        """`(count,)`: each row's squared norm."""
        return self.per_row(lambda part: Dense(part.dense()).squares(), self.scratch)

    def linear(self, measure: Linear, start: int = 0) -> Tensor:
        """`measure` of each row. A form that is made of others combines those others' values."""
        return measure(self.plain, slice(start, start + self.height))

    def dots(self, matrices: Tensor) -> Tensor:
        """`(count, Q)`: each row's inner products with `(Q, height, width)` matrices."""
        return self.per_row(lambda part: Dense(part.dense()).dots(matrices), self.scratch)

    def weighted(self, weights: Tensor) -> Tensor:
        """`(height, width)`: the sum of the rows, each times its weight."""
        parts = self.parts(self.scratch)
        return total(Dense(part.dense()).weighted(weights[span]) for span, part in parts)

    def terms(self) -> Tensor | None:
        """`(count,)`: the summed squared norms of the terms that `weighted` adds for each row, or
        None if it adds whole rows. Its rounding grows with these, however much they cancel."""
        return None

    def terms_or_squares(self) -> Tensor:
        return self.squares() if (terms := self.terms()) is None else terms

    def spread(self, mean: Tensor) -> Tensor:
        """`(height, width)`: `Σ (row - mean)²`, element by element."""
        gaps = (part.dense() - mean for _, part in self.parts(self.scratch + self.size))
        squares = (gap.square() if needs_graph(gap) else gap.square_() for gap in gaps)
        return total(own[0] if len(own) == 1 else own.sum(0) for own in squares)

    def inner(self, other: Rows) -> Tensor:
        """`(count, other.count)`: every pair's inner product."""
        own = self.explicit()
        return own.explicit_inner(own if other is self else other.explicit())

    def explicit_inner(self, other: Rows) -> Tensor:
        """`inner` of two `explicit` forms, from dense bands unless a form knows a cheaper way."""

        def of_band(span: slice) -> Tensor:
            band = self.band(span).flatten(1)
            return band @ (band if other is self else other.band(span).flatten(1)).T

        count = self.count + (0 if other is self else other.count)
        return total(map(of_band, spans(self.height, count * self.width)))


class Dense(Rows):
    """Rows that are held element by element, as `(count, height, width)`."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.count, self.height, self.width = values.shape

    def __getitem__(self, rows: slice | Tensor) -> Rows:
        return Dense(self.values[rows])

    def dense(self) -> Tensor:
        return widened(self.values)

    def tensors(self) -> list[Tensor]:
        return [self.values]

    def compact(self) -> Rows:
        return self

    def write(self, out: Tensor) -> None:
        out.copy_(self.values)

    def band(self, span: slice) -> Tensor:
        return widened(self.values[:, span])

    def explicit_inner(self, other: Rows) -> Tensor:
        if isinstance(other, Dense):
            return self.dense().flatten(1) @ other.dense().flatten(1).T
        return super().explicit_inner(other)

    def squares(self) -> Tensor:
        values = self.dense()
        if self.size <= 2**12 or needs_graph(values):
            return values.square().sum((1, 2))
        # In two stages: the kernel adds one element after another, which loses digits.
        if values.is_contiguous() and self.size % 256 == 0:
            values = values.view(self.count, -1, 256)
        elif not 32 <= self.width <= 2**13:
            return self.per_row(lambda part: part.dense().square().sum((1, 2)), self.size)
        return torch.linalg.vector_norm(values, dim=2).square_().sum(1)

    def dots(self, matrices: Tensor) -> Tensor:
        values = self.dense().flatten(1)
        return values @ matrices.flatten(1).T.to(values.dtype)

    def weighted(self, weights: Tensor) -> Tensor:
        values = self.dense().flatten(1)
        return product(weights.to(values), values).view(self.height, self.width)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 or better."""
    return tensor if tensor.element_size() >= 4 else tensor.float()


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to`, where a copy from the host does not make torch wait for the GPU."""
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type != "mps")


def indices(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Small numbers as a tensor. A GPU gathers them itself: a copy from the host may wait."""
    if device.type == "cpu" or not numbers:
        return torch.tensor(numbers, dtype=torch.long, device=device)
    every = torch.arange(max(numbers) + 1, device=device).unbind()
    return torch.stack([every[number] for number in numbers])


def spans(count: int, elements_each: int) -> Iterator[slice]:
    """Slices of `range(count)` whose temporaries fit in the workspace."""
    most = max(1, workspace.get() // max(1, 4 * elements_each))
    step = -(-count // -(-count // most)) if count else 1
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, with no copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def total(terms: Iterator[Tensor]) -> Tensor:
    """The sum of new tensors, in place where no graph needs them."""
    result = next(terms)
    for term in terms:
        result = result + term if needs_graph(term) else result.add_(term)
    return result


def needs_graph(tensor: Tensor) -> bool:
    """Whether autograd or a `torch.func` transform is following a tensor."""
    return tensor.requires_grad or torch_private.transform_level() is not None


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as `torch.norm`'s is."""
    if not needs_graph(squares):
        return squares.sqrt()
    zero = squares == 0
    return torch.where(zero, 0, torch.where(zero, 1, squares).sqrt())


@contextmanager
def full_precision() -> Iterator[None]:
    """In this block, `squares` and `weighted` are not rounded to TF32, even where torch allows it.

    A row's norm and its share of a sum come from different products, and a bound needs them to
    agree. No switch of torch's is changed.
    """
    token = unrounded.set(True)
    try:
        yield
    finally:
        unrounded.reset(token)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, added up in float32 or better."""
    if a.dtype == b.dtype and a.dim() == 3 and len(a) == len(b) and has_tensor_cores(a):
        return torch.bmm(a, b, out_dtype=torch.float32)
    if a.is_cpu and a.numel() * b.shape[-1] >= _LARGE:
        if keeps_bfloat16(a, b):
            return (a @ b).float()
        if a.dim() == b.dim() == 2 and not (a.requires_grad or b.requires_grad):
            # oneDNN copies a first factor that is transposed, so that should be the smaller one.
            swap = not a.is_contiguous() and a.numel() > b.numel()
            x, matrix = (b.T, a) if swap else (a, b.T)
            if onednn.suits(x, matrix, workspace.get()):
                return onednn.linear(x, matrix).T.contiguous() if swap else onednn.linear(x, matrix)
    a = widened(a)
    if b.dtype != a.dtype:
        b = b.to(a.dtype)
    if b.dim() == 2 and len(b) > 4 * _RUN and a.shape[:-1].numel() * b.shape[1] <= _RUN:
        return _in_runs(a, b)
    if not unrounded.get() or (bits := _kept_bits(a)) is None:
        return torch.bmm(a, b) if a.dim() == 3 and a.shape[0] == b.shape[0] else a @ b
    # The kernel's rounding leaves each slice as it is. Products of two late slices are negligible.
    lefts, rights = _slices(a, bits), _slices(b, bits)
    return total(x @ y for n, x in enumerate(lefts) for y in rights[: len(rights) - n])


def _in_runs(a: Tensor, b: Tensor) -> Tensor:
    """A long sum with a small result, which one kernel would add up term by term, and drift."""
    matrix, runs, end = a.reshape(-1, len(b)), (-1, _RUN), len(b) - len(b) % _RUN
    sums = product(matrix[:, :end].unflatten(1, runs).transpose(0, 1), b[:end].unflatten(0, runs))
    return sums.sum(0).view(*a.shape[:-1], -1) + product(a[..., end:], b[end:])


def keeps_bfloat16(a: Tensor, b: Tensor) -> bool:
    """Whether to multiply two factors in bfloat16, as an ordinary backward pass does. Its kernels
    add up in float32, and round the result once."""
    if not a.dtype == b.dtype == torch.bfloat16 or unrounded.get():
        return False
    return onednn.multiplies_bfloat16() if a.is_cpu else has_tensor_cores(a)


def has_tensor_cores(factor: Tensor) -> bool:
    """Whether a kernel multiplies this half-precision factor as it is, into float32."""
    if not (factor.is_cuda and factor.element_size() == 2 and capability(factor.device) >= (8, 0)):
        return False
    # cuBLAS refuses a float32 result while it may add up in float16.
    return factor.dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA GPU's compute capability, and `(0, 0)` for any other device."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if nvidia else (0, 0)


def _kept_bits(factor: Tensor) -> int | None:
    """The bits of a factor that torch lets a matrix product keep, if not all."""
    backend = torch.backends.cuda if factor.is_cuda else torch.backends.mkldnn
    precision = backend.matmul.fp32_precision  # type: ignore[attr-defined]
    return _KEPT_BITS.get(precision) if factor.dtype == torch.float32 else None


def _slices(factor: Tensor, bits: int) -> list[Tensor]:
    """Tensors that add up to `factor`, each with the next `bits` of its significand."""
    slices = []
    for _ in range(22 // (bits + 1)):
        slices.append((factor.detach().view(torch.int32) & -(2 ** (24 - bits))).view(factor.dtype))
        factor = factor - slices[-1]
    return [*slices, factor]
