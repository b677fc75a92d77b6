"""The forward routes: results column by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.budget import keep_freed_pages
from ..engine.collect import Values
from ..engine.driver import Run
from ..engine.meter import measure
from ..engine.passes import Pass
from ..engine.recompute import pairing
from ..engine.route import AllAtOnce, Backward, Route
from ..errors import Unsupported
from ..interpreter import DefaultAutogradMode
from ..reduce.reduction import Reduction
from ..routes.pixels import PixelCall
from .jacobian import DoubleBackward, DualPass
from .tangent_basis import ESTIMATES, TangentBasis, bases_of, columns_needed


class ByColumns(Route):
    """What the forward routes share: bases in, values out, and how to differentiate those."""

    name = "forward"

    def __init__(self, call: PixelCall, reductions: Sequence[Reduction]) -> None:
        self.call, self.asked = call, reductions
        keep_freed_pages()
        self.columns, self.direct = columns_needed(reductions, call.leaves)
        self._read: list[list[tuple[TangentBasis, Tensor]]] = []
        self._spreads: dict[int, Tensor] = {}
        """For each estimate, by its place, the standard error of its squares."""

    def values(self, run: Run, raw: Callable[..., Tensor]) -> Values:
        """`raw(reduction, basis, read)` is what each basis finishes."""
        found = []
        for place, (reduction, own) in enumerate(zip(run.reductions, self._read, strict=True)):
            values = [basis.finish(raw(reduction, basis, read)) for basis, read in own]
            if isinstance(reduction, ESTIMATES):
                value = values[0].detach()
                spread = self._spreads[place] if place in self._spreads else torch.zeros_like(value)
                of_norms = not reduction.paired
                values.append(
                    torch.where(value == 0, 0, spread / (2 * value)) if of_norms else spread
                )
            found.append(values)
        return found

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward | None:
        """A backward pass goes column by column too, where rows would be far too many."""
        if not self._read or self.call.flags.only_plainly:
            return None
        call, bases = self.call, [basis for basis, _ in self._read[place]]

        def share(n: int, sample: int, column: int, inputs: Any, cotangents: Any) -> Tensor:
            return _share(call, bases[n], sample, column, inputs, cotangents[n : n + 1])

        def parts() -> Iterator[Any]:
            for n, basis in enumerate(bases):
                for sample in call.samples:
                    yield from (partial(share, n, sample, c) for c in range(basis.columns))

        def finish(reads: list[Tensor]) -> list[Tensor]:
            found = [basis.finish(read) for basis, read in zip(bases, reads, strict=True)]
            return found + values[len(found) :]

        # An estimate's gradient is that of the plain estimate, which has the same mean.
        return Backward([read for _, read in self._read[place]], parts, finish)


def _share(
    call: PixelCall,
    basis: TangentBasis,
    sample: int,
    column: int,
    inputs: list[Tensor],
    cotangents: list[Tensor],
) -> Tensor:
    with DefaultAutogradMode():
        jacobian = DoubleBackward(
            Pass(call.with_inputs(inputs), [sample], vmap_safe=True, create_graph=True)
        )
        (pushed,) = jacobian.push(basis.tangents(slice(column, column + 1)))
    if basis.squared:
        squares = basis.squares(list(call.rows_of(sample)))
        return pairing([squares.of(pushed[None])], [cotangents[0][squares.place]])
    own = torch.cat([cotangents[0][rows, column] for rows, _ in call.rows_of(sample)])
    return pairing([pushed], [own])


class Dual(ByColumns, AllAtOnce):
    """One column, from one evaluation on dual numbers."""

    def notes(self) -> list[str]:
        return ["1 column, from one evaluation on dual numbers"]

    def compute_all(self, run: Run) -> Values:
        if self.call.settings.memory is not None:
            self.plan(run)
        else:
            self._evaluate()
        return self.values(run, lambda _, __, read: read)

    def plan(self, run: Run) -> tuple[int, int]:
        cost, budget = measure(self._evaluate), self.call.budget
        return budget.size(1, cost), budget.peak(cost, 1)

    def _evaluate(self) -> None:
        call = self.call
        if self.asked[0].paired:
            raise Unsupported("blocks need the rows' shape beforehand")
        layout = call.layout_of([])  # the rows' shape is not known yet
        bases = bases_of(self.asked[0].bind(layout), layout)
        (tangents,) = [basis.tangents(slice(0, 1)) for basis in bases if basis.columns]
        samples = call.samples
        try:
            parts = [DualPass(call, sample, tangents, lenient=False).pushed for sample in samples]
            pushed = parts[0]
            if len(parts) > 1:
                pushed = pushed.new_empty(1, call.layout.count)
                for sample, part in enumerate(parts):
                    for rows, own in call.rows_of(sample):
                        pushed[:, rows] = part[:, own]
            if pushed.sum().isnan():
                raise Unsupported("a tangent is NaN")
        except (Exception, Unsupported):  # the fallback decides whether it steps down
            call.findings.aux.forget(range(call.arguments.count or 1))
            call.memo[Dual, type(call)] = "fails"
            raise
        self._read = [[(r, _kept(r, pushed[: r.columns].to(layout.device))) for r in bases]]


def _kept(basis: TangentBasis, pushed: Tensor) -> Tensor:
    pushed = pushed.to(basis.dtype)
    return pushed.square().sum(0) if basis.squared else pushed.T.contiguous()
