"""How much memory a device has left."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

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
