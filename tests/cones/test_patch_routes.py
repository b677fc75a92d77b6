"""The general route is `torch.func.vjp` of the function of the patch, and cones agree with it."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads import ops
from tests.support import assert_matches

from .networks import Lambda, cropped, small_stem, trained
from .test_footprints import OPERATIONS, corners_and_middle

PATCH = fg.at[:, :, 21:26, 33:37]


@pytest.fixture
def primals(monkeypatch):
    """The shape of what each `torch.func.vjp` differentiates."""
    shapes, vjp = [], torch.func.vjp

    def spy(fn, primal, *others, **options):
        shapes.append(primal.shape)
        return vjp(fn, primal, *others, **options)

    monkeypatch.setattr(torch.func, "vjp", spy)
    return shapes


@pytest.fixture
def model(device):
    return trained(small_stem(), device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 128, 128, dtype=torch.float64, device=device)


def global_networks():
    attention = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    tokens = Lambda(lambda x, block: block(x.flatten(2).mT), attention)
    excite = Lambda(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid())
    yield nn.Sequential(nn.Conv2d(3, 32, 16, 16), tokens)
    for middle in (nn.GroupNorm(2, 8), excite):
        yield nn.Sequential(nn.Conv2d(3, 8, 3, 2), middle, nn.GELU(), nn.Conv2d(8, 8, 3))


@pytest.mark.parametrize("network", [*global_networks()], ids=["attention", "group norm", "excite"])
def test_a_patch_of_a_global_network_is_one_vjp_of_the_patch(network, device, primals):
    model, x = trained(network, device), torch.randn(1, 3, 224, 224).to(device, torch.float64)
    cotangent = torch.randn_like(model(x))
    with pytest.warns(UserWarning, match="global"):
        got = fg.input_patch_grad(model, PATCH, cotangent=cotangent)(x)
    assert primals == [x[PATCH].shape]
    assert_matches(got, cropped(model, x, PATCH, cotangent))


def without_accelerators(transform, monkeypatch):
    monkeypatch.setattr(sys.modules[transform.__module__], "ACCELERATORS", [])


@pytest.mark.parametrize("corners", [[(21, 33)], [(0, 0), (1, 70), (63, 124), (124, 9)]])
def test_patches_are_the_same_without_accelerators(corners, model, x, monkeypatch):
    several = [fg.at[:, :, i : i + 4, j : j + 4] for i, j in corners]
    transform, expected = fg.input_patch_grad(model, several), cropped(model, x, several)
    assert_matches(transform(x), expected)
    assert fg.explain(transform)(x).route == "cone"
    without_accelerators(fg.input_patch_grad, monkeypatch)
    assert_matches(transform(x), expected)
    assert fg.explain(transform)(x).route == "crop"


def test_fields_are_the_same_without_accelerators(model, x, primals, monkeypatch):
    transform, x = fg.receptive_field_grad(model), x[..., :30, :21]
    expected = transform(x)
    without_accelerators(fg.receptive_field_grad, monkeypatch)
    primals.clear()
    assert_matches(transform(x), expected)
    assert primals == [x.shape]


def test_a_large_cone(device):
    model = trained(small_stem(32), device)
    x, patch = torch.randn(1, 3, 512, 512).to(device, torch.float64), fg.at[:, :, 9:200, 9:200]
    transform = fg.input_patch_grad(model, patch)
    assert_matches(transform(x), cropped(model, x, patch))
    assert fg.explain(transform)(x).route == "cone"


def test_every_budget_holds(model, x):
    patch = fg.at[:, :, 30:60, 30:60]
    for memory in (150_000 * 2**power for power in range(6)):
        transform = fg.input_patch_grad(model, patch, memory=memory)
        assert_matches(transform(x), cropped(model, x, patch))
        assert fg.explain(transform)(x).peak_bytes <= memory


@pytest.mark.parametrize("patch", [fg.at[:, :, 5, 3:9], fg.at[0, :, 3:9, 5], fg.at[0, :, 5, 5]])
@pytest.mark.parametrize("turn", [torch.clone, lambda x: x.mT])
def test_a_batch_norm_on_a_crop_with_an_axis_of_length_one(patch, turn, x):
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
    first, norm, last = trained(nn.Sequential(*layers), x.device)

    def fn(x):
        return last(turn(norm(turn(first(x))))).sin()

    assert_matches(fg.input_patch_grad(fn, patch)(x), cropped(fn, x, patch))


def test_a_stream_that_is_read_under_saved_tensor_hooks(model, x):
    several = [PATCH, fg.at[:, :, 100:104, :3]]
    stream = fg.stream(fg.input_patch_grad(model, several, chunk_size=1))(x)
    got = next(stream)[1]
    with torch.autograd.graph.save_on_cpu():
        got += next(stream)[1]
    assert_matches(got, cropped(model, x, several))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_on_a_batch_of_patches(name, device, always_cone):
    def fn(x):
        return OPERATIONS[name](x.sin()).tanh()

    x = torch.randn(2, 4, 18, 21, dtype=torch.float64, device=device)
    several, cotangent = corners_and_middle(x), torch.randn_like(fn(x))
    got = fg.input_patch_grad(fn, several, cotangent=cotangent)(x)
    assert_matches(got, cropped(fn, x, several, cotangent))


def test_a_bug_in_a_footprint_surfaces(x, monkeypatch):
    monkeypatch.setitem(ops.FOOTPRINTS, torch.Tensor.sin, "{slip}".format)
    with pytest.raises(KeyError, match="slip"):
        fg.input_patch_grad(torch.Tensor.sin, PATCH)(x)


@pytest.mark.parametrize("options", [{"stride": 0}, {"padding": "full"}])
def test_torch_names_a_bad_argument_that_trips_a_footprint(options, x):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        fg.input_patch_grad(lambda x: F.conv2d(x, x.new_ones(2, 3, 3, 3), **options), PATCH)(x)
