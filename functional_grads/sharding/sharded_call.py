"""A public call whose weights are DTensors.

Under `fully_shard`, the transform runs as it always does, on stand-ins for the weights
(`lazy_weights.py`) and for its totals (`scattered_totals.py`), while the ranks help each other
(`collectives.py`). Tensor-parallel ranks share their samples, and the loop runs on the DTensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import trees
from ..engine.binding import flattened
from ..engine.options import replacements, unpack
from ..interpreter import DefaultAutogradMode, sharded, substituted
from ..reduce.reduction import Reduction
from ..reduce.totals import Sum
from ..routes.groups import Seen
from ..rows import Layout
from . import collectives, scattered_totals
from .lazy_weights import LazyWeight, ShardedWeights
from .ranks import without_derivatives

group_ids: ContextVar[list[Tensor]] = ContextVar("group_ids")
"""Where a call with `groups` leaves its ids, if other ranks add to its totals."""


def is_possible() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_involved(arguments: Any) -> bool:
    """Inside `aware` work: whether its weights are sharded or tensor-parallel."""
    return is_possible() and bool(collectives.current.get() or _by_container(arguments))


def aware(transform: Any, way: str, work: Callable[..., Any]) -> Callable[..., Any]:
    """`work`, for arguments that may hold DTensors.

    `way` is "call", or the name of another way to call `transform`, such as "stream".
    """
    return partial(_run, transform, way, work) if is_possible() else work


def _run(transform: Any, way: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inner = getattr(transform, "_transform", transform)
    fn = getattr(inner._fn, "__self__", inner._fn)
    ordinary = partial(
        DefaultAutogradMode, torch.is_grad_enabled()
    )  # DTensors fail in inference mode
    with ordinary():
        given = list(map(sharded.owner_of, _by_container((args, kwargs))))
    if isinstance(fn, nn.Module) and not sharded.in_transform.get() and sharded.blocks_of(fn):
        sharded.register(fn)
        given.append((fn, []))
    if any(model is not None and sharded.blocks_of(model) for model, _ in given):
        with ordinary():
            call = _Sharded(transform, inner, way, given, args, kwargs)
        return call.run(work)
    with _setting(sharded.in_transform, True):
        if not given:
            return work(*args, **kwargs)
        with ordinary():
            whole = _in_reductions(inner, lambda tensor: tensor.full_tensor())
        with _setting(replacements, whole):
            result = work(*args, **kwargs)
    weights = [t if sharded.is_dtensor(t) else None for t in _differentiated(inner, args)]

    def placed(reduction: Reduction, value: Any) -> Any:
        like = isinstance(reduction, scattered_totals.LIKE_THE_WEIGHTS)
        return scattered_totals.like_the_weights(value, weights, whole=True) if like else value

    with ordinary():
        return _each_result(inner, result, placed) if way == "call" and weights else result


class _Sharded:
    """One call on a model under `fully_shard`. `inner` is the transform in any `over_batches`."""

    def __init__(
        self, transform: Any, inner: Any, way: str, given: Any, args: Any, kwargs: Any
    ) -> None:
        self.transform, self.inner, self.way = transform, inner, way
        picked = list(filter(sharded.is_dtensor, _differentiated(inner, args)))
        weights = self.weights = ShardedWeights(given, picked, transform.__name__)
        self.rounds = weights.blocks.rounds
        self.args, self.kwargs = trees.map_tensors(weights.stand_in, (args, kwargs))
        self.replacements = _in_reductions(inner, weights.stand_in)
        self.totals: dict[int, scattered_totals.RankTotal] = {}
        self.ids: list[Tensor] = []
        tensors = trees.tensors((args, kwargs)) if torch.is_grad_enabled() else []
        self.trained = [tensor for tensor in tensors if tensor.requires_grad]
        if not picked or way not in ("call", "explain"):
            return
        by_stand_in = {id(weights.stand_in(weight)): weight for weight in picked}
        for key, reduction in {id(own): own for own in _reductions(inner)}.items():
            if reduction.kind == "total" and not reduction.paired:
                own = self.replacements.get(key, reduction)
                self.totals[key] = scattered_totals.total_of(own, weights.blocks, by_stand_in)
                self.replacements[key] = scattered_totals.Scattered(own, self.totals[key])

    @contextmanager
    def _running(self) -> Iterator[None]:
        with (
            self.rounds.running(),
            _setting(sharded.in_transform, True),
            _setting(replacements, self.replacements),
            _setting(group_ids, self.ids),
            substituted(self.weights.of_models),
            torch.no_grad(),
        ):
            try:
                yield
            finally:
                self.weights.blocks.release()

    def run(self, work: Callable[..., Any]) -> Any:
        self._require_one_call()
        with self._running():
            result = work(*self.args, **self.kwargs)
            if self.way == "stream":
                return self._streamed(result)
            result = _plain(result)
            layouts = list(map(self._layout, self.totals.values())) if self.way == "call" else []
            self.rounds.finish()
        if layouts:
            self._require_separate_groups()
            pairs = zip(self.totals.items(), layouts, strict=True)
            with DefaultAutogradMode(False):
                sums = {key: total.result(layout) for (key, total), layout in pairs}
            result = _each_result(self.inner, result, lambda r, value: sums.get(id(r), value))
        return self._guarded(result) if self.way in ("call", "cross_gram") else result

    def _streamed(self, parts: Iterator[Any]) -> Iterator[Any]:
        with suppress(GeneratorExit):  # a rank that has had enough must still help the others
            while True:
                with self._running():
                    found = _plain(list(islice(parts, 1)))
                if not found:
                    break
                yield self._guarded(found.pop())
        with self._running():
            self.rounds.finish()

    def _guarded(self, result: Any) -> Any:
        refusal = f"{self.rounds.owner}: a result from sharded weights cannot be differentiated."
        return without_derivatives(result, self.trained, refusal) if self.trained else result

    def _require_one_call(self) -> None:
        own = (
            self.weights.shapes,
            self.rounds.offered,
            [type(t.reduction) for t in self.totals.values()],
        )
        if any(theirs != own for theirs in self.rounds.everyones(own)):
            raise ValueError(
                f"{self.rounds.owner}: the ranks have different sharded parameters, or different "
                "sums in `reduce`. Make the same call on every rank; only the samples may differ."
            )
        if self.totals and getattr(self.transform, "_store", None) is not None:
            raise ValueError(
                "over_batches: `store` cannot keep a sum of sharded weights. Take that in a call "
                "without `store`, and save it with torch.distributed.checkpoint."
            )

    def _require_separate_groups(self) -> None:
        looked = getattr(self.transform, "_group", None) is not None  # as `over_batches` then has
        seen, own = Seen(), torch.cat(self.ids).unique() if self.ids else None
        for ids in () if looked else self.rounds.everyones(own):
            seen.add(ids, "another rank")

    def _layout(self, total: scattered_totals.RankTotal) -> Layout:
        if (layout := total.layout) is None:  # this rank had no batch
            argnums = self.inner._options["argnums"]
            given = flattened(self.rounds.owner, self.args, {}, argnums)
            return Layout(given.leaves(), given.tree(given.differentiated), given.tree, [])
        if isinstance(total.reduction, Sum) and layout.offset is not None:
            total.reduction.require_length(layout, len(total.rows))
        return layout


def _plain(result: Any) -> Any:
    """With the values of any weights that `fn` has returned as aux."""
    if not any(isinstance(tensor, LazyWeight) for tensor in trees.tensors(result)):
        return result
    return trees.map_tensors(lambda t: t.clone() if isinstance(t, LazyWeight) else t, result)


def _by_container(tree: Any) -> list[sharded.Named]:
    """The DTensors with their keys, for each container that holds any."""
    leaves, spec = trees.flatten(tree)
    if not any(map(sharded.is_dtensor, leaves)):
        return []
    found: dict[Any, sharded.Named] = defaultdict(list)
    for path, leaf in zip(spec.paths(), leaves, strict=True):
        if sharded.is_dtensor(leaf):
            found[path[:-1]].append((str(path[-1]), leaf))
    return list(found.values())


def _differentiated(inner: Any, args: Sequence[Any]) -> list[Tensor]:
    """Less any that are in the batches of `over_batches`."""
    argnums = inner._options["argnums"]
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    return trees.tensors([args[n] for n in numbers if -len(args) <= n < len(args)])


def _reductions(inner: Any) -> list[Reduction]:
    return unpack(inner._options.get("reduce"), inner.__name__)


def _in_reductions(inner: Any, fn: Callable[[Any], Tensor]) -> dict[int, Reduction]:
    """By their ids, the reductions that hold DTensors, with `fn` of each in its place."""
    return {
        id(reduction): trees.map_tensors(lambda t: fn(t) if sharded.is_dtensor(t) else t, reduction)
        for reduction in _reductions(inner)
        if any(map(sharded.is_dtensor, trees.tensors(reduction)))
    }


def _each_result(inner: Any, result: Any, fn: Callable[[Any, Any], Any]) -> Any:
    """A transform's result, with `fn(reduction, value)` for each value."""

    def mapped(reduce: Any, value: Any) -> Any:
        if isinstance(reduce, Mapping):
            return {key: mapped(part, value[key]) for key, part in reduce.items()}
        return fn(reduce, value)

    reduce = inner._options.get("reduce")
    if inner._options.get("has_aux"):
        return mapped(reduce, result[0]), result[1]
    return mapped(reduce, result)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
