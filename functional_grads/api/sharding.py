"""A public call whose weights are DTensors.

Under `fully_shard`, the transform runs as it always does, on stand-ins for the weights
(`engine/gathered.py`) and for its totals (`engine/scattered.py`), while the ranks help each other
(`engine/rounds.py`). Tensor-parallel ranks share their samples, and the loop runs on the DTensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_private, trees
from ..engine.distributed import without_derivatives
from ..engine.gathered import Blocks, Deferred
from ..engine.rounds import Rounds
from ..engine.scattered import (
    LIKE_THE_WEIGHTS,
    RankTotal,
    Scattered,
    ShardedTotal,
    like_the_weights,
)
from ..errors import warn
from ..interpreter import Neutral, sharded, substituted
from ..reduce.base import Reduction
from ..reduce.option import replacements, unpack
from ..reduce.totals import Sum
from ..routes.groups import Seen
from ..rows import Layout
from .arguments import flattened

group_ids: ContextVar[list[Tensor]] = ContextVar("group_ids")
"""Where a call with `groups` leaves its ids, if other ranks add to its totals."""

Named = list[tuple[str, Any]]


def aware(transform: Any, way: str, work: Callable[..., Any]) -> Callable[..., Any]:
    """`work`, for arguments that may hold DTensors.

    `way` is "call", or the name of another way to call `transform`, such as "stream".
    """
    possible = dist.is_available() and dist.is_initialized()
    return partial(_run, transform, way, work) if possible else work


def _run(transform: Any, way: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inner = getattr(transform, "_transform", transform)
    fn = getattr(inner._fn, "__self__", inner._fn)
    given = _by_container((args, kwargs))
    owners = list(map(sharded.owner_of, given))
    if isinstance(fn, nn.Module) and sharded.blocks_of(fn) and not sharded.in_transform.get():
        sharded.register(fn)
        owners.append((fn, []))
    with _setting(sharded.in_transform, True):
        if any(model is not None and sharded.blocks_of(model) for model, _ in owners):
            with Neutral(torch.is_grad_enabled()):
                call = _Sharded(transform, inner, way, owners, args, kwargs)
            return call.run(work)
        if not given:
            return work(*args, **kwargs)
        whole = _in_reductions(inner, lambda tensor: tensor.full_tensor())
        with _setting(replacements, whole):
            result = work(*args, **kwargs)
    if way != "call":
        return result
    weights = [t if sharded.is_dtensor(t) else None for t in _differentiated(inner, args)]

    def distributed(reduction: Reduction, value: Any) -> Any:
        like = isinstance(reduction, LIKE_THE_WEIGHTS) and weights
        return like_the_weights(value, weights, whole=True) if like else value

    return _each_result(inner, result, distributed)


class _Sharded:
    """One call on a model under `fully_shard`."""

    def __init__(
        self,
        transform: Any,
        inner: Any,
        way: str,
        owners: list[tuple[Any, Named]],
        args: Any,
        kwargs: Any,
    ) -> None:
        self.transform, self.inner, self.way = transform, inner, way
        models = [model for model in dict.fromkeys(m for m, _ in owners) if model is not None]
        for model in models:
            sharded.reshard(model)
        own = {
            m: [(n, p) for n, p in m.named_parameters() if sharded.is_dtensor(p)] for m in models
        }
        every = [
            weight for named in (*own.values(), *(n for _, n in owners)) for _, weight in named
        ]
        self.rounds = Rounds(every[0].device_mesh, transform.__name__)
        self.blocks, self.stand_ins = Blocks(self.rounds), dict[int, Tensor]()
        self.outline = [tuple(weight.shape) for weight in every]
        for model, named in owners:
            self._add(model, named)
        picked = [t for t in _differentiated(inner, args) if sharded.is_dtensor(t)]
        self.aliases: list[tuple[Tensor, Tensor]] = []
        for model, named in own.items():
            taken = {n for m, given in owners if m is model for n, t in given if _among(t, picked)}
            self._add(model, [pair for pair in named if pair[0] not in taken])
            self._add(model, [pair for pair in named if pair[0] in taken], self._caution)
            self.aliases += [(weight, self.stand_ins[id(weight)]) for _, weight in named]
        self.args, self.kwargs = trees.map_tensors(self._stand_in, (args, kwargs))
        self.replacements = _in_reductions(inner, self._stand_in)
        self.totals: dict[int, RankTotal] = {}
        if picked and way in ("call", "explain"):
            self._scatter_totals({id(self.stand_ins[id(t)]): t for t in picked})
        self.ids: list[Tensor] = []
        tensors = trees.tensors((args, kwargs)) if torch.is_grad_enabled() else []
        self.trained = [tensor for tensor in tensors if tensor.requires_grad]
        self.warned = False

    def _add(self, model: Any, named: Named, on_use: Callable[..., None] | None = None) -> None:
        """Stand-ins for some of a model's weights, block by block."""
        blocks = {} if model is None else sharded.blocks_of(model)
        by_block: dict[str | None, Named] = defaultdict(list)
        for name, weight in named:
            if id(weight) not in self.stand_ins:
                prefix = max(filter(name.startswith, blocks), key=len, default=None)
                by_block[prefix].append((name, weight))
        for _, weight in by_block.pop(None, []):
            self._stand_in(weight)
        for prefix, members in by_block.items():
            dtype = torch_private.precision_policy(blocks[prefix or ""]).param_dtype
            weights = [weight for _, weight in members]
            found = self.blocks.add(
                weights, prefix, dtype, on_use and partial(on_use, members[0][0])
            )
            self.stand_ins.update(zip(map(id, weights), found, strict=True))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if sharded.is_dtensor(tensor) and id(tensor) not in self.stand_ins:
            (self.stand_ins[id(tensor)],) = self.blocks.add([tensor])
        return self.stand_ins.get(id(tensor), tensor)

    def _caution(self, name: str) -> None:
        if not self.warned:
            self.warned = True
            warn(
                f"`fn` uses the module's own `{name}` or its neighbours outside `f`, where they "
                "are constants, so the rows miss that part of the gradient. Use `params`; if "
                "constants are meant, detach those."
            )

    def _scatter_totals(self, weights: dict[int, Any]) -> None:
        for reduction in unpack(self.inner._options.get("reduce"), self.rounds.owner):
            if (
                reduction.kind == "total"
                and not reduction.paired
                and id(reduction) not in self.totals
            ):
                own = self.replacements.get(id(reduction), reduction)
                by_leaf = isinstance(own, LIKE_THE_WEIGHTS)
                total = (
                    ShardedTotal(own, self.blocks, weights)
                    if by_leaf
                    else RankTotal(own, self.blocks)
                )
                self.totals[id(reduction)] = total
                self.replacements[id(reduction)] = Scattered(own, total)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.rounds.running())
            stack.callback(self.blocks.release)
            stack.enter_context(_setting(sharded.in_transform, True))
            stack.enter_context(_setting(replacements, self.replacements))
            stack.enter_context(_setting(group_ids, self.ids))
            stack.enter_context(substituted(self.aliases))
            stack.enter_context(torch.no_grad())
            yield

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
            if getattr(self.transform, "_group", None) is None:  # or else it has looked
                seen = Seen()
                for ids in self.rounds.everyones(
                    torch.cat(self.ids).unique() if self.ids else None
                ):
                    seen.add(ids, "another rank")
            pairs = zip(self.totals.items(), layouts, strict=True)
            with Neutral(False):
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
        own = self.outline, len(self.stand_ins), [type(t.reduction) for t in self.totals.values()]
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

    def _layout(self, total: RankTotal) -> Layout:
        if (layout := total.layout) is None:  # this rank had no batch
            argnums = self.inner._options["argnums"]
            given = flattened(self.rounds.owner, self.args, {}, argnums)
            return Layout(given.leaves(), given.tree(given.differentiated), given.tree, [])
        if isinstance(total.reduction, Sum) and layout.offset is not None:
            total.reduction.require_length(layout, len(total.rows))
        return layout


