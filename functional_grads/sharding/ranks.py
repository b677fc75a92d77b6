"""The ranks of a process group, working in step so that an error on one reaches them all."""

from __future__ import annotations

import ctypes
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import trees
from ..engine.recompute import recomputed
from ..interpreter.sharded import is_dtensor
from . import collectives
from .lazy_weights import LazyWeight

T = TypeVar("T")


class _Blank:
    """A tensor's description, which travels ahead of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.on_cpu = tensor.shape, tensor.dtype, tensor.is_cpu


def wire_for(backends: str, device: torch.device | None) -> torch.device:
    """Where a group wants its tensors. `backends` is as in "cpu:gloo,cuda:nccl"."""
    by_type = dict(entry.partition(":")[::2] for entry in backends.split(","))
    if device is not None and by_type.get(device.type, "gloo") != "gloo":
        return device
    if "cpu" in by_type:
        return torch.device("cpu")
    return torch.device(next(iter(by_type)), torch.accelerator.current_device_index())


class Ranks(NamedTuple):
    group: Any
    rank: int
    size: int
    wire: torch.device
    """Where the backend wants the tensors that it sends."""
    home: torch.device
    """Where a tensor from another rank's accelerator goes."""

    @staticmethod
    def of(group: Any, device: torch.device | None) -> Ranks:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "over_batches: `group` is given, but torch.distributed is not initialised. Start "
                "the program with torchrun, and call torch.distributed.init_process_group() first."
            )
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"over_batches: `group` is {group!r}. Pass a process group that this rank is in, "
                "such as torch.distributed.group.WORLD."
            )
        wire = wire_for(str(dist.get_backend_config(group)), device)
        return Ranks(group, dist.get_rank(group), dist.get_world_size(group), wire, device or wire)

    def together(self, work: Callable[[], T]) -> tuple[T, bool]:
        """`work()` on every rank, and whether it was true on any. If one fails, all raise."""
        try:
            result = work()
        except BaseException as error:
            self._agree(False, f"{type(error).__name__}: {error}")
            raise
        anywhere, failures = self._agree(bool(result), None)
        if failures:
            raise RuntimeError("over_batches: " + "; ".join(failures))
        return result, anywhere

    def _agree(self, flag: bool, failure: str | None) -> tuple[bool, list[str]]:
        if (sharded := collectives.current.get()) is not None:
            sharded.wait()
        flags = torch.tensor([flag, failure is not None], dtype=torch.int32, device=self.wire)
        dist.all_reduce(flags, group=self.group)
        anywhere, failed = flags.tolist()
        heard = enumerate(self._objects(failure)) if failed else ()
        return bool(anywhere), [f"rank {rank} failed with {text}" for rank, text in heard if text]

    def _objects(self, own: Any) -> list[Any]:
        """Each rank's small Python value."""
        found = [[own] for _ in range(self.size)]
        for rank, entry in enumerate(found):
            source = dist.get_global_rank(self.group, rank)
            dist.broadcast_object_list(entry, source, self.group, self.wire)
        return [value for (value,) in found]

    def require_equal(self, named: Mapping[str, Tensor]) -> None:
        """Rows of different models do not belong in one result."""
        named = {name: t for name, t in named.items() if not isinstance(t, LazyWeight)}
        own, _ = self.together(lambda: [(name, *_digest(t)) for name, t in named.items()])
        first, *others = self._objects(own)
        for rank, theirs in enumerate(others, 1):
            for a, b in zip_longest(first, theirs):
                if a != b:
                    raise ValueError(
                        f"over_batches: ranks 0 and {rank} have different parameters, first at "
                        f"{(a or b)[0]}. Give every rank the same: load one checkpoint, or send "
                        "rank 0's with torch.distributed.broadcast."
                    )

    def gathered(self, tree: T) -> Iterator[T]:
        """Each rank's `tree`, in rank order and one at a time."""
        return (self.sent_by(rank, tree) for rank in range(self.size))

    def sent_by(self, rank: int, tree: Any) -> Any:
        """One rank's tree. Whatever can fail is done `together`, so no rank is left waiting."""
        source, mine = dist.get_global_rank(self.group, rank), rank == self.rank
        outline = [self.together(lambda: mine and pickle.dumps(trees.map_tensors(_Blank, tree)))[0]]
        dist.broadcast_object_list(outline, source, self.group, self.wire)

        def buffers() -> tuple[list[Any], trees.Spec, dict[int, Tensor]]:
            leaves, spec = trees.flatten(tree if mine else pickle.loads(outline[0]))  # type: ignore[arg-type]
            found = {}
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    found[place] = leaf.detach().to(self.wire).contiguous()
                elif isinstance(leaf, _Blank):
                    found[place] = torch.empty(leaf.shape, dtype=leaf.dtype, device=self.wire)
            return leaves, spec, found

        (leaves, spec, sent), _ = self.together(buffers)
        for buffer in sent.values():
            if buffer.numel():  # as bytes, since backends differ in the dtypes that they take
                dist.broadcast(buffer.view(-1).view(torch.uint8), source, self.group)

        def received() -> list[Any]:
            for place in () if mine else list(sent):
                leaves[place] = sent.pop(place).to("cpu" if leaves[place].on_cpu else self.home)
            return [spec.unflatten(leaves)]

        return self.together(received)[0][0]


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    if is_dtensor(tensor):  # a tensor-parallel one, of which the group's ranks have the same part
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    data = tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
    checksum = zlib.crc32((ctypes.c_ubyte * len(data)).from_address(data.data_ptr()))
    return tuple(tensor.shape), str(tensor.dtype), checksum


_MERGED = (
    "over_batches: a result merged over a `group` cannot be differentiated. Call it without "
    "`group`, and let each rank differentiate its own share."
)


def without_derivatives(result: Any, depends_on: list[Tensor], refusal: str = _MERGED) -> Any:
    """The result, such that a backward pass fails: other ranks' rows would be missing from it."""

    def refuse() -> Any:
        raise RuntimeError(refusal)

    leaves, spec = trees.flatten(result)
    values = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
    guarded = iter(recomputed(values, [], depends_on, refuse))
    return spec.unflatten([next(guarded) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
