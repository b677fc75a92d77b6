"""Modules whose own machinery must stand aside during a transform, and those that cannot."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private, trees
from ..errors import Unsupported

if TYPE_CHECKING:
    from .context import Context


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


# No mode sees inside TorchScript, so a script's graph is read before it runs.

_PADDING_IDX, _BY_FREQUENCY = 2, 3  # places among the arguments of `aten::embedding`
_RUNNING_MEAN, _TRAINING = 3, 5  # and of `aten::batch_norm`
_UNBATCHABLE = (
    "aten::select_scatter",
    "aten::index_fill",
    "aten::as_strided",
    "aten::as_strided_scatter",
    "prim::requires_grad",
)
"""What is right under `vmap` only by a rule of ours."""
_NORMS = ("aten::batch_norm", "aten::instance_norm", "aten::layer_norm")
_calls: WeakKeyDictionary[Any, list[tuple[str, list[Any]]]] = WeakKeyDictionary()


def check_calls(context: Context, script: Any, name: str) -> None:
    """Refuse the kernels of a scripted module or function that would be silently wrong."""
    if script not in _calls:
        kinds = {"aten::embedding", *_NORMS, *_UNBATCHABLE}
        _calls[script] = list(torch_private.script_calls(script, tuple(sorted(kinds))))
    for kind, arguments in _calls[script]:
        if kind in _UNBATCHABLE and context.batch:
            raise Unsupported(f"a script calls `{kind.partition('::')[2]}`")
        if kind == "aten::embedding" and context.batch:
            # `vmap` would honour these for its first sample only.
            if (arguments[_PADDING_IDX], arguments[_BY_FREQUENCY]) != (-1, False):
                raise Unsupported(
                    "a script has an embedding with `padding_idx` or scaled gradients"
                )
        elif kind in _NORMS:
            context.require_plain_double_backward(f"{kind.partition('::')[2]} in a script")
        couples = kind == "aten::batch_norm" and arguments[_TRAINING] is True
        if (
            couples
            and arguments[_RUNNING_MEAN] is not None
            and (context.statistics or context.flags.independent)
        ):
            raise ValueError(
                f"{name} was traced with a BatchNorm in training mode, so each sample's "
                "result depends on the others. Call model.eval() and then trace it."
            )
