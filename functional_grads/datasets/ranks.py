"""The ranks of a process group, working in step so that an error on one reaches them all.

Before each collective, the ranks agree on it: each names what it needs next, as a number, and the
least request wins. A failure is the least request of all, so no rank is left waiting for one that
has raised.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_private, trees
from ..engine.recompute import recomputed
from ..errors import Signal
from ..interpreter import DefaultAutogradMode

T = TypeVar("T")

_FAILED, _WAITING, _DONE = -1, 2**40, 2**40 + 1

active: ContextVar[tuple[Ranks, ...]] = ContextVar("active_ranks", default=())
"""The `Ranks` whose `running` blocks are open, from the outermost."""


class _Ended(Signal):
    """Carries an error past every retry and fallback, which the other ranks would not follow."""


class Ranks:
    """The processes that share one call.

    Args:
        groups: One process group, one for each axis of a device mesh, or none for a lone process.
        device: Where the backend wants the tensors that it sends.
    """

    def __init__(self, owner: str, groups: Sequence[Any], device: torch.device) -> None:
        self.owner, self.groups, self.device = owner, groups, device
        self.rank, self.size = 0, 1
        for group in groups:
            self.rank = self.rank * group.size() + group.rank()
            self.size *= group.size()
        self.offers: list[Callable[[], Any]] = []
        """For each numbered collective, this rank's part in it when another rank asks for it."""
        self._error: BaseException | None = None
        """What ended the collectives."""

    @staticmethod
    def of(group: Any, device: torch.device | None) -> Ranks:
        """The ranks of the `group=` option of `over_batches`, for work on `device`."""
        if group is None:
            return Ranks("over_batches", [], torch.device("cpu"))
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "over_batches: `group` is given, but torch.distributed is not initialised. Start "
                "the program with torchrun, and call torch.distributed.init_process_group() first."
            )
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"over_batches: `group` is {group!r}. Pass a process group that this rank is in, "
                "such as torch.distributed.group.WORLD."
            )
        return Ranks("over_batches", [group], wire_for(str(dist.get_backend_config(group)), device))

    @contextmanager
    def running(self) -> Iterator[None]:
        """An error in this block is raised on every rank. The last block must end in `finish`."""
        token = active.set((*active.get(), self))
        try:
            yield
        except BaseException as error:
            self.offers.clear()  # they hold sums, and refer back to us
            if not isinstance(error, _Ended):
                self._announce(error)
            elif self._error is not None:
                raise self._error from self._error.__cause__
            raise
        finally:
            active.reset(token)

    def run(self, request: int, work: Callable[[], T]) -> T:
        """`work()`, which is this rank's own side of a collective, once all ranks agree on it."""
        if self not in active.get():
            raise RuntimeError(
                f"{self.owner}: a sharded weight is used after the call, or in another thread, "
                "where the other ranks cannot help to gather it."
            )
        if self._error is not None:
            raise _Ended
        try:
            with torch_private.unobserved(), DefaultAutogradMode(False):
                while (agreed := self._least(request)) != request:
                    if agreed == _FAILED:
                        raise RuntimeError(f"{self.owner}: {self._failures(None)}")
                    if agreed < _WAITING:
                        self.offers[agreed]()
                return work()
        except _Ended:  # the ranks of an enclosing call have ended
            raise
        except BaseException as error:
            self._error = error
            raise _Ended from None

    def wait(self) -> None:
        """A barrier, at which this rank helps with the collectives that others still need."""
        self.run(_WAITING, list)

    def finish(self) -> None:
        """Wait, through any number of the others' barriers, until every rank has finished."""
        self.run(_DONE, list)

    def give_up(self, error: BaseException) -> NoReturn:
        """Tell the other ranks of an error, and raise it where the call began."""
        self._announce(error)
        raise _Ended

    def sent_by(self, rank: int, tree: Any, home: torch.device | None = None) -> Any:
        """One rank's `tree`, in a single group. Tensors from its accelerator arrive on `home`."""
        if self.size == 1:
            return tree
        (group,), file = self.groups, io.BytesIO()
        if rank == self.rank:
            torch.save(trees.map_tensors(Tensor.detach, tree), file)
        sent, source = [file.getvalue()], dist.get_global_rank(group, rank)
        del file
        self.run(_WAITING, lambda: dist.broadcast_object_list(sent, source, group, self.device))
        if rank == self.rank:
            return tree

        def placed(storage: Any, place: str) -> Any:
            return storage if place == "cpu" else storage.to(device=home or self.device)

        return torch.load(io.BytesIO(sent.pop()), placed, weights_only=False)

    def gathered(self, tree: T, home: torch.device | None = None) -> Iterator[T]:
        """Each rank's `tree`, in rank order and one at a time."""
        return (self.sent_by(rank, tree, home) for rank in range(self.size))

    # Collectives for where all ranks are known to have come to the same point

    def everyones(self, own: T) -> list[T]:
        """Each rank's small, picklable value."""
        found = [own]
        with torch.accelerator.device_index(self.device.index):
            for group in reversed(self.groups):
                parts: list[Any] = [None] * group.size()
                dist.all_gather_object(parts, found, group)
                found = [value for part in parts for value in part]
        return found

    def summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one collective."""
        if not (tensors and self.groups):
            return tensors
        flat = torch.cat([tensor.flatten().to(self.device) for tensor in tensors])
        for group in self.groups:
            dist.all_reduce(flat, group=group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t, copy=True) for part, t in zip(parts, tensors, strict=True)]

    def _least(self, request: int) -> int:
        if not self.groups:
            return request
        for outer in active.get()[: active.get().index(self)][-1:]:
            outer.wait()  # some ranks may still be gathering sharded weights
        least = torch.tensor(request, device=self.device)
        for group in self.groups:
            dist.all_reduce(least, dist.ReduceOp.MIN, group)
        return int(least)

    def _announce(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._least(_FAILED)
            self._failures(f"{type(error).__name__}: {error}")

    def _failures(self, own: str | None) -> str:
        heard = enumerate(self.everyones(own))
        return "; ".join(f"rank {rank} failed with {text}" for rank, text in heard if text)


def wire_for(backends: str, device: torch.device | None) -> torch.device:
    """Where a group wants its tensors. `backends` is as in "cpu:gloo,cuda:nccl"."""
    by_type = dict(entry.partition(":")[::2] for entry in backends.split(","))
    if device is not None and by_type.get(device.type, "gloo") != "gloo":
        return device
    if "cpu" in by_type:
        return torch.device("cpu")
    return torch.device(next(iter(by_type)), torch.accelerator.current_device_index())


def without_derivatives(result: Any, depends_on: list[Tensor], refusal: str) -> Any:
    """The result, such that a backward pass fails: other ranks' rows would be missing from it."""

    def refuse() -> Any:
        raise RuntimeError(refusal)

    values = [tensor.detach() for tensor in trees.tensors(result)]
    guarded = iter(recomputed(values, [], depends_on, refuse))
    return trees.map_tensors(lambda _: next(guarded), result)
