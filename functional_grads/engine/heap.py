"""Keeping a process near its live tensors, where the host's allocator is glibc's.

Tensors are aligned, and glibc reuses an aligned block poorly: left alone, a process holds up to
three times their memory. Most of that grows inside the user's function, so a trim between chunks
is not enough for a tight budget, and a thread watches.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
_SECONDS_BETWEEN_LOOKS = 0.002


def trimmed(memory: int, work: Callable[..., T], *args: Any) -> T:
    """`work(*args)`, while freed pages go back whenever the process is about to set a record."""
    if sys.platform != "linux" or not (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        return work(*args)
    done, process = threading.Event(), psutil.Process()
    slack = max(memory // 16, 2**21)  # pages that go back are slow to touch again

    def watch() -> None:
        record = 0
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if process.memory_info().rss > record + slack:
                trim(0)
                record = max(record, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        return work(*args)
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()