def _plain(result: Any) -> Any:
    """With the values of any weights that `fn` has returned as aux."""
    if not any(isinstance(tensor, Deferred) for tensor in trees.tensors(result)):
        return result
    return trees.map_tensors(lambda t: t.clone() if isinstance(t, Deferred) else t, result)


def _by_container(tree: Any) -> list[Named]:
    """The DTensors with their keys, for each container that holds any."""
    leaves, spec = trees.flatten(tree)
    if not any(map(sharded.is_dtensor, leaves)):
        return []
    found: dict[Any, Named] = defaultdict(list)
    for path, leaf in zip(spec.paths(), leaves, strict=True):
        if sharded.is_dtensor(leaf):
            found[path[:-1]].append((str(path[-1]), leaf))
    return list(found.values())


def _differentiated(inner: Any, args: Sequence[Any]) -> list[Tensor]:
    """None, if some are in the batches of `over_batches`."""
    argnums = inner._options["argnums"]
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    return trees.tensors([args[n] for n in numbers if -len(args) <= n < len(args)])


def _among(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return any(tensor is other for other in tensors)


def _in_reductions(inner: Any, fn: Callable[[Any], Tensor]) -> dict[int, Reduction]:
    """By their ids, the reductions that hold DTensors, with `fn` of each in its place."""
    return {
        id(reduction): trees.map_tensors(lambda t: fn(t) if sharded.is_dtensor(t) else t, reduction)
        for reduction in unpack(inner._options.get("reduce"), inner.__name__)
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
