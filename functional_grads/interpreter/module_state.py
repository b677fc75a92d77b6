"""Modules as a call left them, for the passes that the backward pass of its result makes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import torch_private
from . import journal, locks
from .snapshot import SMALL, Contents, Snapshot, contents_of


class ModuleState:
    """An ordinary forward pass in between moves buffers, such as those of `spectral_norm`."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._contents: Contents = []
        modules = list(modules)
        self._ids = list(map(id, modules))
        with journal.Block():
            locks.claim(self._ids)  # another thread's transform may have its stand-ins in them
            self._record(modules)

    def _record(self, modules: list[nn.Module]) -> None:
        copies: dict[int, Any] = {}
        for module in modules:
            parameters, buffers = torch_private.tensor_slots(module)
            self._contents += contents_of(filter(None, (vars(module), parameters)))
            if buffers:
                for buffer in buffers.values():
                    small = buffer is not None and buffer.numel() <= SMALL
                    if small and not buffer.requires_grad and id(buffer) not in copies:
                        copies[id(buffer)] = buffer.clone()
                self._contents.append(
                    (buffers, {n: copies.get(id(b), b) for n, b in buffers.items()})
                )

    def restored(self) -> journal.Block:
        """A block in which the modules are as they were, and this thread's alone."""
        return _Restored(self._ids, self._contents)


class _Restored(journal.Block):
    def __init__(self, ids: list[int], contents: Contents) -> None:
        self._ids, self._contents = ids, contents

    def start(self) -> None:
        bring_back(self._ids, self._contents)


def bring_back(ids: Iterable[int], contents: Contents) -> None:
    """Fill the containers of the modules with these ids, until the journal is undone."""
    locks.claim(ids)
    now = Snapshot()
    journal.record(now.restore)
    now.bring(contents)
