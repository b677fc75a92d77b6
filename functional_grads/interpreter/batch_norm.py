"""What BatchNorm means once a batch is split into samples."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import NeedsStatistics, mark, warn
from .batch import Batch
from .modules import Modules


@dataclass
class Statistics:
    """The whole batch's mean and variance at each use of each BatchNorm, for `"batch"`."""

    recorded: dict[tuple[int, int], tuple[Tensor, Tensor]] | None = None
    recording: bool = False


def constant_statistics(
    statistics: Statistics | None,
    modules: Modules,
    batch: Batch | None,
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    affine: bool,
) -> tuple[Tensor, Tensor] | None:
    """The mean and variance that the user chose in place of one sample's own.

    With no `statistics`, the batch is whole, and a reduction needs its samples to be independent.
    """
    mean, variance = running
    # With no layer, state or parameters of its own, it is a way to standardise, say, a weight.
    if not (affine or mean is not None or isinstance(modules.last, torch_private.BatchNorm)):
        return None
    if statistics is None:
        raise unbounded(modules.last, modules)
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


def _described(module: nn.Module | None, modules: Modules) -> str:
    kind = getattr(module, "original_name", type(module).__name__)
    name = modules.name_of(module)
    return f"`{name}` is a {kind}" if name else f"`fn` runs a {kind if module else 'batch_norm'}"


def unbounded(module: nn.Module | None, modules: Modules) -> BaseException:
    error = ValueError(
        f"{_described(module, modules)} that uses the batch's statistics, so one sample moves "
        "every row, and clipped_sum would not bound its influence. Call model.eval(), if the layer "
        "has running statistics, or use GroupNorm."
    )
    return mark(error, "final")


def refusal(module: nn.Module | None, modules: Modules, has_running: bool) -> ValueError:
    layer = _described(module, modules)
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


def use_running_statistics(module: Any, modules: Modules) -> None:
    """Put a scripted BatchNorm in eval mode, if the user chose its running statistics."""
    has_running = getattr(module, "running_mean", None) is not None
    if getattr(module, "training", False) or not has_running:
        if modules.batch_norm != "running" or not has_running:
            raise refusal(module, modules, has_running)
        modules.scopes[-1].swaps.later(setattr, module, "training", module.training)
        module.training = False


_STEPS = 3
_histories: WeakKeyDictionary[nn.Module, tuple[Any, Any, int]] = WeakKeyDictionary()
"""Each model's running means and weights at its last call, and how many steps moved no mean."""


def warn_if_left_behind(model: nn.Module, weights: Iterable[Tensor]) -> None:
    """Under `"batch"`, warn once if the weights keep changing and the running statistics do not."""
    layers = [m for m in model.modules() if isinstance(m, torch_private.BatchNorm) and m.training]
    state = (own for layer in layers for own in (layer.running_mean, layer.num_batches_tracked))
    means, now = _stamps(own for own in state if own is not None), _stamps(weights)
    old_means, before, steps = _histories.get(model, (means, now, 0))
    if means and steps < _STEPS:
        steps = steps + (now != before) if means == old_means else 0
        _histories[model] = means, now, steps
        if steps == _STEPS:
            warn(
                f'{type(model).__name__} seems to be trained on rows with batch_norm="batch", '
                "which never move its BatchNorms' running statistics, so it will do badly in eval "
                "mode. Take the step with loss.backward(). If you must step on the rows, also run "
                "`with torch.no_grad(): model(x)` at each step."
            )


def _stamps(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """What changes when tensors are written to or replaced. It makes no device wait."""
    plain = (t for t in map(torch_private.innermost, tensors) if not t.is_inference())
    return [(torch_private.storage_id(t), torch_private.version_of(t)) for t in plain]
