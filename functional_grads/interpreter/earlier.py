"""Modules as a call left them, for the passes that the backward pass of its result makes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .. import torch_private
from .snapshot import SMALL, Contents, Snapshot, contents_of


class ModuleState:
    """An ordinary forward pass in between moves buffers, such as those of `spectral_norm`."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._contents: Contents = []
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

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = Snapshot()
        try:
            now.bring(self._contents)
            yield
        finally:
            now.restore()
