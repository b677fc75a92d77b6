"""Writes to the user's tensors. The first is stopped, and the function starts over with a copy."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import torch_private
from ..errors import Again, Unsupported
from .batch import Batch
from .retry_flags import RetryFlags
from .stand_ins import StandIns

_MOST_RETRIES = 3


class _Owner(Enum):
    CALLER = auto()
    """An argument of the function, or a module's tensor."""
    UNKNOWN = auto()
    """A module's input, which the function may have closed over or computed."""


class Mutation:
    def __init__(self, flags: RetryFlags, stand_ins: StandIns) -> None:
        self._flags, self._stand_ins = flags, stand_ins
        self.reset(None)

    def reset(self, batch: Batch | None) -> None:
        """Drop all that belongs to one run of the function."""
        self._batch = batch
        self._watched: dict[int, _Owner | tuple[Tensor, str]] = {}
        """By storage: whose it is, or a frozen tensor and what that is."""
        self._unlisted: list[Tensor] = []
        """The caller's tensors. Most functions never write, so their storages are found late."""
        self._exported: list[tuple[Tensor, Tensor]] = []
        self.shared: tuple[str, list[Tensor]] | None = None
        """While a custom Function runs for each sample in turn: its name, and what they all see."""

    def protect(self, tensor: Tensor) -> Tensor:
        """The tensor, watched for writes; or a copy, if the function is known to write to it."""
        flags = self._flags
        if flags.writes_anywhere or (
            flags.written and torch_private.storage_id(tensor) in flags.written
        ):
            return self.copy(tensor)
        self._unlisted.append(tensor)
        return tensor

    def protect_inputs(self, inputs: Iterable[Any]) -> None:
        """The same for a module's inputs, bar those that the function is seen to have computed."""
        with torch_private.without_function_modes():
            for tensor in inputs:
                plain = isinstance(tensor, Tensor) and torch_private.level_of(tensor) == -1
                if not plain or tensor.requires_grad or id(tensor) in self._stand_ins.aliases:
                    continue
                if self._flags.writes_inputs:
                    self._stand_ins.redirect(tensor, self.copy(tensor))
                else:
                    self._watched.setdefault(torch_private.storage_id(tensor), _Owner.UNKNOWN)

    def freeze(self, tensors: Iterable[Tensor], what: str) -> None:
        """Give this route up if any of these is written to."""
        self._watched.update({torch_private.storage_id(t): (t, what) for t in tensors})

    def copy(self, tensor: Tensor) -> Tensor:
        batch = self._batch
        if batch is not None and tensor.dtype in self._flags.spread and batch.is_innermost():
            return batch.spread(tensor)
        return tensor.clone()

    def before_write(self, target: Tensor) -> None:
        storage = torch_private.storage_id(target)
        owner = self._owner(storage)
        if isinstance(owner, tuple):
            raise Unsupported(f"`fn` writes to {owner[1]}")
        if storage and owner is _Owner.CALLER:
            self._copy_from_now_on(storage)
            raise Again
        if storage and owner is _Owner.UNKNOWN:
            self._flags.require("writes_inputs")
        if self.shared and storage in map(torch_private.storage_id, self.shared[1]):
            self.spread(target, self.shared[0])

    def spread(self, target: Tensor, operation: str) -> NoReturn:
        """Start over, so that each sample has a tensor of its own where `target` is shared."""
        if target.dtype in self._flags.spread:
            raise Unsupported(f"`{operation}` writes each sample's values into one shared tensor")
        self._flags.spread.add(target.dtype)
        raise Again

    def before_export(self, tensor: Tensor) -> None:
        """NumPy is about to get a tensor's memory, and may write to it unseen."""
        storage = torch_private.storage_id(tensor) if torch_private.level_of(tensor) == -1 else 0
        if storage and self._owner(storage) is _Owner.CALLER:
            self._exported.append((tensor.detach(), tensor.detach().clone()))

    def undo_unseen_writes(self) -> bool:
        """Whether NumPy made any. The next run gets copies of those tensors."""
        written = False
        while self._exported:
            tensor, before = self._exported[-1]
            if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
                tensor.data.copy_(before)
                self._copy_from_now_on(torch_private.storage_id(tensor))
                written = True
            self._exported.pop()
        return written

    def _owner(self, storage: int) -> _Owner | tuple[Tensor, str] | None:
        for own in map(torch_private.storage_id, self._unlisted):
            if not isinstance(self._watched.get(own), tuple):
                self._watched[own] = _Owner.CALLER
        self._unlisted.clear()
        return self._watched.get(storage)

    def _copy_from_now_on(self, storage: int) -> None:
        self._flags.written.add(storage)
        self._flags.writes_anywhere |= len(self._flags.written) > _MOST_RETRIES
