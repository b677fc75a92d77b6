"""No mode sees inside TorchScript, so a script's graph is read before it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .. import torch_private
from ..errors import Unsupported
from .batch_norm import refusal
from .modules import Modules

if TYPE_CHECKING:
    from .context import Context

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


def use_running_statistics(module: Any, modules: Modules) -> None:
    """Put a scripted BatchNorm in eval mode, if the user chose its running statistics."""
    has_running = getattr(module, "running_mean", None) is not None
    if getattr(module, "training", False) or not has_running:
        if modules.batch_norm != "running" or not has_running:
            raise refusal(module, modules, has_running)
        modules.scopes[-1].swaps.later(setattr, module, "training", module.training)
        module.training = False
