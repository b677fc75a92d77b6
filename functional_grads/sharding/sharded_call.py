"""A public call whose weights are DTensors.

Under `fully_shard`, the transform runs as it always does, on stand-ins for the weights
(`lazy_weights.py`) and for its totals (`scattered_totals.py`), while the ranks help each other.
Tensor-parallel ranks share their samples, and the loop runs on the DTensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import trees
from ..datasets.ranks import active, without_derivatives
from ..engine.arguments import flattened
from ..interpreter import DefaultAutogradMode, substituted
from ..reduce.totals import Weighted
from ..routes.groups import Seen
from ..rows import Layout
from ..trees import is_dtensor
from . import lazy_weights
from .lazy_weights import LazyWeight, ShardedWeights
from .scattered_totals import LIKE_THE_WEIGHTS, RankTotal, Scattered, ShardedTotal, like_the_weights

Work = Callable[[Any, tuple[Any, ...], Mapping[str, Any]], Any]
"""`(transform, args, kwargs) ->` a result."""


def is_possible() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_involved(arguments: Any) -> bool:
    """Whether the call that is under way has sharded or tensor-parallel weights."""
    return is_possible() and bool(any(r.offers for r in active.get()) or _by_container(arguments))


def run(transform: Any, way: str, work: Work, args: Any, kwargs: Any) -> Any:
    """`work(transform, args, kwargs)`, for arguments that may hold DTensors.

    `way` is "call", or the name of another way to call the transform, such as "stream".
    """
    inner = getattr(transform, "_transform", transform)  # what an `over_batches` runs
    fn, options = getattr(inner._fn, "__self__", inner._fn), inner._options
    argnums = trees.flatten(options["argnums"])[0]
    picked = trees.tensors([args[n] for n in argnums if -len(args) <= n < len(args)])
    with DefaultAutogradMode(torch.is_grad_enabled()):  # DTensors fail in inference mode
        given = list(map(lazy_weights.owner_of, _by_container((args, kwargs))))
        if (
            isinstance(fn, nn.Module)
            and not lazy_weights.in_transform.get()
            and lazy_weights.blocks_of(fn)
        ):
            lazy_weights.register(fn)
            given.append((fn, []))
        call = None
        if any(model is not None and lazy_weights.blocks_of(model) for model, _ in given):
            call = _FullySharded(transform, options, way, given, picked, (args, kwargs))
        elif given and "reduce" in options:
            transform = transform._with(reduce=_replaced(options["reduce"], _whole))
    if call is not None:
        return call.run(work)
    with _in_transform():
        result = work(transform, args, kwargs)
    if not given or way != "call" or not picked:
        return result

    def placed(reduction: Any, value: Any) -> Any:
        weights = [tensor if is_dtensor(tensor) else None for tensor in picked]
        like = isinstance(reduction, LIKE_THE_WEIGHTS)
        return like_the_weights(value, weights, whole=True) if like else value

    with DefaultAutogradMode(torch.is_grad_enabled()):
        return _each_result(placed, options.get("reduce"), options, result)


class _FullySharded:
    """One call on a model under `fully_shard`.

    Args:
        given: Sets of DTensors, each with the model that it is for, if that is known.
        picked: The differentiated tensors.
    """

    def __init__(
        self, transform: Any, options: Any, way: str, given: Any, picked: Any, arguments: Any
    ) -> None:
        self.options, self.way = options, way
        picked = list(filter(is_dtensor, picked))
        weights = self.weights = ShardedWeights(given, picked, transform.__name__)
        self.ranks = weights.ranks
        self.args, self.kwargs = trees.map_tensors(weights.stand_in, arguments)
        tensors = trees.tensors(arguments) if torch.is_grad_enabled() else []
        self.trained = [tensor for tensor in tensors if tensor.requires_grad]
        self.totals: list[RankTotal] = []
        self.ids: list[Tensor] = []
        """With `groups` and a total over the ranks: the ids of this rank's samples."""
        by_stand_in = {id(weights.stand_in(weight)): weight for weight in picked}

        def scattered(own: Any) -> Any:
            if own is None or own.kind != "total" or own.paired:
                return own
            if not all(map(weights.is_on_all_ranks, picked)):
                raise ValueError(
                    f"{transform.__name__}: some weights are sharded over only a part of the "
                    f"ranks, and may differ on the others, so {own} cannot add up all the ranks' "
                    "rows. Leave them out with make_pure's `select=`, or shard them on all ranks."
                )
            if isinstance(own, LIKE_THE_WEIGHTS):
                self.totals.append(ShardedTotal(own, weights, by_stand_in))
            else:
                self.totals.append(RankTotal(own, weights))
            return Scattered(own, self.totals[-1])

        self.reduce = _replaced(options.get("reduce"), weights.stand_in)
        if picked and way in ("call", "explain"):
            self.reduce = _each(scattered, self.reduce)
        self.transform = transform._with(reduce=self.reduce) if "reduce" in options else transform
        if self.totals and options.get("groups") is not None:
            self.transform = self.transform._with(groups=self._noted_groups)

    def run(self, work: Work) -> Any:
        self._require_one_call()
        with self._running():
            result = work(self.transform, self.args, self.kwargs)
            if self.way == "stream":
                return self._streamed(result)
            result = _plain(result)
            layouts = {t: self._layout(t) for t in self.totals} if self.way == "call" else {}
            self.ranks.finish()
        self.ranks.offers.clear()  # they hold sums, and refer back to this call

        def total(own: Any, value: Any) -> Any:
            return own.total.result(layouts[own.total]) if isinstance(own, Scattered) else value

        if layouts:
            seen = Seen()
            for ids in self.ranks.everyones(torch.cat(self.ids).unique() if self.ids else None):
                seen.add(ids, "another rank")
            with DefaultAutogradMode(False):
                result = _each_result(total, self.reduce, self.options, result)
        return self._guarded(result) if self.way in ("call", "cross_gram") else result

    @contextmanager
    def _running(self) -> Iterator[None]:
        of_models = substituted(self.weights.of_models)
        with self.ranks.running(), _in_transform(), of_models, torch.no_grad():
            try:
                yield
            finally:
                self.weights.release()

    def _streamed(self, parts: Iterator[Any]) -> Iterator[Any]:
        with suppress(GeneratorExit):  # a rank that has had enough must still help the others
            while True:
                with self._running():
                    found = _plain(list(islice(parts, 1)))
                if not found:
                    break
                yield self._guarded(found.pop())
        with self._running():
            self.ranks.finish()

    def _guarded(self, result: Any) -> Any:
        refusal = f"{self.ranks.owner}: a result from sharded weights cannot be differentiated."
        return without_derivatives(result, self.trained, refusal) if self.trained else result

    def _noted_groups(self, *args: Any, **kwargs: Any) -> Any:
        """The `groups=` option, as a function that keeps the ids."""
        groups = self.options["groups"]
        ids = groups(*args, **kwargs) if callable(groups) else groups
        # With a `group`, over_batches binds the other ranks' batches too, and checks by itself.
        if getattr(self.transform, "_group", None) is None:
            with suppress(TypeError, ValueError, RuntimeError):  # the transform says what is wrong
                self.ids.append(torch.as_tensor(ids).cpu())
        return ids

    def _require_one_call(self) -> None:
        own = self.weights.shapes, len(self.ranks.offers), [type(t.reduction) for t in self.totals]
        if any(theirs != own for theirs in self.ranks.everyones(own)):
            raise ValueError(
                f"{self.ranks.owner}: the ranks have different sharded parameters, or different "
                "sums in `reduce`. Make the same call on every rank; only the samples may differ."
            )
        if self.totals and getattr(self.transform, "_store", None) is not None:
            raise ValueError(
                "over_batches: `store` cannot keep a sum of sharded weights. Take that in a call "
                "without `store`, and save it with torch.distributed.checkpoint."
            )

    def _layout(self, total: RankTotal) -> Layout:
        if (layout := total.layout) is None:  # this rank had no batch
            given = flattened(self.ranks.owner, self.args, {}, self.options["argnums"])
            return Layout(given.leaves(), given.tree(given.differentiated), given.tree, [])
        if isinstance(total.reduction, Weighted) and layout.offset is not None:
            total.reduction.require_length(layout, len(total.rows))
        return layout


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor()


