"""The replay as a route, which gives a call's values. `over_batches` and padded batches take it.

A call on its own needs no more than its result, and replays that without being bound at all.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..engine import driver
from ..engine.arguments import Arguments, Aux
from ..engine.call import AllAtOnce, Backward, Call, Reductions
from ..engine.check import explain
from ..engine.chunks import Values
from ..errors import Unsupported
from ..interpreter import current
from ..reduce.reduction import Reduction
from ..reduce.totals import Weighted
from .cache import Replays
from .recording import STATIC, Recording, Request, Trial, difference, digest

_SUM_WEIGHTS = "weights of the sums"
"""A keyword that no function can have."""
_safely_padded: weakref.WeakSet[Recording] = weakref.WeakSet()


def result_of(transform: Any, args: Any, kwargs: Any, prepared: Callable[[Call], Call]) -> Any:
    return driver.result(prepared(transform._bind(args, kwargs)))


@dataclass
class Bound:
    """How a compiled transform was called. With a call, it gives the route."""

    replays: Replays
    transform: Any
    """The eager one."""
    args: Any
    kwargs: Any
    shared: int | None
    sizes: Sizes | None
    capacity: int | None
    """The size to pad the batch to, if any."""

    def __call__(self, call: Call) -> Replayed:
        return Replayed(call, self)


class Replayed(AllAtOnce):
    name, explains = "replay", False

    def __init__(self, call: Call, bound: Bound) -> None:
        self.call, self.bound = call, bound

    def compute_all(self, run: Any) -> Values:
        if run.create_graph:
            raise Unsupported("its rows must keep their graph")
        if not run.keeps:
            raise Unsupported("only some of its rows are wanted")
        call, count = self.call, self.call.arguments.count or 0
        if not all(any(asked is own for own in call.reductions) for asked in run.asked):
            raise Unsupported("the rows are wanted for another reduction than the transform's")
        recording, (values, aux, notes, _), closed = self._replayed(self._request(run.asked))
        for reduction, noted in zip(run.reductions, notes, strict=True):
            state = vars(reduction)
            state.update({name: note for name, note in noted.items() if state.get(name) is None})
        if self.bound.capacity is not None:
            values = [cut(r, v, count) for r, v in zip(run.reductions, values, strict=True)]
            aux = [leaf if leaf is None else leaf[:count] for leaf in aux]
        findings, self._values = call.findings, values
        findings.reached, findings.outputs = recording.reached, findings.outputs or recording.rows
        findings.aux = _Gathered(recording.aux, aux)
        findings.close_over(closed)
        return [[value.detach() for value in own] for own in values]

    def backward(self, run: Any, place: int, values: Any) -> Backward:
        """The replayed values have a backward pass of their own."""
        return Backward([], list, lambda _: self._values[place])

    def _request(self, asked: Sequence[Reduction]) -> Request:
        call, bound = self.call, self.bound
        args, kwargs, shared = bound.args, bound.kwargs, bound.shared
        places = tuple(n for n, own in enumerate(call.reductions) if any(own is r for r in asked))
        # An estimate's probes depend on which rows these are. Those of losses need no probes.
        offset = call.offset if bound.sizes is None and not all(r.exact for r in asked) else None
        weights = {  # this batch's, which a recording must not freeze
            n: own.bind(call.layout).flat  # type: ignore[attr-defined]
            for n in places
            if isinstance(own := call.reductions[n], Weighted)
            and own.weights is not None
            and offset is None
        }
        if bound.capacity is not None:
            if shared is None and len(args) == 1 and not trees.tensors(kwargs):
                shared = 0  # a lone argument is batched
            args, kwargs = padded(call.arguments, bound.capacity)
        work, kwargs = (
            partial(_values_of, shared, places, offset),
            {**kwargs, _SUM_WEIGHTS: weights},
        )
        return Request((shared, places, offset), work, bound.transform, args, kwargs, call)

    def _replayed(self, request: Request, insist: bool = False) -> tuple[Recording, Any, Any]:
        found, sizes = self.bound.replays.run(request, insist=insist), self.bound.sizes
        recording, result, _ = found
        if self.bound.capacity is not None and sizes and recording not in _safely_padded:
            hidden = recording.couples or recording.is_foreign or result[3]
            if hidden or not self._ignores_padding(request):
                sizes.can_pad = False
                raise Unsupported("its batch cannot be padded")
            _safely_padded.add(recording)
        return found

    def _ignores_padding(self, request: Request) -> bool:
        weights = request.rebuilt(request.tensors, request.functions)[2][WEIGHTS]
        none = [torch.zeros_like(t) if t is weights else t for t in request.tensors]
        reductions = [self.call.reductions[n] for n in request.name[1]]  # type: ignore[index]
        return ignores_zero_rows(reductions, Trial(request).run(none)[0])

    # For `explain` and `check`

    def _as_called(self) -> Request:
        bound, call = self.bound, self.call
        if bound.shared is None and bound.capacity is None:
            return Request("result", result_of, bound.transform, bound.args, bound.kwargs, call)
        own = [r for r in call.reductions if bound.shared is None or r.kind != "pairs"]
        if not own:
            raise Unsupported("it pairs rows of different batches")
        return self._request(own)

    def plan(self, run: Any) -> tuple[int, int]:
        replay = self._replayed(self._as_called(), insist=True)[0].replay
        call, capacity = self.call, self.bound.capacity
        plan = explain(replace(call, settings=replace(call.settings, shortcut=None)))
        self._notes = [
            f"{replay.operations} operations of the {plan.route} route, {replay.note}",
            *([f"the batch is padded to {capacity} samples"] if capacity else []),
            *plan.why.splitlines(),
        ]
        return plan.chunk_size, plan.peak_bytes

    def notes(self) -> list[str]:
        return self._notes

    def error(self) -> float | None:
        """How far the replay is from the eager call; None if there is no replay."""
        try:
            replayed = digest(self._replayed(request := self._as_called(), insist=True)[1])
        except Unsupported:
            return None
        return difference(replayed, digest(Trial(request).run()))


def _values_of(
    shared: int | None,
    places: Sequence[int],
    offset: int | None,
    transform: Any,
    args: Any,
    kwargs: Any,
    prepared: Any,
) -> tuple[Values, list[Any], list[dict[str, Any]], bool]:
    """The values, the aux leaves, what each reduction has noted for its `finish`, and whether the
    function of a padded batch has backward code."""
    weights = kwargs.pop(_SUM_WEIGHTS)
    call = replace(transform._bind(args, kwargs, shared), offset=offset)
    weighed = Weighed(call.fn, call.has_aux)
    call = prepared(replace(call, fn=weighed) if WEIGHTS in kwargs else call)
    every: list[Any] = call.reductions
    reductions = [
        replace(every[n], weights=weights[n]) if n in weights else every[n] for n in places
    ]
    run, values = driver.Run.of(call, reductions).differentiable_values()
    notes = [{n: v for n, v in vars(r).items() if type(v) in STATIC} for r in run.reductions]
    aux = []
    if call.has_aux:
        tree = run.aux(range(call.arguments.count or 0))
        aux = call.findings.aux.spec.flatten_up_to(tree)
    return values, aux, notes, weighed.has_backward_code


class _Gathered(Aux):
    """The aux values of all the samples, as a replay gave them."""

    def __init__(self, spec: Any, leaves: list[Any]) -> None:
        super().__init__(split=False)
        self.spec, self._leaves = spec, leaves

    def missing(self, samples: Sequence[int]) -> list[int]:
        return []

    def leaves(self, samples: Sequence[int]) -> list[Any]:
        return self._leaves


# Batches whose size keeps changing, as under Poisson sampling, share one recording. A batch is
# filled up with copies of its last sample. Their losses are weighed by zero, so that they add
# nothing to a total, and their rows are cut off.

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


def ignores_zero_rows(reductions: Reductions, of_zeros: Sequence[list[Tensor]]) -> bool:
    """From the values with every weight zero. A total must be a plain sum over the rows."""
    totals = [(r, own) for r, own in zip(reductions, of_zeros, strict=True) if r.kind == "total"]
    return all(r.additive(own) == len(own) and not any(v.any() for v in own) for r, own in totals)


def cut(reduction: Reduction, values: list[Tensor], count: int) -> list[Tensor]:
    if reduction.kind == "pairs":
        return [value[(slice(count),) * value.dim()].contiguous() for value in values]
    return values if reduction.kind == "total" else reduction.select(values, slice(0, count))
