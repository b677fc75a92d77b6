"""What BatchNorm means once a batch is split into samples."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import NeedsStatistics

if TYPE_CHECKING:
    from .context import Context
    from .modules import Loan


class Statistics:
    """The whole batch's mean and variance at each use of each BatchNorm, for `"batch"`."""

    def __init__(self) -> None:
        self.recorded: dict[tuple[int, int], tuple[Tensor, Tensor]] | None = None
        self.recording = False


def constant_statistics(
    context: Context, input: Tensor, mean: Tensor | None, variance: Tensor | None, affine: bool
) -> tuple[Tensor, Tensor] | None:
    # With no layer, state or parameters of its own, it is a way to standardise, say, a weight.
    is_layer = affine or mean is not None or isinstance(context.module, torch_private.BatchNorm)
    if context.statistics is None or not is_layer:
        return None
    loan = context.loans[-1] if context.loans else None
    choice = loan.batch_norm if loan else "error"
    if choice == "batch":
        return _of_the_batch(context, context.statistics, input)
    if choice == "error" or mean is None or variance is None:
        raise refusal(context.module, loan, has_running=mean is not None)
    return mean, variance


def _of_the_batch(context: Context, statistics: Statistics, input: Tensor) -> tuple[Tensor, Tensor]:
    if statistics.recorded is None:
        raise NeedsStatistics
    use = context.calls[id(context.module)] = context.calls.get(id(context.module), -1) + 1
    key = id(context.module), use
    if statistics.recording:
        batch = context.own_batch()
        whole = (batch.unwrap(input).flatten(0, 1) if batch else input).detach()
        whole = whole.to(torch.promote_types(whole.dtype, torch.float32))
        variance, mean = torch.var_mean(whole, [0, *range(2, whole.dim())], correction=0)
        dtype = getattr(getattr(context.module, "weight", None), "dtype", input.dtype)
        statistics.recorded[key] = mean.to(dtype), variance.to(dtype)
    if key not in statistics.recorded:
        raise ValueError(
            'batch_norm="batch": a sample reaches a BatchNorm that the whole batch does not, '
            'so it has no statistics. Use batch_norm="running" or model.eval().'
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
    return ValueError(
        f"{layer} {cause}, so each sample's result depends on the others. {remedy} "
        "For the exact coupled gradients, take pixel_jacobian of the vector of losses."
    )
