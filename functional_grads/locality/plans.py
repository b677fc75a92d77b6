"""Remembering a cone's windows, for later traces with the same geometry.

A key holds everything that planning reads, and a plan holds numbers in place of nodes. Weights,
options and values always come from the present trace, so no plan can go stale.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from ..ops.footprints import windows as w
from .cones import Cone, Values, Windows
from .graph import Node

_MOST = 64
_plans: dict[Hashable, tuple[Cone, Values]] = {}


def planned(
    nodes: Sequence[Node], seeds: Windows, within: Windows, known: Container[Node]
) -> tuple[Cone, Values]:
    """The backward pass from `seeds`, and the forward pass that it needs."""
    operands = [operand for node in nodes for operand in node.inputs]
    own = list(dict.fromkeys([*operands, *nodes, *seeds]))
    numbers = {node: number for number, node in enumerate(own)}
    key = _key(nodes, numbers, seeds, within, known)
    if (found := _plans.get(key)) is not None:
        return found[0].renamed(own.__getitem__), found[1].renamed(own.__getitem__)
    cone = Cone(nodes, seeds, within)
    values = Values(nodes, cone.reads(), known)
    if key is not None:
        if len(_plans) >= _MOST:
            _plans.clear()
        _plans[key] = cone.renamed(numbers.__getitem__), values.renamed(numbers.__getitem__)
    return cone, values


def _key(
    nodes: Sequence[Node],
    numbers: dict[Node, int],
    seeds: Windows,
    within: Windows,
    known: Container[Node],
) -> Hashable:
    """None for what is not worth keeping: batches of boxes, and steps with tables."""
    steps = []
    for node in nodes:
        geometry = node.step and node.step.geometry()
        if geometry is None or w.count(within.get(node, ())) > 1:
            return None
        steps.append((numbers[node], geometry, *map(numbers.get, node.inputs)))
    tensors = [
        (node.shape, node.live, node.value is None, node in known, within.get(node))
        for node in numbers
    ]
    return tuple(steps), tuple(tensors), tuple([(numbers[n], own) for n, own in seeds.items()])
