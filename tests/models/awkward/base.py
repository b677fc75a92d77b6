"""A case is a forward function, `(model, x)` to a tensor, with `x` of shape `(B, 6, 4)`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tests.support.tasks import Task, jitter

BATCH = 4


class Net(nn.Module):
    """Every case has two linear layers, `a` and `b`, and a vector `w`; the rest is its own."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.w = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.body(self, x)


@dataclass(frozen=True)
class Case:
    body: Callable
    parts: dict
    setup: Callable | None
    loops: bool


AWKWARD: dict[str, Case] = {}


def awkward(name=None, *, setup=None, loops=False, **parts):
    """Register a case. `parts` build further attributes; `setup` then alters the model."""

    def add(body):
        key = name or body.__name__
        assert key not in AWKWARD, key
        AWKWARD[key] = Case(body, parts, setup, loops)
        return body

    return add


def loss(net, x):
    return net(x).sin().sum()


def build(name, device="cpu"):
    """The named case as a task, in the default dtype and the same at every call."""
    case = AWKWARD[name]
    torch.manual_seed(0)
    x = torch.randn(BATCH, 6, 4).to(device)
    model = Net(case.body)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecated features are among the awkward ones
        for attribute, make in case.parts.items():
            setattr(model, attribute, make())
        jitter(model)
        model.to(device)
        if case.setup:
            case.setup(model)
    return Task(model, (x,), loss, x.clone(), lambda net, x: net(x))


def lengths(x):
    """From 3 to 6, and not the same for all samples."""
    return 3 + (x[:, :3, 0] > 0).sum(1)


def padding(x):
    return torch.arange(6, device=x.device) >= lengths(x)[:, None]


def tokens(x):
    """Ids below 5, with repeats and zeros."""
    return (3 * x[..., 0].abs()).long() % 5
