"""Measuring the tensors that a piece of work keeps alive, on any device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import torch_private, trees
from .workspaces import workspace_of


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
