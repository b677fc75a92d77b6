"""What BatchNorm means once a batch is split into samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import torch_private
from .context import Context
from .norms import standardised
from .registry import rule


@rule(F.batch_norm)
def batch_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:

    def as_it_stands(x: Tensor) -> Tensor:
        stored = (None, None) if training else (running_mean, running_var)
        return func(x, *stored, weight, bias, training, momentum, eps)

    affine = isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter)
    if training and (fixed := context.batch_statistics(input, running_mean, running_var, affine)):
        return context.run(func, input, *fixed, weight, bias, False, momentum, eps)
    if training and context.create_graph and input.numel() > input.shape[1]:
        return _by_arithmetic(input, [0, *range(2, input.dim())], weight, bias, eps)
    return unambiguous(as_it_stands, input)


@rule(F.instance_norm)
def instance_norm(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if use_input_stats and context.create_graph and input.shape[2:].numel() > 1:
        return _by_arithmetic(input, range(2, input.dim()), weight, bias, eps)
    if use_input_stats:  # the running statistics would only be updated
        return unambiguous(lambda x: func(x, None, None, weight, bias, True, momentum, eps), input)
    return context.run(
        F.batch_norm, input, running_mean, running_var, weight, bias, False, 0.0, eps
    )


def _by_arithmetic(
    input: Tensor, axes: Iterable[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """The kernel's third derivative, which a penalty on forward mode takes, is wrong or missing."""
    shape = -1, *[1] * (input.dim() - 2)
    weight, bias = (None if own is None else own.reshape(shape) for own in (weight, bias))
    return standardised(input, axes, weight, bias, eps)[0].to(input.dtype)


def unambiguous(normalise: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """`normalise(input)`, past a fault in the backward pass of torch's CPU kernel.

    With an axis of length one, a transposed tensor can be channels-last without looking it. If
    only one of the input and the output's gradient is so, the kernel reads both in one order.
    """
    if getattr(input, "is_traced", False):  # its trace comes back here with real values
        return normalise(input)
    if not input.is_cpu or input.dim() not in (4, 5) or 1 not in input.shape:
        return normalise(input)
    layout = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
    if torch_private.level_of(input) != -1:
        input = input.contiguous()
    elif not input.is_contiguous() and input.is_contiguous(memory_format=layout):
        input = input.clone(memory_format=layout)  # the same order, with strides that show it
    out = normalise(input)
    recorded = out if out.requires_grad else torch_private.innermost(out)
    if recorded.requires_grad:
        recorded.register_hook(_contiguous)
    return out


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()
