"""Custom backward passes and hooks: some linear in their gradient, some not, some out of sight."""

from __future__ import annotations

import ctypes

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def through(backward, name: str = "Custom"):
    """`sin`, then a Function that squares and has this `backward(grad, x)`, then `cumsum`."""

    def forward(ctx, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().cpu().numpy() ** 2).to(x.device)

    def pull(ctx, grad: Tensor) -> Tensor:
        return backward(grad, *ctx.saved_tensors)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(pull)}
    function = type(name, (torch.autograd.Function,), methods)
    return lambda x: 3 * function.apply(torch.outer(x, x + 1).flatten().sin()).cumsum(0)


def hooked(hook):
    def fn(x: Tensor) -> Tensor:
        y = torch.outer(x, x + 1).flatten().sin()
        out = 3 * y.cumsum(0)
        if y.requires_grad:
            y.register_hook(hook)
        return out

    return fn


def node_hooked(hook):
    def fn(x: Tensor) -> Tensor:
        y = torch.outer(x, x + 1).flatten().sin()
        y.grad_fn.register_prehook(lambda grads: (hook(grads[0]),))
        return 3 * y.cumsum(0)

    return fn


def module_hooked(hook):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, grads, __: (hook(grads[0]),))
    return lambda x: 3 * layer(torch.outer(x, x + 1).flatten()).cumsum(0)


def piecewise(start):
    def backward(grad: Tensor, x: Tensor) -> Tensor:
        out = start(x)
        head, tail = out[:1], out[1:]
        head.copy_(grad[-1:])
        tail += grad[1:] * x[1:]
        return out

    return backward


def without_grad(grad: Tensor, x: Tensor) -> Tensor:
    with torch.no_grad():
        return 2 * x * grad.detach() + grad.data


def recomputing(grad: Tensor, x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x**2, x, grad)[0]


def in_numpy(grad: Tensor, x: Tensor) -> Tensor:
    return torch.from_numpy(2 * x.detach().cpu().numpy() * grad.cpu().numpy()).to(x.device)


def like_a_kernel(grad: Tensor, x: Tensor) -> Tensor:
    """Reads the gradient's memory where no mode can see, as a compiled extension does."""
    source, out = grad.cpu().contiguous(), torch.empty(grad.shape, dtype=grad.dtype)
    with torch._C.DisableTorchFunction():
        ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)
    return out.to(x.device) * x


def observing(grad: Tensor) -> None:
    observing.largest = grad.abs().max()


LINEAR = {
    "honest": through(lambda g, x: 2 * x * g),
    "reversed": through(lambda g, x: -g),
    "masked": through(lambda g, x: torch.where(x > 0.5, g, 0)),
    "slope from NumPy": through(lambda g, x: g * g.new_tensor(np.cos(x.detach().cpu().numpy()))),
    "once differentiable": through(once_differentiable(lambda g, x: 2 * x * g)),
    "without grad": through(without_grad),
    "into its slope": through(lambda g, x: (2 * x).mul_(g)),
    "into zeros": through(piecewise(torch.zeros_like)),
    "recomputing": through(recomputing),
    "zero": through(lambda g, x: torch.zeros_like(g)),
    "scaling hook": hooked(lambda g: 0.5 * g.flip(0)),
    "observing hook": hooked(observing),
    "node hook": node_hooked(lambda g: -2 * g),
    "module hook": module_hooked(lambda g: g - g.mean()),
}

# Each with what the warning must name.
NOT_LINEAR = {
    "clip": (through(lambda g, x: g.clamp(-1, 1) * x, "Clip"), "Clip.*clamp"),
    "clip that seldom bites": (through(lambda g, x: g.clamp(-1e9, 1e9), "Clip"), "clamp"),
    "clip in place": (through(lambda g, x: (g * x).clamp_(-1, 1)), "clamp"),
    "guided": (through(lambda g, x: g * (g > 0)), "gt"),
    "square": (through(lambda g, x: g * g), "mul"),
    "normalised": (through(lambda g, x: g / g.norm()), "norm"),
    "branch": (through(lambda g, x: g if g.sum() > 4 else 2 * g), "gt"),
    "item": (through(lambda g, x: g * g[0].item()), "scalar"),
    "list": (through(lambda g, x: g * max(g.tolist())), "tolist"),
    "rounded": (through(lambda g, x: (g * x).long().to(g.dtype)), "_to_copy"),
    "offset": (through(lambda g, x: g + 1), "constant"),
    "into ones": (through(piecewise(torch.ones_like)), "constant"),
    "fixed": (through(lambda g, x: x.detach().clone(), "Fixed"), "Fixed.*outside"),
    "NumPy": (through(in_numpy, "InNumpy"), "InNumpy.*numpy"),
    "kernel": (through(like_a_kernel, "Kernel"), "Kernel.*outside"),
    "half a kernel": (through(lambda g, x: g + like_a_kernel(g, x)), "constant"),
    "clipping hook": (hooked(lambda g: g.clamp(-1, 1)), "hook.*clamp"),
    "NumPy hook": (hooked(lambda g: in_numpy(g, g.new_ones(()))), "hook.*numpy"),
    "clipping node hook": (node_hooked(torch.sign), "hook.*sign"),
    "clipping module hook": (module_hooked(torch.tanh), "hook.*tanh"),
}
