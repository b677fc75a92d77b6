"""Seeded random networks that take the cone and narrow routes, under random options."""

import random

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.cones.networks import Lambda, prefer_cones, trained
from tests.support import assert_matches, loop_jacobian
from tests.support.metrics import KINDS, every_reduction

SEEDS = range(10)


def local_layer(pick, c):
    """One that keeps the channels and the size."""
    k, d = pick([1, 2, 3]), pick([1, 2])
    conv = nn.Conv2d(c, c, 2 * k - 1, padding=d * (k - 1), dilation=d, groups=pick([1, 1, c]))
    act = pick([nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU])()
    up = pick([nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(c, c, 2, 2)])
    down = pick([nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Conv2d(c, c, 3, 2, 1, bias=False)])
    return pick(
        [
            nn.Sequential(conv, act),
            nn.Sequential(conv, nn.BatchNorm2d(c), act),
            Lambda(lambda x, conv: x + conv(conv(x).tanh()), conv),
            Lambda(lambda x, net: x * net(x).sigmoid(), nn.Sequential(down, act, conv, up)),
            Lambda(lambda x, net: net(torch.cat([x, x.sin()], 1)), nn.Conv2d(2 * c, c, 1)),
        ]
    )


def global_layer(pick, c):
    def attend(x, attention):
        tokens = x.flatten(2).mT
        return x + attention(tokens, tokens, tokens)[0].mT.reshape(x.shape)

    return pick(
        [
            nn.GroupNorm(1, c),
            Lambda(
                lambda x, net: x * net(x.mean((2, 3))).sigmoid()[..., None, None], nn.Linear(c, c)
            ),
            Lambda(attend, nn.MultiheadAttention(c, 1, batch_first=True)),
        ]
    )


def widening_tail(pick, c, k):
    size, mode = (pick([13, 14]), pick([12, 15])), pick(["nearest", "bilinear", "bicubic"])
    return pick(
        [
            [nn.Conv2d(c, k, 1), nn.Upsample(size, mode=mode)],
            [nn.Conv2d(c, k, 1), nn.Upsample(size, mode=mode), nn.LogSoftmax(1)],
            [nn.ConvTranspose2d(c, k, pick([3, 4, 5]), 3)],
            [nn.Conv2d(c, 9 * k, 1), nn.PixelShuffle(3), nn.Tanh()],
            [nn.Upsample(size, mode="bilinear"), nn.Conv2d(c, k, pick([1, 2]))],
        ]
    )


def compare(route, model, x, pixels, source):
    model, x, pick = trained(model), x.double(), source.choice
    f, params = fg.make_pure(model)
    output = model(x)[pixels]
    rows = loop_jacobian(output, dict(model.named_parameters()))
    cases = every_reduction(rows, output.ndim, params, pick([None, *KINDS]))
    options = {"pixels": pixels, "in_dims": pick([None, (None, 0)]), "mode": "reverse"}
    options |= pick([{}, {"memory": "200MB"}, {"chunk_size": 5 if route == "cone" else 200}])
    for name in ("blocks", pick(["norm", "kronecker", "together"])):
        reduce, expected = cases[name]
        transform = fg.pixel_jacobian(f, reduce=reduce, **options)
        found = transform(params, x)
        assert_matches(getattr(found, "factors", found), expected, 1e-7)
        assert fg.explain(transform)(params, x).route == route


@pytest.mark.parametrize("seed", SEEDS)
def test_cones(seed, monkeypatch):
    prefer_cones(monkeypatch)
    torch.manual_seed(seed)
    source = random.Random(seed)
    pick, c = source.choice, source.choice([2, 3])
    body = [local_layer(pick, c) for _ in range(pick([1, 2, 3]))]
    model = nn.Sequential(nn.Conv2d(2, c, 3, padding=1), *body, nn.Conv2d(c, pick([2, 3]), 1))
    x = torch.randn(pick([1, 2]), 2, pick([10, 14]), pick([8, 12]))
    scattered = fg.at[:, :, torch.randint(10, (5,)), torch.randint(8, (5,))]
    compare("cone", model, x, pick([scattered, fg.at[:, :, :2, 3:6], fg.at[:, :, -1, ::2]]), source)


@pytest.mark.parametrize("seed", SEEDS)
def test_narrow_points(seed):
    torch.manual_seed(seed)
    source = random.Random(seed)
    pick, c = source.choice, source.choice([2, 3])
    trunk = [nn.Conv2d(2, c, 3, padding=1), global_layer(pick, c), local_layer(pick, c)]
    model = nn.Sequential(*trunk, *widening_tail(pick, c, pick([2, 3])))
    x = torch.randn(pick([1, 2]), 2, 4, 4)
    compare("narrow", model, x, pick([..., fg.at[:, :, 1:]]), source)
