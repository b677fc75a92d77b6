"""Sharded weights as ordinary tensors, which are gathered when an operation needs their values.

Every route works on them as it stands, in the forward pass and the backward, since a graph saves
the stand-in and not the gathered weight.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..datasets.ranks import Ranks
from ..errors import warn
from . import models
from .models import Named


class LazyWeight(Tensor):
    """A tensor that has no memory. `fetch()` gives its values, laid out as `meta` is."""

    meta: Tensor
    fetch: Callable[[], Tensor]

    @classmethod
    def of(cls, meta: Tensor, device: torch.device, fetch: Callable[[], Tensor]) -> LazyWeight:
        self = torch_private.without_memory(cls, meta, device)
        self.meta, self.fetch = meta, fetch
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a sharded weight of shape {tuple(self.shape)}>"

    # Ways to its memory that no dispatcher sees

    def data_ptr(self) -> int:
        self._held = self.fetch()  # for as long as a kernel may read it
        return self._held.data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return self.fetch().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, source = kwargs or {}, args[0] if args else None
        if not isinstance(source, LazyWeight) or not (
            func.is_view or _is_cast(func, source, kwargs)
        ):
            args, kwargs = trees.map_operands(lambda t: t.fetch(), (args, kwargs), LazyWeight)
            return func(*args, **kwargs)

        fetch, options = source.fetch, {k: v for k, v in kwargs.items() if k != "device"}

        def apply(tensor: Tensor) -> Any:
            return func(tensor, *args[1:], **options)

        if isinstance(meta := apply(source.meta), Tensor):
            result: Any = cls.of(meta, source.device, lambda: apply(fetch()))
        else:
            result = [
                cls.of(part, source.device, lambda n=n: apply(fetch())[n])  # type: ignore[misc]
                for n, part in enumerate(meta)
            ]
        return torch_private.as_view(func, args, kwargs, result) if func.is_view else result


def _is_cast(func: Any, source: Tensor, options: dict[str, Any]) -> bool:
    """A cast stays lazy too, or autocast's copies would keep the whole model gathered."""
    return func is torch_private.to_copy and options.get("device") in (None, source.device)


