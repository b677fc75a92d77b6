"""The memory that a call may take, and the chunk size that follows from it."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from .. import trees
from .meter import Meter
from .options import Settings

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
_ADVICE = {
    "per_sample_grad": "keep less with `reduce=`, ",
    "pixel_jacobian": "choose fewer `pixels=`, keep less with `reduce=`, ",
}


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
    uneven: bool = False
    """Whether other rows may cost more than those that were measured."""

    def peak(self, rows: int, device: torch.device, workspace: int = 0, alone: bool = False) -> int:
        scratch = min((rows - 1) * self.scratch_per_row, 2 * workspace) if rows else 0
        tensors = self.fixed + rows * self.per_row + scratch + (0 if alone else self.share)
        return with_unseen(tensors, device)


def with_unseen(nbytes: int, device: torch.device) -> int:
    return int(nbytes * _on(device, _UNSEEN))


def _on(device: torch.device, figures: dict[str, float]) -> float:
    """Other devices get the CPU's, which is the more careful."""
    return figures.get(device.type, figures["cpu"])


class Budget:
    """What a call may take of one device, above its inputs and its result."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.memory, self.device = settings, settings.memory, device
        fastest = 2**23 if device.type == "cpu" else 2**28
        self.workspace = min(fastest, self.memory // 32) if self.memory else fastest
        """The bytes for one temporary of a reduction."""

    def total(self) -> int:
        return self.memory or max(SURELY_FREE, int(free_bytes(self.device) * _SHARE_OF_FREE))

    def room_for(self, nbytes: int) -> int:
        """The total. Asking the system what is free takes time, so small work does not."""
        return SURELY_FREE if self.memory is None and nbytes <= SURELY_FREE else self.total()

    def room_beside(self, peak: int) -> int:
        """The bytes of tensors that may be kept while chunks with this peak are made."""
        return int((self.total() * _on(self.device, _AIM) - peak) / _on(self.device, _UNSEEN))

    def require(self, nbytes: int, what: str) -> None:
        if self.memory is not None and nbytes > 1.1 * self.memory:
            raise MemoryError(
                f"{self.settings.owner}: {what} needs about {spelled(nbytes)}, but `memory` is "
                f"{spelled(self.memory)}. Raise `memory`, or use a smaller input."
            )

    def meter(self, what: str) -> Meter:
        """A meter that stops `what` as soon as it is over the budget."""
        # Kernels have buffers of their own.
        return Meter(lambda live: self.require(int(1.1 * live), what))

    def limited(self, what: str) -> AbstractContextManager[Any]:
        """For work whose cost is not known beforehand: stop it at the budget."""
        return nullcontext() if self.memory is None else self.meter(f"{what}, so far,")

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
        low, high, aim = 1, count, self.total() * _on(self.device, _AIM)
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

    def require_result(self, nbytes: int, pairs: bool = False) -> None:
        """Refuse a result that the device cannot hold. `pairs` says that it is a Gram matrix."""
        if nbytes <= 4 * SURELY_FREE or nbytes <= (free := free_bytes(self.device)):
            return
        owner = self.settings.owner
        advice = _ADVICE.get(owner, "use a smaller input, ")
        if pairs:
            advice += "or take it block by block with `fg.cross_gram` on fewer rows"
        else:
            advice += "or write it out chunk by chunk with `fg.stream`"
        raise MemoryError(
            f"{owner}: the result would take {spelled(nbytes)}, and {spelled(free)} are free. "
            f"To need less, {advice}."
        )


def spelled(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


# How much memory a device has left.


# For each version of control groups: where it is mounted, and its files and its fields' prefix.
_GROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def free_bytes(device: torch.device) -> int:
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


# The host's allocator, where it is glibc's.
#
# Tensors are aligned, and glibc reuses an aligned block poorly: left alone, a process holds up to
# three times the memory of its live tensors.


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
