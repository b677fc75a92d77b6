"""When oneDNN's kernels serve on a CPU.

Torch gives float32 products to MKL and convolutions to oneDNN. On AMD's processors only oneDNN
uses AVX-512, which makes it up to twice as fast, so large products go there too.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_private

_PLAIN = Tensor, torch.nn.Parameter


@cache
def _processor() -> dict[str, Any]:
    known = torch.backends.mkldnn.is_available() and hasattr(torch.cpu, "get_capabilities")
    return dict(torch.cpu.get_capabilities()) if known else {}


def multiplies_bfloat16() -> bool:
    """Whether the processor has instructions for products of bfloat16."""
    native = _processor().get("avx512_bf16") or _processor().get("amx_bf16")
    return bool(native and torch.backends.mkldnn.enabled)


def convolves_exactly(tensor: Tensor) -> bool:
    """Whether a convolution of this tensor keeps all of float32's digits. cuDNN may not."""
    precision = torch.backends.mkldnn.conv.fp32_precision  # type: ignore[attr-defined]
    return tensor.is_cpu and precision in ("none", "ieee")


def takes(*tensors: Tensor) -> bool:
    """Whether oneDNN's kernels compute with these in float32, and keep all its digits."""
    switches = torch.backends.mkldnn
    return (
        bool(_processor() and switches.enabled and not torch.is_autocast_enabled("cpu"))
        and all(t.dtype == torch.float32 and convolves_exactly(t) for t in tensors)
        and all(type(t) in _PLAIN and t.layout == torch.strided for t in tensors)
        and switches.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )


def is_faster(*tensors: Tensor) -> bool:
    """Whether oneDNN multiplies these faster than MKL, and as exactly."""
    cpu = _processor()
    return bool(cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", "") and takes(*tensors))


def suits(x: Tensor, matrix: Tensor, room: int) -> bool:
    """Whether to give `x @ matrix.T` to `linear`. That copies the matrix, so it must be small: at
    most `room` elements, or about as many as `x` or the result has."""
    tokens, size = x.shape[:-1].numel(), matrix.numel()
    return (
        tokens * size >= 2**23
        and tokens >= 64
        and (size <= room or min(matrix.shape) <= 2 * tokens)
        and x.shape[-1] == matrix.shape[1]
        and torch_private.onednn_linear is not None
        and torch_private.transform_level() is None
        and not torch_private.forward_ad_active()
        and is_faster(x, matrix)
    )


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix.T + bias`, with no graph."""
    bias = None if bias is None else bias.contiguous()
    return torch_private.onednn_linear(x, matrix, bias, "none", [], "")
