"""Ctrl-C waits for a safe moment, so that it cannot cut short the putting back of a model."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType

_OURS = __name__.partition(".")[0]
_CALLED_BY_US = {"torch", "optree", "einops", "tqdm", *sys.stdlib_module_names}
pending: list[int] = []
"""The thread that is to be interrupted, if one is."""


class Deferred:
    """In the user's own code, or a second time, Ctrl-C acts at once. Other handlers are left be."""

    def __enter__(self) -> None:
        main = threading.current_thread() is threading.main_thread()
        self._held = main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._held:
            signal.signal(signal.SIGINT, _handle)

    def __exit__(self, *_: object) -> None:
        if self._held:
            if (theirs := signal.signal(signal.SIGINT, signal.default_int_handler)) is not _handle:
                signal.signal(signal.SIGINT, theirs)  # the function has set one
            safe_point()


def safe_point() -> None:
    if pending and pending[0] == threading.get_ident():
        pending.clear()
        raise KeyboardInterrupt


def _handle(_: int, frame: FrameType | None) -> None:
    while frame is not None and _package(frame) in _CALLED_BY_US:
        frame = frame.f_back
    if pending or frame is None or _package(frame) != _OURS:
        pending.clear()
        raise KeyboardInterrupt
    pending.append(threading.get_ident())


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", _OURS)).partition(".")[0]
