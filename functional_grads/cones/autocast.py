"""Autocast as explicit casts, which have a footprint. Its rules are asked of torch, not listed."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..ops.casts import as_autocast


def _on_meta(seen: list[Any], device: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a kernel on the meta device only, and note it with its results' dtypes."""
    kwargs = {**kwargs, "device": "meta"} if "device" in kwargs else kwargs
    args, kwargs = trees.map_operands(lambda t: _blank(t, "meta"), (args, kwargs))
    result = op(*args, **kwargs)
    seen.append((op, [tensor.dtype for tensor in trees.operands(result)]))
    return trees.map_operands(lambda tensor: _blank(tensor, device), result)


def with_casts(func: Any, args: Any, kwargs: dict[str, Any], device: str) -> tuple[Any, Any]:
    """Arguments on which `func` gives without autocast what it now gives on these.

    Raises:
        RuntimeError: Autocast changes the operation, and its result does not show how.
    """
    runs = []
    for enabled in (True, False):
        given = trees.map_operands(lambda tensor: _blank(tensor, device), (args, kwargs))
        result, casting = None, torch.autocast(device, enabled=enabled, cache_enabled=False)
        kernels = torch_private.OnKernels(partial(_on_meta, seen := list[Any](), device))
        with torch.no_grad(), casting, kernels, suppress(RuntimeError, TypeError):
            result = func(*given[0], **given[1])
        runs.append((seen, result))
    (cast, result), (plain, _) = runs
    if cast == plain:
        return args, kwargs
    dtype = next((tensor.dtype.to_real() for tensor in trees.operands(result)), None)
    if dtype is None or not dtype.is_floating_point:
        raise RuntimeError("the result has no floating-point dtype")
    return as_autocast((args, kwargs), dtype)


def _blank(tensor: Tensor, device: str) -> Tensor:
    if device == "meta":
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
