"""What pushing a tangent costs, counted and never timed, so that a seed fixes a result.

The unit is one element read or written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .linearity import aten_name

Work = dict[int, float]
"""Steps of a push, by number, with their costs."""

_PRODUCTS_PER_ELEMENT = 25
_OVERHEAD = 10_000


def record_cost(op: Any, args: Any, result: Any) -> None:
    """Note on each shadow's node the cost of the transpose of `op` for that result."""
    name = aten_name(op)
    read = sum(arg.numel() for arg in args if isinstance(arg, Tensor))
    for place, shadow in enumerate(result if isinstance(result, (tuple, list)) else [result]):
        if not isinstance(shadow, Tensor) or shadow.grad_fn is None:
            continue
        products = 0
        if name in ("mm", "bmm"):
            products = args[0].numel() * args[1].shape[-1]
        elif name == "convolution_backward" and place < 2:
            products = args[0].numel() * args[2].shape[1:].numel()
        moved = 0 if op.is_view else read + shadow.numel()
        node: Any = shadow.grad_fn
        node.metadata[shadow.output_nr] = _OVERHEAD + moved + products / _PRODUCTS_PER_ELEMENT


def work_behind(shadows: Sequence[Tensor | None]) -> list[Work]:
    """For each shadow, the steps between it and the cotangent."""
    numbers: dict[tuple[Any, int], tuple[int, float, Any]] = {}
    found = []
    for shadow in shadows:
        work: Work = {}
        stack: list[Any] = [] if shadow is None else [(shadow.grad_fn, shadow.output_nr)]
        while stack:
            node, place = edge = stack.pop()
            if node is None:
                continue
            if edge not in numbers:
                numbers[edge] = len(numbers), node.metadata.get(place, 0.0), node.next_functions
            number, cost, following = numbers[edge]
            if number not in work:
                work[number] = cost
                stack.extend(following)
        found.append(work)
    return found
