"""While a call is taped, the model's own code hears that it is being compiled.

Libraries ask `torch.compiler.is_compiling()` before a shortcut that depends on values, such as
dropping an attention mask that hides nothing. With the shortcut, a recording would serve only
batches whose samples are padded alike.
"""

from __future__ import annotations

import sys
import threading
from functools import partial

import torch

from ..interpreter import journal, monkeypatches
from .reads import is_library


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracing: list[Tracing] = []


_thread = _Thread()


class Tracing:
    was_asked = False

    def start(self) -> None:
        """In this thread, until the journal is undone."""
        journal.append(_thread.tracing, self)
        _PATCH.use()


def _install(undos: monkeypatches.Undos) -> None:
    original = torch.compiler.is_compiling

    def is_compiling() -> bool:
        if not _thread.tracing or is_library(sys._getframe(1).f_globals.get("__name__")):
            return original()
        _thread.tracing[-1].was_asked = True
        return True

    undos.append(partial(setattr, torch.compiler, "is_compiling", original))
    torch.compiler.is_compiling = is_compiling


_PATCH = monkeypatches.Shared(_install)
