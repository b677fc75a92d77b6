"""The host's allocator, where it is glibc's.

Tensors are aligned, and glibc reuses an aligned block poorly: left alone, a process holds up to
three times the memory of its live tensors.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .. import trees

_RESIDENT = "/proc/self/statm"
_SECONDS_BETWEEN_LOOKS = 0.002
_SHARE_OF_SLACK = 16
"""The excess may reach the budget over this. Pages that go back are slow to touch again."""
_LEAST_SLACK = 2**21
_trimmer = threading.Lock()


@cache
def keep_freed_pages() -> None:
    """Free one large, untouched block. From then on glibc reuses memory up to that size, where it
    would otherwise take fresh pages from the system for every chunk."""
    bytes(2**25 - 2**16)


@contextmanager
def trimming(memory: int | None, arguments: Any) -> Iterator[None]:
    """Under a budget, hand freed pages back whenever the process is about to set a new record.

    A thread watches, since most of the growth comes inside the user's function and its kernels.
    """
    wanted = memory is not None and _trim() and all(t.is_cpu for t in trees.tensors(arguments))
    if not wanted or not _trimmer.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    try:
        slack = max((memory or 0) // _SHARE_OF_SLACK, _LEAST_SLACK)
        watcher = threading.Thread(target=_watch, args=(done, slack), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
    finally:
        done.set()
        _trimmer.release()


def _watch(done: threading.Event, slack: int) -> None:
    trim, record = _trim(), 0
    assert trim is not None
    with open(_RESIDENT, "rb", buffering=0) as file:

        def resident() -> int:
            return int(os.pread(file.fileno(), 128, 0).split()[1]) * mmap.PAGESIZE

        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if resident() > record + slack:
                trim(0)
                record = max(record, resident())


@cache
def _trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if os.path.exists(_RESIDENT) else None
