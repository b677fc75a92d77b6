"""Batches whose size keeps changing, as under Poisson sampling, share one recording.

A batch is filled up with copies of its last sample. Their losses are weighed by zero, so that they
add nothing to a total, and their rows are cut off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..engine.arguments import Arguments
from ..engine.call import Call
from ..interpreter import current
from ..reduce.reduction import Reduction

WEIGHTS = "weights of the samples"
"""A keyword that no function can have."""
_STEADY = 8
"""A size that comes this often in a row gets a recording of its own."""
_MOST_FAMILIES = 256
_SHARE_OF_MEMORY = 8


@dataclass
class Sizes:
    """The sizes that are recorded, for batches that differ in nothing else."""

    exact: set[int]
    padded: list[int] = field(default_factory=list)
    last: int = 0
    repeats: int = 0
    can_pad: bool = True

    def capacity(self, count: int) -> int | None:
        """The size to pad a batch to, if any."""
        self.last, self.repeats = count, self.repeats + 1 if count == self.last else 1
        if self.repeats >= _STEADY:
            self.exact.add(count)
        if count in self.exact or not count or not self.can_pad:
            return None
        spread = math.isqrt(count) + 1  # of a Poisson distribution
        if not (fitting := [n for n in self.padded if count <= n <= count + 8 * spread]):
            fitting.append(-(-(count + 3 * spread) // 8) * 8)
            self.padded += fitting
        return min(fitting)


class Families(dict[Hashable, Sizes]):
    def sizes_of(self, arguments: Arguments) -> Sizes:
        pairs = zip(arguments.values, arguments.axes, strict=True)
        key = tuple((t.shape[:n], t.shape[n + 1 :]) for t, n in pairs if isinstance(n, int))
        if len(self) > _MOST_FAMILIES:
            self.clear()
        return self.setdefault(key, Sizes({arguments.count or 0}))


def fits_the_budget(call: Call, capacity: int) -> bool:
    """Whether the copied batch and the rows that are cut off are small beside `memory`."""
    if (memory := call.settings.memory) is None:
        return True
    pairs, count = zip(call.arguments.values, call.arguments.axes, strict=True), call.layout.count
    copied = sum(value.nbytes for value, axis in pairs if axis is not None) * capacity
    rows = sum(r.result_bytes(call.layout) for r in call.reductions if r.kind != "total")
    return copied + 3 * rows * (capacity - count) <= count * memory // _SHARE_OF_MEMORY


def padded(arguments: Arguments, capacity: int) -> tuple[list[Any], dict[str, Any]]:
    count, values = arguments.count or 0, list(arguments.values)
    numbers = torch.arange(capacity, device=arguments.differentiated[0].device)
    index = numbers.clamp(max=count - 1)
    for place, axis in enumerate(arguments.axes):
        if isinstance(axis, int):
            values[place] = values[place].index_select(axis, index.to(values[place].device))
    args, kwargs = arguments.unflatten(values)
    return args, {**kwargs, WEIGHTS: numbers < count}


class Weighed:
    """`fn`, with each sample's loss times its weight."""

    has_backward_code = False
    """Whether the user's code runs in the backward pass, where it may add to a row of zeros."""

    def __init__(self, fn: Callable[..., Any], has_aux: bool) -> None:
        self.fn, self.has_aux = fn, has_aux
        self.__self__ = getattr(fn, "__self__", fn)  # a context takes charge of a module there

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        weight = kwargs.pop(WEIGHTS).squeeze(0)
        result = self.fn(*args, **kwargs)
        loss = result[0] if self.has_aux and isinstance(result, (tuple, list)) else result
        if not isinstance(loss, Tensor):  # the call will say so
            return result
        loss, context = loss * weight.to(loss.device), current()
        self.has_backward_code |= context is not None and context.has_backward_code()
        return (loss, *result[1:]) if self.has_aux and not isinstance(result, Tensor) else loss


def ignores_zero_rows(reductions: Sequence[Reduction], of_zeros: Sequence[list[Tensor]]) -> bool:
    """From the values with every weight zero. A total must be a plain sum over the rows."""
    totals = [(r, own) for r, own in zip(reductions, of_zeros, strict=True) if r.kind == "total"]
    return all(r.additive(own) == len(own) and not any(v.any() for v in own) for r, own in totals)


def cut(reduction: Reduction, values: list[Tensor], count: int) -> list[Tensor]:
    if reduction.kind == "pairs":
        return [value[(slice(count),) * value.dim()].contiguous() for value in values]
    return values if reduction.kind == "total" else reduction.select(values, slice(0, count))
