"""Sharded weights as ordinary tensors, which are gathered when an operation needs their values.

Every route works on them as it stands, in the forward pass and the backward, since a graph saves
the stand-in and not the gathered weight.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..datasets.ranks import Ranks
from ..errors import warn
from ..interpreter import wrappers
from ..trees import is_dtensor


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
            reshard(model)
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
        self.ranks = Ranks(owner, widest.device_mesh.get_all_groups(), device_of(widest))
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
        blocks = {} if model is None else blocks_of(model)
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


# Modules whose weights are DTensors: under FSDP2's `fully_shard`, or tensor-parallel. FSDP's hooks
# gather the module's own weights and take their gradients, and they hang unless every rank makes
# the same calls. So they stand aside, and a transform gathers the weights that it is given
# (`lazy_weights.py`).

_FSDP = "torch.distributed.fsdp"

Named = list[tuple[str, Any]]
"""DTensors with their names."""

_known: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
"""The models that `make_pure` has seen, oldest first, each with its DTensors by name."""

_roots: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()
"""The outermost blocks of those models, each with the device that FSDP moves its inputs to."""

in_transform: ContextVar[bool] = ContextVar("in_transform", default=False)
"""Whether a transform is running, so that every sharded weight should have its stand-in."""


def is_block(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    library = sys.modules.get(_FSDP)
    return library is not None and isinstance(module, library.FSDPModule)


def blocks_of(root: nn.Module) -> dict[str, Any]:
    """The sharded modules, by the prefix of their weights' names, outer ones first."""
    named = root.named_modules(remove_duplicate=False)
    return {f"{name}." if name else "": module for name, module in named if is_block(module)}


def device_of(weight: Any) -> torch.device:
    """Where a DTensor is computed with. Its shard may have been offloaded to the CPU."""
    return torch.empty(0, device=weight.device_mesh.device_type).device


def reshard(root: nn.Module) -> None:
    """After a pass with no backward, FSDP leaves gathered copies where the weights belong."""
    for block in blocks_of(root).values():
        block.reshard()


def register(root: nn.Module) -> None:
    """Remember a model's DTensors, so that a call that is given them can find the model."""
    reshard(root)
    if not any(map(is_dtensor, root.parameters())):
        return
    hooks = (
        h for m in root.modules() for own in torch_private.forward_hooks(m) for h in own.values()
    )
    if blocks_of(root) and any(_is_of("torch.distributed.tensor", hook) for hook in hooks):
        raise ValueError(
            f"{type(root).__name__} is both sharded by fully_shard and tensor-parallel, which "
            "cannot be combined here. Shard it with fully_shard alone, over the whole mesh."
        )
    blocks = blocks_of(root)
    for prefix, block in blocks.items():
        weight = next(filter(is_dtensor, block.parameters()), None)
        if weight is not None and not any(map(prefix.startswith, blocks.keys() - {prefix})):
            _roots[block] = device_of(weight)
    _known.pop(root, None)
    _known[root] = {n: p for n, p in root.named_parameters(remove_duplicate=False) if is_dtensor(p)}


def owner_of(named: Named) -> tuple[nn.Module | None, Named]:
    """The model whose storage some DTensors share, or else the last one that they fit by name; and
    the DTensors under its names."""

    def storage(weight: Any) -> int:
        return torch_private.storage_id(weight.detach().to_local())

    def form(weight: Any) -> Any:
        return weight.shape, weight.placements, weight.device_mesh

    models = list(_known.items())[::-1]
    fitting = [
        (model, own)
        for model, own in models
        if all(name in own and form(own[name]) == form(weight) for name, weight in named)
    ]
    if len(fitting) != 1:
        storages = [storage(weight) for _, weight in named]
        for model, own in models:
            names = {storage(weight): name for name, weight in reversed(own.items())}
            if not names.keys().isdisjoint(storages):
                return model, [
                    (names.get(s, n), w) for s, (n, w) in zip(storages, named, strict=True)
                ]
    return fitting[0][0] if fitting else None, named


def _without_fsdp(block: nn.Module) -> list[tuple[str, Any]]:
    """A block's hooks and registered methods, with ours in the places of FSDP's."""
    state, ours, found = vars(block), _Hooks(block), list[tuple[str, Any]]()
    for hooks, own in zip(
        torch_private.forward_hooks(block), (ours.before, ours.after), strict=True
    ):
        name = next(name for name, value in state.items() if value is hooks)
        pairs = ((key, own if _is_of(_FSDP, hook) else hook) for key, hook in hooks.items())
        found.append((name, OrderedDict(pairs)))
    for name, value in state.items():  # from `register_fsdp_forward_method`
        home = value.__func__.__globals__["__name__"] if isinstance(value, MethodType) else ""
        if home.startswith(_FSDP):
            found.append((name, ours.around(value.__wrapped__)))
    return found


wrappers.ADAPTERS["FSDPModule"] = _without_fsdp


def _is_of(library: str, hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(library)


class _Hooks:
    """Hooks that move and cast as FSDP's do, and gather a block's weights outside a transform."""

    def __init__(self, block: nn.Module) -> None:
        self.block, self.policy = block, torch_private.precision_policy(block)
        self.shards: list[list[tuple[dict[str, Any], str, Any]]] = []
        """For each call that is under way, the weights that it has replaced."""

    def before(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self.shards.append([])
        for module in _members(self.block):
            slots = torch_private.tensor_slots(module)[0]
            for name, weight in slots.items():
                if is_dtensor(weight):
                    self.shards[-1].append((slots, name, weight))
                    slots[name] = self._gathered(weight)
        if (device := _roots.get(self.block)) is not None and device.type != "cpu":
            args, kwargs = trees.map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        cast = self.policy.cast_forward_inputs
        return _cast((args, kwargs), self.policy.param_dtype if cast else None)

    def after(self, _: nn.Module, args: Any, output: Any) -> Any:
        for slots, name, weight in self.shards.pop() if self.shards else ():
            slots[name] = weight
        return _cast(output, self.policy.output_dtype)

    def around(self, method: Any) -> Any:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.before(self.block, args, kwargs)
            return self.after(self.block, args, method(*args, **kwargs))

        return hooked

    def _gathered(self, weight: Any) -> Tensor:
        if in_transform.get():
            raise ValueError(
                f"{type(self.block).__name__} is sharded by fully_shard, and the transform has not "
                "been given its weights. Take `f, params = make_pure(model)` of the whole model, "
                "and pass `params` to the transform as an argument; `fn` may not close over them."
            )
        from torch.distributed.tensor import Partial

        averaged = [Partial("avg")] * weight.device_mesh.ndim  # as FSDP's own gradients are
        weight = _cast(weight.to(device_of(weight)), self.policy.param_dtype)
        return weight.full_tensor(grad_placements=averaged)


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """A block's modules, less the blocks inside it."""
    yield module
    for child in module.children():
        if not is_block(child):
            yield from _members(child)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return trees.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)
