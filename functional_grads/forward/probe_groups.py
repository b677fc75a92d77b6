"""Share a budget of probes among groups of leaves.

A squared norm is a sum over leaves, so each group can have probes of its own. Group `b`, with a
share `e_b` of the squared norm and `m_b` probes of cost `c_b`, adds `2 e_b² / m_b` to the
relative variance, which for a given total cost is least at `m_b ∝ e_b / √c_b`. That pays twice:
a tangent from the last layers passes through little, and one that leaves out the weights which
hardly matter skips half of the products.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .costs import Work

_FEWEST = 16  # below this a group's own error estimate is unreliable
_MOST = 4  # times the number of probes asked for
_GROUPS = 4
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class ProbeGroup:
    leaves: list[int]
    probes: int


def probe_groups(
    energies: Sequence[float], work: Sequence[Work], fixed: float, probes: int
) -> list[ProbeGroup]:
    """Groups that cost as much in all as `probes` tangents for every leaf would.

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
