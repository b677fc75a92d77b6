"""Measuring the tensors that a piece of work keeps alive, on any device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .. import torch_private, trees
from .workspaces import workspace_of


@dataclass
class Gauge:
    live: int = 0
    peak: int = 0
    largest: int = 0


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
        self.main, self.side = Gauge(), Gauge()
        self._gauge = self.main
        self._counted: dict[int, Any] = {}

    @contextmanager
    def aside(self, counted: bool = True) -> Iterator[None]:
        """Count what is made meanwhile on `side`, or not at all, and not on `main`."""
        before, self._gauge = self._gauge, self.side if counted else Gauge()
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
            for storage in _storages([result]):
                if id(storage) not in given and id(storage) not in self._counted:
                    self._count(storage)
            gauge = self._gauge
            gauge.peak = max(gauge.peak, gauge.live + workspace_of(func, args, result))
        if self.check is not None:
            self.check(self.main.live)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        gauge, key, size, counted = self._gauge, id(storage), storage.nbytes(), self._counted
        gauge.live += size
        gauge.peak, gauge.largest = max(gauge.peak, gauge.live), max(gauge.largest, size)

        def freed(_: object) -> None:
            gauge.live -= size
            counted.pop(key, None)

        counted[key] = weakref.ref(storage, freed)


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in trees.operands(values):
        if torch_private.storage_id(tensor) and not tensor.is_meta:
            yield torch_private.innermost(tensor).untyped_storage()
