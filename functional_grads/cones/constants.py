"""The real tensors that a trace has used. Its nodes read them later, so they must not change."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .. import torch_private


class Constants:
    def __init__(self, x: Tensor) -> None:
        self._versions = {id(x): (x, torch_private.version_of(x))}
        self._storages = {torch_private.storage_id(x)}
        self._copies: dict[int, Tensor | None] = {}
        """NumPy writes without a trace, so memory that it can reach is compared."""
        self._changed = False

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._versions.values()]

    def add(self, tensor: Tensor) -> None:
        if id(tensor) in self._copies:
            self._changed |= not self._as_copied(id(tensor))
        elif id(tensor) not in self._versions:
            self._versions[id(tensor)] = tensor, torch_private.version_of(tensor)
            self._storages.add(torch_private.storage_id(tensor))
            if tensor.is_cpu and not isinstance(tensor, nn.Parameter):
                self._copies[id(tensor)] = (
                    tensor.detach().clone() if torch_private.is_lent(tensor) else None
                )

    def before_write(self, target: Tensor) -> None:
        """A write through `.data` moves no version counter of ours."""
        storage = torch_private.storage_id(target)
        self._changed |= bool(storage) and storage in self._storages

    def unchanged(self) -> bool:
        with torch_private.without_function_modes():
            same = all(torch_private.version_of(t) == seen for t, seen in self._versions.values())
            return same and not self._changed and all(map(self._as_copied, self._copies))

    def _as_copied(self, key: int) -> bool:
        tensor, copy = self._versions[key][0], self._copies[key]
        if copy is None:
            return not torch_private.is_lent(tensor)
        return torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)
