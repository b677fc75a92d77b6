"""Memory for large results. Writing full rows on a CPU is mostly the cost of fresh pages."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_private

_HUGE_PAGE = 2**21


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in huge pages where Linux gives them on request, as NumPy asks too."""
    out = torch.empty(shape, dtype=dtype, device=device)
    large = out.is_cpu and out.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    if (
        large
        and torch_private.transform_level() is None
        and not torch_private.dispatch_mode_active()
    ):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        _madvise()(
            out.data_ptr() + skipped, (out.nbytes - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE
        )
    return out


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
