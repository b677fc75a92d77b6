"""Modules whose weights are DTensors: under FSDP2's `fully_shard`, or tensor-parallel.

FSDP's hooks gather the module's own weights and take their gradients, and they hang unless every
rank makes the same calls. So they stand aside, and a transform gathers the weights that it is
given (`lazy_weights.py`).
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..interpreter import wrappers
from ..trees import is_dtensor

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
