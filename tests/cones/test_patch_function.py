"""A patch's gradient is `torch.func.vjp` of the function of the patch, or its written-out twin."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads import ops
from functional_grads.cones import patches
from tests.support import assert_matches

from .networks import cropped, random_box, random_network, small_stem, trained
from .test_footprints import OPERATIONS, corners_and_middle

PATCH = fg.at[:, :, 21:26, 33:37]


@pytest.fixture
def primals(monkeypatch):
    """The shape of what each `torch.func.vjp` differentiates."""
    shapes, vjp = [], torch.func.vjp

    def spy(fn, primal, **options):
        shapes.append(primal.shape)
        return vjp(fn, primal, **options)

    monkeypatch.setattr(torch.func, "vjp", spy)
    return shapes


@pytest.fixture
def model(device):
    return trained(small_stem(), device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 128, 128, dtype=torch.float64, device=device)


def test_a_default_call_differentiates_the_patch_alone(model, x, primals, monkeypatch):
    monkeypatch.setattr(ops.Convolution, "backward", None)
    transform = fg.input_patch_grad(model, PATCH)
    assert_matches(transform(x), cropped(model, x, PATCH))
    assert primals == [(1, 2, 3, 5, 4)]
    assert fg.explain(transform)(x).route == "cone"


def test_a_batch_of_patches_shares_one_vjp(model, x, primals):
    corners = [(0, 0), (1, 70), (63, 124), (124, 9)]
    several = [fg.at[:, :, i : i + 4, j : j + 4] for i, j in corners]
    assert_matches(fg.input_patch_grad(model, several)(x), cropped(model, x, several))
    assert primals == [(4, 2, 3, 4, 4)]


def test_a_large_cone_is_pulled_back_step_by_step(device, primals):
    model = trained(small_stem(32), device)
    x, patch = torch.randn(1, 3, 512, 512).to(device, torch.float64), fg.at[:, :, 9:200, 9:200]
    transform = fg.input_patch_grad(model, patch)
    assert_matches(transform(x), cropped(model, x, patch))
    assert fg.explain(transform)(x).route == "cone" and not primals


def test_every_budget_holds(model, x, primals):
    patch, used_vjp = fg.at[:, :, 30:60, 30:60], set()
    for memory in (150_000 * 2**power for power in range(6)):
        primals.clear()
        transform = fg.input_patch_grad(model, patch, memory=memory)
        assert_matches(transform(x), cropped(model, x, patch))
        used_vjp.add(bool(primals))
        assert fg.explain(transform)(x).peak_bytes <= memory
    assert used_vjp == {False, True}


@pytest.mark.parametrize("patch", [fg.at[:, :, 5, 3:9], fg.at[0, :, 3:9, 5], fg.at[0, :, 5, 5]])
@pytest.mark.parametrize("turn", [torch.clone, lambda x: x.mT])
def test_a_batch_norm_on_a_crop_with_an_axis_of_length_one(patch, turn, x, primals):
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
    first, norm, last = trained(nn.Sequential(*layers), x.device)

    def fn(x):
        return last(turn(norm(turn(first(x))))).sin()

    assert_matches(fg.input_patch_grad(fn, patch)(x), cropped(fn, x, patch))
    assert primals


def test_a_stream_that_is_read_under_saved_tensor_hooks(model, x):
    several = [PATCH, fg.at[:, :, 100:104, :3]]
    stream = fg.stream(fg.input_patch_grad(model, several, chunk_size=1))(x)
    got = next(stream)[1]
    with torch.autograd.graph.save_on_cpu():
        got += next(stream)[1]
    assert_matches(got, cropped(model, x, several))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("vjp", [True, False])
def test_each_operation_both_ways(name, vjp, device, always_cone, primals, monkeypatch):
    def fn(x):
        return OPERATIONS[name](x.sin()).tanh()

    if not vjp:
        monkeypatch.setattr(patches, "VJP_WORK", 0)
    x = torch.randn(2, 4, 18, 21, dtype=torch.float64, device=device)
    several, cotangent = corners_and_middle(x), torch.randn_like(fn(x))
    got = [fg.input_patch_grad(fn, one, cotangent=cotangent)(x) for one in several]
    assert bool(primals) == vjp
    got += fg.input_patch_grad(fn, several, cotangent=cotangent)(x)
    assert_matches(got, 2 * cropped(fn, x, several, cotangent))


@pytest.mark.parametrize("seed", range(120))
def test_random_networks_step_by_step(seed, device, always_cone, primals, monkeypatch):
    monkeypatch.setattr(patches, "VJP_WORK", 0)
    model, x, rng = random_network(seed, extents=(40, 20, 10))
    model, x = model.to(device), x.to(device)
    several = [random_box(rng, x.shape) for _ in range(rng.choice([1, 1, 5]))]
    cotangent = torch.randn_like(model(x.clone()))
    got = fg.input_patch_grad(model, several, cotangent=cotangent)(x)
    assert_matches(got, cropped(model, x, several, cotangent))
    assert not primals


def test_a_bug_in_a_footprint_surfaces(x, monkeypatch):
    monkeypatch.setitem(ops.FOOTPRINTS, torch.Tensor.sin, "{slip}".format)
    with pytest.raises(KeyError, match="slip"):
        fg.input_patch_grad(torch.Tensor.sin, PATCH)(x)


@pytest.mark.parametrize("options", [{"stride": 0}, {"padding": "full"}])
def test_torch_names_a_bad_argument_that_trips_a_footprint(options, x):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        fg.input_patch_grad(lambda x: F.conv2d(x, x.new_ones(2, 3, 3, 3), **options), PATCH)(x)
