"""The narrow route. If `out = L z`, a row of `out` is a few rows of `z`, recombined:

    ‖J_i‖² = L_i (J_z J_zᵀ) L_iᵀ + ‖∂out_i / ∂(the leaves after z)‖²

So it takes a backward pass for each element of `z`, and small blocks of their Gram matrix.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...execution import Cost, Meter, chunks
from ...execution.job import Route, Sink
from ...execution.runner import Runner
from ...reduce.base import Reduction
from ...reduce.measures import Norm
from ...rows import Dense, Outer, Rows
from ...signals import Unsupported
from ..auxiliary import Aux
from ..forward.pushforward import Pushforward
from ..passes import Pass
from ..pixels import PixelProblem
from .cut import Cut, Recorder, find_cut
from .stencil import NoStencil, terms
from .tiles import Tiles

_FEWEST_ROWS = 256
_LEAST_GAIN = 1.5
_TILE = {"cpu": 64, "cuda": 256}  # elements: a Gram block's cost for each grows with their number


@dataclass
class _Analysis:
    """One evaluation, understood."""

    forward: Pass
    """With taps; its only output is the narrow tensor."""
    tiles: Tiles
    tail: dict[int, Tensor]
    """The squared norms for each leaf after the narrow point."""
    peak: int


class Narrow(Route):
    name = "narrow"

    @staticmethod
    def serves(reductions: Sequence[Reduction]) -> bool:
        return bool(reductions) and all(isinstance(reduction, Norm) for reduction in reductions)

    def __init__(self, problem: PixelProblem, reductions: Sequence[Any]) -> None:
        self.problem, self._note = problem, ""
        self.apart = any(reduction.per_leaf for reduction in reductions)

    def notes(self) -> list[str]:
        return [self._note]

    def whole(self, runner: Runner) -> list[list[Tensor]]:
        problem, squares = self.problem, None
        for sample in problem.samples:
            own = self._squares(self._analysed(sample))
            if squares is None:
                squares = own.new_empty(len(own), problem.layout.count)
            for rows, part in problem.rows_of(sample):
                squares[:, rows] = own[:, part]
        assert squares is not None
        reductions: Sequence[Any] = runner.reductions
        return [list(squares.sqrt()) if r.per_leaf else [squares.sum(0).sqrt()] for r in reductions]

    def sizing(self, runner: Runner) -> tuple[int, int]:
        try:
            analysis = self._analysed(0)
        finally:
            self.problem.spare = None
        return max(map(len, analysis.tiles.elements)), analysis.peak

    def prepare(self) -> None:
        raise Unsupported("the narrow point gives all norms at once")

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()

    def _analysed(self, sample: int) -> _Analysis:
        problem, settings, device = self.problem, self.problem.settings, self.problem.device
        count, key = problem.rows_each(True, False), (Narrow, problem.signature())
        if count < _FEWEST_ROWS or key in problem.memo:
            raise Unsupported(problem.memo.get(key, "there are few pixels"))
        try:
            with Meter() as meter:
                cut, index, weight, tail = self._stencil(sample, count)
                shape, narrow, cut.tensor = cut.tensor.shape, cut.tensor.detach(), torch.empty(0)
                forward = self._up_to(cut, sample, narrow)
                shared, opening = meter.main.live, meter.main.peak
                meter.main.peak = shared
                _gram(forward, torch.arange(2), cut.tail, self.apart)
            per_row, width = (meter.main.peak - shared) // 2, math.prod(cut.box)
            cost = Cost(max(shared + 4 * settings.workspace(device), opening - per_row), per_row)
            size = settings.size(max(width, _TILE.get(device.type, 64)), cost, device)
            if size < width and (settings.memory or not settings.automatic):
                raise Unsupported(f"a pixel needs {width} narrow rows in one chunk")
            tiles = Tiles(index, weight, shape, cut.box, max(size, width))
            if tiles.rows * _LEAST_GAIN > count:
                raise _no_cut(problem)
        except NoStencil:
            raise _no_cut(problem) from None
        problem.spare = None
        self._note = f"{count} pixels from {tiles.rows} rows of a tensor of shape {tuple(shape)}"
        return _Analysis(forward, tiles, tail, cost.peak(max(map(len, tiles.elements)), device))

    def _stencil(self, sample: int, count: int) -> tuple[Cut, Tensor, Tensor, dict[int, Tensor]]:
        """The cut; `L`, as indices and weights; and the tail's squares. All from a plain pass."""
        problem, recorder = self.problem, Recorder(self.problem.fn)
        twin = copy.copy(problem)
        twin.fn, twin.aux = recorder.run, Aux(problem.split)
        plain = Pass(twin, [sample], rewrite=True)
        cut = find_cut(plain, recorder.last)
        recorder.last.clear()
        if cut is None:
            raise _no_cut(problem)
        width, wide = math.prod(cut.box), problem.layout.wide
        if count * width * (wide.itemsize + 9) > problem.settings.budget(problem.device) // 2:
            raise Unsupported("the table of the last operations would not fit")
        inputs = [cut.tensor, *(plain.leaves[leaf] for leaf in cut.tail)]
        with plain.box:
            Pushforward(plain.outputs, plain.leaves)  # recombining takes all of it to be linear
            forward = Pushforward(plain.outputs, inputs)

        def push(place: int, tangents: Tensor) -> Tensor:
            given = [tangents if n == place else None for n in range(len(inputs))]
            return torch.cat([part.to(problem.device) for part in forward(given)], 1)

        index = torch.empty(width, count, dtype=torch.int32, device=problem.device)
        weight = torch.empty(width, count, dtype=wide, device=problem.device)
        for colour, term in enumerate(terms(partial(push, 0), cut.tensor.detach(), cut.box)):
            index[colour], weight[colour] = term
        tail = {leaf: weight.new_zeros(count) for leaf in cut.tail}
        for place, (leaf, box) in enumerate(cut.tail.items(), 1):
            for _, term_weight in terms(partial(push, place), inputs[place].detach(), box):
                tail[leaf] += term_weight.to(wide).square()
        problem.reached = True
        return cut, index.T, weight.T, tail

    def _up_to(self, cut: Cut, sample: int, expected: Tensor) -> Pass:
        """A pass with taps whose output is the narrow tensor."""
        recorder, twin = Recorder(self.problem.fn, cut.number), copy.copy(self.problem)
        twin.fn = recorder.run
        twin.outputs = lambda _: [made.tensor.reshape(-1) for made in recorder.last]  # type: ignore[method-assign, assignment]
        forward = Pass(twin, [sample], taps=True, rewrite=True)
        found, slack = forward.outputs, torch.finfo(expected.dtype).eps ** 0.4
        same = len(found) == 1 and found[0].shape == (expected.numel(),)
        if not (same and (found[0] - expected.flatten()).norm() <= slack * expected.norm()):
            raise Unsupported("`fn` gives another result each time")
        return forward

    def _squares(self, analysis: _Analysis) -> Tensor:
        """`(leaves, pixels)`, or `(1, pixels)` where the leaves need not be kept apart."""
        problem, tiles = self.problem, analysis.tiles
        out = tiles.weight.new_zeros(len(problem.leaves) if self.apart else 1, len(tiles.weight))

        def work(span: slice) -> None:
            gram = _gram(analysis.forward, tiles.elements[span.start], analysis.tail, self.apart)
            out[:, tiles.outputs[span.start]] = tiles.squares(span.start, gram)

        for _ in chunks(range(len(tiles.elements)), 1, work, problem.settings, "tile"):
            pass
        for leaf, squares in analysis.tail.items():
            out[leaf if self.apart else 0] += squares
        return out


