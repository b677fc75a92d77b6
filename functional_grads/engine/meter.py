"""Measuring the tensors that a piece of work keeps alive, on any device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees


class Gauge:
    def __init__(self) -> None:
        self.peak = self.largest = self._live = 0
        self.sizes: dict[weakref.ref[Any], int] = {}
        self._freed: list[weakref.ref[Any]] = []

    @property
    def live(self) -> int:
        while self._freed:
            self._live -= self.sizes.pop(self._freed.pop(), 0)
        return self._live

    def count(self, storage: torch.UntypedStorage) -> None:
        # In a callback written in Python, an interrupt would be lost.
        size = self.sizes[weakref.ref(storage, self._freed.append)] = storage.nbytes()
        self._live += size
        self.largest = max(self.largest, size)


class Meter(torch_private.DispatchMode):
    """`with Meter() as meter:` counts the bytes of the storages made inside, while they live.

    The allocators' own statistics would not do: the CPU has none, and resetting CUDA's peak would
    change the caller's state.

    Args:
        check: Called with the live bytes after each operation. It may raise.
    """

    supports_higher_order_operators = True  # such as flex_attention

    def __init__(self, check: Callable[[int], None] | None = None) -> None:
        super().__init__()
        self.check = check
        self.main, self.side, self._unread = self._gauges = Gauge(), Gauge(), Gauge()
        self._gauge = self.main

    @contextmanager
    def aside(self, counted: bool = True) -> Iterator[None]:
        """Count what is made meanwhile on `side`, or not at all, and not on `main`."""
        before, self._gauge = self._gauge, self.side if counted else self._unread
        try:
            yield
        finally:
            self._gauge = before

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch_private.without_function_modes():
            given = {id(s) for s in _storages([*args, *(kwargs or {}).values()])}
            gauge = self._gauge
            for storage in _storages([result]):
                key = weakref.ref(storage)
                if id(storage) not in given and not any(key in g.sizes for g in self._gauges):
                    gauge.count(storage)
            gauge.peak = max(gauge.peak, gauge.live + workspace_of(func, args, result))
        if self.check is not None:
            self.check(self.main.live)
        return result


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in trees.operands(values):
        if torch_private.storage_id(tensor) and not tensor.is_meta:
            yield torch_private.innermost(tensor).untyped_storage()


# The large buffers that CPU convolutions make for themselves, which no meter can see.


_FORWARD = torch.ops.aten.convolution.default
_BACKWARD = torch.ops.aten.convolution_backward.default
_BLOCK, _IMAGE_CHANNELS = 16, 3


def workspace_of(op: Any, args: Any, result: Any) -> int:
    """The bytes, beyond the copies of operands that every estimate allows for."""
    if op is _FORWARD:
        return _convolution(args[0], args[1], result, transposed=args[6], reads_image=True)
    if op is _BACKWARD:
        return _convolution(args[1], args[2], args[0], transposed=args[7], reads_image=False)
    return 0


def _convolution(x: Tensor, weight: Tensor, y: Tensor, transposed: bool, reads_image: bool) -> int:
    if not x.is_cpu or not x.numel() or not y.numel():
        return 0
    if x.element_size() > 4 or not torch.backends.mkldnn.is_available():
        # One group's patches are unfolded: for the whole batch, or if transposed for one sample.
        positions = x.shape[2:].numel() if transposed else y.numel() // y.shape[1]
        return positions * weight.shape[1:].numel() * x.element_size()
    if x.shape[1] > 1 and x.stride(1) == 1:
        return 0
    # Unless they come last, oneDNN pads the channels to whole blocks.
    padded = [y] if reads_image and x.shape[1] <= _IMAGE_CHANNELS else [x, y]
    return sum(-t.shape[1] % _BLOCK * t.nbytes // t.shape[1] for t in padded)
