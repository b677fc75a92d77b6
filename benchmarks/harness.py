"""Timing, peak memory and tables: what every benchmark shares."""

from __future__ import annotations

import argparse
import ctypes
import gc
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode

Call = Callable[[], Any]
Key = TypeVar("Key")
Result = TypeVar("Result")

CPU_THREADS = 2
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def parser(description: str | None) -> argparse.ArgumentParser:
    """A command line with the options that all benchmarks take: `--device` and `--repeats`."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    result.add_argument("--repeats", type=int, default=5, help="timings behind each median")
    return result


def setup(device: torch.device, threads: int = CPU_THREADS, tf32: bool = False) -> str:
    """Fix the threads, the seed and cuDNN's meaning of float32, and describe the machine."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    torch.func.grad(torch.sin)(torch.zeros((), device=device))  # torch's slow imports on first use
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = tf32
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, float32"
    cores = "1 thread" if threads == 1 else f"{threads} threads"
    return f"{_processor()}, {cores}, torch {torch.__version__}, float32"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def timed(call: Call, device: torch.device) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    _synchronise(device)
    start = time.perf_counter()
    result = call()
    _synchronise(device)
    return time.perf_counter() - start, result


def medians(
    calls: Mapping[Key, Call], device: torch.device, repeats: int = 5, warm_up: bool = True
) -> dict[Key, float]:
    """Each call's median seconds. The calls take turns, so that drift touches all alike."""
    if warm_up:
        for call in calls.values():
            call()
    seconds: dict[Key, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            seconds[name].append(timed(call, device)[0])
    return {name: statistics.median(values) for name, values in seconds.items()}


def operations(call: Call) -> int:
    """How many ATen operations one call dispatches, views included, beneath autograd and `vmap`."""
    count = 0

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None):
            nonlocal count
            count += 1
            return func(*args, **(kwargs or {}))

    with Counter():
        call()
    return count


def peak_memory(
    build: Callable[..., Call], *args: Any, device: torch.device, preload: Sequence[str] = ()
) -> int:
    """The most bytes that `build(*args)()` holds at once, its result included, once it is warm.

    What `build` itself allocates (the model, the inputs) is not counted. On CUDA this is the
    allocator's peak. On a CPU it is the resident high-water mark of a fresh process (Linux only),
    so `build` must be a top-level function and `args` picklable. Those processes are forked from
    one that has only imported; the first call's `preload` names further modules for it to import.
    """
    return _in_fresh_process(_warm_peak, build, args, device, preload)


def peaks_above_result(
    build: Callable[..., Call], *args: Any, device: torch.device, preload: Sequence[str] = ()
) -> list[int]:
    """For a first call and a second, `peak_memory` less the result, with the system's allocator as
    users have it: what it fails to reuse counts."""
    return _in_fresh_process(_two_peaks, build, args, device, preload)


class HighWater:
    """`with HighWater(device) as water:` leaves in `water.peak` the most bytes gained meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __enter__(self) -> HighWater:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            self.before = torch.cuda.memory_allocated(self.device)
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
            self.before = _status_bytes("VmRSS")
        return self

    def __exit__(self, *_: object) -> None:
        on_gpu = self.device.type == "cuda"
        top = torch.cuda.max_memory_allocated(self.device) if on_gpu else _status_bytes("VmHWM")
        self.peak = max(top - self.before, 0)


def _in_fresh_process(
    measure: Callable[..., Result],
    build: Callable[..., Call],
    args: tuple[Any, ...],
    device: torch.device,
    preload: Sequence[str],
) -> Result:
    if device.type == "cuda":
        return measure(build, args, device)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "functional_grads", *preload])
    # Frozen, since a collection would walk, and so copy, every inherited page.
    with ProcessPoolExecutor(1, context, gc.freeze) as pool:
        return pool.submit(measure, build, args, device).result()


def _warm_peak(build: Callable[..., Call], args: tuple[Any, ...], device: torch.device) -> int:
    if device.type == "cpu":
        # Freed tensors go straight back to the system, so the warm-up leaves nothing to reuse.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
    setup(device)
    call = build(*args)
    call()
    with HighWater(device) as water:
        call()
    return water.peak


def _two_peaks(
    build: Callable[..., Call], args: tuple[Any, ...], device: torch.device
) -> list[int]:
    setup(device)
    call = build(*args)

    def peak() -> int:
        with HighWater(device) as water:
            leaves = optree.tree_leaves(call())
        return water.peak - sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))

    return [peak(), peak()]


def _status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table. Floats keep about three significant digits."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(map(row, lines))


def row(values: Sequence[Any]) -> str:
    """One line of a table."""
    return "| " + " | ".join(map(cell, values)) + " |"


def cell(value: Any) -> str:
    """One value as it appears in a table."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
