"""The operations after the narrow point, as a sparse matrix."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..forward.pushforward import Pushforward
from ..routes.pixels import PixelCall
from ..rows import Leaf, Lookup, Rows, Scattered
from .cut import Cut, NumberedPass, find_cut, widen
from .stencil import NoStencil, terms

_ATTEMPTS = 4
_NOT_WIDE = "the last operations do not widen a small tensor linearly"
_SPARSEST = 16  # elements of a line for each entry


class Entries:
    """One leaf's rows: pixel `i` has `weight[i, c]` at `flat[places[i, c]]`, inside `box`."""

    def __init__(self, leaf: Leaf, places: Tensor, weight: Tensor, box: tuple[int, ...]) -> None:
        self.leaf, self.places, self.weight = leaf, places, weight
        self.lines: Tensor | None = None
        """Where a pixel fills a few lines of the leaf's matrix well: which ones."""
        self.elements_each, height = 3 * weight.shape[1], box[0] if box else 1
        if height * leaf.width <= _SPARSEST * weight.shape[1]:
            lines = (places // leaf.width).masked_fill_(weight == 0, -1).unflatten(1, (height, -1))
            last = lines.amax(2, keepdim=True)
            if ((lines == last) | (lines < 0)).all():
                self.lines, self.elements_each = last.squeeze(2).clamp(min=0), height * leaf.width

    def rows(self, pixels: Tensor) -> Rows:
        places, weight = self.places[pixels].long().contiguous(), self.weight[pixels].contiguous()
        if self.lines is None:
            places, order = places.sort(1)
            return Scattered(weight.gather(1, order), places, self.leaf)
        lines, width = self.lines[pixels].long(), self.leaf.width
        values, shape = weight.new_zeros(*lines.shape, width), (*lines.shape, -1)
        values.scatter_add_(2, (places % width).view(shape), weight.view(shape))
        return Lookup(lines, values, self.leaf.height)


class Tail(NamedTuple):
    """Pixel `i` moves by `Σ_c weight[i, c] * d narrow.flat[places[i, c]]`."""

    number: int
    """Which of the tensors that the function makes is the narrow one."""
    narrow: Tensor
    box: tuple[int, ...]
    places: Tensor
    weight: Tensor
    entries: dict[int, Entries]
    """The pixels' rows for each leaf after the narrow point."""


def read_tail(call: PixelCall, sample: int, norms_only: bool) -> Tail | str:
    """From a plain pass of its own; or why there is none.

    With `norms_only`, each row of a leaf shrinks to one entry with the same norm.

    Raises:
        NotLinear: Rows cannot be recombined, since the backward pass may not be linear.
    """
    plain = NumberedPass(call.with_inputs(call.inputs), sample)
    # A hook on the narrow tensor would run on both sides of the cut.
    cut = None if plain.context.hooks else find_cut(plain, plain.recorder.last)
    plain.recorder.last.clear()
    if cut is None:
        return _NOT_WIDE
    inputs = [cut.tensor, *(plain.leaves[leaf] for leaf in cut.tail)]
    with plain.context:
        Pushforward(plain.outputs, plain.leaves)
        forward = Pushforward(plain.outputs, inputs)
    count, size = sum(map(len, plain.outputs)), call.layout.wide.itemsize + 9
    for _ in range(_ATTEMPTS):
        held = (1 if norms_only else math.prod(box) for box in cut.tail.values())
        if count * (math.prod(cut.box) + sum(held)) * size > call.budget.total() // 2:
            return "the Jacobian of the last operations does not fit in memory"
        try:
            tail = _read(call, cut, forward, [t.detach() for t in inputs], count, norms_only)
        except NoStencil as failure:
            if not widen(cut, plain, failure.outputs):
                break
        else:
            call.findings.reached = True
            return tail
    return _NOT_WIDE


def _read(
    call: PixelCall,
    cut: Cut,
    forward: Pushforward,
    inputs: list[Tensor],
    count: int,
    norms_only: bool,
) -> Tail:
    def push(place: int, tangents: Tensor) -> Tensor:
        given = [tangents if n == place else None for n in range(len(inputs))]
        return torch.cat([part.to(tangents.device) for part in forward(given)], 1)

    def read(place: int, box: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        shape, device = (math.prod(box), count), inputs[place].device
        index = torch.empty(shape, dtype=torch.int32, device=device)
        weight = torch.empty(shape, dtype=call.layout.wide, device=device)
        for colour, term in enumerate(terms(partial(push, place), inputs[place], box)):
            index[colour], weight[colour] = term
        return index.T, weight.T

    def entries_of(place: int, leaf: Leaf, box: tuple[int, ...]) -> Entries:
        if not norms_only:
            return Entries(leaf, *read(place, box), box)
        norm = inputs[place].new_zeros(count, 1, dtype=call.layout.wide)
        for _, weight in terms(partial(push, place), inputs[place], box):
            norm.hypot_(weight.to(norm).unsqueeze(1))
        return Entries(leaf, torch.zeros_like(norm, dtype=torch.int32), norm, ())

    index, weight = (part.to(call.device) for part in read(0, cut.box))
    entries = {
        leaf: entries_of(place, call.leaves[leaf], box)
        for place, (leaf, box) in enumerate(cut.tail.items(), 1)
    }
    return Tail(cut.number, inputs[0], cut.box, index, weight, entries)
