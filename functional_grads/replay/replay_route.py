"""The replay as a route, which gives a call's values. `over_batches` and padded batches take it.

A call on its own needs no more than its result, and replays that without being bound at all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from .. import trees
from ..engine import driver
from ..engine.arguments import Aux
from ..engine.call import Call
from ..engine.check import explain
from ..engine.chunks import Values
from ..engine.route import AllAtOnce, Backward
from ..errors import Unsupported
from ..reduce.reduction import Reduction
from ..reduce.totals import Weighted
from . import padding
from .cache import Replays
from .recording import STATIC, Recording
from .request import Request, Trial, difference, digest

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
    sizes: padding.Sizes | None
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
            values = [padding.cut(r, v, count) for r, v in zip(run.reductions, values, strict=True)]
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
            args, kwargs = padding.padded(call.arguments, bound.capacity)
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
        weights = request.rebuilt(request.tensors, request.functions)[2][padding.WEIGHTS]
        none = [torch.zeros_like(t) if t is weights else t for t in request.tensors]
        reductions = [self.call.reductions[n] for n in request.name[1]]  # type: ignore[index]
        return padding.ignores_zero_rows(reductions, Trial(request).run(none)[0])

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
    weighed = padding.Weighed(call.fn, call.has_aux)
    call = prepared(replace(call, fn=weighed) if padding.WEIGHTS in kwargs else call)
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
