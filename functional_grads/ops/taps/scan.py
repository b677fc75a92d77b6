"""A recurrent weight: one tap for all the time steps."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...rows import Outer, Rows
from .linear import bias_rows
from .lstm import Steps
from .tape import Site

State = tuple[Tensor, ...]


def scan(
    site: Site,
    step: Callable[[Tensor, Tensor, State], State],
    inputs: Tensor,
    state: State,
    backwards: bool,
    as_one_lstm: bool = False,
) -> tuple[Tensor, State]:
    """The outputs and last state of `state = step(inputs[t], W·state[0] + b, state)`.

    `b` is laid out for every step and tapped there, so its gradient is that of each `W·h + b`.
    """
    weight, bias = site.values
    seen: list[Tensor] = []  # every step's `h`, which is known only after the tap is made
    shared: dict[str, Tensor] = {}

    def of_weight(g: Tensor) -> Rows:
        return Outer(g.flatten(1, 2), seen[0].flatten(1, 2), shared)

    with site:
        inputs = site.enter(inputs)
        shifts = inputs.new_zeros(()) if bias is None else bias.to(inputs.dtype)
        shifts = site.leave(shifts.expand(inputs.shape), (of_weight, bias_rows))
        state = tuple(site.enter(part).flatten(0, 1) for part in state)
        if as_one_lstm:

            def in_order(tensor: Tensor) -> Tensor:
                return tensor.flip(1) if backwards else tensor

            hs, c = Steps.apply(in_order(inputs), in_order(site.enter(shifts)), *state, weight)
            seen.append(in_order(hs.detach()[:, :-1]))
            last = [hs[:, -1], c.unflatten(0, (len(inputs), -1))]
            # A copy, since the function may write to it.
            return site.back(in_order(hs[:, 1:]).clone()), tuple(map(site.back, last))

        steps = list(zip(inputs.unbind(1), site.enter(shifts).unbind(1), strict=True))
        history = [state[0]]
        for from_input, shift in reversed(steps) if backwards else steps:
            from_state = torch.addmm(shift.flatten(0, 1), state[0], weight.T)
            state = step(from_input.flatten(0, 1), from_state, state)
            history.append(state[0])

        def by_sample(parts: list[Tensor]) -> Tensor:  # (samples, steps, batch, width)
            ordered = parts[::-1] if backwards else parts
            return torch.stack([part.unflatten(0, (len(inputs), -1)) for part in ordered], 1)

        with torch.no_grad():
            seen.append(by_sample(history[:-1]))
        last = [part.unflatten(0, (len(inputs), -1)) for part in state]
        return site.back(by_sample(history[1:])), tuple(map(site.back, last))
