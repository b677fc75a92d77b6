"""Each thread's undo log, and the locks that last until it is undone.

Every change that a call makes to the user's modules or to torch is recorded in the journal, with
the way to undo it. Ctrl-C can land anywhere, even in a `finally`. So a change is recorded before it
is made, and its record stays until it has been undone. Undoing must therefore be safe to repeat.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from .. import torch_private
from ..errors import Signal, raise_any_interrupt

Undo = tuple[Callable[..., Any], tuple[Any, ...]]


class _Journal(threading.local):
    def __init__(self) -> None:
        self.undos: list[Undo] = []
        self.retrying: list[int] = []
        """For the function that can start over, how many claims were held before it began."""
        _of_threads[threading.current_thread()] = self.undos


_of_threads: WeakKeyDictionary[threading.Thread, list[Undo]] = WeakKeyDictionary()
_journal = _Journal()


def record(undo: Callable[..., Any], *args: Any) -> None:
    _journal.undos.append((undo, args))


def mark() -> int:
    return len(_journal.undos)


def undo_to(mark: int) -> None:
    """Undo all that this thread has recorded since `mark`, last first."""
    undos = _journal.undos
    while len(undos) > mark:
        try:
            undo, args = undos[-1]
            undo(*args)
        except Exception:  # it would fail again, and the earlier ones must still run
            undos.pop()
            undo_to(mark)
            raise
        undos.pop()


def append(stack: list[Any], entry: Any) -> None:
    """Put an entry on a stack, until it is undone."""
    record(stack.__delitem__, slice(len(stack), None))
    stack.append(entry)


class Block:
    """What is recorded inside `with Block():` is undone at its end."""

    def __enter__(self) -> None:
        self._mark = mark()
        try:
            self.start()
        except BaseException:
            undo_to(self._mark)
            raise

    def start(self) -> None:
        """The changes that a subclass makes for the length of the block."""

    def __exit__(self, *_: object) -> None:
        undo_to(self._mark)


class restoring:
    """Around an entry point: after any error or interrupt, finish what unwinding left undone."""

    def __enter__(self) -> None:
        self._mark, self._state = mark(), torch_private.ThreadState()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            try:
                _close_abandoned(error)
                undo_to(self._mark)
            finally:
                self._state.restore()
            raise_any_interrupt(error)


def _close_abandoned(error: BaseException) -> None:
    """An interrupt in `contextmanager`'s own code leaves its generator suspended. Its `finally`
    would run whenever that is collected, and flip a switch in the middle of another call."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(Exception):
                frame.f_locals["self"].gen.close()


# Threads take turns with each module, and with the few switches that the whole process shares.
# A thread that holds claims does not wait for more, since two such threads could wait for each
# other. It raises `Contended`, and its function starts over once all that it wants is free.

GENERATORS, DUAL_LEVEL = "the global generators", "the level of dual numbers"
"""What can be claimed besides a module, which goes by its id."""


class Contended(Signal):
    """Another thread holds a claim that this one wants."""

    def __init__(self, wanted: set[Hashable]) -> None:
        self.wanted = wanted


lock = threading.RLock()
"""Held for a moment, around each change to what the threads share."""
_held: dict[int, list[set[Hashable]]] = {}
_POLL_SECONDS = 1e-3


def claim(resources: Iterable[Hashable]) -> None:
    """Have these to this thread alone, until the journal is undone."""
    wanted, me = set(resources), threading.get_ident()
    while True:
        with lock:
            own = _held.get(me, [])
            if not _held or _are_free(wanted, me):
                record(_release, me, len(own))
                _held[me] = [*own, wanted]
                return
        if _journal.retrying and len(own) > _journal.retrying[0]:
            raise Contended(wanted.union(*own))
        time.sleep(_POLL_SECONDS)  # an interrupt cannot lose a poll, as it can a notification


def _are_free(wanted: set[Hashable], me: int) -> bool:
    others = (held for thread, claims in _held.items() if thread != me for held in claims)
    return all(map(wanted.isdisjoint, others))


def may_start_over() -> None:
    """Until the journal is undone, the caller handles `Contended`."""
    append(_journal.retrying, len(_held.get(threading.get_ident(), ())))


def _release(thread: int, keep: int) -> None:
    with lock:
        if keep:
            _held[thread] = _held[thread][:keep]
        else:
            _held.pop(thread, None)


class forward_ad_lock(Block):
    """Around a use of `forward_ad.dual_level`, of which torch has one for all threads."""

    def start(self) -> None:
        claim([DUAL_LEVEL])
        if not torch_private.forward_ad_active():
            record(torch_private.leave_dual_level)


def _after_fork() -> None:
    """Only the forking thread lives on in a child: give the others' models and switches back."""
    global lock
    lock = threading.RLock()
    for undos in list(_of_threads.values()):
        while undos and undos is not _journal.undos:
            undo, args = undos.pop()
            undo(*args)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
