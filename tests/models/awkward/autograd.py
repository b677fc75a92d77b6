"""Checkpoints, custom Functions, hooks, and ways to stop or take gradients inside a model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.models.awkward.base import awkward


@awkward()
def checkpoint_non_reentrant(m, x):
    return checkpoint(lambda h, scale: m.b(h).tanh() * scale, m.a(x), scale=2, use_reentrant=False)


@awkward()
def checkpoint_reentrant(m, x):
    return checkpoint(lambda h: m.b(h).tanh() * m.w, m.a(x), use_reentrant=True)


@awkward()
def checkpoints_nested_and_sequential(m, x):
    def block(h):
        return checkpoint_sequential([m.b, torch.tanh, m.a, torch.sin], 2, h, use_reentrant=True)

    return checkpoint(block, m.a(x), use_reentrant=False)


@awkward()
def saved_tensor_hooks(m, x):
    with torch.autograd.graph.save_on_cpu():
        return m.b(m.a(x).tanh())


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


@awkward()
def gradient_reversal(m, x):
    return m.b(Reverse.apply(m.a(x), 0.5))


reverse = Reverse.apply


@awkward(loops=True)
def function_through_an_alias(m, x):
    return m.b(reverse(m.a(x), 0.5))


class Sign(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > 0.5] = 0
        return grad


@awkward()
def straight_through(m, x):
    return Sign.apply(m.a(x)) @ Sign.apply(m.b.weight)


class Product(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight.detach()
        largest = x.argmax(-1)
        ctx.mark_non_differentiable(largest)
        return x @ weight, largest, x.exp()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad, _, for_exp):
        for_x = grad @ ctx.weight.T + for_exp * ctx.x.exp() if ctx.needs_input_grad[0] else None
        return for_x, ctx.x.flatten(0, 1).T @ grad.flatten(0, 1)


@awkward()
def function_with_weight_and_several_outputs(m, x):
    h, largest, _ = Product.apply(m.a(x), m.b.weight)
    return h * largest[..., None]


class Cube(Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@awkward()
def function_with_no_vmap_or_jvp(m, x):
    return m.b(Cube.apply(m.a(x)))


class Double(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad  # not the derivative, so that inlining the forward pass shows


@awkward(loops=True)
def function_in_place(m, x):
    h = m.a(x) + 1
    Double.apply(h)
    return m.b(h)


class NumpySine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().cpu().numpy()
        return torch.from_numpy(np.sin(ctx.x)).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.cpu().numpy() * np.cos(ctx.x)).to(grad.device)


@awkward()
def function_in_numpy(m, x):
    return m.b(NumpySine.apply(m.a(x)))


class Clip(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm().clamp(min=0.1)


@awkward()
def function_that_normalises_its_gradient(m, x):
    return m.b(Clip.apply(m.a(x)))


@awkward()
def tensor_hook(m, x):
    h = m.a(x)
    if h.requires_grad:
        h.register_hook(lambda grad: 0.5 * grad)
        h.retain_grad()
    return m.b(h)


@awkward()
def tensor_hook_that_clips(m, x):
    h = m.a(x)
    if h.requires_grad:
        h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return m.b(h)


def _double_input(module, args):
    return (2 * args[0],)


def _add_bias_again(module, args, output):
    return output + module.bias


def _halve_gradients(module, for_inputs, for_outputs):
    return tuple(None if grad is None else grad / 2 for grad in for_inputs)


def two_layers(m, x):
    return m.b(m.a(x).tanh())


def _forward_hooks(m):
    m.a.register_forward_pre_hook(_double_input)
    m.b.register_forward_hook(_add_bias_again)


awkward("forward_hooks", setup=_forward_hooks)(two_layers)
awkward("backward_hook", setup=lambda m: m.b.register_full_backward_hook(_halve_gradients))(
    two_layers
)


@awkward()
def no_grad_block(m, x):
    with torch.no_grad():
        target = m.a(x) * m.w
        with torch.enable_grad():
            inner = m.b(x)
    return m.a(x) * target + inner


@awkward()
def inference_mode_block(m, x):
    with torch.inference_mode():
        target = m.b(x)
    return m.a(x) * target.clone()


@awkward()
def detached(m, x):
    h = m.a(x)
    return h + (h.round() - h).detach() + m.b(h.data) * m.w.detach()


@awkward()
def gradient_inside_forward(m, x):
    x = x if x.requires_grad else x.requires_grad_()
    energy = m.b(m.a(x).tanh()).square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0]


@awkward()
def func_grad_inside_forward(m, x):
    return torch.func.grad(lambda x: m.b(m.a(x).tanh()).square().sum())(x)


@awkward()
def vmap_inside_forward(m, x):
    return torch.vmap(lambda step: m.a(step) * m.w, in_dims=1, out_dims=1)(x)


def _rounded(tensor):
    step = tensor.detach().abs().max() / 7
    return (tensor.detach() / step).round() * step


@awkward(loops=True)
def saved_tensors_rounded(m, x):
    h = m.a(x)
    with torch.autograd.graph.saved_tensors_hooks(_rounded, lambda tensor: tensor):
        return F.gelu(h)


@awkward(loops=True)
def saved_tensor_written_through_data(m, x):
    out = F.gelu(h := m.a(x))
    h.data.clamp_(-0.5, 0.5)
    return out


@awkward(loops=True, mask=lambda: torch.ones(4))
def hook_that_reads_what_the_forward_pass_left(m, x):
    h = m.a(x)
    m.mask = (h > 0).to(h.dtype)
    h.register_hook(lambda grad: grad * m.mask)
    return h.tanh()


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.module.gains[-1] * ctx.module.calls, None


@awkward(gains=list, calls=lambda: nn.Buffer(torch.zeros(())))
def backward_that_reads_its_module(m, x):
    m.gains.append(3.0)
    m.calls += 1
    return m.b(Scaled.apply(m.a(x), m))


@awkward(loops=True)
def implicit_layer(m, x):
    z = m.a(x).tanh()
    start = z.detach().requires_grad_()
    again = m.a(start).tanh()
    z.register_hook(lambda g: g + torch.autograd.grad(again, start, g, retain_graph=True)[0])
    return z


@awkward(loops=True)
def branch_in_a_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(m.a, x).result() + m.b(x)
