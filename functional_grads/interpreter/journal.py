"""The way back from every change, which an interrupt cannot cut short.

Ctrl-C can land anywhere, even in a `finally`. So a change is recorded before it is made, and its
record stays until it has been undone. Undoing must therefore be safe to repeat.
"""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .. import torch_private
from ..errors import raise_any_interrupt

Undo = tuple[Callable[..., Any], tuple[Any, ...]]


class _Journal(threading.local):
    def __init__(self) -> None:
        self.undos: list[Undo] = []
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


def undo_other_threads() -> None:
    """In a forked child, where they no longer run: give their models and switches back."""
    for undos in list(_of_threads.values()):
        while undos and undos is not _journal.undos:
            undo, args = undos.pop()
            undo(*args)
