"""Random chains of the operations that get special treatment, from fixed seeds."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models.awkward.autograd import Reverse
from tests.models.awkward.base import tokens
from tests.support.tasks import Task, jitter
from tests.support.trials import TRIALS


def _conv(rng, layer, **options):
    size, dilation = rng.choice([1, 3]), rng.choice([1, 2])
    shape = {
        "padding": dilation * (size // 2),
        "dilation": dilation,
        "groups": rng.choice([1, 2, 4]),
    }
    return layer(4, 4, size, bias=rng.random() < 0.7, **shape, **options)


def _padding_mode(rng):
    return rng.choice(["zeros", "circular", "replicate"])


def _on_a_grid(layer, h):
    return layer(h.mT.unflatten(2, (2, 3))).flatten(2).mT


def _shifted_in_place(layer, h):
    out = torch.zeros(h.shape, device=h.device)
    out[:, 1:] = layer(h)[:, :-1]
    return out


def _without_gradient(layer, h):
    with torch.no_grad():
        gate = layer(h).sigmoid()
    return layer(h) * gate


def _linear(_):
    return nn.Linear(4, 4)


# (how to build a layer, the ways to use it); each use maps (B, 6, 4) to (B, 6, 4).
KINDS = [
    (
        _linear,
        [
            lambda m, h: m(h),
            lambda m, h: m(h).relu_(),
            lambda m, h: h @ m.weight,
            lambda m, h: (m.weight @ h.mT).mT + m.bias,
            lambda m, h: torch.einsum("bti,oi->bto", h, m.weight),
            lambda m, h: torch.addmm(m.bias, h.flatten(0, 1), m.weight.t()).view_as(h),
            lambda m, h: F.linear(h[..., :2], m.weight[:, 1:3]),
            lambda m, h: F.linear(h, m.weight.tanh(), m.bias * 2),
            lambda m, h: F.embedding(tokens(h) % 4, m.weight, padding_idx=0),
            lambda m, h: F.layer_norm(h, (4,), m.bias, m.weight[0]),
            lambda m, h: F.conv1d(h.mT, m.weight[..., None], m.bias).mT,
            lambda m, h: h * m.bias + m(m.weight).sum(0),
            lambda m, h: m(h) if h[0, 0, 0] > 0 else h * m.bias,
            lambda m, h: checkpoint(m, h, use_reentrant=False),
            lambda m, h: Reverse.apply(m(h), 0.5),
            _shifted_in_place,
            _without_gradient,
        ],
    ),
    (lambda r: _conv(r, nn.Conv1d, padding_mode=_padding_mode(r)), [lambda m, h: m(h.mT).mT]),
    (lambda r: _conv(r, nn.Conv2d, padding_mode=_padding_mode(r)), [_on_a_grid]),
    (lambda r: _conv(r, nn.ConvTranspose2d), [_on_a_grid]),
    (lambda r: r.choice([nn.LayerNorm, nn.RMSNorm])(4), [lambda m, h: m(h)]),
    (lambda r: nn.GroupNorm(r.choice([1, 2]), 4), [_on_a_grid]),
    (lambda _: nn.BatchNorm2d(4).eval(), [_on_a_grid]),
    (lambda _: nn.InstanceNorm2d(4, affine=True), [_on_a_grid]),
    (
        lambda r: nn.Embedding(5, 4, padding_idx=r.choice([None, 1])),
        [lambda m, h: m(tokens(h)), lambda m, h: F.linear(h, m.weight)[..., 1:]],
    ),
    (lambda r: r.choice([nn.LSTM, nn.GRU, nn.RNN])(4, 4, batch_first=True), [lambda m, h: m(h)[0]]),
    (
        lambda _: nn.MultiheadAttention(4, 2, batch_first=True),
        [lambda m, h: m(h, h, h)[0], lambda m, h: m(h, h.sin(), h.cos(), need_weights=False)[0]],
    ),
]


class Chain(nn.Module):
    """Residual steps, drawn with replacement from a few layers, so that weights are reused."""

    def __init__(self, rng):
        super().__init__()
        kinds = [KINDS[0], *rng.choices(KINDS, k=3)]
        self.layers = nn.ModuleList(make(rng) for make, _ in kinds)
        places = [0, *rng.choices(range(len(kinds)), k=5)]
        rng.shuffle(places)
        self.steps = [(i, rng.choice(kinds[i][1])) for i in places]
        for p in list(self.parameters())[2:]:
            p.requires_grad_(rng.random() < 0.85)

    def forward(self, h):
        for i, use in self.steps:
            h = h + use(self.layers[i], h).tanh()
        return h


def build(seed, device):
    torch.manual_seed(seed)
    model, x = Chain(random.Random(seed)), torch.randn(4, 6, 4)
    jitter(model)
    return Task(model, (x,), lambda net, x: net(x).sin().sum(), x, lambda net, x: net(x)).to(device)


@pytest.mark.parametrize("seed", range(40))
def test_random_module(seed, device):
    make = partial(build, seed, device)
    for name, trial in TRIALS.items():
        outcome = trial(make, make())
        assert outcome.error < 1e-9, name
        assert outcome.route != "loop", name
