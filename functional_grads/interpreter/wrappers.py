"""Modules whose own machinery must stand aside during a transform, and those that cannot."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private, trees

_PARALLEL = (nn.DataParallel, DistributedDataParallel)

ADAPTERS: dict[str, Callable[[Any], list[tuple[str, Any]]]] = {}
"""By the name of a base class: the attributes that its modules have during a call."""


def replacements(module: Any, split: bool) -> list[tuple[str, Any]]:
    """The attributes that a module has for the length of a call.

    `split` says that the call splits a batch into samples.
    """
    found = _without_opacus(module) if any(torch_private.backward_hooks(module)) else []
    kind = _kind(module)
    if kind == "recurrent":  # it would move the caller's storage
        found.append(("flatten_parameters", _nothing))
    elif kind == "parallel":
        found.append(("forward", partial(_on_one_device, module)))
    elif kind == "synchronised" and split:
        found.append(("forward", partial(torch_private.BatchNorm.forward, module)))
    elif kind == "sharded":
        found += ADAPTERS["FSDPModule"](module)
    elif kind == "flattened":
        raise _flattened(module)
    return found


def is_special(module: nn.Module) -> bool:
    """Whether any call of it needs more than other tensors in its slots."""
    return _kind(module) is not None or any(torch_private.backward_hooks(module))


def has_forward_replaced(module: nn.Module, split: bool) -> bool:
    kind = _kind(module)
    return kind in ("parallel", "sharded") or (kind == "synchronised" and split)


def require_usable(root: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, [*root.parameters(), *root.buffers()])):
        raise uninitialised(root)
    for module in root.modules():
        if _kind(module) == "flattened":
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


def _kind(module: Any) -> str | None:
    return _kind_of_class(module.__class__)


@lru_cache(maxsize=1024)
def _kind_of_class(cls: Any) -> str | None:
    if issubclass(cls, torch.jit.ScriptModule):
        return "scripted"
    if issubclass(cls, nn.RNNBase):
        return "recurrent"
    if issubclass(cls, _PARALLEL):
        return "parallel"
    if issubclass(cls, nn.SyncBatchNorm):
        return "synchronised"
    # By name, since importing these is slow and needs torch.distributed.
    names = {base.__name__ for base in cls.__mro__}
    if "FSDPModule" in names:
        return "sharded"
    return "flattened" if "FullyShardedDataParallel" in names else None


def _without_opacus(module: nn.Module) -> list[tuple[str, Any]]:
    """Its hooks would add our passes to the per-sample gradients that it keeps on the weights."""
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
