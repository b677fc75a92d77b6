"""The operations after the narrow point, as a sparse matrix."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..forward.pushforward import Pushforward
from ..pixels import PixelCall
from .cut import Cut, NumberedPass, find_cut, widen
from .stencil import NoStencil, terms

_ATTEMPTS = 4


class Tail(NamedTuple):
    """Pixel `i` moves by `Σ_c weight[i, c] * d narrow.flat[places[i, c]]`."""

    number: int
    """Which of the tensors that the function makes is the narrow one."""
    narrow: Tensor
    box: tuple[int, ...]
    places: Tensor
    weight: Tensor
    squares: dict[int, Tensor]
    """The pixels' squared norms for each leaf after the narrow point."""


def read_tail(call: PixelCall, sample: int) -> Tail | None:
    """From a plain pass of its own.

    Raises:
        NotLinear: Rows cannot be recombined, since the backward pass may not be linear.
    """
    plain = NumberedPass(call.with_inputs(call.inputs), sample)
    # A hook on the narrow tensor would run on both sides of the cut.
    cut = None if plain.context.hooks else find_cut(plain, plain.recorder.last)
    plain.recorder.last.clear()
    if cut is None:
        return None
    inputs = [cut.tensor, *(plain.leaves[leaf] for leaf in cut.tail)]
    with plain.context:
        Pushforward(plain.outputs, plain.leaves)
        forward = Pushforward(plain.outputs, inputs)
    count, size = sum(map(len, plain.outputs)), call.layout.wide.itemsize + 9
    for _ in range(_ATTEMPTS):
        if count * math.prod(cut.box) * size > call.budget.total() // 2:
            break
        try:
            tail = _read(call, cut, forward, [tensor.detach() for tensor in inputs], count)
        except NoStencil as failure:
            if not widen(cut, plain, failure.outputs):
                break
        else:
            call.findings.reached = True
            return tail
    return None


def _read(
    call: PixelCall, cut: Cut, forward: Pushforward, inputs: list[Tensor], count: int
) -> Tail:
    def push(place: int, tangents: Tensor) -> Tensor:
        given = [tangents if n == place else None for n in range(len(inputs))]
        return torch.cat([part.to(tangents.device) for part in forward(given)], 1)

    shape, device = (math.prod(cut.box), count), call.device
    index = torch.empty(shape, dtype=torch.int32, device=device)
    weight = torch.empty(shape, dtype=call.layout.wide, device=device)
    for colour, term in enumerate(terms(partial(push, 0), inputs[0], cut.box)):
        index[colour], weight[colour] = term
    squares = {leaf: weight.new_zeros(count) for leaf in cut.tail}
    for place, (leaf, box) in enumerate(cut.tail.items(), 1):
        for _, own in terms(partial(push, place), inputs[place], box):
            squares[leaf] += own.to(weight).square()
    return Tail(cut.number, inputs[0], cut.box, index.T, weight.T, squares)
