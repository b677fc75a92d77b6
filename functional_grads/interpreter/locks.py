"""Threads take turns with each module, and with the few switches that the whole process shares.

A thread that holds claims does not wait for more, since two such threads could wait for each other.
It raises `Contended`, and its function starts over once all that it wants is free.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Hashable, Iterable

from .. import torch_private
from ..errors import Signal
from . import journal

GENERATORS, DUAL_LEVEL = "the global generators", "the level of dual numbers"
"""What can be claimed besides a module, which goes by its id."""


class Contended(Signal):
    def __init__(self, wanted: set[Hashable]) -> None:
        self.wanted = wanted


class _Thread(threading.local):
    def __init__(self) -> None:
        self.retrying: list[int] = []
        """For the function that can start over, how many claims were held before it began."""


_thread = _Thread()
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
                journal.record(_release, me, len(own))
                _held[me] = [*own, wanted]
                return
        if _thread.retrying and len(own) > _thread.retrying[0]:
            raise Contended(wanted.union(*own))
        time.sleep(_POLL_SECONDS)  # an interrupt cannot lose a poll, as it can a notification


def _are_free(wanted: set[Hashable], me: int) -> bool:
    others = (held for thread, claims in _held.items() if thread != me for held in claims)
    return all(map(wanted.isdisjoint, others))


def may_start_over() -> None:
    """Until the journal is undone, the caller handles `Contended`."""
    journal.append(_thread.retrying, len(_held.get(threading.get_ident(), ())))


def _release(thread: int, keep: int) -> None:
    with lock:
        if keep:
            _held[thread] = _held[thread][:keep]
        else:
            _held.pop(thread, None)


class forward_ad_lock(journal.Block):
    """Around a use of `forward_ad.dual_level`, of which torch has one for all threads."""

    def start(self) -> None:
        claim([DUAL_LEVEL])
        if not torch_private.forward_ad_active():
            journal.record(torch_private.leave_dual_level)


def _after_fork() -> None:
    """Only the thread that forked lives on in the child."""
    global lock
    lock = threading.RLock()
    journal.undo_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
