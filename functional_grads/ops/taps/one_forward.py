"""Backward passes for many cotangents from one forward pass, as pixels need.

`vmap` copies what an operation saved once for each cotangent, and works out its slopes again for
each. These forms do what depends on the forward pass once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import torch_private
from ...rows import Outer, Rows
from ..context import Context
from ..registry import rule

_LARGEST_TABLE = 2**21  # elements of an attention's softmax and values, multiplied out


def shares_forward(context: Context, *tensors: Tensor) -> bool:
    """Whether this is the one pass of a factored route over pixels, in full precision."""
    plain = (
        context.batch is None
        and torch_private.transform_level() is None
        and not context.create_graph
    )
    if context.tape is None or not plain or not torch.is_grad_enabled():
        return False
    precise = all(t.dtype in (torch.float32, torch.float64) and t.numel() for t in tensors)
    cast = torch.is_autocast_enabled(tensors[0].device.type)
    return precise and not cast and any(t.requires_grad for t in tensors)


class WithBackward(torch.autograd.Function):
    """`apply(out, pull, *inputs)` is `out`. `pull` takes and gives `(cotangents, ...)` tensors."""

    is_ours = True

    @staticmethod
    def forward(ctx: Any, out: list[Tensor], pull: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.pull = pull
        return out.pop().detach()  # not a view, so the function may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        level = torch_private.transform_level()
        physical, axis = (
            (grad, None) if level is None else torch_private.split_batch_axis(grad, level)
        )
        if level is None or axis is None:
            return None, None, *(found[0] for found in ctx.pull(grad.unsqueeze(0)))
        with torch_private.OneLevelDown():
            pulled = ctx.pull(physical.movedim(axis, 0))
        return None, None, *(torch_private.add_batch_axis(found, 0, level) for found in pulled)


@rule(F.gelu, F.silu, F.mish, F.softplus, first=True)
def activation(context: Context, func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if len(args) != 1 or options.get("inplace") or not shares_forward(context, *args):
        return NotImplemented
    context.freeze(args, "an activation's input")  # through `.data`, that would change the slope
    x = args[0].detach().requires_grad_()
    out = func(x, **options)
    (slope,) = torch.autograd.grad(out, x, torch.ones_like(out))
    return WithBackward.apply([out], lambda grads: [grads * slope], *args)


@rule(F.scaled_dot_product_attention, first=True)
def attention(context: Context, func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    given = {
        **dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)),
        **options,
    }
    scale = given.pop("scale", None)
    masked = given.pop("attn_mask", None) is not None
    if len(args) < 3 or masked or any(given.values()) or not shares_forward(context, *args[:3]):
        return NotImplemented
    batch = args[0].shape[:-2]
    if not batch or any(t.shape[:-2] != batch for t in args[1:3]):
        return NotImplemented
    q, k, v = (t.detach().flatten(0, -3).clone() for t in args[:3])  # (H, T or S, width)
    (heads, queries, _), (_, keys, width) = q.shape, v.shape
    if heads * queries * keys * width > _LARGEST_TABLE:
        return NotImplemented
    context.freeze(args[:3], "an attention's input")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    p = torch.softmax(q @ k.mT * scale, -1)
    out = p @ v
    # d score_ts = p_ts (v_s - out_t)·g_t, and d q_t = Σ_s d score_ts k_s
    to_scores = (v.mT.unsqueeze(1) - out.unsqueeze(-1)) * (p * scale).unsqueeze(2)
    to_scores, to_query = to_scores.flatten(0, 1), (to_scores @ k.unsqueeze(1)).flatten(0, 1)

    def pull(grads: Tensor) -> list[Tensor]:
        rows = len(grads)
        g = grads.movedim(0, -2).reshape(heads * queries, rows, width).contiguous()
        dq = torch.bmm(g, to_query).view(*batch, queries, rows, -1).movedim(-2, 0)
        scores = torch.bmm(g, to_scores).view(heads, queries, rows * keys)
        dk = torch.bmm(scores.mT, q).view(*batch, rows, keys, -1).movedim(-3, 0)
        dv = torch.bmm(p.mT, g.view(heads, queries, rows * width))
        return [dq, dk, dv.view(*batch, keys, rows, width).movedim(-2, 0)]

    return WithBackward.apply([out.view(*batch, queries, width)], pull, *args[:3])


@rule(
    torch.sparse.mm, torch.spmm, torch.mm, Tensor.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__
)
def sparse_product(context: Context, func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A graph's adjacency times its features. `vmap` cannot batch a sparse operand."""
    if options or len(args) != 2 or not all(isinstance(tensor, Tensor) for tensor in args):
        return NotImplemented
    matrix, dense = args
    if matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.requires_grad:
        return NotImplemented
    plain = dense.layout == torch.strided and matrix.dim() == dense.dim() == 2
    if not plain or not shares_forward(context, dense):
        return NotImplemented
    transposed = matrix.to_sparse_coo().t().coalesce()

    def pull(grads: Tensor) -> list[Tensor]:
        found = torch.sparse.mm(transposed, grads.transpose(0, 1).flatten(1))
        return [found.view(len(found), len(grads), -1).transpose(0, 1)]

    return WithBackward.apply([func(matrix, dense.detach())], pull, dense)


class FewTokens:
    """A linear map's backward, where each cotangent may be zero at all but one token.

    That is so from a pixel back to the last layer that mixes tokens. Looking costs a wait on a
    GPU, and is given up after the first cotangents that are not so.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.looking = weight, weight.device.type == "cpu"
        self._found: tuple[Tensor, Tensor] | None = None

    def single(self, g: Tensor) -> tuple[Tensor, Tensor] | None:
        """From `(rows, T, outputs)`: each row's token and its `(rows, outputs)` cotangent there."""
        if self.looking and g.shape[1] > 1 and self._used(g[:1]).sum() <= 1:
            used = self._used(g)
            if used.sum(1).max() <= 1:
                tokens = used.byte().argmax(1)
                return tokens, g[torch.arange(len(g), device=g.device), tokens]
        self.looking = False
        return None

    @staticmethod
    def _used(g: Tensor) -> Tensor:
        return (g.amax(2) != 0) | (g.amin(2) != 0)

    def rows(self, g: Tensor, a: Tensor) -> Rows | None:
        """The weight's rows, as one outer product each. The tap asks just before `pull`."""
        self._found = self.single(g)
        if self._found is None:
            return None
        return Outer(self._found[1].unsqueeze(1), a[0, self._found[0]].unsqueeze(1))

    def pull(self, grads: Tensor) -> list[Tensor]:
        g = grads.reshape(len(grads), -1, grads.shape[-1])
        single, self._found = self._found or self.single(g), None
        if single is None:
            return [grads @ self.weight]
        out = g.new_zeros(*g.shape[:2], self.weight.shape[1])
        out[torch.arange(len(g), device=g.device), single[0]] = single[1] @ self.weight
        return [out.view(*grads.shape[:-1], -1)]