def _no_cut(problem: PixelProblem) -> Unsupported:
    reason = problem.memo[Narrow, problem.signature()] = "the last operations do not widen it"
    return Unsupported(reason)


class _GramFold:
    def __init__(self, total: Tensor, skipped: Any) -> None:
        self.total, self.skipped = total, skipped

    def add(self, leaf: int, rows: Rows) -> None:
        if leaf not in self.skipped:
            rows = _shortened(rows)
            self.total[leaf if len(self.total) > 1 else 0] += rows.inner(rows).to(self.total)

    def close(self) -> None:
        pass


def _gram(forward: Pass, elements: Tensor, skipped: Any, apart: bool) -> Tensor:
    """`(leaves or 1, s, s)`: the inner products of the rows of `s` elements of the output."""
    problem, (output,) = forward.problem, forward.outputs
    seeds = torch.zeros(len(elements), len(output), dtype=output.dtype, device=output.device)
    seeds.scatter_(1, elements.to(output.device).unsqueeze(1), 1)
    shape = len(problem.leaves) if apart else 1, len(elements), len(elements)
    fold = _GramFold(torch.zeros(shape, dtype=problem.layout.wide, device=problem.device), skipped)
    forward.rows(0, seeds, fold)
    return fold.total


def _shortened(rows: Rows) -> Rows:
    """Rows with the same inner products: `Gᵀ A = Gᵀ Rᵀ Qᵀ`, and the shared `Q` drops out."""
    if not (isinstance(rows, Outer) and rows.shares and 1 < rows.tokens < rows.width):
        return rows
    left, right = rows.factors()
    if (root := rows.shared.get("root")) is None:
        root = rows.shared["root"] = torch.linalg.qr(right[0].T, mode="r").R
    return Dense(torch.bmm(root.expand(len(left), -1, -1), left))
