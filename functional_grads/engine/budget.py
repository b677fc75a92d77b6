"""The memory that a call may take, and the chunk size that follows from it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from .meter import Cost, Meter, unseen
from .options import Settings

_SHARE_OF_FREE = 0.5
SURELY_FREE = 2**26
_CPU_WORKING_SET = 384 * 2**20
"""Beyond about this, a CPU spends more on fresh pages and cache misses than it saves in Python."""
_CPU_TENSOR = 16 * 2**20
"""Allocators reuse blocks of this size; much larger ones come fresh from the system each time."""
_STREAM = "write it out chunk by chunk with `fg.stream`"
_ADVICE = {
    "per_sample_grad": "keep less with `reduce=`, ",
    "pixel_jacobian": "choose fewer `pixels=`, keep less with `reduce=`, ",
}


class Budget:
    """What a call may take of one device, above its inputs and its result."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.memory, self.device = settings, settings.memory, device
        self._total = self.memory
        fastest = 2**23 if device.type == "cpu" else 2**28
        self.workspace = min(fastest, self.memory // 32) if self.memory else fastest
        """The bytes for one temporary of a reduction."""
        # The share that an estimate may fill. It may be low, and on the host a first call also
        # pages in torch's kernels.
        self._aim = 0.85 if device.type == "cuda" else 0.72

    def total(self) -> int:
        """Fixed when first asked for, so that work which is repeated takes the same steps."""
        if self._total is None:
            self._total = max(SURELY_FREE, int(free_bytes(self.device) * _SHARE_OF_FREE))
        return self._total

    def room_for(self, nbytes: int) -> int:
        """The total. Asking the system what is free takes time, so small work does not."""
        return SURELY_FREE if self.memory is None and nbytes <= SURELY_FREE else self.total()

    def room_beside(self, peak: int) -> int:
        """The bytes of tensors that may be kept while chunks with this peak are made."""
        return int((self.total() * self._aim - peak) / unseen(self.device))

    def require(self, nbytes: int, what: str, more: str = "") -> None:
        if self.memory is not None and nbytes > 1.1 * self.memory:
            raise MemoryError(
                f"{self.settings.owner}: {what} needs about {spelled(nbytes)}{more}, but "
                f"`memory` is {spelled(self.memory)}. Raise `memory`, or use a smaller input."
            )

    def meter(self, what: str) -> Meter:
        """A meter that stops `what` as soon as it is over the budget."""
        # Kernels have buffers of their own.
        return Meter(lambda live: self.require(int(1.1 * live), what, " or more"))

    def limited(self, what: str) -> AbstractContextManager[Any]:
        """For work whose cost is not known beforehand: stop it at the budget."""
        return nullcontext() if self.memory is None else self.meter(what)

    def peak(self, cost: Cost, rows: int, alone: bool = False) -> int:
        return cost.peak(rows, self.device, self.workspace, alone)

    def size(self, count: int, cost: Cost, share: float = 1.0) -> int:
        """Rows in a chunk: the fastest number that fits in `share` of the budget."""
        if not self.settings.automatic:
            return self.settings.fixed_size(count)
        count = max(count, 1)
        if self.memory is None and self.peak(cost, count) <= SURELY_FREE:
            return count
        self.require(self.peak(cost, 1, alone=count == 1), "one row")
        low, high, aim = 1, count, self.total() * self._aim
        if self.device.type == "cpu":
            reused = max(16, _CPU_TENSOR // max(1, cost.largest_per_row))
            high = min(count, reused, max(4, _CPU_WORKING_SET // max(1, cost.per_row)))
        if high == count and self.peak(cost, count, alone=True) <= aim:
            return count
        while low < high:
            middle = (low + high + 1) // 2
            fits = self.peak(cost, middle) <= aim * share
            low, high = (middle, high) if fits else (low, middle - 1)
        return -(-count // -(-count // low))  # chunks of even size

    def require_result(self, nbytes: int, way_out: str = _STREAM) -> None:
        """Refuse a result that the device cannot hold."""
        if nbytes <= 4 * SURELY_FREE or nbytes <= (free := free_bytes(self.device)):
            return
        owner = self.settings.owner
        advice = _ADVICE.get(owner, "use a smaller input, ")
        raise MemoryError(
            f"{owner}: the result would take {spelled(nbytes)}, and {spelled(free)} are free. "
            f"To need less, {advice}or {way_out}."
        )


def spelled(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


# For each version of control groups: where it is mounted, and its files and its fields' prefix.
_GROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def free_bytes(device: torch.device) -> int:
    """How much memory a device has left."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        used, reserved = (stats[f"{k}_bytes"]["all"]["current"] for k in ("allocated", "reserved"))
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
        return int(min(free + reserved, allowed) - used)
    return free_on_host()


def free_on_host(root: Path = Path("/")) -> int:
    """What the system can give without swapping, or less if a container's limit says so."""
    return min([psutil.virtual_memory().available, *_headrooms(root)])


def _headrooms(root: Path) -> Iterator[int]:
    lines = _text(root / "proc/self/cgroup").splitlines()
    own = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines if line.count(":") > 1}
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        for mount, limit_file, usage_file, prefix in _GROUPS:
            folder = root / mount / group
            limit = _text(folder / limit_file).strip()
            if limit.isdigit() and (usage := _text(folder / usage_file).strip()).isdigit():
                fields = _fields(folder / "memory.stat")  # the page cache gives way when asked
                cache = sum(fields.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit) - int(usage) + cache


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@cache
def keep_freed_pages() -> None:
    """Free one large, untouched block. From then on glibc reuses memory up to that size, where it
    would otherwise take fresh pages from the system for every chunk."""
    bytes(2**25 - 2**16)


def return_freed_pages() -> None:
    """Tensors are aligned, and glibc reuses an aligned block poorly: left alone, a process holds
    up to three times the memory of its live tensors."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
