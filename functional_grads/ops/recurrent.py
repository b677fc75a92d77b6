"""Recurrent layers, unrolled into linear maps, which batch, factor and run in forward mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..errors import Unsupported
from .context import Context
from .registry import rule
from .taps.scan import scan
from .taps.tape import Site

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""`(W_ih x + b_ih, W_hh h + b_hh, state) -> state`, whose first tensor is `h`."""


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    i, f, g, o = (from_input + from_state).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.contiguous().tanh()  # strided, tanh is slow
    return o.sigmoid() * c.tanh(), c


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (r_x, z_x, n_x), (r_h, z_h, n_h) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    new = (n_x + (r_x + r_h).sigmoid() * n_h).tanh()
    return (new + (z_x + z_h).sigmoid() * (state[0] - new),)


def _tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def _relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


_LAYERS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: _tanh,
    torch.rnn_relu: _relu,
}
_CELLS: dict[Any, Cell] = {
    torch.lstm_cell: _lstm,
    torch.gru_cell: _gru,
    torch.rnn_tanh_cell: _tanh,
    torch.rnn_relu_cell: _relu,
}


@rule(*_CELLS)
def cell(
    context: Context,
    func: Callable[..., Any],
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    if not (context.vmap_safe or context.create_graph):
        return NotImplemented
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    from_input = context.run(F.linear, input, w_ih, b_ih)
    state = _CELLS[func](from_input, context.run(F.linear, state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


@rule(torch_private.pack_sequences)
def pack(context: Context, func: Callable[..., Any], *_: Any) -> Any:
    if context.batch is not None:
        raise Unsupported("`fn` calls `pack_padded_sequence`")
    return NotImplemented


@rule(*_LAYERS)
def layers(context: Context, func: Callable[..., Any], input: Tensor, *rest: Any) -> Any:
    if isinstance(rest[0], Tensor) and not rest[0].is_floating_point():
        if context.batch is not None:
            raise Unsupported("`fn` runs a recurrent layer on a packed sequence")
        return NotImplemented
    hx, weights, has_biases, depth, dropout, training, bidirectional, batch_first = rest
    # cuDNN's kernel has no backward pass in eval mode, and draws its masks from a state of its own.
    native = not (training and dropout) and (training or not input.is_cuda)
    if native and not (context.vmap_safe or context.create_graph):
        return NotImplemented

    initial = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    directions = 2 if bidirectional else 1
    each = len(weights) // (depth * directions)
    sequence, finals = input.transpose(0, 1) if batch_first else input, []
    for layer in range(depth):
        if layer:
            sequence = context.run(F.dropout, sequence, dropout, training)
        outputs = []
        for backwards in range(directions):
            unit = layer * directions + backwards
            own = list(weights[unit * each : (unit + 1) * each])
            if not has_biases:
                own[2:2] = None, None
            state = tuple(part[unit] for part in initial)
            output, state = _scan(context, _LAYERS[func], sequence, state, own, bool(backwards))
            outputs.append(output)
            finals.append(state)
        sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    return sequence, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _scan(
    context: Context,
    step: Cell,
    sequence: Tensor,
    state: State,
    weights: list[Any],
    backwards: bool,
) -> tuple[Tensor, State]:
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    inputs = context.run(F.linear, sequence, w_ih, b_ih)
    site = None if projection else Site.of(context, w_hh, b_hh)
    if site is not None:
        alike = {tensor.dtype for tensor in (inputs, w_hh, *state)}
        precise = alike in ({torch.float32}, {torch.float64}) and inputs.numel() > 0
        plain = context.batch is not None and context.batch.level == 1 and not context.create_graph
        return scan(site, step, inputs, state, backwards, step is _lstm and precise and plain)
    steps, outputs = inputs.unbind(), []
    for from_input in reversed(steps) if backwards else steps:
        state = step(from_input, context.run(F.linear, state[0], w_hh, b_hh), state)
        if projection:
            state = (context.run(F.linear, state[0], projection[0]), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs), state