class ShardedWeights:
    """A stand-in for each DTensor among a call's arguments, and for their models' own weights.

    A block's weights are gathered together, and stay so until a block outside it is needed. Each
    rank has its own samples, branches and chunks, so any rank may ask for a block at any time, and
    the others help (`Ranks.offers`).

    Args:
        given: Sets of weights, each with the model that it is for, if that is known.
        differentiated: The weights that have rows.
    """

    def __init__(
        self, given: list[tuple[nn.Module | None, Named]], differentiated: list[Any], owner: str
    ) -> None:
        own: dict[nn.Module, Named] = {}
        for model in dict.fromkeys(model for model, _ in given if model is not None):
            models.reshard(model)
            own[model] = [(n, p) for n, p in model.named_parameters() if trees.is_dtensor(p)]
        every = [weight for _, named in (*own.items(), *given) for _, weight in named]
        self.shapes = [tuple(weight.shape) for weight in every]
        meshes = {weight.device_mesh for weight in every}
        widest = max(every, key=lambda weight: weight.device_mesh.size())
        if not all(_ranks_in(mesh) <= _ranks_in(widest.device_mesh) for mesh in meshes):
            raise ValueError(
                f"{owner}: the weights are on several device meshes, and none has all their ranks. "
                "Apply fully_shard to the whole model on a mesh of all the ranks."
            )
        self.ranks = Ranks(owner, widest.device_mesh.get_all_groups(), models.device_of(widest))
        self._stand_ins: dict[int, Tensor] = {}
        self._gathered: dict[int, tuple[str, list[Tensor]]] = {}
        """By its request's number: a gathered block's prefix, and its weights."""
        self._warned = False

        for owning, named in given:
            self._add_blocks(owning, named)
        picked = set(map(id, differentiated))
        for model, named in own.items():
            rowed = {n for m, theirs in given if m is model for n, t in theirs if id(t) in picked}
            self._add_blocks(model, [pair for pair in named if pair[0] not in rowed])
            self._add_blocks(model, [pair for pair in named if pair[0] in rowed], warns=True)
        self.of_models = [(p, self.stand_in(p)) for named in own.values() for _, p in named]

    def stand_in(self, tensor: Tensor) -> Tensor:
        if trees.is_dtensor(tensor) and id(tensor) not in self._stand_ins:
            self._add([("", tensor)])
        return self._stand_ins.get(id(tensor), tensor)

    def is_on_all_ranks(self, weight: Any) -> bool:
        """False for a block on a part of the mesh, as experts are."""
        return bool(weight.device_mesh.size() == self.ranks.size)

    def release(self) -> None:
        self._gathered = {}

    def _add_blocks(self, model: nn.Module | None, named: Named, warns: bool = False) -> None:
        blocks = {} if model is None else models.blocks_of(model)
        by_block: dict[str, Named] = defaultdict(list)
        for name, weight in named:
            prefix = max(filter(name.startswith, blocks), key=len, default=None)
            if prefix is not None and id(weight) not in self._stand_ins:
                by_block[prefix].append((name, weight))
        for prefix, members in by_block.items():
            dtype = torch_private.precision_policy(blocks[prefix]).param_dtype
            self._add(members, prefix, dtype, warns)

    def _add(
        self, named: Named, prefix: str | None = None, dtype: Any = None, warns: bool = False
    ) -> None:
        """Make stand-ins for one block's weights, which it computes with in `dtype`. A weight in
        no block has no `prefix`, and is gathered anew for each use."""
        weights, number = [weight for _, weight in named], len(self.ranks.offers)
        dtypes = [dtype if dtype and w.is_floating_point() else w.dtype for w in weights]
        gather = partial(self._gather, weights, dtypes)
        self.ranks.offers.append(gather)

        def fetch(place: int) -> Tensor:
            if prefix is None:
                return self.ranks.run(number, gather)[place]
            if number not in self._gathered:
                if warns:
                    self._warn(named[0][0])
                outer = {n: own for n, own in self._gathered.items() if prefix.startswith(own[0])}
                self._gathered = outer
                outer[number] = prefix, self.ranks.run(number, gather)
            return self._gathered[number][1][place]

        for n, weight in enumerate(weights):
            meta = torch.empty(weight.shape, dtype=dtypes[n], device="meta")
            self._stand_ins[id(weight)] = LazyWeight.of(meta, self.ranks.device, partial(fetch, n))

    def _gather(self, weights: list[Any], dtypes: list[torch.dtype]) -> list[Tensor]:
        device, found, small = self.ranks.device, {}, {}
        for n, (weight, dtype) in enumerate(zip(weights, dtypes, strict=True)):
            if not (is_small(weight) and self.is_on_all_ranks(weight)):
                found[n] = weight.detach().to(device, dtype).full_tensor().contiguous()
                continue
            small[n] = torch.zeros(weight.shape, dtype=dtype, device=device)
            places = zip(weight.placements, weight.device_mesh.get_coordinate(), strict=True)
            if all(placement.is_shard() or not place for placement, place in places):
                shard_of(small[n], weight).copy_(weight.to_local())
        found.update(zip(small, self.ranks.summed(list(small.values())), strict=True))
        return [found[n] for n in range(len(weights))]

    def _warn(self, name: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"`fn` uses the module's own weights in the block of `{name}` outside `f`, where "
                "they are constants, so the rows miss that part of the gradient. Use `params`; if "
                "constants are meant, detach those."
            )


def _ranks_in(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def is_small(weight: Tensor) -> bool:
    """Biases and scales travel together, whole, since a collective for each would be slow."""
    return weight.ndim < 2 and weight.numel() <= 2**16 and weight.is_floating_point()


def shard_of(whole: Tensor, weight: Any) -> Tensor:
    """A view of the part of a tensor that this rank has of the DTensor `weight`."""
    mesh = weight.device_mesh
    for placement, ranks, rank in zip(
        weight.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if placement.is_shard():
            each = -(-whole.shape[placement.dim] // ranks)
            whole = whole.movedim(placement.dim, 0)[rank * each : (rank + 1) * each]
            whole = whole.movedim(0, placement.dim)
    return whole
