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
from ..errors import warn
from ..interpreter import sharded
from ..interpreter.sharded import Named
from .collectives import Rounds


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
    """Autocast's copies would otherwise keep the whole model gathered until the backward pass."""
    copies = func is torch_private.to_copy
    return copies and options.get("device") in (None, source.device)


class Blocks:
    """The weights of one call. A block stays gathered until one that is not inside it is needed."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self._gathered: dict[int, tuple[str, list[Tensor]]] = {}

    def add(
        self,
        weights: list[Any],
        prefix: str | None = None,
        dtype: torch.dtype | None = None,
        on_use: Callable[[], None] | None = None,
    ) -> list[LazyWeight]:
        """Stand-ins for DTensors that are gathered together.

        Args:
            prefix: That of the block's names. Without one, it is gathered anew for each use.
            dtype: What the block computes in, if not its weights' own.
        """
        metas = [
            torch.empty(
                w.shape, dtype=dtype if dtype and w.is_floating_point() else w.dtype, device="meta"
            )
            for w in weights
        ]
        gather = partial(self._gather, weights, metas)
        number = self.rounds.offer(gather)

        def fetch(place: int) -> Tensor:
            if number not in self._gathered:
                if on_use is not None:
                    on_use()
                if prefix is None:
                    return self.rounds.run(number, gather)[place]
                outer = {n: own for n, own in self._gathered.items() if prefix.startswith(own[0])}
                self._gathered = outer
                outer[number] = prefix, self.rounds.run(number, gather)
            return self._gathered[number][1][place]

        device = self.rounds.device
        return [LazyWeight.of(meta, device, partial(fetch, n)) for n, meta in enumerate(metas)]

    def release(self) -> None:
        self._gathered = {}

    def _gather(self, weights: list[Any], metas: list[Tensor]) -> list[Tensor]:
        device, found, small = self.rounds.device, {}, {}
        for n, (weight, meta) in enumerate(zip(weights, metas, strict=True)):
            if not is_small(weight):
                found[n] = weight.detach().to(device, meta.dtype).full_tensor().contiguous()
                continue
            small[n] = torch.zeros_like(meta, device=device)
            places = zip(weight.placements, weight.device_mesh.get_coordinate(), strict=True)
            if all(placement.is_shard() or not place for placement, place in places):
                shard_of(small[n], weight).copy_(weight.to_local())
        found.update(zip(small, self.rounds.summed(list(small.values())), strict=True))
        return [found[n] for n in range(len(weights))]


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


# Which stand-in each sharded weight of a call gets, and with which others it is gathered.


class ShardedWeights:
    """The DTensors among the arguments, and their models' own, such as the frozen ones.

    Args:
        given: Sets of weights, each with the model that it is for, if that is known.
        differentiated: Those that have rows.
    """

    def __init__(
        self, given: list[tuple[nn.Module | None, Named]], differentiated: list[Any], owner: str
    ) -> None:
        own: dict[nn.Module, Named] = {}
        for model in dict.fromkeys(model for model, _ in given if model is not None):
            sharded.reshard(model)
            own[model] = [(n, p) for n, p in model.named_parameters() if sharded.is_dtensor(p)]
        every = [weight for _, named in (*own.items(), *given) for _, weight in named]
        self.shapes = [tuple(weight.shape) for weight in every]
        self.blocks = Blocks(Rounds(every[0].device_mesh, owner))
        self._stand_ins: dict[int, Tensor] = {}
        self._warned = False

        for owning, named in given:
            self._add(owning, named)
        picked = set(map(id, differentiated))
        for model, named in own.items():
            replaced = {
                n for m, theirs in given if m is model for n, t in theirs if id(t) in picked
            }
            self._add(model, [pair for pair in named if pair[0] not in replaced])
            self._add(model, [pair for pair in named if pair[0] in replaced], self._warn)
        self.of_models = [(p, self.stand_in(p)) for named in own.values() for _, p in named]

    def stand_in(self, tensor: Tensor) -> Tensor:
        if sharded.is_dtensor(tensor) and id(tensor) not in self._stand_ins:
            (self._stand_ins[id(tensor)],) = self.blocks.add([tensor])
        return self._stand_ins.get(id(tensor), tensor)

    def _add(
        self, model: nn.Module | None, named: Named, on_use: Callable[[str], None] | None = None
    ) -> None:
        blocks = {} if model is None else sharded.blocks_of(model)
        by_block: dict[str, Named] = defaultdict(list)
        for name, weight in named:
            prefix = max(filter(name.startswith, blocks), key=len, default=None)
            if prefix is not None and id(weight) not in self._stand_ins:
                by_block[prefix].append((name, weight))
        for prefix, members in by_block.items():
            names, weights = map(list, zip(*members, strict=True))
            dtype = torch_private.precision_policy(blocks[prefix]).param_dtype
            found = self.blocks.add(weights, prefix, dtype, on_use and partial(on_use, names[0]))
            self._stand_ins.update(zip(map(id, weights), found, strict=True))

    def _warn(self, name: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"`fn` uses the module's own weights in the block of `{name}` outside `f`, where "
                "they are constants, so the rows miss that part of the gradient. Use `params`; if "
                "constants are meant, detach those."
            )