def _plain(result: Any) -> Any:
    """The result, with the values of any weights that `fn` has returned as aux."""
    if not any(isinstance(tensor, LazyWeight) for tensor in trees.tensors(result)):
        return result
    return trees.map_tensors(lambda t: t.clone() if isinstance(t, LazyWeight) else t, result)


def _by_container(tree: Any) -> list[lazy_weights.Named]:
    """The DTensors with their keys, for each container that holds any."""
    leaves, spec = trees.flatten(tree)
    if not any(map(is_dtensor, leaves)):
        return []
    found: dict[Any, lazy_weights.Named] = defaultdict(list)
    for path, leaf in zip(spec.paths(), leaves, strict=True):
        if is_dtensor(leaf):
            found[path[:-1]].append((str(path[-1]), leaf))
    return list(found.values())


def _replaced(reduce: Any, fn: Callable[[Any], Tensor]) -> Any:
    """A `reduce=` option, with `fn` of each DTensor that its reductions hold in its place."""
    if not any(map(is_dtensor, trees.tensors(reduce))):
        return reduce
    return trees.map_tensors(lambda t: fn(t) if is_dtensor(t) else t, reduce)


def _each(fn: Callable[..., Any], reduce: Any, *values: Any) -> Any:
    """`fn(reduction, *its values)` for each reduction in a `reduce=` option, in that form."""
    if isinstance(reduce, Mapping):
        return {key: _each(fn, own, *(v[key] for v in values)) for key, own in reduce.items()}
    return fn(reduce, *values)


def _each_result(fn: Callable[[Any, Any], Any], reduce: Any, options: Any, result: Any) -> Any:
    """`_each`, on a transform's result, which may come with aux."""
    if options.get("has_aux"):
        return _each(fn, reduce, result[0]), result[1]
    return _each(fn, reduce, result)


@contextmanager
def _in_transform() -> Iterator[None]:
    token = lazy_weights.in_transform.set(True)
    try:
        yield
    finally:
        lazy_weights.in_transform.reset(token)
