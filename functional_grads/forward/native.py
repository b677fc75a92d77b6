"""The operations whose forward rule in torch is the transpose of their backward rule.

Most are, but not all: `embedding` ignores `padding_idx`, and of two writes to one place only
the last counts, where reverse mode credits both. So forward mode uses the rules named here, which
the tests compare at their kinks, and transposes the backward pass of anything else. That includes
`mish` and `glu`, whose rules `vmap` can only loop over.
"""

# ruff: noqa: SIM905
from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..ops import name_of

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

# For `jacfwd` alone: dual numbers transpose these one by one.
ACTIVATIONS = frozenset(
    "elu selu celu relu6 hardtanh hardswish hardsigmoid softsign tanhshrink".split()
)
LAYERS = ACTIVATIONS | frozenset(
    """layer_norm group_norm rms_norm normalize log_softmax logsumexp var std norm
    linalg_vector_norm linalg_norm amax amin max min max_pool1d max_pool2d max_pool3d avg_pool1d
    avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d interpolate pad
    pixel_shuffle pixel_unshuffle conv_transpose1d conv_transpose2d conv_transpose3d addmm baddbmm
    outer tril triu repeat_interleave rpow mse_loss l1_loss smooth_l1_loss cross_entropy nll_loss
    binary_cross_entropy_with_logits""".split()
)
_DROPOUTS = frozenset("dropout dropout1d dropout2d dropout3d".split())
NEEDS_GRAPH = frozenset("grad grad_fn backward register_hook retain_grad is_leaf set".split())


@lru_cache(maxsize=4096)
def family_of(func: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__`; `set` for any assignment."""
    if getattr(func, "__name__", "") == "__set__":
        return "set"
    return name_of(func).removeprefix("Tensor.").strip("_")


def jacfwd_agrees(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `jacfwd` of this call gives reverse mode's derivative."""
    if name == "batch_norm":
        return kwargs.get("training") is False
    if name == "instance_norm":
        return kwargs.get("running_mean", ...) is None
    if name == "embedding":
        plain = all(kwargs.get(option, ...) is None for option in ("padding_idx", "max_norm"))
        return plain and not kwargs["scale_grad_by_freq"]
    return name in LAYERS or name in _DROPOUTS or is_native(name, args, kwargs)


def is_native(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name.startswith(("clamp", "clip")) and len(trees.operands((args, kwargs))) > 1:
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
        part.dtype == torch.bool or part.numel() == 1 for part in trees.operands(parts)
    )
