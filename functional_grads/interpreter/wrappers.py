"""Modules whose own machinery must stand aside during a transform, and those that cannot."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private, trees

ADAPTERS: dict[str, Callable[[nn.Module], list[tuple[str, Any]]]] = {}
"""`replacements` for further wrappers, by the name of a base class, which may be slow to import."""


def replacements(module: Any, split: bool) -> list[tuple[str, Any]]:
    """The attributes that a module has for the length of a call.

    `split` says that the call splits a batch into samples.
    """
    found = _without_opacus(module) if any(torch_private.backward_hooks(module)) else []
    kind = kind_of(module.__class__)
    if kind == "recurrent":  # it would move the caller's storage
        found.append(("flatten_parameters", _nothing))
    elif kind == "parallel":
        found.append(("forward", partial(_on_one_device, module)))
    elif kind == "synchronised" and split:
        found.append(("forward", partial(torch_private.BatchNorm.forward, module)))
    elif kind == "flattened":
        raise _flattened(module)
    elif kind in ADAPTERS:
        found += ADAPTERS[kind](module)
    return found


def has_forward_replaced(module: Any, split: bool) -> bool:
    kind = kind_of(module.__class__)
    return kind in ("parallel", *ADAPTERS) or (kind == "synchronised" and split)


def require_usable(root: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, [*root.parameters(), *root.buffers()])):
        raise uninitialised(root)
    module: Any
    for module in root.modules():
        if kind_of(module.__class__) == "flattened":
            raise _flattened(module)


def uninitialised(module: nn.Module) -> ValueError:
    return ValueError(
        f"{type(module).__name__} has a lazy layer whose weights do not exist yet. "
        "Call the model once on an example batch first."
    )


def _flattened(module: nn.Module) -> ValueError:
    return ValueError(
        f"{type(module).__name__} is sharded by the first FSDP, which flattens its weights. Use "
        "torch.distributed.fsdp.fully_shard instead."
    )


@lru_cache(maxsize=1024)
def kind_of(cls: Any) -> str | None:
    """Which of these modules a class is; None for an ordinary one."""
    if issubclass(cls, nn.RNNBase):
        return "recurrent"
    if issubclass(cls, (nn.DataParallel, DistributedDataParallel)):
        return "parallel"
    if issubclass(cls, nn.SyncBatchNorm):
        return "synchronised"
    names = {base.__name__ for base in cls.__mro__}
    if "FullyShardedDataParallel" in names:
        return "flattened"
    return next((name for name in ADAPTERS if name in names), None)


def _without_opacus(module: nn.Module) -> list[tuple[str, Any]]:
    """Opacus' hooks would add our passes to the per-sample gradients that it keeps."""
    return [
        (name, OrderedDict((key, hook) for key, hook in hooks.items() if not _is_of_opacus(hook)))
        for name, hooks in vars(module).items()
        if name.endswith("_hooks") and type(hooks) is OrderedDict
        if any(map(_is_of_opacus, hooks.values()))
    ]


def _is_of_opacus(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("opacus.")


def _on_one_device(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A parallel wrapper's forward pass with no replicas. It still moves inputs to the module."""
    if wrapper.device_ids and (weight := next(wrapper.module.parameters(), None)) is not None:
        args, kwargs = trees.map_tensors(lambda tensor: tensor.to(weight.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _nothing() -> None:
    pass
