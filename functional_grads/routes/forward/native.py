"""The operations whose forward rule in torch is the transpose of their backward rule.

Most are, but not all: ``embedding`` ignores ``padding_idx``, and of two writes to one place only
the last counts, where reverse mode credits both. So dual numbers use the rules named here, which
the tests compare at their kinks, and transpose the backward pass of anything else.
"""

# ruff: noqa: SIM905
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .guard import tensors_in

SMOOTH = frozenset(
    """sin cos tan atan sinh cosh tanh exp expm1 exp2 erf erfc sigmoid square neg negative
    softplus gelu silu""".split()
)
STEEP = frozenset("sqrt rsqrt log log1p log2 log10 reciprocal acos asin".split())
KINKED = frozenset("abs relu leaky_relu sign floor ceil round frac".split())
BINARY = frozenset(
    """add sub subtract rsub mul multiply div divide true_divide truediv rdiv rtruediv radd rmul
    iadd isub imul idiv itruediv pow maximum minimum atan2""".split()
)
_OTHERS = frozenset(
    """clamp clip clamp_min clamp_max where lerp addcmul masked_fill sum mean cumsum softmax
    matmul mm bmm mv dot linear einsum conv1d conv2d conv3d avg_pool2d cat stack clone contiguous
    to float double type_as copy fill zero view view_as reshape flatten unflatten squeeze unsqueeze
    expand expand_as broadcast_to broadcast_tensors permute transpose t T mT movedim narrow select
    split chunk unbind flip roll repeat getitem index_select gather index_add reshape_as
    tensor_split split_with_sizes swapaxes moveaxis ravel meshgrid""".split()
)
_NATIVE = SMOOTH | STEEP | KINKED | BINARY | _OTHERS


def short_name(func: Any) -> str:
    """``add`` for ``torch.add``, ``Tensor.add_`` and ``Tensor.__add__``; ``T`` for ``x.T``."""
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name == "__get__" else name.strip("_"))


def is_native(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name.startswith(("clamp", "clip")) and len(tensors_in((args, kwargs))) > 1:
        return False  # in torch 2.11 the two modes part where a tensor bound is met exactly
    if name == "setitem":
        return _writes_once(args[1])
    return name in _NATIVE


def is_steep(name: str, args: Any) -> bool:
    """Whether the slope of an elementwise operation is infinite somewhere."""
    if name == "pow":
        return len(args) == 2 and isinstance(args[1], (int, float)) and args[1] < 1
    return name in STEEP


def _writes_once(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    basic = (int, slice, type(None), type(Ellipsis), Tensor)
    return all(isinstance(part, basic) for part in parts) and all(
        part.dtype == torch.bool or part.numel() == 1 for part in tensors_in(parts)
    )
