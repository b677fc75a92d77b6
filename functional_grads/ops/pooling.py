"""Average pooling, where torch's own backward pass goes wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .context import Context
from .registry import rule

# Before 2.14 the CUDA kernel for channels-last inputs forgets the padding (pytorch#188344).
# Batching can change a layout, so the fault would come and go with the route.
_FORGETS_PADDING = torch.__version__ < "2.14"


@rule(F.avg_pool2d)
def avg_pool2d(
    context: Context, func: Callable[..., Any], input: Tensor, *args: Any, **kw: Any
) -> Any:
    if not (_FORGETS_PADDING and input.is_cuda):
        return NotImplemented
    return func(input.contiguous(), *args, **kw)
