"""Memory: what a call may take, what its rows cost, and the chunk size that follows from the two.

A cost is measured: a little of the work runs under a meter, and is thrown away.
"""

from __future__ import annotations

import ctypes
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor

from .. import torch_private, trees
from ..reduce.reduction import Chunk, Index, Reduction
from ..rows import Layout, Rows
from .chunks import length
from .options import Settings

if TYPE_CHECKING:
    from .call import Route
    from .driver import Run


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
        high, aim = count, self.total() * self._aim
        if self.device.type == "cpu":
            reused = max(16, _CPU_TENSOR // max(1, cost.largest_per_row))
            high = min(count, reused, max(4, _CPU_WORKING_SET // max(1, cost.per_row)))
        if high == count and self.peak(cost, count, alone=True) <= aim:
            return count
        # Rows that together fill one temporary cost nothing beside what all chunks share.
        low = max(1, min(high, self.workspace // max(1, cost.per_row + cost.scratch_per_row)))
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
    free, own = psutil.virtual_memory().available, list[str]()
    with suppress(OSError):
        own = re.findall(r":/(.*)", (root / "proc/self/cgroup").read_text())
    groups = {Path(), *(group for path in map(Path, own) for group in (path, *path.parents))}
    for group, (mount, *files, prefix) in product(groups, _GROUPS):
        folder = root / mount / group
        with suppress(OSError, ValueError):  # no such group, or no limit
            limit, usage, stat = ((folder / name).read_text() for name in (*files, "memory.stat"))
            cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.MULTILINE)
            free = min(free, int(limit) - int(usage) + sum(map(int, cache)))  # that gives way
    return free


@cache
def keep_freed_pages() -> None:
    """Free one large, untouched block. From then on glibc reuses memory up to that size, where it
    would otherwise take fresh pages from the system for every chunk."""
    bytes(2**25 - 2**16)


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

    def times(self, factor: float) -> Cost:
        return Cost(*(int(nbytes * factor) for nbytes in self[:-1]), self.uneven)  # type: ignore[call-arg,arg-type]

    def peak(self, rows: int, device: torch.device, workspace: int = 0, alone: bool = False) -> int:
        scratch = min((rows - 1) * self.scratch_per_row, 2 * workspace) if rows else 0
        tensors = self.fixed + rows * self.per_row + scratch + (0 if alone else self.share)
        return int(tensors * unseen(device))


def unseen(device: torch.device) -> float:
    """Real peak over the tensors' bytes: kernels' own buffers, and what the allocator cannot reuse.
    Other devices get the CPU's figure, which is the more careful."""
    return 1.1 if device.type == "cuda" else 1.3


def with_unseen(nbytes: int, device: torch.device) -> int:
    return int(nbytes * unseen(device))


class Gauge:
    """The bytes of some storages while they live, their peak, and the largest of them."""

    def __init__(self) -> None:
        self.peak = self.largest = self._live = 0
        self.sizes: dict[weakref.ref[Any], int] = {}
        self._freed: list[weakref.ref[Any]] = []

    @property
    def live(self) -> int:
        while self._freed:
            self._live -= self.sizes.pop(self._freed.pop(), 0)
        return self._live

    def count(self, storage: torch.UntypedStorage) -> None:
        # In a callback written in Python, an interrupt would be lost.
        size = self.sizes[weakref.ref(storage, self._freed.append)] = storage.nbytes()
        self._live += size
        self.largest = max(self.largest, size)


class Meter(torch_private.DispatchMode):
    """`with Meter() as meter:` counts the bytes of the storages made inside, while they live.

    The allocators' own statistics would not do: the CPU has none, and resetting CUDA's peak would
    change the caller's state.

    Args:
        check: Called with the live bytes after each operation. It may raise.
    """

    def __init__(self, check: Callable[[int], None] | None = None) -> None:
        super().__init__()
        self.check = check
        self.main, self.side, self._unread = self._gauges = Gauge(), Gauge(), Gauge()
        self._gauge = self.main

    @contextmanager
    def aside(self, counted: bool = True) -> Iterator[None]:
        """Count what is made meanwhile on `side`, or not at all, and not on `main`."""
        before, self._gauge = self._gauge, self.side if counted else self._unread
        try:
            yield
        finally:
            self._gauge = before

    def made(self, tensor: Tensor) -> list[torch.UntypedStorage]:
        """A tensor's storage, if it was made under the meter."""
        return [
            storage for storage in _storages([tensor]) if weakref.ref(storage) in self.main.sizes
        ]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch_private.without_function_modes():
            given = {id(s) for s in _storages([*args, *(kwargs or {}).values()])}
            gauge = self._gauge
            for storage in _storages([result]):
                key = weakref.ref(storage)
                if id(storage) not in given and not any(key in g.sizes for g in self._gauges):
                    gauge.count(storage)
            gauge.peak = max(gauge.peak, gauge.live + workspace_of(func, args, result))
        if self.check is not None:
            self.check(self.main.live)
        return result


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in trees.operands(values):
        if torch_private.storage_id(tensor) and not tensor.is_meta:
            yield torch_private.innermost(tensor).untyped_storage()


Trials = Callable[[], Iterable[tuple[int, Callable[[], Any]]]]
"""Pieces of work, each with the number of rows that it makes."""


def measure(prepare: Callable[[], Any], trials: Trials = list, meter: Meter | None = None) -> Cost:
    """The cost of work whose chunks share what `prepare` leaves. `trials` is asked after that."""
    meter = meter or Meter()
    with meter:
        prepare()
    gauge = meter.main
    shared, preparing, per_row, largest = gauge.live, gauge.peak, 0, 0
    for count, work in trials():
        gauge.peak, gauge.largest = gauge.live, 0
        with meter:
            work()
        per_row = max(per_row, (gauge.peak - shared) // count)
        largest = max(largest, gauge.largest // count)
    return Cost(max(shared, preparing - per_row), per_row, largest_per_row=largest)


def cost_of_rows(route: Route, run: Run, meter: Meter, first: int | None, number: int) -> Cost:
    """What rows cost with their reductions: each output's first `number`, or row `first`."""
    sink = _Sink(meter)

    def trials() -> Iterable[tuple[int, Callable[[], Any]]]:
        run.require_room()
        sink.layout, sink.reductions = run.layout, run.reductions
        groups = [rows for rows, _ in run.layout.groups()]
        if run.keeps and run.layout.count == 1 and run.settings.memory is None:
            return  # it would be a second backward pass, for a size that can only be 1
        for rows in groups if first is None else [slice(first, first + 1)]:
            if count := min(number, length(rows)):
                yield count, partial(route.fill, slice(rows.start, rows.start + count), sink)

    fixed, per_row, *_, largest, _ = measure(route.prepare, trials, meter)
    layout, scratch = run.layout, max(0, meter.side.peak - sink.share)
    if route.rows_per_pass > 1:
        fixed, per_row = fixed + per_row, per_row // route.rows_per_pass
    # A chunk's values, a leaf's share of them and that share's parts exist side by side.
    small = [r for r in run.reductions if r.kind == "rows" and not r.writes_rows]
    per_row += 3 * sum(r.result_bytes(layout) for r in small) // max(layout.count, 1)
    growing = scratch
    if sink.held_per_row:  # inner products also make bands of dense rows, a workspace at a time
        per_row, growing = per_row + sink.explicit_per_row, max(scratch, layout.row_bytes)
    largest //= route.rows_per_pass
    return Cost(
        fixed + scratch, per_row, growing, sink.share, sink.held_per_row, largest, route.uneven
    )


class _Sink:
    """Runs the reductions on the meter's side gauge, since their memory is not a cost per row."""

    layout: Layout
    reductions: Sequence[Reduction]

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.share = self.held_per_row = self.explicit_per_row = 0

    def open(self, index: Index) -> _Sink:
        self.chunks = [Chunk(self.layout, index, length(index)) for _ in self.reductions]
        self.dense = [r.allocate(self.layout, 0) is not None for r in self.reductions]
        self.held: list[Rows] = []
        self.copies: list[Tensor] = []
        self.held_per_row = 0
        return self

    def add(self, leaf: int, rows: Rows) -> None:
        holds, given = any(reduction.holds for reduction in self.reductions), rows
        if holds or len(self.reductions) > 1:
            with self.meter.aside():
                rows = rows.compact()
        if holds:  # compact rows are a cost for each row, unlike the work of making them
            self.held.append(rows)
            self.copies += [] if rows is given else [t.clone() for t in rows.tensors()]
        for reduction, chunk, dense in zip(self.reductions, self.chunks, self.dense, strict=True):
            with self.meter.aside(counted=False):
                out = self.layout.leaves[leaf].zeros(rows.count).clone() if dense else None
                if reduction.paired:
                    self._weigh(reduction.whitened(leaf, rows))  # type: ignore[attr-defined]
            with self.meter.aside():
                reduction.step(chunk, leaf, rows) if out is None else rows.write(out)

    def _weigh(self, rows: Rows) -> None:
        """Inner products take one leaf of a whole chunk at a time, whatever the workspace."""
        held = rows.compact()
        self.held_per_row += held.nbytes // rows.count
        if (explicit := held.explicit()) is not rows:
            self.explicit_per_row = max(self.explicit_per_row, 2 * explicit.nbytes // rows.count)

    def close(self) -> None:
        with self.meter.aside():
            kept: list[Any] = []
            for reduction, chunk in zip(self.reductions, self.chunks, strict=True):
                if reduction.kind == "total" and not reduction.paired:
                    kept += reduction.close(chunk)
                elif reduction.holds and reduction.kind == "rows":  # a dense row at a time
                    self.held += [rows[:1].densified() for rows in self.held for _ in range(2)]
        self.share = sum(value.nbytes for value in kept)
        self.chunks, self.held, self.copies = [], [], []


_FORWARD = torch.ops.aten.convolution.default
_BACKWARD = torch.ops.aten.convolution_backward.default
_BLOCK, _IMAGE_CHANNELS = 16, 3


def workspace_of(op: Any, args: Any, result: Any) -> int:
    """The large buffers that a CPU convolution makes for itself, which no meter can see."""
    if op is _FORWARD:
        return _convolution(args[0], args[1], result, transposed=args[6], reads_image=True)
    if op is _BACKWARD:
        return _convolution(args[1], args[2], args[0], transposed=args[7], reads_image=False)
    return 0


def _convolution(x: Tensor, weight: Tensor, y: Tensor, transposed: bool, reads_image: bool) -> int:
    if not x.is_cpu or not x.numel() or not y.numel():
        return 0
    if x.element_size() > 4 or not torch.backends.mkldnn.is_available():
        # One group's patches are unfolded: for the whole batch, or if transposed for one sample.
        positions = x.shape[2:].numel() if transposed else y.numel() // y.shape[1]
        return positions * weight.shape[1:].numel() * x.element_size()
    if x.shape[1] > 1 and x.stride(1) == 1:
        return 0
    # Unless they come last, oneDNN pads the channels to whole blocks.
    padded = [y] if reads_image and x.shape[1] <= _IMAGE_CHANNELS else [x, y]
    return sum(-t.shape[1] % _BLOCK * t.nbytes // t.shape[1] for t in padded)


# Keeping a process near its live tensors, where the host's allocator is glibc's. Tensors are
# aligned, and glibc reuses an aligned block poorly: left alone, a process holds up to three times
# their memory. Most of that grows inside the user's function, so a trim between chunks is not
# enough for a tight budget, and a thread watches.

T = TypeVar("T")
_SECONDS_BETWEEN_LOOKS = 0.002


def trimmed(memory: int, work: Callable[..., T], *args: Any) -> T:
    """`work(*args)`, while freed pages go back whenever the process is about to set a record."""
    if sys.platform != "linux" or not (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        return work(*args)
    done, process = threading.Event(), psutil.Process()
    slack = max(memory // 16, 2**21)  # pages that go back are slow to touch again

    def watch() -> None:
        record = 0
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if process.memory_info().rss > record + slack:
                trim(0)
                record = max(record, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        return work(*args)
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()
