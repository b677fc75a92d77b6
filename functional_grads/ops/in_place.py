"""Operations on storage that `vmap` would run slowly, wrongly or not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .context import Context
from .registry import rule

_NAMES = "clamp clip lerp renorm tril triu cumsum addcmul addcdiv addmm baddbmm "
_NAMES += "scatter scatter_reduce index_copy masked_scatter"
_OUT_OF_PLACE = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _NAMES.split()}
_OUT_OF_PLACE[torch.clamp_] = Tensor.clamp


@rule(*_OUT_OF_PLACE)
def through_a_copy(context: Context, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if context.own_batch() is None or not args:
        return NotImplemented
    target, *rest = args
    # The clone is what a backward pass reads, since the target is about to be overwritten.
    result = context.run(_OUT_OF_PLACE[func], target.clone(), *rest, **kwargs)
    return context.run(Tensor.copy_, target, result)
