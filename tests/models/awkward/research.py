"""Idioms from research code, old and new."""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, Variable

from tests.models.awkward.base import awkward, lengths, tokens


class Recomputed(Function):
    """Checkpointing by hand, as diffusion code does it: the parameters are passed in."""

    @staticmethod
    def forward(ctx, block, x, *params):
        ctx.block, ctx.x, ctx.params = block, x, params
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            out = ctx.block(x)
        return None, *torch.autograd.grad(out, [x, *ctx.params], grad)


@awkward(loops=True)
def checkpoint_by_hand(m, x):
    return Recomputed.apply(m.b, m.a(x).tanh(), *m.b.parameters())


class Reversible(Function):
    """Its backward runs the block again, and leaves the block's gradients in `.grad`."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.clone().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(grad)
        return x.grad, None


@awkward(loops=True)
def reversible_block(m, x):
    return Reversible.apply(m.a(x).tanh(), m.b)


class Observed(Function):
    @staticmethod
    def forward(ctx, x, largest):
        largest.copy_(torch.maximum(largest, x.abs().max()))
        ctx.scale = 1 / largest
        return x * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


def _buffer(name, value):
    return lambda m: m.register_buffer(name, value.to(m.w.device, copy=True))


@awkward(setup=_buffer("largest", torch.zeros((), dtype=torch.float64)))
def function_that_updates_a_buffer(m, x):
    return m.b(Observed.apply(m.a(x), m.largest))


@torch.library.custom_op("awkward::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


softsign.register_fake(torch.empty_like)
softsign.register_autograd(
    lambda ctx, grad: grad / (1 + ctx.saved_tensors[0].abs()) ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@awkward()
def custom_operator(m, x):
    return m.b(softsign(m.a(x)))


@awkward(setup=_buffer("ready", torch.tensor(False)))
def initialised_from_data(m, x):
    h = m.a(x)
    if not m.ready:
        m.w.data.copy_(1 / h.detach().std((0, 1)))
        m.ready.fill_(True)
    return m.b(h * m.w)


@awkward(setup=_buffer("codes", torch.eye(4, dtype=torch.float64)))
def vector_quantiser(m, x):
    h = m.a(x).flatten(0, 1)
    nearest = torch.cdist(h.detach(), m.codes).argmin(1)
    m.codes.index_add_(0, nearest, h.detach(), alpha=0.01)
    return m.b(h + (m.codes[nearest] - h).detach()).view_as(x)


@awkward()
def frozen_for_a_moment(m, x):
    m.b.requires_grad_(False)
    h = m.b(m.a(x))
    m.b.requires_grad_(True)
    return h + m.b(x)


@awkward(setup=lambda m: m.b.requires_grad_(False))
def thawed_in_forward(m, x):
    m.b.weight.requires_grad = True
    return m.b(m.a(x))


@awkward(setup=lambda m: setattr(m.a.weight, "multiplier", 3.0))
def attribute_on_a_parameter(m, x):
    return m.a(x) * getattr(m.a.weight, "multiplier", 1.0)


@awkward()
def tied_in_forward(m, x):
    m.b.weight = m.a.weight
    return m.b(m.a(x).tanh())


@awkward(log=lambda: {"outputs": []}, meter=lambda: SimpleNamespace(count=0, total=torch.ones(())))
def state_in_nested_objects(m, x):
    m.log["outputs"].append(m.a(x).detach())
    m.meter.count += 1
    m.meter.total += 1
    return m.b(x) * (len(m.log["outputs"]) + m.meter.count + m.meter.total)


@awkward(generator=lambda: torch.Generator().manual_seed(3))
def generator_of_its_own(m, x):
    first, second = (torch.rand(4, generator=m.generator).to(x.device) for _ in range(2))
    return m.a(x) * first + second


@awkward()
def legacy_constructors(m, x):
    h = m.a(x)
    stopped = Variable(h.data) + Variable(h) + nn.Parameter(h, requires_grad=False)
    blank = x.new(*x.shape).zero_() + copy.deepcopy(h.detach()) + torch.as_tensor(h)
    return m.b(h * stopped + blank.type_as(x))


@awkward()
def detached_in_place(m, x):
    h = m.a(x) * 2
    h.detach_()
    return m.b(h) + m.a(x)


@awkward()
def reshaped_in_place(m, x):
    h = (m.a(x) * 2)[:, :4].clone()
    h.unsqueeze_(1)
    h.transpose_(-1, -2)
    return m.b(h.squeeze_(1))


@awkward()
def layer_made_in_forward(m, x):
    layer = nn.Linear(4, 4, bias=False, device=x.device)
    nn.init.eye_(layer.weight)
    return m.b(layer(m.a(x)))


@awkward()
def linear_algebra(m, x):
    h = m.a(x)
    square = h.mT @ h + torch.eye(4, device=x.device)
    solved = torch.cholesky_solve(m.b.weight, torch.linalg.cholesky(square))
    return solved + torch.linalg.eigvalsh(square)[:, None] + torch.matrix_exp(m.b.weight)


@awkward()
def sorting_and_scans(m, x):
    h = m.a(x)
    return (
        h.sort(1)[0].cumsum(1)[:, :2]
        + h.topk(2, 1)[0]
        + h.median(1, True)[0]
        + h.cummax(1)[0][:, 4:]
    )


@awkward()
def losses_of_many_kinds(m, x):
    h, y = m.a(x), lengths(x) - 3
    losses = [
        F.cross_entropy(h[:, 0], y, label_smoothing=0.1, reduction="none"),
        F.cross_entropy(h.mT, (x[..., 0] > 0) * 101 - 100, reduction="none").sum(1),
        F.binary_cross_entropy_with_logits(h, x.sigmoid(), reduction="none").mean((1, 2)),
        F.smooth_l1_loss(h, x, reduction="none").mean((1, 2)),
        F.kl_div(h.log_softmax(-1), x.softmax(-1), reduction="none").mean((1, 2)),
    ]
    return torch.stack(losses, 1)


@awkward(conv=lambda: nn.Conv2d(1, 3, 3, padding=1))
def pooling_a_channels_last_map(m, x):
    h = m.conv(x[:, None]).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return F.adaptive_avg_pool2d(h, 1)


def _script_embedding(m):
    m.embedding = torch.jit.script(m.embedding)


@awkward(loops=True, setup=_script_embedding, embedding=lambda: nn.Embedding(2, 4, padding_idx=0))
def scripted_embedding_with_padding(m, x):
    return m.a(m.embedding((x[..., 0] > 0).long()) + x)


@awkward(loops=True)
def seeded_in_forward(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(0)  # the seed that the caller has set, too
        return F.dropout(m.a(x)) * torch.randn(4, device=x.device)


@awkward(loops=True)
def strided_view_of_a_weight(m, x):
    return x @ m.a.weight.as_strided((4, 3), (4, 1), 1)


@awkward()
def builtin_spellings(m, x):
    found = torch.embedding(m.b.weight, tokens(x) % 4, 0)
    return torch.layer_norm(m.a(x) + found, (4,), m.w, m.b.bias)


@awkward()
def cond(m, x):
    return torch.cond(x[0, 0, 0] > 0, torch.sin, torch.cos, (m.a(x),))


@awkward(embedding=lambda: nn.Embedding(5, 4, padding_idx=0))
def kernels_as_an_exported_program_calls_them(m, x):
    found = torch.ops.aten.embedding.default(m.embedding.weight, tokens(x), 0)
    return torch.ops.aten.linear.default(found + x, m.a.weight)
