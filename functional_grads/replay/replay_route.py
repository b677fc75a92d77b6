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
from ..reduce.totals import Sum
from . import padding
from .cache import Replays
from .recording import STATIC, Recording
from .request import Request, Trial, difference, digest

Bind = Callable[..., Call]
"""A transform's `_bind`."""

_safely_padded: weakref.WeakSet[Recording] = weakref.WeakSet()


def result_of(bind: Bind, arguments: Any, prepared: Callable[[Call], Call]) -> Any:
    return driver.result(prepared(bind(*arguments)))


@dataclass
class Bound:
    """How a compiled transform was called. With a call, it gives the route."""

    replays: Replays
    bind: Bind
    args: Any
    kwargs: Any
    shared: int | None
    sizes: padding.Sizes | None
    capacity: int | None
    """The size to pad the batch to, if any."""

    def __call__(self, call: Call) -> Replayed:
        return Replayed(call, self)


class Replayed(AllAtOnce):
    name = "replay"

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
        recording, (values, aux, notes), closed = self._replayed(self._request(run.asked))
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
            if isinstance(own := call.reductions[n], Sum)
            and own.weights is not None
            and offset is None
        }
        if bound.capacity is not None:
            if shared is None and len(args) == 1 and not trees.tensors(kwargs):
                shared = 0  # a lone argument is batched
            args, kwargs = padding.padded(call.arguments, bound.capacity)
        work = partial(_values_of, bound.bind, shared, places, offset)
        arguments = (tuple(args), dict(kwargs), weights)
        request = Request(
            ("values", shared, places, offset), arguments, work, call.autograd_state, call.rng
        )
        request.keeps_rows = call.findings.outputs is None
        return request

    def _replayed(self, request: Request) -> tuple[Recording, Any, Any]:
        found, sizes = self.bound.replays.run(request), self.bound.sizes
        if self.bound.capacity is not None and sizes and found[0] not in _safely_padded:
            args, kwargs, weights = request.arguments
            none = {padding.WEIGHTS: torch.zeros_like(kwargs[padding.WEIGHTS])}
            of_zeros, *_ = Trial(request).run((args, {**kwargs, **none}, weights))
            reductions = [self.call.reductions[n] for n in request.name[2]]  # type: ignore[index]
            if found[0].couples or not padding.ignores_zero_rows(reductions, of_zeros):
                sizes.can_pad = False
                raise Unsupported("its batch cannot be padded")
            _safely_padded.add(found[0])
        return found

    # For `explain` and `check`

    def _as_called(self) -> Request:
        bound, call = self.bound, self.call
        if bound.shared is None and bound.capacity is None:
            work = partial(result_of, bound.bind)
            return Request("result", (bound.args, bound.kwargs), work, call.autograd_state)
        own = [r for r in call.reductions if bound.shared is None or r.kind != "pairs"]
        if not own:
            raise Unsupported("it pairs rows of different batches")
        return self._request(own)

    def plan(self, run: Any) -> tuple[int, int]:
        recording, *_ = self._replayed(self._as_called())
        call, capacity = self.call, self.bound.capacity
        plan = explain(replace(call, settings=replace(call.settings, shortcut=None)))
        self._notes = [
            f"{recording.operations} operations of the {plan.route} route, {recording.note}",
            *([f"the batch is padded to {capacity} samples"] if capacity else []),
            *plan.why.splitlines(),
        ]
        return plan.chunk_size, plan.peak_bytes

    def notes(self) -> list[str]:
        return self._notes

    def error(self) -> float | None:
        """How far the replay is from the eager call; None if there is no replay."""
        try:
            replayed = digest(self._replayed(request := self._as_called())[1])
        except Unsupported:
            return None
        return difference(replayed, digest(Trial(request).run()))


def _values_of(
    bind: Bind,
    shared: int | None,
    places: Sequence[int],
    offset: int | None,
    arguments: Any,
    prepared: Any,
) -> tuple[Values, list[Any], list[dict[str, Any]]]:
    """The values, the aux leaves, and what each reduction has noted for its `finish`."""
    args, kwargs, weights = arguments
    call = replace(bind(args, kwargs, shared), offset=offset)
    if padding.WEIGHTS in kwargs:
        call = replace(call, fn=partial(padding.weighed, call.fn, call.has_aux))
    call = prepared(call)
    reductions = [Sum(weights[n]) if n in weights else call.reductions[n] for n in places]
    runner, values = driver.Run.of(call, reductions).differentiable_values()
    notes = [{n: v for n, v in vars(r).items() if type(v) in STATIC} for r in runner.reductions]
    if not call.has_aux:
        return values, [], notes
    aux = runner.aux(range(call.arguments.count or 0))
    return values, call.findings.aux.spec.flatten_up_to(aux), notes


class _Gathered(Aux):
    """The aux values of all the samples, as a replay gave them."""

    def __init__(self, spec: Any, leaves: list[Any]) -> None:
        super().__init__(split=False)
        self.spec, self._leaves = spec, leaves

    def missing(self, samples: Sequence[int]) -> list[int]:
        return []

    def leaves(self, samples: Sequence[int]) -> list[Any]:
        return self._leaves
