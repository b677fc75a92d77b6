"""No mode sees inside TorchScript, so a scripted module's graph is read before it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .. import private
from ..signals import Unsupported, final
from .batch_norm import refusal

if TYPE_CHECKING:
    from ..sandbox.lender import Lender
    from ..sandbox.modules import Loan

_PADDING_IDX, _BY_FREQUENCY = 2, 3  # places among the arguments of `aten::embedding`
_RUNNING_MEAN, _TRAINING = 3, 5  # and of `aten::batch_norm`
_UNBATCHABLE = ("aten::select_scatter", "aten::as_strided", "aten::as_strided_scatter")
"""See `batching`."""
_calls: WeakKeyDictionary[Any, list[tuple[str, list[Any]]]] = WeakKeyDictionary()


def check_script(box: Lender, module: Any, loan: Loan) -> None:
    """Deal with what would be silently wrong once a batch is split into samples."""
    if box.statistics is None:
        return
    if "BatchNorm" in module.original_name:
        _use_running_statistics(module, loan)
    if module not in _calls:
        kinds = ("aten::embedding", "aten::batch_norm", *_UNBATCHABLE)
        _calls[module] = list(private.script_calls(module, kinds))
    for kind, arguments in _calls[module]:
        if kind == "aten::batch_norm":
            if arguments[_TRAINING] is True and arguments[_RUNNING_MEAN] is not None:
                raise final(
                    ValueError(
                        f"{module.original_name} was traced with a BatchNorm in training mode, so "
                        "each sample's result depends on the others. Call model.eval() and then "
                        "trace it."
                    )
                )
        elif kind in _UNBATCHABLE:
            if box.lanes:
                raise Unsupported(f"a script calls `{kind.removeprefix('aten::')}`")
        elif box.lanes and (arguments[_PADDING_IDX], arguments[_BY_FREQUENCY]) != (-1, False):
            # `vmap` would honour these for its first sample only.
            raise Unsupported("a script has an embedding with `padding_idx` or scaled gradients")


def _use_running_statistics(module: Any, loan: Loan) -> None:
    has_running = getattr(module, "running_mean", None) is not None
    if getattr(module, "training", False) or not has_running:
        if loan.batch_norm != "running" or not has_running:
            raise refusal(module, loan, has_running)
        loan.swaps.later(setattr, module, "training", module.training)
        module.training = False
