"""Recurrent layers, unrolled into linear maps, which batch, factor and run in forward mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..errors import Unsupported
from ..rows import Outer, Rows
from .linear import bias_rows
from .registry import Context, Func, rule
from .taps import Function, Site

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
    func: Func,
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
def pack(context: Context, func: Func, *_: Any, **__: Any) -> Any:
    if context.batch is not None:
        raise Unsupported("`fn` calls `pack_padded_sequence`")
    return NotImplemented


@rule(*_LAYERS)
def layers(context: Context, func: Func, input: Tensor, *rest: Any) -> Any:
    if len(rest) != 8:
        return NotImplemented
    sizes = None
    if isinstance(rest[0], Tensor) and not rest[0].is_floating_point():
        if context.batch is not None:
            raise Unsupported("`fn` runs a recurrent layer on a packed sequence")
        sizes, rest = rest[0], (*rest[1:], False)
    hx, weights, has_biases, depth, dropout, training, bidirectional, batch_first = rest
    # cuDNN's kernel has no backward pass in eval mode, and draws its masks from a state of its own.
    needed = context.create_graph or (input.is_cuda and not training)
    if not (needed or (sizes is None and (context.vmap_safe or (training and dropout)))):
        return NotImplemented

    scan = partial(_scan, None if sizes is None else [int(size) for size in sizes])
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
            output, state = scan(context, _LAYERS[func], sequence, state, own, bool(backwards))
            outputs.append(output)
            finals.append(state)
        sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    return sequence, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _scan(
    sizes: list[int] | None,
    context: Context,
    step: Cell,
    sequence: Tensor,
    state: State,
    weights: list[Any],
    backwards: bool,
) -> tuple[Tensor, State]:
    """One direction of one layer. Of a packed sequence, the first `sizes[t]` move on at step `t`,
    and the others keep their state."""
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    inputs = context.run(F.linear, sequence, w_ih, b_ih)
    site = None if projection or sizes else Site.of(context, w_hh, b_hh)
    if site is not None:
        alike = {tensor.dtype for tensor in (inputs, w_hh, *state)}
        precise = alike in ({torch.float32}, {torch.float64}) and inputs.numel() > 0
        plain = context.batch is not None and context.batch.level == 1 and not context.create_graph
        return _tapped_scan(
            site, step, inputs, state, backwards, step is _lstm and precise and plain
        )
    steps, outputs = inputs.split(sizes) if sizes else inputs.unbind(), []
    for from_input in reversed(steps) if backwards else steps:
        moving = tuple(part[: len(from_input)] for part in state) if sizes else state
        new = step(from_input, context.run(F.linear, moving[0], w_hh, b_hh), moving)
        if projection:
            new = context.run(F.linear, new[0], projection[0]), *new[1:]
        outputs.append(new[0])
        pairs = zip(new, state, strict=True)
        state = tuple(torch.cat([own, old[len(own) :]]) for own, old in pairs) if sizes else new
    return (torch.cat if sizes else torch.stack)(outputs[::-1] if backwards else outputs), state


def _tapped_scan(
    site: Site, step: Cell, inputs: Tensor, state: State, backwards: bool, as_one_lstm: bool
) -> tuple[Tensor, State]:
    """The outputs and last state of `state = step(inputs[t], W·state[0] + b, state)`.

    One tap serves all the steps: `b` is laid out for every step and tapped there, so its gradient
    is that of each `W·h + b`.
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


class Steps(Function):
    """An LSTM's steps as one operation, which saves autograd's bookkeeping for each.

    `apply(inputs, shifts, h, c, weight)` gives every `h`, the first included, and the last `c`.
    `inputs` and `shifts` are `(samples, steps, batch, 4·width)`, and add up to the gates' terms
    other than `weight @ h`. The state is `(samples·batch, width)`. `weight` gets no gradient, and
    the backward pass can be neither batched nor differentiated.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, shifts: Tensor, h: Tensor, c: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        (samples, steps), (rows, width) = inputs.shape[:2], h.shape
        gates = inputs.new_empty(steps, rows, 4, width)
        torch.add(inputs, shifts, out=_by_sample(gates.flatten(2), samples))
        hs, cs = (state.expand(steps + 1, -1, -1).clone() for state in (h, c))
        new, squashed = torch.empty_like(hs[1:]), torch.empty_like(hs[1:])
        transposed = weight.T
        columns = gates.flatten(2), *gates.unbind(2), new, squashed, hs[1:], cs[1:]
        for every, i, f, g, o, candidate, tanh, next_h, next_c in zip(*columns, strict=True):
            every.addmm_(h, transposed)
            candidate.copy_(g).tanh_()  # strided, tanh is slow
            every.sigmoid_()
            c = torch.mul(f, c, out=next_c).addcmul_(i, candidate)
            h = torch.mul(o, torch.tanh(c, out=tanh), out=next_h)
        ctx.save_for_backward(gates, new, squashed, cs, weight)
        ctx.samples = samples
        return _by_sample(hs, samples).clone(memory_format=torch.contiguous_format), c.clone()

    @staticmethod
    def backward(ctx: Any, d_hs: Tensor, d_c: Tensor) -> Any:  # type: ignore[override]
        gates, new, squashed, cs, weight = ctx.saved_tensors
        i, f, _, o = gates.unbind(2)
        # Each gate's slope, for all steps at once. The loop multiplies in what reaches c or h.
        grads = torch.addcmul(gates, gates, gates, value=-1)
        for gate, factor in ((0, new), (1, cs[:-1]), (3, squashed)):
            grads[:, :, gate] *= factor
        grads[:, :, 2] = torch.ops.aten.tanh_backward(i, new)
        h_by_c = torch.ops.aten.tanh_backward(o, squashed)

        *directs, d_h = d_hs.transpose(0, 1).flatten(1, 2)
        d_c = d_c.clone()
        for_gates = d_c.unsqueeze(1)
        columns = grads.flatten(2), grads[:, :, :3], grads[:, :, 3], h_by_c, f, directs
        for every, of_c, of_h, slope, kept, direct in reversed([*zip(*columns, strict=True)]):
            d_c.addcmul_(d_h, slope)
            of_c *= for_gates
            of_h *= d_h
            d_c *= kept
            d_h = torch.addmm(direct, every, weight)
        grads = _by_sample(grads.flatten(2), ctx.samples).contiguous()
        return grads, grads, d_h, d_c, None


def _by_sample(by_step: Tensor, samples: int) -> Tensor:
    """`(steps, samples·batch, n)` as a view of `(samples, steps, batch, n)`."""
    return by_step.unflatten(1, (samples, -1)).transpose(0, 1)
