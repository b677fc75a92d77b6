"""Writes to the user's tensors. The first is stopped, and the function starts over with a copy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import torch_private
from ..errors import Retry, Unsupported
from .batch import Batch
from .retry_flags import RetryFlags
from .stand_ins import StandIns

_MOST_RETRIES = 3


class _Watch(NamedTuple):
    """Why a storage must not be written to."""

    tensor: Tensor
    """It keeps the storage alive, whose id could otherwise pass to another."""
    turns: list[int]
    """If it is the user's: which calls of `protect` it came to. Addresses differ between runs."""
    frozen: list[str]
    """If no copy would do: what it is. With neither, it is a module's input."""


class Mutation:
    def __init__(self, flags: RetryFlags, stand_ins: StandIns) -> None:
        self._flags, self._stand_ins = flags, stand_ins
        self.reset(None)

    def reset(self, batch: Batch | None) -> None:
        """Drop all that belongs to one run of the function."""
        self._batch = batch
        self._watched: dict[int, _Watch] = {}
        self._turn = 0
        self._unlisted: list[tuple[int, Tensor]] = []
        """Most functions write only to tensors of their own, so these get their watches late."""
        self._storages: set[int] = set()
        self._looked_up = 0
        """How many of those have their storages in that set."""
        self._exported: list[tuple[Tensor, Tensor]] = []
        self.shared: tuple[str, list[Tensor]] | None = None
        """While a custom Function runs for each sample in turn: its name, and what they all see."""

    def protect(self, tensor: Tensor) -> Tensor:
        """The tensor, watched for writes; or a copy, if the function is known to write to it."""
        self._turn += 1
        if self._flags.writes_anywhere or self._turn in self._flags.written:
            return self.copy(tensor)
        self._unlisted.append((self._turn, tensor))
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
                    self._watch(tensor)

    def freeze(self, tensors: Iterable[Tensor], what: str) -> None:
        """Give this route up if any of these is written to."""
        for tensor in tensors:
            self._watch(tensor).frozen.append(what)

    def copy(self, tensor: Tensor) -> Tensor:
        batch = self._batch
        if batch is not None and tensor.dtype in self._flags.spread and batch.is_innermost():
            return batch.spread(tensor)
        return tensor.clone()

    def before_write(self, target: Tensor) -> None:
        storage = torch_private.storage_id(target)
        if (watch := self._watch_on(storage)) is not None:
            if watch.frozen:
                raise Unsupported(f"`fn` writes to {watch.frozen[-1]}")
            if storage and watch.turns:
                self._copy_from_now_on(watch)
                raise Retry
            if storage:
                self._flags.require("writes_inputs")
        if self.shared and storage in map(torch_private.storage_id, self.shared[1]):
            self.spread(target, self.shared[0])

    def spread(self, target: Tensor, operation: str) -> NoReturn:
        """Start over, so that each sample has a tensor of its own where `target` is shared."""
        if target.dtype in self._flags.spread:
            raise Unsupported(f"`{operation}` writes each sample's values into one shared tensor")
        self._flags.spread.add(target.dtype)
        raise Retry

    def before_export(self, tensor: Tensor) -> None:
        """NumPy is about to get a tensor's memory, and may write to it unseen."""
        storage = torch_private.storage_id(tensor) if torch_private.level_of(tensor) == -1 else 0
        if storage and (watch := self._watch_on(storage)) is not None and watch.turns:
            self._exported.append((tensor.detach(), tensor.detach().clone()))

    def undo_unseen_writes(self) -> bool:
        """Whether NumPy made any. The next run gets copies of those tensors."""
        written = False
        while self._exported:
            tensor, before = self._exported[-1]
            if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
                tensor.data.copy_(before)
                self._copy_from_now_on(self._watch(tensor))
                written = True
            self._exported.pop()
        return written

    def _watch(self, tensor: Tensor) -> _Watch:
        return self._watched.setdefault(torch_private.storage_id(tensor), _Watch(tensor, [], []))

    def _watch_on(self, storage: int) -> _Watch | None:
        if len(self._unlisted) > self._looked_up:
            new, self._looked_up = self._unlisted[self._looked_up :], len(self._unlisted)
            self._storages.update(
                map(torch_private.storage_id, {id(t): t for _, t in new}.values())
            )
        if storage in self._storages:
            while self._unlisted:
                turn, tensor = self._unlisted.pop()
                self._watch(tensor).turns.append(turn)
            self._looked_up = 0
        return self._watched.get(storage)

    def _copy_from_now_on(self, watch: _Watch) -> None:
        flags = self._flags
        flags.written.update(watch.turns)
        flags.retries_for_writes += 1
        flags.writes_anywhere |= flags.retries_for_writes > _MOST_RETRIES
