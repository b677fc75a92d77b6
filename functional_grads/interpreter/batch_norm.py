"""What BatchNorm means once a batch is split into samples."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import NeedsStatistics
from .batch import Batch
from .modules import Modules


@dataclass
class Statistics:
    """The whole batch's mean and variance at each use of each BatchNorm, for `"batch"`."""

    recorded: dict[tuple[int, int], tuple[Tensor, Tensor]] | None = None
    recording: bool = False


def constant_statistics(
    statistics: Statistics,
    modules: Modules,
    batch: Batch | None,
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    affine: bool,
) -> tuple[Tensor, Tensor] | None:
    """The mean and variance that the user chose in place of one sample's own."""
    mean, variance = running
    # With no layer, state or parameters of its own, it is a way to standardise, say, a weight.
    if not (affine or mean is not None or isinstance(modules.last, torch_private.BatchNorm)):
        return None
    if modules.batch_norm == "batch":
        return _of_the_batch(statistics, modules, batch, input)
    if modules.batch_norm == "error" or mean is None or variance is None:
        raise refusal(modules.last, modules, has_running=mean is not None)
    return mean, variance


def _of_the_batch(
    statistics: Statistics, modules: Modules, batch: Batch | None, input: Tensor
) -> tuple[Tensor, Tensor]:
    if statistics.recorded is None:
        raise NeedsStatistics
    key = id(modules.last), modules.count("statistics", modules.last)
    if statistics.recording:
        whole = (batch.unwrap(input).flatten(0, 1) if batch else input).detach()
        whole = whole.to(torch.promote_types(whole.dtype, torch.float32))
        variance, mean = torch.var_mean(whole, [0, *range(2, whole.dim())], correction=0)
        dtype = getattr(getattr(modules.last, "weight", None), "dtype", input.dtype)
        statistics.recorded[key] = mean.to(dtype), variance.to(dtype)
    if key not in statistics.recorded:
        raise ValueError(
            'batch_norm="batch": a sample reaches a BatchNorm that the whole batch does not, '
            'so it has no statistics. Use batch_norm="running" or model.eval().'
        )
    return statistics.recorded[key]


def refusal(module: nn.Module | None, modules: Modules, has_running: bool) -> ValueError:
    kind = getattr(module, "original_name", type(module).__name__)
    name = modules.name_of(module)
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
