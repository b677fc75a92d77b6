"""What BatchNorm means once a batch is split into samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import private
from ..signals import NeedsStatistics, final
from .norms import standardised
from .registry import rule

if TYPE_CHECKING:
    from ..sandbox import Sandbox
    from ..sandbox.modules import Loan


class Statistics:
    """The whole batch's mean and variance at each use of each BatchNorm, for `"batch"`."""

    def __init__(self) -> None:
        self.recorded: dict[tuple[int, int], tuple[Tensor, Tensor]] | None = None
        self.recording = False


@rule(F.batch_norm)
def batch_norm(
    box: Sandbox,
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

    # With no layer, state or parameters of its own, it is a way to standardise, say, a weight.
    is_layer = running_mean is not None or isinstance(box.module, private.BatchNorm)
    is_layer = is_layer or (isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter))
    if not training or box.statistics is None or not is_layer:
        if training and box.twice and input.numel() > input.shape[1]:
            return _by_arithmetic(input, [0, *range(2, input.dim())], weight, bias, eps)
        return unambiguous(as_it_stands, input)

    loan = box.loans[-1] if box.loans else None
    choice = loan.batch_norm if loan else "error"
    if choice == "batch":
        running_mean, running_var = _of_the_batch(box, box.statistics, input)
    elif choice == "error" or running_mean is None:
        raise refusal(box.module, loan, has_running=running_mean is not None)
    return box.run(func, input, running_mean, running_var, weight, bias, False, momentum, eps)


@rule(F.instance_norm)
def instance_norm(
    box: Sandbox,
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
    if use_input_stats and box.twice and input.shape[2:].numel() > 1:
        return _by_arithmetic(input, range(2, input.dim()), weight, bias, eps)
    if use_input_stats:  # the running statistics would only be updated
        return unambiguous(lambda x: func(x, None, None, weight, bias, True, momentum, eps), input)
    return box.run(F.batch_norm, input, running_mean, running_var, weight, bias, False, 0.0, eps)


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
    if private.level_of(input) != -1:
        input = input.contiguous()
    elif not input.is_contiguous() and input.is_contiguous(memory_format=layout):
        input = input.clone(memory_format=layout)  # the same order, with strides that show it
    out = normalise(input)
    recorded = out if out.requires_grad else private.innermost(out)
    if recorded.requires_grad:
        recorded.register_hook(_contiguous)
    return out


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


def _of_the_batch(box: Sandbox, statistics: Statistics, input: Tensor) -> tuple[Tensor, Tensor]:
    if statistics.recorded is None:
        raise NeedsStatistics
    use = box.calls[id(box.module)] = box.calls.get(id(box.module), -1) + 1
    key = id(box.module), use
    if statistics.recording:
        lanes = box.own_lanes()
        whole = (lanes.unwrap(input).flatten(0, 1) if lanes else input).detach()
        whole = whole.to(torch.promote_types(whole.dtype, torch.float32))
        variance, mean = torch.var_mean(whole, [0, *range(2, whole.dim())], correction=0)
        dtype = getattr(getattr(box.module, "weight", None), "dtype", input.dtype)
        statistics.recorded[key] = mean.to(dtype), variance.to(dtype)
    if key not in statistics.recorded:
        raise final(
            ValueError(
                'batch_norm="batch": a sample reaches a BatchNorm that the whole batch does not, '
                'so it has no statistics. Use batch_norm="running" or model.eval().'
            )
        )
    return statistics.recorded[key]


def refusal(module: nn.Module | None, loan: Loan | None, has_running: bool) -> ValueError:
    kind = getattr(module, "original_name", type(module).__name__)
    name = loan.name_of(module) if loan and module is not None else None
    layer = f"`{name}` is a {kind}" if name else f"`fn` runs a {kind if module else 'batch_norm'}"
    if has_running:
        cause = "in training mode"
        remedy = 'Call model.eval(), or pass batch_norm="running" or "batch" to make_pure.'
    else:
        cause = "with no running statistics"
        remedy = 'Pass batch_norm="batch" to make_pure ("running" needs stored statistics).'
    return final(
        ValueError(
            f"{layer} {cause}, so each sample's result depends on the others. {remedy} "
            "For the exact coupled gradients, take pixel_jacobian of the vector of losses."
        )
    )
