"""Operations on storage that `vmap` would run slowly, wrongly or not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import private
from ..signals import Unsupported
from .registry import rule

if TYPE_CHECKING:
    from ..sandbox import Sandbox

_NAMES = "clamp clip lerp renorm tril triu cumsum addcmul addcdiv addmm baddbmm "
_NAMES += "scatter scatter_reduce index_copy masked_scatter"
_OUT_OF_PLACE = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _NAMES.split()}
_OUT_OF_PLACE[torch.clamp_] = Tensor.clamp


@rule(*_OUT_OF_PLACE)
def through_a_copy(box: Sandbox, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if box.own_lanes() is None or not args:
        return NotImplemented
    target, *rest = args
    # The clone is what a backward pass reads, since the target is about to be overwritten.
    result = box.run(_OUT_OF_PLACE[func], target.clone(), *rest, **kwargs)
    return box.run(Tensor.copy_, target, result)


@rule(Tensor.detach_, torch.detach_)
def detach_(box: Sandbox, func: Callable[..., Any], tensor: Tensor) -> Any:
    lanes = box.own_lanes()
    if private.level_of(tensor) > 1:
        box.redirect(tensor, tensor.detach())  # in place, only the innermost transform would stop
    if lanes is None or not lanes.holds(tensor):
        return NotImplemented
    physical, _ = private.split_batch_axis(tensor, lanes.level)
    with private.OneLevelDown():
        physical.detach_()
    return tensor


@rule(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(box: Sandbox, func: Callable[..., Any], tensor: Tensor, value: Tensor) -> Any:
    lanes = box.lanes
    if lanes is None or not (lanes.holds(tensor) or lanes.holds(value)):
        return NotImplemented
    if lanes is not box.own_lanes() or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise Unsupported("`fn` gives `Tensor.data` another shape or dtype")
    if not lanes.holds(tensor):
        box.spread(tensor, "Tensor.data")
    physical, axis = private.split_batch_axis(tensor, lanes.level)
    assert axis is not None
    values = lanes.unwrap(value.detach()).movedim(0, axis)
    with private.OneLevelDown():
        if private.transform_level() is not None:
            raise Unsupported("`fn` sets `Tensor.data` inside another transform")
        if not values.is_set_to(physical):  # as after `tensor.data *= mask`
            physical.data = torch.empty_like(physical).copy_(values)
    return None
