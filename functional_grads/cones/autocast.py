"""Autocast as explicit casts, which have a footprint. Its rules are asked of torch, not listed."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees


class _Kernels(torch_private.DispatchMode):
    """Notes each kernel with its results' dtypes, and runs it on the meta device only."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.seen = device, list[Any]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {**kwargs, "device": "meta"} if "device" in (kwargs or {}) else kwargs or {}
        args, kwargs = trees.map_operands(lambda t: _blank(t, "meta"), (args, kwargs))
        result = func(*args, **kwargs)
        self.seen.append((func, [tensor.dtype for tensor in trees.operands(result)]))
        return trees.map_operands(lambda tensor: _blank(tensor, self.device), result)


def with_casts(func: Any, args: Any, kwargs: dict[str, Any], device: str) -> tuple[Any, Any]:
    """Arguments on which `func` gives without autocast what it now gives on these.

    Raises:
        RuntimeError: Autocast changes the operation, and its result does not show how.
    """
    runs = []
    for enabled in (True, False):
        given = trees.map_operands(lambda tensor: _blank(tensor, device), (args, kwargs))
        result, casting = None, torch.autocast(device, enabled=enabled, cache_enabled=False)
        with (
            torch.no_grad(),
            casting,
            _Kernels(device) as kernels,
            suppress(RuntimeError, TypeError),
        ):
            result = func(*given[0], **given[1])
        runs.append((kernels.seen, result))
    (cast, result), (plain, _) = runs
    if cast == plain:
        return args, kwargs
    dtype = next((tensor.dtype.to_real() for tensor in trees.operands(result)), None)
    if dtype is None or not dtype.is_floating_point:
        raise RuntimeError("the result has no floating-point dtype")
    return trees.map_operands(
        lambda t: t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t,
        (args, kwargs),
    )


def _blank(tensor: Tensor, device: str) -> Tensor:
    if device == "meta":
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
