"""A model at work, and its gradients by plain `backward()` on a model built anew for each row."""

from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn


@dataclass
class Task:
    """In both functions `net` is the model, or its pure form bound to parameters."""

    model: nn.Module
    batch: tuple
    loss: Callable  # loss(net, *batch)
    signal: torch.Tensor  # a continuous input: images, audio or token embeddings
    output: Callable  # output(net, signal)
    in_dims: tuple | None = None
    batch_norm: str = "error"

    def to(self, device):
        self.model.to(device)
        return replace(self, batch=_moved(self.batch, device), signal=self.signal.to(device))


@contextmanager
def float64():
    """Some models make tensors of the default dtype as they run."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@torch.no_grad()
def jitter(model):
    """Move every weight, since initial scales of one and shifts of zero hide wrong gradients."""
    for p in model.parameters():
        p.add_(torch.randn_like(p), alpha=0.5 * p.shape[1:].numel() ** -0.5 if p.ndim > 1 else 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(torch.rand_like(buffer), alpha=0.2)


def _moved(tree, device):
    if isinstance(tree, torch.Tensor):
        return tree.to(device)
    if isinstance(tree, Mapping):
        return type(tree)({key: _moved(value, device) for key, value in tree.items()})
    return type(tree)(_moved(value, device) for value in tree)


def sample(tree, i):
    """Sample `i` as a batch of one. A list holds one entry for each sample."""
    if isinstance(tree, Mapping):
        return type(tree)({key: sample(value, i) for key, value in tree.items()})
    if isinstance(tree, tuple):
        return tuple(sample(value, i) for value in tree)
    return tree[i : i + 1]


def gradients(model, scalar):
    """What `scalar().backward()` leaves on the trainable parameters, dense and never None."""
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    scalar().backward()
    return {
        n: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for n, p in params.items()
    }


def batch_gradients(task, batch=None):
    return gradients(task.model, lambda: task.loss(task.model, *(batch or task.batch)))


def stacked(rows):
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def flattened(rows):
    """`(N, n_params)`, with a complex number as two real ones."""
    leaves = (torch.view_as_real(g) if g.is_complex() else g for g in rows.values())
    return torch.cat([g.reshape(len(g), -1) for g in leaves], 1)


def _contiguous_gradient(module, args, output):
    if output.requires_grad:
        output.register_hook(torch.Tensor.contiguous)


def _for_one_sample(task):
    for module in task.model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            # On a CPU, torch's own backward misreads a transposed batch of one.
            module.register_forward_pre_hook(lambda _, args: args[0].contiguous())
            module.register_forward_hook(_contiguous_gradient)
            if task.batch_norm == "running":
                module.eval()
    return task


def sample_rows(make):
    """Each sample's gradient for the parameters."""
    rows = []
    for i in range(len(make().signal)):
        task = _for_one_sample(make())
        rows.append(batch_gradients(task, sample(task.batch, i)))
    return stacked(rows)


def pull_back(make, cotangent):
    """The gradient of `(output * cotangent).sum()`, for the parameters and for the signal."""
    task = make()
    signal = task.signal.clone().requires_grad_()

    def scalar():
        return (task.output(task.model, signal.clone()).flatten() * cotangent.flatten()).sum()

    return gradients(task.model, scalar), signal.grad
