"""The ranks of a process group, working in step so that an error on one reaches them all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import trees
from .recompute import recomputed

T = TypeVar("T")


class _Blank:
    """A tensor's description, which travels ahead of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.on_cpu = tensor.shape, tensor.dtype, tensor.is_cpu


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
        wire = torch.device("cpu")
        if "nccl" in str(dist.get_backend(group)):
            on_gpu = device is not None and device.type == "cuda"
            wire = (
                device if device and on_gpu else torch.device("cuda", torch.cuda.current_device())
            )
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
        flags = torch.tensor([flag, failure is not None], dtype=torch.int32, device=self.wire)
        dist.all_reduce(flags, group=self.group)
        anywhere, failed = flags.tolist()
        heard = enumerate(self.gathered(failure)) if failed else ()
        return bool(anywhere), [f"rank {rank} failed with {text}" for rank, text in heard if text]

    def gathered(self, tree: T) -> Iterator[T]:
        """Each rank's `tree`, in rank order and one at a time."""
        return (self.sent_by(rank, tree) for rank in range(self.size))

    def sent_by(self, rank: int, tree: Any) -> Any:
        source, mine = dist.get_global_rank(self.group, rank), rank == self.rank
        outline = [trees.map_tensors(_Blank, tree) if mine else None]
        dist.broadcast_object_list(outline, source, self.group, self.wire)
        leaves, spec = trees.flatten(tree if mine else outline[0])
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                sent = leaf.detach().to(self.wire).contiguous()
            elif isinstance(leaf, _Blank):
                sent = torch.empty(leaf.shape, dtype=leaf.dtype, device=self.wire)
            else:
                continue
            if sent.numel():  # as bytes, since backends differ in the dtypes that they take
                dist.broadcast(sent.view(-1).view(torch.uint8), source, self.group)
            if isinstance(leaf, _Blank):
                leaves[place] = sent.to("cpu" if leaf.on_cpu else self.home)
        return spec.unflatten(leaves)


def without_derivatives(result: Any, depends_on: list[Tensor]) -> Any:
    """The result, such that a backward pass fails: other ranks' rows would be missing from it."""

    def refuse() -> Any:
        raise RuntimeError(
            "over_batches: a result merged over a `group` cannot be differentiated. Call it "
            "without `group`, and let each rank differentiate its own share."
        )

    leaves, spec = trees.flatten(result)
    values = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
    guarded = iter(recomputed(values, [], depends_on, refuse))
    return spec.unflatten([next(guarded) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
