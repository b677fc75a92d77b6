"""Operators whose batching or forward rules in torch would give another gradient."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.awkward.base import awkward, tokens


@awkward()
def distances(m, x):
    return torch.cdist(m.a(x), m.b.weight) + torch.cdist(m.a.weight[:1], m.b(x), p=1).mT


@awkward()
def select_scatter(m, x):
    return torch.select_scatter(h := m.a(x), m.b(h[:, 0]).tanh(), 1, -2)


@awkward(table=lambda: nn.Buffer(torch.randn(6, 4)))
def index_fill_with_a_learnt_value(m, x):
    return m.table.index_fill(0, torch.tensor([0, 2], device=x.device), m.w[0]) * m.a(x)


@awkward()
def masked_select_that_broadcasts(m, x):
    mask = torch.ones(6, 4, dtype=torch.bool, device=x.device).tril()
    return torch.stack([h[0].masked_select(mask) for h in m.a(x)])


@awkward()
def frames_by_fixed_strides(m, x):
    return m.a(x).as_strided((len(x), 5, 8), (24, 4, 1))


@awkward(loops=True)
def fixed_strides_of_a_transpose(m, x):
    return m.a(x).transpose(1, 2).as_strided((len(x), 3, 4), (24, 2, 1))


@awkward()
def strides_that_are_asked_for(m, x):
    h = m.a(x).transpose(1, 2)
    return h.as_strided((len(x), 4, 3), (*h.stride()[:2], 2 * h.stride(2)))


@awkward()
def view_as_its_own_dtype(m, x):
    return F.linear(x, m.a.weight.view(x.dtype)) + m.a(x).sin()


@awkward()
def same_tensor_from_no_grad(m, x):
    h = m.a(x)
    with torch.no_grad():
        same = F.dropout(h.contiguous(), training=False)
    return m.b(same)


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return x @ weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, (x.mT @ grad).sum(0) if weight.requires_grad else None


@awkward()
def function_that_asks_what_requires_grad(m, x):
    return Product.apply(m.a(x), m.b.weight)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    SCRIPT = torch.jit.CompilationUnit(
        "def scatter(h):\n    return torch.select_scatter(h, h[:, 0].tanh(), 1, 2)\n"
    )


@awkward(loops=True)
def script_function(m, x):
    return SCRIPT.scatter(m.a(x))


if hasattr(F, "linear_cross_entropy"):

    @awkward()
    def loss_fused_with_its_head(m, x):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)
        pairs = zip(m.a(x), tokens(x) % 4, strict=True)
        return torch.stack(
            [F.linear_cross_entropy(h, m.b.weight, y, options=options) for h, y in pairs]
        )


@torch.library.custom_op("awkward::running_top", mutates_args=("top",))
def running_top(x: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    return top.add_(x.abs().max()).clone()


@awkward(loops=True, top=lambda: nn.Buffer(torch.ones(())))
def operator_that_writes_to_a_buffer(m, x):
    return (h := m.a(x)) / running_top(h.detach(), m.top)
