"""`norm_estimate`: close, honest about its error, and the same for any chunking."""

from functools import cache

import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads.forward.estimator import probe_groups
from tests.pixels.common import method_of, norms_of
from tests.support import assert_matches, loop_jacobian

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian")


@pytest.fixture
def net(device):
    return _net(device)


@cache
def _net(device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 12, 3, padding=1), nn.GELU(), nn.Conv2d(12, 12, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(12, 3, 1)).double().to(device)
    x = torch.randn(2, 3, 10, 10, dtype=torch.float64, device=device)
    exact = norms_of(loop_jacobian(model(x), dict(model.named_parameters())), 4)
    return *fg.make_pure(model), x, exact


def estimate(fn, *args, probes, seed=0, **options):
    return fg.pixel_jacobian(fn, reduce=fg.reduce.norm_estimate(probes, seed), **options)(*args)


@pytest.mark.parametrize(("probes", "in_dims"), [(8, None), (48, (None, 0)), (256, None)])
def test_two_standard_errors_cover_the_norm(net, probes, in_dims):
    f, params, x, exact = net
    runs = [estimate(f, params, x, probes=probes, seed=s, in_dims=in_dims) for s in range(4)]
    value, stderr = map(torch.stack, zip(*runs, strict=True))
    error = (value - exact).abs()
    assert (error <= 2 * stderr).double().mean() >= 0.9
    assert stderr.median() < 4 * error.median()  # covering by a wide margin would say nothing
    assert (error / exact).median() < 0.75 * (2 * probes) ** -0.5
    assert method_of(fg.pixel_jacobian(f, reduce=fg.reduce.norm_estimate(probes)), params, x)


def test_the_seed_alone_decides(net):
    f, params, x, _ = net
    state = torch.get_rng_state()
    first = estimate(f, params, x, probes=32, chunk_size=1)
    assert torch.equal(state, torch.get_rng_state())
    assert_matches(estimate(f, params, x, probes=32, chunk_size=5), first)
    assert not torch.allclose(estimate(f, params, x, probes=32, seed=1).value, first.value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_dominant_directions_are_exact(dtype, device):
    def draw(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    matrix = draw(500, 3) @ draw(3, 300)
    value, stderr = estimate(lambda x: matrix @ x, draw(300), probes=64)
    assert_matches(value, matrix.norm(dim=1))
    assert ((value - matrix.norm(dim=1)).abs() <= 2 * stderr).all()
    assert (stderr < 1e-3 * value).all()


def test_it_is_exact_where_that_costs_less(net):
    f, params, x, exact = net
    few_pixels = estimate(f, params, x, probes=256, pixels=fg.at[0, 0, 0])
    assert_matches(few_pixels.value, exact[0, 0, 0])
    assert (few_pixels.stderr < 1e-8).all()
    few_inputs = estimate(lambda a: x * a.prod(), x.new_tensor([3.0, 4.0]), probes=256)
    assert_matches(few_inputs.value, 5 * x.abs())
    per_sample = fg.per_sample_grad(lambda x: x.square().sum(), reduce=fg.reduce.norm_estimate())(x)
    assert_matches(per_sample.value, 2 * x.flatten(1).norm(dim=1))


def test_a_bad_pixel_spoils_no_other(device):
    matrix = torch.randn(200, 100, dtype=torch.float64, device=device)
    matrix[0], matrix[1] = torch.nan, 0
    value, stderr = estimate(lambda x: matrix @ x, matrix[2], probes=64)
    assert value[0].isnan() and value[1] == stderr[1] == 0
    assert ((value - matrix.norm(dim=1)).abs() < 5 * stderr)[2:].all()


def test_its_gradient_follows_the_exact_one(device):
    matrix = torch.randn(100, 60, dtype=torch.float64, device=device)
    x = torch.rand(60, dtype=torch.float64, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad((matrix * x.exp()).norm(dim=1).sum(), x)

    def total(x):
        return estimate(lambda x: matrix @ x.exp(), x, probes=48).value.sum()

    for found in (torch.autograd.grad(total(x), x)[0], torch.func.grad(total)(x)):
        assert (found - expected).norm() < 0.3 * expected.norm()


def test_cheap_leaves_get_more_probes_for_the_same_cost():
    deep, last = probe_groups([1.0, 1.0], [{0: 99.0, 1: 1.0}, {1: 1.0}], 0.0, 100)[::-1]
    assert (deep.leaves, last.leaves) == ([0], [1])
    assert last.probes > 3 * deep.probes
    assert 100 * deep.probes + last.probes <= 100 * 100


@pytest.mark.parametrize("probes", [0, 2.5, None])
def test_bad_probes(probes):
    with pytest.raises((TypeError, ValueError), match="`probes`"):
        fg.reduce.norm_estimate(probes)
