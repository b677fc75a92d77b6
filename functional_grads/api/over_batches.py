"""A transform over a whole data set, on one device or many."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .. import torch_private, trees
from ..engine import driver
from ..engine.call import Call
from ..engine.distributed import Ranks
from ..engine.progress import Progress
from ..engine.settings import Settings
from ..parameter_names import are_parameters
from ..reduce.option import unpack
from .gathering import Gathering
from .transform import Args, Kwargs, R, Transform, require_transform

_NAME = "over_batches"
_SAMPLES_PER_RANK = 2**24
"""Ranks number their samples this far apart, so that their random draws differ."""


def over_batches(
    transform: Transform[..., R],
    batches: Iterable[Any],
    *,
    group: Any = None,
    progress: bool | None = None,
) -> Transform[..., R]:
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
    settings = Settings.checked(_NAME, "auto", transform._settings.memory, progress)
    return OverBatches(transform, batches, group, settings)


class OverBatches(Transform[..., Any]):
    def __init__(
        self, transform: Transform[..., Any], batches: Iterable[Any], group: Any, settings: Settings
    ) -> None:
        super().__init__(over_batches, transform, settings)
        self._transform, self._batches, self._group = transform, batches, group

    def __repr__(self) -> str:
        return f"{_NAME}({self._transform!r}, <{type(self._batches).__name__}>)"

    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        """The first batch's call, for `explain` and `check`."""
        for batch, call in Batches(self._transform, args, kwargs).calls(self._batches):
            if isinstance(self._batches, Iterator):  # it gives each batch only once
                self._batches = chain([batch], self._batches)
            return call
        raise ValueError(f"{_NAME}: `batches` is empty.")

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        batches = Batches(self._transform, args, kwargs)
        ranks = None if self._group is None else Ranks.of(self._group, batches.device)
        if ranks is not None:
            ranks.require_equal(batches.parameters())
        has_aux = self._transform._options.get("has_aux", False)
        gathering = Gathering(batches.reductions, has_aux, ranks, batches.call_on)
        calls = batches.calls(self._batches, ranks.rank * _SAMPLES_PER_RANK if ranks else 0)
        wanted = self._settings.progress if ranks is None or ranks.rank == 0 else False
        total, unit = _amount(self._batches)

        with Progress(_NAME, total, wanted, unit=unit) as progress:

            def advance() -> bool:
                batch, call = next(calls, (None, None))
                if call is not None:
                    gathering.add(batch, call)
                    progress.advance(call.arguments.count or _length(batch) if unit == "row" else 1)
                return call is not None

            while ranks.together(advance)[1] if ranks else advance():
                pass
        return gathering.result()

    def _stream(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[slice, Any]]:
        """This rank's rows only."""
        for _, call in Batches(self._transform, args, kwargs).calls(self._batches):
            first = call.offset or 0
            for rows, result in driver.stream(call):
                yield slice(first + rows.start, first + rows.stop), result


class Batches:
    """A transform and the arguments that all batches share."""

    def __init__(self, transform: Transform[..., Any], shared: Args, kwargs: Kwargs) -> None:
        self.transform, self.shared, self.kwargs = transform, shared, kwargs
        self.reductions = unpack(transform._options.get("reduce"), _NAME)
        fn = transform._fn
        weights = list(fn.parameters()) if isinstance(fn, nn.Module) else []
        self.device = next((t.device for t in [*trees.tensors(shared), *weights]), None)
        self.measured: set[Any] = set()

    def parameters(self) -> dict[str, Tensor]:
        """The shared tensors that are differentiated or are a module's, by name."""
        fn, argnums = self.transform._fn, self.transform._options["argnums"]
        picked = argnums if isinstance(argnums, tuple) else (argnums,)
        found: dict[str, Any] = dict(fn.named_parameters() if isinstance(fn, nn.Module) else ())
        for number, tree in enumerate(self.shared):
            if number in picked or are_parameters(tree):
                names = [f"argument {number}{path}" for path in trees.paths(tree)]
                found.update(zip(names, trees.flatten(tree)[0], strict=True))
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    def call_on(self, batch: Any, offset: int | None = None) -> Call:
        if self.device is not None:
            batch = trees.map_tensors(lambda tensor: tensor.to(self.device), batch)
        args = (*self.shared, *batch) if isinstance(batch, (tuple, list)) else (*self.shared, batch)
        call = self.transform._bind(args, self.kwargs, len(self.shared))
        settings = replace(call.settings, progress=False)
        return replace(call, settings=settings, offset=offset, measured=self.measured)

    def calls(self, batches: Iterable[Any], first_sample: int = 0) -> Iterator[tuple[Any, Call]]:
        """Each batch and its call. A sample draws what it would in one call on all of them."""
        rows, samples = 0, first_sample
        origin, drawn = None, None
        for batch in batches:
            if any(reduction.kind == "pairs" for reduction in self.reductions):
                batch = trees.map_tensors(_safe_to_keep, batch)
            call = self.call_on(batch, rows)
            if call.split:
                origin = origin or call.rng.origin()
                call.rng.follow(origin, samples)
            yield batch, call
            if not call.split:
                call.rng.commit()
            elif call.rng.used:
                drawn = drawn or call.rng
            rows, samples = rows + call.layout.count, samples + (call.arguments.count or 0)
        if drawn is not None:
            drawn.commit()


def _safe_to_keep(tensor: Tensor) -> Tensor:
    """A loader may fill an array again, and we would not know."""
    return tensor.clone() if torch_private.is_lent(tensor) else tensor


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
