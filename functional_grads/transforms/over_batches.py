"""A transform over a whole data set, on one device or many."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, overload

from torch import Tensor

from .. import trees
from ..datasets.accumulate import Gathering
from ..datasets.batches import Batches
from ..datasets.store.folder import checked_path
from ..datasets.storing import Storing
from ..engine import driver
from ..engine.call import Call
from ..engine.chunks import Progress
from ..engine.options import Settings
from ..operators.operator import Operator
from .operators import OperatorTransform
from .transform import Args, Kwargs, R, Transform, require_transform

_NAME = "over_batches"


@overload
def over_batches(
    transform: OperatorTransform[...],
    batches: Iterable[Any],
    *,
    group: Any = None,
    progress: bool | None = None,
) -> Callable[..., Operator]: ...
@overload
def over_batches(
    transform: Transform[..., R],
    batches: Iterable[Any],
    *,
    group: Any = None,
    progress: bool | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Transform[..., R]: ...
def over_batches(
    transform: Any,
    batches: Iterable[Any],
    *,
    group: Any = None,
    progress: bool | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Any:
    """A transform over all of a data set. `over_batches(transform, loader)(params)` merges

        [transform(params, *batch) for batch in loader]

    into what one call on all the samples would give. Results for each row are joined in order on
    axis 0; sums and moments are merged exactly; `gram` includes the blocks between batches. A
    Hessian or Gauss-Newton operator is the sum of the batches' own.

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
        store: A folder to write each batch's result to. The result is then mapped from disk, as
            `fg.load` gives it, and has no graph. Running the same call again resumes after the
            last finished batch, and a call that differs is refused.
    """
    if not isinstance(transform, OperatorTransform):
        require_transform(transform, _NAME)
    iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if isinstance(batches, (Tensor, Mapping, str)) or not iterable:
        raise TypeError(
            f"{_NAME}: `batches` is a {type(batches).__name__}. Pass a DataLoader or another "
            "iterable of batches, such as zip(x.split(64), y.split(64))."
        )
    if isinstance(transform, OverBatches):
        raise TypeError(f"{_NAME}: `transform` already runs over batches. Chain the iterables.")
    settings = Settings.checked(_NAME, "auto", transform._settings.memory, progress)
    if isinstance(transform, OperatorTransform):
        if store is not None:
            raise ValueError(f"{_NAME}: an operator has no result to store. Leave out `store`.")
        return transform._over(batches, group, progress)
    if store is None:
        return OverBatches(transform, batches, group, settings)
    path = checked_path(store, f"{_NAME}: `store`")
    return OverBatches(transform, batches, group, settings, path)


class OverBatches(Transform[..., Any]):
    def __init__(
        self,
        transform: Transform[..., Any],
        batches: Iterable[Any],
        group: Any,
        settings: Settings,
        store: Path | None = None,
    ) -> None:
        super().__init__(over_batches, transform, settings)
        self._transform, self._batches, self._group, self._store = transform, batches, group, store

    def __repr__(self) -> str:
        return f"{_NAME}({self._transform!r}, <{type(self._batches).__name__}>)"

    def _with(self, **options: Any) -> Transform[..., Any]:
        twin = copy.copy(self)
        twin._transform = twin._fn = self._transform._with(**options)
        return twin

    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        """The first batch's call, for `explain` and `check`."""
        for batch, call in Batches(self._transform, args, kwargs).calls(self._batches):
            if isinstance(self._batches, Iterator):  # it gives each batch only once
                self._batches = chain([batch], self._batches)
            return call
        raise ValueError(f"{_NAME}: `batches` is empty.")

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        batches = Batches(self._transform, args, kwargs, self._group)
        ranks, (total, unit) = batches.ranks, _amount(self._batches)
        wanted = self._settings.progress if ranks.rank == 0 else False
        with ExitStack() as stack, ranks.running(), Progress(_NAME, total, wanted, 0, unit) as bar:

            def passed(samples: int) -> None:
                bar.advance(samples if unit == "row" else 1)

            batches.require_same_parameters()
            source = iter(self._batches)
            if self._store is None:
                gathering = Gathering(batches)
            else:
                gathering = Storing(batches, self._store, _count(self._batches))
                gathering.resume(source, stack, passed)
            for batch, call in batches.calls(source):
                gathering.add(batch, call)
                passed(call.arguments.count or _length(batch))
                ranks.wait()  # so that an error on one rank soon stops them all
            ranks.finish()
            result = gathering.result()
            ranks.finish()
        return result

    def _stream(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[slice, Any]]:
        """The chunks of this rank's own batches."""
        if self._store is not None:
            raise ValueError(
                "stream: this over_batches has a `store`, which a stream does not write. Call it "
                "directly, and slice its result, which stays on disk."
            )
        return self._chunks(args, kwargs)

    def _chunks(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[slice, Any]]:
        first = 0
        for _, call in Batches(self._transform, args, kwargs).calls(self._batches):
            end = 0
            for rows, result in driver.stream(call):
                end = rows.stop
                yield slice(first + rows.start, first + end), result
            first += end


def _count(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None


def _amount(batches: Any) -> tuple[int | None, str]:
    """What the bar counts: samples where the iterable tells their number, and else batches."""
    with suppress(TypeError, AttributeError):
        if batches.batch_size and not batches.drop_last:
            return len(batches.sampler), "row"
    return (None, "row") if (count := _count(batches)) is None else (count, "batch")


def _length(batch: Any) -> int:
    return next((len(tensor) for tensor in trees.tensors(batch) if tensor.dim()), 1)
