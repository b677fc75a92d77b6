"""Constants that the function makes under `vmap` and keeps, such as a cached table of positions.

`x.new_ones(4)` has a value for each sample, so it and all that follows from it would be unusable
once `vmap` ends. Those that outlive the function, and that all samples agree on, become plain.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..ops.registry import spellings
from .batch import Batch

_NAMES = "new_ones new_zeros new_full new_empty new_tensor new ones_like zeros_like full_like "
FACTORIES = frozenset(spellings(_NAMES + "empty_like"))


class Constants:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._candidates: dict[int, weakref.ref[Tensor]] = {}
        """With no callbacks, inside which Python would swallow an interrupt."""

    def note(self, func: Any, args: Any, result: Any) -> None:
        """After an operation. Its result may be constant unless a positional argument is not."""
        holds, known = self._batch.holds, self._candidates
        operands = args[0] if args and type(args[0]) in (list, tuple) else args
        if func in FACTORIES or all(map(self._is_candidate, filter(holds, operands))):
            for tensor in result if type(result) in (list, tuple) else (result,):
                if holds(tensor):
                    known[id(tensor)] = weakref.ref(tensor)

    def _is_candidate(self, tensor: Tensor) -> bool:
        return id(tensor) in self._candidates and self._candidates[id(tensor)]() is tensor

    def make_plain(self) -> None:
        with torch_private.without_function_modes():
            alive = [reference() for reference in self._candidates.values()]
            for tensor in (tensor for tensor in alive if tensor is not None):
                physical = self._batch.unwrap(tensor)
                plain = torch_private.level_of(physical) == -1 and physical.layout == torch.strided
                if plain and not physical.requires_grad and not physical.is_meta:
                    with torch_private.outside_transforms():
                        if torch.equal(physical, physical[:1].expand_as(physical)):
                            torch_private.become(tensor, physical[0].clone())
