"""The forward routes: results column by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine import Cost, Meter, recomputed
from ...engine.heap import keep_freed_pages
from ...engine.job import Route, Sink
from ...engine.recompute import pairing
from ...engine.runner import Runner
from ...errors import Unsupported
from ...interpreter import Neutral
from ...reduce.base import Reduction
from ...reduce.estimate import NormEstimate
from ..passes import Pass
from ..pixels import PixelProblem
from .jacobian import DoubleBackward, DualPass
from .tangent_basis import TangentBasis, bases_of, columns_needed


class ByColumns(Route):
    """What the forward routes share: bases in, values out, and how to differentiate those."""

    name = "forward"

    def __init__(self, call: PixelProblem, reductions: Sequence[Reduction]) -> None:
        self.call = call
        keep_freed_pages()
        self.columns, self.direct = columns_needed(reductions, call.leaves)
        self._read: list[list[tuple[TangentBasis, Tensor]]] = []
        self._spreads: dict[int, Tensor] = {}
        """For each estimate, by its place, the standard error of its squares."""

    def values(self, runner: Runner, raw: Callable[..., Tensor]) -> list[list[Tensor]]:
        """`raw(reduction, basis, read)` is what each basis finishes."""
        found = []
        for place, (reduction, own) in enumerate(zip(runner.reductions, self._read, strict=True)):
            values = [basis.finish(raw(reduction, basis, read)) for basis, read in own]
            if isinstance(reduction, NormEstimate):
                value = values[0].detach()
                spread = self._spreads.get(place, torch.zeros_like(value))
                values.append(torch.where(value == 0, 0, spread / (2 * value)))
            found.append(values)
        return found

    def attach(self, runner: Runner) -> list[list[Tensor]] | None:
        """A backward pass goes column by column too, where rows would be far too many."""
        if not self._read or self.call.flags.only_plainly:
            return None
        call = self.call

        def differentiable(reduction: Reduction, basis: TangentBasis, read: Tensor) -> Tensor:
            def parts() -> Iterator[Any]:
                for sample in call.samples:
                    for column in range(basis.columns):
                        yield partial(_share, call, basis, sample, column)

            # An estimate's gradient is that of the plain estimate, which has the same mean.
            closed, autograd_states = list(call.closed.values()), [call.autograd_state]
            return recomputed([read], call.inputs, closed, parts, autograd_states, reduction.exact)[
                0
            ]

        return self.values(runner, differentiable)


def _share(
    call: PixelProblem,
    basis: TangentBasis,
    sample: int,
    column: int,
    inputs: list[Tensor],
    cotangents: list[Tensor],
) -> Tensor:
    with Neutral():
        jacobian = DoubleBackward(
            Pass(call.with_inputs(inputs), [sample], vmap_safe=True, create_graph=True)
        )
        (pushed,) = jacobian.push(basis.tangents(slice(column, column + 1)))
    own = torch.cat([cotangents[0][rows] for rows, _ in call.rows_of(sample)])
    return (
        pairing([pushed.square()], [own]) if basis.squared else pairing([pushed], [own[:, column]])
    )


class Dual(ByColumns):
    """One column, from one evaluation on dual numbers."""

    def notes(self) -> list[str]:
        return ["1 column, from one evaluation on dual numbers"]

    def whole(self, runner: Runner) -> list[list[Tensor]]:
        if runner.settings.memory is not None:
            self.sizing(runner)
        else:
            self._evaluate(runner.asked[0])
        return self.values(runner, lambda _, __, read: read)

    def sizing(self, runner: Runner) -> tuple[int, int]:
        with Meter() as meter:
            self._evaluate(runner.asked[0])
        cost, device = Cost(meter.main.peak, 0), self.call.device
        return runner.settings.size(1, cost, device), cost.peak(1, device)

    def _evaluate(self, reduction: Reduction) -> None:
        call = self.call
        layout = call.layout_of([])  # the rows' shape is not known yet
        try:
            bases = bases_of(reduction.bind(layout), layout)
        except (ValueError, TypeError) as error:
            raise error from None
        (tangents,) = [basis.tangents(slice(0, 1)) for basis in bases if basis.columns]
        try:
            pushed = DualPass(call, 0, tangents, lenient=False).pushed
            if pushed.sum().isnan():
                raise Unsupported("a tangent is NaN")
        except (Exception, Unsupported):  # the fallback decides whether it steps down
            call.aux.forget([0])
            call.memo[Dual] = "fails"
            raise
        self._read = [[(r, _kept(r, pushed[: r.columns].to(layout.device))) for r in bases]]

    def prepare(self) -> None:
        raise Unsupported("dual numbers give all rows at once")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()


def _kept(basis: TangentBasis, pushed: Tensor) -> Tensor:
    pushed = pushed.to(basis.dtype)
    return pushed.square().sum(0) if basis.squared else pushed.T.contiguous()
