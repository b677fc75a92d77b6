"""Every row's norm at once, from random tangents: `‖J_i‖² = E (J v)_i²` for signs `v`.

The error of that mean is proportional to what it measures, so the directions `Q` that the rows
share most are taken out first and counted exactly, as in Hutch++ and XDiag:

    ‖J_i‖² = ‖(J Q)_i‖² + E (J v - J Q Qᵀv)_i²

`Q = Jᵀ Uᵀ` is never stored. `U` lies in the space of the outputs, and `Qᵀv = U (J v)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..reduce.estimate import GramEstimate, NormEstimate
from ..rows import spans
from .adjoints import Tangent
from .columns import gathered
from .pushforward import Work
from .tangent_basis import Signs, Squares, as_tangents, basis, size_of

if TYPE_CHECKING:
    from .transposed import TransposedPass

_PILOTS = 3  # backward passes that show which leaves matter
_PROBES_PER_DIRECTION = 16
_MOST_DIRECTIONS = 24
_FEWEST = 16  # below this a group's own error estimate is unreliable
_MOST = 4  # times the number of probes asked for
_GROUPS = 4
_WORTHWHILE = 0.9

Pushes = Callable[[int, Callable[[slice], Tensor]], Iterator[Tensor]]
"""`pushes(count, push)` calls `push` on chunks of `range(count)`."""


class Estimator:
    """`add_to` gives one evaluation's `squares` and their standard errors, for `probes` pushes.

    `like` has the dtype and device to work in. At most `room` vectors of outputs are held.
    """

    most_held = 4 * _MOST_DIRECTIONS

    def __init__(
        self,
        jacobian: TransposedPass,
        asked: NormEstimate | GramEstimate,
        squares: Squares,
        like: Tensor,
        pushes: Pushes,
        room: int,
    ) -> None:
        probes, seed, self.metrics = asked.probes, asked.seed, asked.metrics
        self.jacobian, self.like, self.pushes = jacobian, like, pushes
        self.most_directions = min(_MOST_DIRECTIONS, room // 4)
        self.squares, self.block = squares, max(1, min(max(8, squares.least), room // 8))
        self._signs = Signs(seed, like)
        everything = range(len(jacobian.leaves))
        energies = torch.zeros(len(everything), dtype=torch.float64, device="cpu")
        for pilot in range(_PILOTS):
            cotangent = self._signs("pilot", slice(pilot, pilot + 1), jacobian.count)[0]
            pulled = self._pull(cotangent, everything, 0.5)
            norms = [like.new_zeros(()) if g is None else g.abs().to(like).norm() for g in pulled]
            energies += torch.stack(norms).cpu().double().square()
        fixed = 20_000 + 8 * jacobian.count
        self.groups = probe_groups(energies.tolist(), jacobian.pushforward.work(), fixed, probes)

    def _pull(self, cotangent: Tensor, leaves: Sequence[int], power: float) -> list[Tangent]:
        """`M^power Jᵀ cotangent`, as one tangent."""
        found = [None if g is None else g[None] for g in self.jacobian.pull(cotangent, leaves)]
        for place, (metric, grad) in enumerate(zip(self.metrics, found, strict=False)):
            if grad is not None:
                leaf = self.jacobian.leaves[place]
                moved = metric.times(leaf.matrices(grad).to(leaf.wide), power)
                found[place] = leaf.restore(moved).to(leaf.dtype)
        return found

    def add_to(self, total: Tensor, spread: Tensor) -> None:
        for group in self.groups:
            sampled = torch.zeros_like(total)
            probes = self._add_group(group, total, sampled)
            total += sampled.div_(probes)
            for span in spans(len(total), 8 * total.shape[1:].numel()):
                spread[span] = torch.hypot(spread[span], self.squares.spread(sampled[span], probes))
            del sampled

    def _add_group(self, group: ProbeGroup, exact: Tensor, sampled: Tensor) -> int:
        """Add a group's exact part, and its other part summed over the probes that it counts."""
        size, add = size_of([self.jacobian.leaves[leaf] for leaf in group.leaves]), self.squares.add

        def pushed(make: Callable[[slice], Tensor], count: int) -> Iterator[Tensor]:
            def push(span: slice) -> Tensor:
                tangents = as_tangents(make(span), self.jacobian.leaves, group.leaves, self.metrics)
                return self.jacobian(tangents).to(self.like)

            return self.pushes(count, push)

        if size <= group.probes:
            for columns in pushed(partial(basis, size=size, like=self.like), size):
                add(exact, columns)
            return 1

        name = f"leaf {group.leaves[0]}"
        directions = min(group.probes // _PROBES_PER_DIRECTION, self.most_directions)
        sketch = pushed(partial(self._signs, f"{name} sketch", size=size), directions)
        reader, images = self._dominant(group, sketch, directions)
        for some in images.split(self.block) if len(images) else ():
            add(exact, some)
        probes = group.probes - round(2.5 * directions)  # a direction is two pushes and a pull
        samples = pushed(partial(self._signs, name, size=size), probes)
        for block in gathered(samples, self.block):
            if len(images):
                block = torch.addmm(block, block @ reader.T, images, alpha=-1)
            add(sampled, block)
        return probes

    def _dominant(
        self, group: ProbeGroup, sketch: Iterator[Tensor], count: int
    ) -> tuple[Tensor, Tensor]:
        """`U` and `(J Q)ᵀ`, for an orthonormal `Q = Jᵀ Uᵀ` after one step of power iteration."""
        nothing = self.like.new_zeros(0, self.jacobian.count)
        span = torch.cat([nothing, *sketch])
        if not count or not (scale := span.abs().amax()).isfinite() or not scale:
            return nothing, nothing
        span /= scale
        span = _whitener(span @ span.T) @ span
        images = torch.empty_like(span)
        for row, cotangent in enumerate(span):
            images[row] = self.jacobian(self._pull(cotangent, group.leaves, 1))[0]
        mix = _whitener(span @ images.T)
        span = mix @ span
        return span, mix @ images


def _whitener(gram: Tensor) -> Tensor:
    """`W` with `W gram Wᵀ = I`, without the directions that rounding has blurred."""
    if not gram.isfinite().all():
        return gram.new_zeros(0, len(gram))
    wide = gram.cpu().double()
    values, vectors = torch.linalg.eigh((wide + wide.T) / 2)
    kept = values > values[-1].clamp(min=0) * torch.finfo(gram.dtype).eps ** 0.5
    return (vectors[:, kept] * values[kept].rsqrt()).T.to(gram)


@dataclass(frozen=True)
class ProbeGroup:
    leaves: list[int]
    probes: int


def probe_groups(
    energies: Sequence[float], work: Sequence[Work], fixed: float, probes: int
) -> list[ProbeGroup]:
    """Groups that cost as much in all as `probes` tangents for every leaf would.

    A squared norm is a sum over leaves, so each group can have probes of its own. Group `b`, with
    a share `e_b` of the squared norm and `m_b` probes of cost `c_b`, adds `2 e_b² / m_b` to the
    relative variance, which for a given total cost is least at `m_b ∝ e_b / √c_b`. That pays
    twice: a tangent from the last layers passes through little, and one that leaves out the
    weights which hardly matter skips half of the products.

    Args:
        energies: Each leaf's part of the squared norms, roughly.
        work: The steps that each leaf's tangent passes through.
        fixed: What a probe costs besides.
        probes: The budget.
    """
    leaves = [leaf for leaf, steps in enumerate(work) if steps]
    if not leaves or not 0 < sum(energies[leaf] for leaf in leaves) < math.inf:
        return [ProbeGroup(leaves, probes)] if leaves else []

    def running_costs(order: Sequence[int]) -> list[float]:
        seen: set[int] = set()
        costs = [fixed]
        for leaf in order:
            new = work[leaf].keys() - seen
            seen |= new
            costs.append(costs[-1] + sum(work[leaf][step] for step in new))
        return costs

    budget = probes * running_costs(leaves)[-1]

    def variance(shares: list[float], costs: list[float]) -> float:
        counts = _allocate(shares, costs, budget, probes)
        return sum(e * e / m for e, m in zip(shares, counts, strict=True)) if counts else math.inf

    def summary(groups: list[list[int]]) -> tuple[list[float], list[float]]:
        shares = [sum(energies[leaf] for leaf in group) for group in groups]
        return shares, [running_costs(group)[-1] for group in groups]

    depths = [sum(steps.values()) for steps in work]
    groups = [leaves]
    while len(groups) < _GROUPS:
        least, best = _WORTHWHILE * variance(*summary(groups)), None
        for group in groups:
            others = [other for other in groups if other is not group]
            shares, costs = summary(others)
            for key in (depths, energies):
                order = sorted(group, key=key.__getitem__)
                heads, tails = running_costs(order), running_costs(order[::-1])
                head, total = 0.0, sum(energies[leaf] for leaf in order)
                for cut in range(1, len(order)):
                    head += energies[order[cut - 1]]
                    parts = [head, max(total - head, 0.0)]
                    found = variance(shares + parts, [*costs, heads[cut], tails[len(order) - cut]])
                    if found < least:
                        least, best = found, [*others, sorted(order[:cut]), sorted(order[cut:])]
        if best is None:
            break
        groups = best
    if len(groups) == 1:
        return [ProbeGroup(leaves, probes)]
    counts = _allocate(*summary(groups), budget, probes)
    return [ProbeGroup(group, int(count)) for group, count in zip(groups, counts, strict=True)]


def _allocate(shares: list[float], costs: list[float], budget: float, probes: int) -> list[float]:
    """Probes for each group, or nothing if the budget cannot give each its fewest."""
    spare = budget - _FEWEST * sum(costs)
    if spare < 0:
        return []
    scale = spare / sum(e * math.sqrt(c) for e, c in zip(shares, costs, strict=True))
    return [
        min(_FEWEST + scale * e / math.sqrt(c), _MOST * probes)
        for e, c in zip(shares, costs, strict=True)
    ]
