"""The options that every transform has, and the chunk size that follows from them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from .free_memory import free_bytes

ChunkSize = int | Literal["auto"] | None
Memory = int | str | None

_SHARE_OF_FREE = 0.5
_AIM = {"cpu": 0.72, "cuda": 0.85}
"""The share of the budget that an estimate may fill. It may be low, and on the host a first call
also pages in torch's kernels."""
SURELY_FREE = 2**26
_CPU_WORKING_SET = 384 * 2**20
"""Beyond about this, a CPU spends more on fresh pages and cache misses than it saves in Python."""
_CPU_TENSOR = 16 * 2**20
"""Allocators reuse blocks of this size; much larger ones come fresh from the system each time."""
_UNSEEN = {"cpu": 1.3, "cuda": 1.1}
"""Real peak over the tensors' bytes: kernels' own buffers, and what the allocator cannot reuse."""


class Cost(NamedTuple):
    """The bytes of tensors that a chunk needs, above inputs and result."""

    fixed: int
    per_row: int
    scratch_per_row: int = 0
    """Temporaries that grow with the chunk only until they fill a few workspaces."""
    share: int = 0
    """A chunk's share of a total. A lone chunk's share is the result, and costs nothing."""
    held_per_row: int = 0
    """What a row takes in a panel, for its inner products with later chunks."""
    largest_per_row: int = 0
    """A row's part of the largest single tensor."""

    def peak(self, rows: int, device: torch.device, workspace: int = 0, alone: bool = False) -> int:
        scratch = min((rows - 1) * self.scratch_per_row, 2 * workspace) if rows else 0
        tensors = self.fixed + rows * self.per_row + scratch + (0 if alone else self.share)
        return with_unseen(tensors, device)


def with_unseen(nbytes: int, device: torch.device) -> int:
    return int(nbytes * _on(device, _UNSEEN))


def _on(device: torch.device, figures: dict[str, float]) -> float:
    """Other devices get the CPU's, which is the more careful."""
    return figures.get(device.type, figures["cpu"])


@dataclass(frozen=True)
class Settings:
    owner: str
    """The transform's name, for messages."""
    chunk_size: ChunkSize = "auto"
    memory: int | None = None
    progress: bool | None = None

    @staticmethod
    def checked(owner: str, chunk_size: Any, memory: Any, progress: Any) -> Settings:
        if chunk_size is not None and chunk_size != "auto":
            is_integer = hasattr(chunk_size, "__index__") and not isinstance(chunk_size, bool)
            if not is_integer or chunk_size < 1:
                raise (ValueError if is_integer or isinstance(chunk_size, str) else TypeError)(
                    f"{owner}: `chunk_size` is {chunk_size!r}. Pass an integer of at least 1, "
                    'None for all rows at once, or "auto".'
                )
            chunk_size = int(chunk_size)
        if progress not in (None, True, False):
            raise TypeError(f"{owner}: `progress` is {progress!r}. Pass True, False or None.")
        return Settings(owner, chunk_size, _parsed(memory, owner), progress)

    @property
    def automatic(self) -> bool:
        return self.chunk_size == "auto"

    def budget(self, device: torch.device) -> int:
        return self.memory or max(SURELY_FREE, int(free_bytes(device) * _SHARE_OF_FREE))

    def room_beside(self, peak: int, device: torch.device) -> int:
        """The bytes of tensors that may be kept while chunks with this peak are made."""
        return int((self.budget(device) * _on(device, _AIM) - peak) / _on(device, _UNSEEN))

    def workspace(self, device: torch.device) -> int:
        """The bytes for one temporary of a reduction."""
        fastest = 2**23 if device.type == "cpu" else 2**28
        return min(fastest, self.memory // 32) if self.memory else fastest

    def fixed_size(self, count: int) -> int:
        """The chunk size where it is not automatic."""
        return max(1, min(count, self.chunk_size) if isinstance(self.chunk_size, int) else count)

    def size(self, count: int, cost: Cost, device: torch.device, share: float = 1.0) -> int:
        """Rows in a chunk: the fastest number that fits in `share` of the budget."""
        if not self.automatic:
            return self.fixed_size(count)
        count, workspace = max(count, 1), self.workspace(device)
        if self.memory is None and cost.peak(count, device, workspace) <= SURELY_FREE:
            return count
        budget, one = self.budget(device), cost.peak(1, device, workspace, count == 1)
        if self.memory is not None and one > budget * 1.1:
            raise MemoryError(
                f"{self.owner}: one row needs about {spelled(one)}, but `memory` is "
                f"{spelled(budget)}. Raise `memory`, or use a smaller input."
            )
        low, high, aim = 1, count, budget * _on(device, _AIM)
        if device.type == "cpu":
            reused = max(16, _CPU_TENSOR // max(1, cost.largest_per_row))
            high = min(count, reused, max(4, _CPU_WORKING_SET // max(1, cost.per_row)))
        if high == count and cost.peak(count, device, workspace, alone=True) <= aim:
            return count
        while low < high:
            middle = (low + high + 1) // 2
            fits = cost.peak(middle, device, workspace) <= aim * share
            low, high = (middle, high) if fits else (low, middle - 1)
        return -(-count // -(-count // low))  # chunks of even size


def refuse_if_too_large(owner: str, nbytes: int, device: torch.device) -> None:
    if nbytes > 4 * SURELY_FREE and nbytes > (free := free_bytes(device)):
        fewer = "choose fewer `pixels=`, " if owner == "pixel_jacobian" else ""
        raise MemoryError(
            f"{owner}: the result would take {spelled(nbytes)}, and {spelled(free)} are free. "
            f"To need less, {fewer}keep less with `reduce=`, or write it out chunk by chunk "
            "with `fg.stream`."
        )


def spelled(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def _parsed(memory: Any, owner: str) -> int | None:
    """`"2GB"` is 2·10⁹ bytes, and `"2GiB"` is 2·2³⁰."""
    if memory is None:
        return None
    pattern = r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*"
    if isinstance(memory, str) and (match := re.fullmatch(pattern, memory.lower())):
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    elif isinstance(memory, (int, float)) and not isinstance(memory, bool):
        value = memory
    else:
        value = 0
    if not 1 <= value < float("inf"):
        raise (ValueError if isinstance(memory, (str, int, float)) else TypeError)(
            f'{owner}: `memory` is {memory!r}. Pass a number of bytes, or a size such as "2GB".'
        )
    return int(value)
