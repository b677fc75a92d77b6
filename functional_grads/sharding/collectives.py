"""Collectives among ranks that do not run the same program.

Each rank has its own samples, branches, routes and chunks, yet a weight is gathered only if all
take part. So before every collective the ranks agree on it: each names what it needs next, and the
least request wins. The others help with it, and ask again. A rank that has finished goes on helping
until all have, and a failure is the least request of all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_private
from ..errors import Signal
from ..interpreter import DefaultAutogradMode

T = TypeVar("T")

_FAILED, _WAITING, _DONE = -1, 2**40, 2**40 + 1

current: ContextVar[Rounds | None] = ContextVar("rounds", default=None)


class _Ended(Signal):
    """It unwinds past every retry and fallback, which the other ranks would not follow."""


class Rounds:
    def __init__(self, mesh: Any, owner: str) -> None:
        self.owner, self.groups = owner, mesh.get_all_groups()
        self.device, self.size = torch.empty(0, device=mesh.device_type).device, mesh.size()
        self._help: list[Callable[[], Any]] = []
        self._ended: BaseException | None = None
        """Once there can be no more rounds: what to raise."""

    def offer(self, help: Callable[[], Any]) -> int:
        """The number of a collective, and this rank's part in it when another rank asks for it.

        All ranks offer the same ones in one order. The earlier go first.
        """
        self._help.append(help)
        return len(self._help) - 1

    @property
    def offered(self) -> int:
        return len(self._help)

    def run(self, request: int, work: Callable[[], T]) -> T:
        """`work()`, which is this rank's own side of an offered collective, when its turn comes."""
        if current.get() is not self:
            raise RuntimeError(
                f"{self.owner}: a sharded weight is used after the call, or in another thread, "
                "where the other ranks cannot help to gather it."
            )
        if self._ended is not None:
            raise _Ended
        try:
            with torch_private.unobserved(), DefaultAutogradMode(False):
                while (agreed := self._least(request)) != request:
                    if agreed == _FAILED:
                        raise RuntimeError(f"{self.owner}: {self._failures(None)}")
                    if agreed < _WAITING:
                        self._help[agreed]()
                return work()
        except BaseException as error:
            self._ended = error
            raise _Ended from None

    def wait(self) -> None:
        """Help until no rank needs anything. Other collectives may then follow."""
        self.run(_WAITING, list)

    def finish(self) -> None:
        """Help until every rank has finished."""
        self.run(_DONE, list)
        self._help.clear()  # they hold sums, and refer back to us

    def give_up(self, error: BaseException) -> NoReturn:
        """Tell the other ranks of an error, and raise it where the call began."""
        self._announce(error)
        raise _Ended

    @contextmanager
    def running(self) -> Iterator[None]:
        """An error in this block is raised on every rank."""
        token = current.set(self)
        try:
            yield
        except _Ended:
            assert self._ended is not None
            self._help.clear()
            raise self._ended from self._ended.__cause__
        except BaseException as error:
            self._help.clear()
            self._announce(error)
            raise
        finally:
            current.reset(token)

    def _announce(self, error: BaseException) -> None:
        if self._ended is None:
            self._ended = error
            self._least(_FAILED)
            self._failures(f"{type(error).__name__}: {error}")

    def everyones(self, own: T) -> list[T]:
        """Each rank's picklable value, where all ranks are known to be at this point."""
        found = [own]
        for group in reversed(self.groups):
            parts: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(parts, found, group)
            found = [value for part in parts for value in part]
        return found

    def summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Likewise, each tensor's sum over the ranks, in one collective."""
        if not tensors:
            return []
        flat = torch.cat([tensor.flatten().to(self.device) for tensor in tensors])
        for group in self.groups:
            dist.all_reduce(flat, group=group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t, copy=True) for part, t in zip(parts, tensors, strict=True)]

    def _least(self, request: int) -> int:
        least = torch.tensor(request, device=self.device)
        for group in self.groups:
            dist.all_reduce(least, dist.ReduceOp.MIN, group)
        return int(least)

    def _failures(self, own: str | None) -> str:
        heard = self.everyones((dist.get_rank(), own))
        return "; ".join(f"rank {rank} failed with {text}" for rank, text in heard if text)
