"""A transform over a whole data set, on one device or many."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.distributed import Ranks
from ..engine.heap import trimming
from ..engine.progress import Progress
from ..interpreter import restoring
from ..reduce.base import unpack
from .base import Call, Transform
from .gathering import Gathering
from .reports import Check, Plan
from .row_call import RowCall
from .tools import require_transform

_NAME = "over_batches"
_SAMPLES_PER_RANK = 2**24
"""Ranks number their samples this far apart, so that their random draws differ."""


def over_batches(
    transform: Transform, batches: Iterable[Any], *, group: Any = None, progress: bool | None = None
) -> Transform:
    """A transform over all of a data set. `over_batches(transform, loader)(params)` merges

        [transform(params, *batch) for batch in loader]

    into what one call on all the samples would give. Results for each row are joined in order on
    axis 0; sums and moments are merged exactly; `gram` includes the blocks between batches.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> norms = fg.per_sample_grad(f, reduce=fg.reduce.norm())
        >>> fg.over_batches(norms, torch.randn(10, 3).split(4))(params).shape
        torch.Size([10])

    Args:
        transform: Any transform. Call the result with the arguments that all batches share.
        batches: A `DataLoader` or any iterable. A tuple or list is spread as arguments, and
            anything else is one argument. Each batch is moved to the shared arguments' device.
        group: A `torch.distributed` process group. Each rank then works through its own batches,
            and all get the merged result, with rows in rank order.
        progress: Whether to show a bar. None shows one once the work runs long.
    """
    require_transform(transform, _NAME)
    if isinstance(batches, (Tensor, Mapping, str)) or not _is_iterable(batches):
        raise TypeError(
            f"{_NAME}: `batches` is a {type(batches).__name__}. Pass a DataLoader or another "
            "iterable of batches, such as zip(x.split(64), y.split(64))."
        )
    if isinstance(transform, OverBatches):
        raise TypeError(f"{_NAME}: `transform` already runs over batches. Chain the iterables.")
    return OverBatches(transform, batches, group, progress)


class OverBatches(Transform):
    def __init__(
        self, transform: Transform, batches: Iterable[Any], group: Any, progress: bool | None
    ) -> None:
        settings = transform.settings.checked(_NAME, "auto", transform.settings.memory, progress)
        super().__init__(transform, settings)
        self.transform, self.batches, self.group = transform, batches, group

    def __repr__(self) -> str:
        return f"{_NAME}({self.transform!r}, <{type(self.batches).__name__}>)"

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Not under the lock: the batches may come from a thread that needs it."""
        with trimming(self.settings.memory, args):
            return self.bind(args, kwargs).run()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return BatchesCall(self, args, kwargs)


class BatchesCall(Call):
    def __init__(self, over: OverBatches, shared: tuple[Any, ...], kwargs: Mapping[str, Any]):
        self.over, self.shared, self.kwargs = over, shared, kwargs
        fn = over.transform.fn
        weights = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
        self.device = next((t.device for t in [*trees.tensors(shared), *weights]), None)
        self.measured: set[Any] = set()

    def call_on(self, batch: Any) -> Call:
        if self.device is not None:
            batch = trees.map_tensors(lambda tensor: tensor.to(self.device), batch)
        args = (*self.shared, *batch) if isinstance(batch, (tuple, list)) else (*self.shared, batch)
        call = self.over.transform.bind_batch(args, self.kwargs, len(self.shared))
        if isinstance(call, RowCall):
            call.problem.measured = self.measured
            call.problem.settings = replace(call.problem.settings, progress=False)
        return call

    def calls(self, first_sample: int = 0) -> Iterator[tuple[Any, Call]]:
        """Each batch and its call. A sample draws what it would in one call on all of them."""
        rows, samples = 0, first_sample
        origin: bytes | None = None
        drawn = None
        reductions = unpack(getattr(self.over.transform, "reduce", None), _NAME)
        kept = any(reduction.kind == "pairs" for reduction in reductions)
        for batch in self.over.batches:
            if kept:  # a loader may fill an array again, and we would not know
                batch = trees.map_tensors(
                    lambda t: t.clone() if torch_private.is_lent(t) else t, batch
                )
            call = self.call_on(batch)
            if isinstance(call, RowCall):
                problem = call.problem
                if problem.split:
                    origin = origin or problem.rng.origin()
                    problem.rng.follow(origin, samples)
                problem.offset = rows
            yield batch, call
            if isinstance(call, RowCall):
                if not call.problem.split:
                    call.problem.rng.commit()
                elif call.problem.rng.used:
                    drawn = drawn or call.problem.rng
                rows += call.problem.layout.count
                samples += call.problem.arguments.count or 0
        if drawn is not None:
            drawn.commit()

    def run(self) -> Any:
        group = self.over.group
        ranks = None if group is None else Ranks.of(group, self.device)
        gathering = Gathering(self.over.transform, ranks, self.call_on)
        calls = self.calls(ranks.rank * _SAMPLES_PER_RANK if ranks else 0)
        wanted = self.over.settings.progress if ranks is None or ranks.rank == 0 else False
        total, unit = _amount(self.over.batches)

        with Progress(_NAME, total, wanted, unit=unit) as progress:

            def advance() -> bool:
                batch, call = next(calls, (None, None))
                if call is not None:
                    with restoring():
                        gathering.add(batch, call)
                    samples = call.problem.arguments.count if isinstance(call, RowCall) else None
                    progress.advance((samples or _length(batch)) if unit == "row" else 1)
                return call is not None

            while ranks.together(advance)[1] if ranks else advance():
                pass
        return gathering.result()

    def _first(self) -> Call:
        over = self.over
        for batch, call in self.calls():
            if isinstance(over.batches, Iterator):  # it gives each batch only once
                over.batches = chain([batch], over.batches)
            return call
        raise ValueError(f"{_NAME}: `batches` is empty.")

    def plan(self) -> Plan:
        return self._first().plan()

    def check(self) -> Check:
        return self._first().check()

    def stream(self) -> Iterator[tuple[slice, Any]]:
        """This rank's rows only."""
        first = 0
        for _, call in self.calls():
            rows = slice(0, 0)
            for rows, result in call.stream():
                yield slice(first + rows.start, first + rows.stop), result
            first += rows.stop


def _is_iterable(batches: Any) -> bool:
    return hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")


def _amount(batches: Any) -> tuple[int | None, str]:
    """What the bar counts: samples where the iterable tells their number, and else batches."""
    try:
        if getattr(batches, "batch_size", None) and not batches.drop_last:
            return len(batches.sampler), "row"
        return len(batches), "batch"
    except (TypeError, AttributeError):
        return None, "row"


def _length(batch: Any) -> int:
    return next((len(tensor) for tensor in trees.tensors(batch) if tensor.dim()), 1)
