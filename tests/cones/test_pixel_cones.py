"""`pixel_jacobian` through cones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches

from .networks import Lambda, UNet, random_network, trained
from .test_hazards import Reverse

pytestmark = pytest.mark.usefixtures("always_cone")


def looped(model, x, pixels=...):
    """`(*pixels, n_params)`."""
    out, params = model(x.clone())[pixels], list(model.parameters())
    rows = [
        torch.autograd.grad(y, params, retain_graph=True, materialize_grads=True)
        for y in out.flatten()
    ]
    return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).view(*out.shape, -1)


def flat_rows(model, x, route="cone", **options):
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(f, mode="reverse", reduce=fg.reduce.flat(), **options)
    assert (fg.explain(transform)(params, x).route == "cone") == (route == "cone")
    return transform(params, x)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 10, 8, dtype=torch.float64, device=device)


@pytest.mark.parametrize("seed", range(30))
def test_random_networks(seed, device):
    body, x, _ = random_network(2000 + seed, extents=(30, 14, 7), wraps=False)
    first = getattr(nn, f"Conv{x.ndim - 2}d")(4, 4, 1)
    model, x = trained(nn.Sequential(first, body), device), x.to(device)
    shape = model(x).shape
    pixels = tuple(torch.randint(extent, (24,)) for extent in shape)
    assert_matches(flat_rows(model, x, pixels=pixels), looped(model, x, pixels))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 37}, {"in_dims": (None, 0)}])
def test_reductions_of_every_pixel_of_a_unet(options, x, device):
    model = trained(UNet(), device)
    rows, (f, params) = looped(model, x), fg.make_pure(model)
    reductions = {"norm": fg.reduce.norm(), "moments": fg.reduce.moments()}
    transform = fg.pixel_jacobian(f, mode="reverse", reduce=reductions, **options)
    result = transform(params, x)
    assert fg.explain(transform)(params, x).route == "cone"
    assert_matches(result["norm"], rows.norm(dim=-1))
    second = torch.cat([leaf.flatten() for leaf in result["moments"].second.values()])
    assert_matches(second, rows.square().mean((0, 1, 2, 3)))


def test_rows_for_the_image(x, device):
    model = trained(UNet(bilinear=True), device)
    transform = fg.pixel_jacobian(model, mode="reverse", pixels=fg.at[:, 0, ::3])
    expected = torch.autograd.functional.jacobian(lambda x: model(x)[:, 0, ::3], x)
    assert_matches(transform(x), expected)
    assert fg.explain(transform)(x).route == "cone"


class Gain(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.gain = use, nn.Parameter(torch.randn(3))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.use(x, self.gain)


def hooked(x, gain):
    gain.register_hook(lambda grad: 2 * grad)
    return x * gain.view(3, 1, 1)


@pytest.mark.parametrize(
    ("use", "route"),
    [
        (lambda x, gain: x * gain.view(3, 1, 1) + gain[:, None, None], "cone"),
        (lambda x, gain: x * gain.detach().view(3, 1, 1), "cone"),
        (lambda x, gain: x * gain.exp().view(3, 1, 1), "other"),
        (lambda x, gain: x * gain[1], "other"),
        (lambda x, gain: Reverse.apply(x) * gain.view(3, 1, 1), "other"),
        (lambda x, gain: x * Reverse.apply(gain).view(3, 1, 1), "other"),
        (lambda x, gain: F.group_norm(x, 1, gain), "other"),
        (hooked, "other"),
    ],
)
def test_shared_derived_and_unused_weights(use, route, x, device):
    twice = Lambda(lambda x, conv, gain: conv(gain(conv(x)).tanh()), nn.Conv2d(3, 3, 3), Gain(use))
    model = trained(twice, device)
    got = flat_rows(model, x[:1], route)
    assert_matches(got, looped(model, x[:1]))


def test_a_nan_anywhere_is_in_every_row_as_in_autograd(x, device):
    model = trained(nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Conv2d(2, 1, 1)), device)
    x[0, 0, 0, 0] = torch.nan
    torch.testing.assert_close(flat_rows(model, x, "other"), looped(model, x), equal_nan=True)
