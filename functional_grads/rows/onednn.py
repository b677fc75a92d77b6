"""Large matrix products on a CPU through oneDNN, where that is the faster of torch's two libraries.

Torch gives float32 products to MKL and convolutions to oneDNN, and only oneDNN uses AVX-512 on
AMD's processors. A product is a 1×1 convolution of an image with a pixel for each token.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

_PLAIN = Tensor, torch.nn.Parameter
_LEAST_TOKENS, _LEAST_SIDE, _LEAST_WORK = 512, 128, 2**25
"""With less, rearranging the weight for oneDNN costs more than its kernel saves."""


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


def is_faster(*tensors: Tensor) -> bool:
    """Whether oneDNN multiplies these faster than MKL, and as exactly."""
    cpu, switches = _processor(), torch.backends.mkldnn
    return (
        bool(cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", "") and switches.enabled)
        and all(t.dtype == torch.float32 and convolves_exactly(t) for t in tensors)
        and all(type(t) in _PLAIN and t.layout == torch.strided for t in tensors)
        and switches.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        and not torch.is_autocast_enabled("cpu")
    )


def suits(tokens: int, sides: Sequence[int], room: int) -> bool:
    """Whether a product with a matrix of these `sides` is large enough, and a copy of that matrix
    is small: at most `room` elements, or twice the tokens'."""
    size = sides[0] * sides[1]
    large = tokens >= _LEAST_TOKENS and min(sides) >= _LEAST_SIDE and tokens * size >= _LEAST_WORK
    return large and (size <= room or min(sides) <= 2 * tokens)


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix.T + bias`."""
    if matrix.is_contiguous():
        out = F.conv2d(_image(x), matrix[:, :, None, None], bias, dilation=2)
    else:
        out = F.conv_transpose2d(_image(x), matrix.T[:, :, None, None], bias, dilation=2)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(matrix))


def sum_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. oneDNN is ahead here only from Zen 5 on, whose units are twice as wide."""
    if not _processor().get("avx512_vp2intersect"):
        return left.T @ right
    sides = left.shape[1], right.shape[1]
    return conv2d_weight(_image(right), (*sides, 1, 1), _image(left), dilation=2).reshape(sides)


def _image(tokens: Tensor) -> Tensor:
    """A channels-last image. On one thread, torch gives its 1×1 convolution to oneDNN only if that
    has a dilation, which changes nothing."""
    return tokens.contiguous().view(1, -1, 1, tokens.shape[-1]).permute(0, 3, 1, 2)
