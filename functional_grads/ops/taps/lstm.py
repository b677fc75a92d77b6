"""An LSTM's steps as one operation. Unrolled, autograd's bookkeeping would cost as much again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .function import Function


class Steps(Function):
    """`apply(inputs, shifts, h, c, weight)` gives every `h`, the first included, and the last `c`.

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
