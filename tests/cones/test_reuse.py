"""Earlier calls, and windows that are written over, change no result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches

pytestmark = pytest.mark.usefixtures("always_cone")

PATCH = fg.at[:, :, 11:15, 7:10]


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_exact(fn, x, patch=PATCH):
    leaf = x.detach().requires_grad_()
    (expected,) = torch.autograd.grad(fn(leaf).sum(), leaf)
    assert_matches(fg.input_patch_grad(fn, patch)(x), expected[patch])


def test_a_later_call_reads_the_present_values():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
    model = model.double().eval()
    assert_exact(model, randn(1, 3, 32, 32))
    model[0].weight.data.neg_()
    model[1].running_mean.data.add_(0.3)
    model[1].eps, model[2] = 0.5, nn.ReLU(inplace=True)
    assert_exact(model, randn(1, 3, 32, 32))


def test_graphs_of_the_same_shapes_get_their_own_gradients():
    x, small, large = randn(1, 3, 32, 32), randn(3, 3, 3, 3), randn(3, 3, 5, 5)
    middles = [
        lambda y: F.conv2d(y, small, padding=1),
        lambda y: F.conv2d(y, small, padding=2, dilation=2),
        lambda y: F.conv2d(y, large, padding=2),
        lambda y: F.conv_transpose2d(y, small, padding=1),
        lambda y: y * 2,
        lambda y: y**2,
        lambda y: y.roll(1, 2),
        lambda y: y.roll(5, 2),
        lambda y: y.sin() * y,
        lambda y: (z := y.sin()) * z,
        lambda y: y.sin().detach() * y,
    ]
    for middle in middles * 2:
        for patch in (PATCH, fg.at[:, :, 12:16, 7:10]):
            assert_exact(lambda x, f=middle: F.conv2d(f(F.conv2d(x, small)), large).sin(), x, patch)


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, norm: norm(y.relu()).sin(),
        lambda y, norm: norm(y.relu().relu()).sin(),
        lambda y, norm: y.relu() * y,
        lambda y, norm: norm(y).relu() * y,
        lambda y, norm: norm(y.clone()).sin() + y.sin(),
    ],
)
def test_values_that_are_still_needed_are_not_written_over(tail):
    weight, (mean, scale, shift) = randn(4, 3, 3, 3), randn(3, 4)

    def norm(y):
        return F.batch_norm(y, mean, mean.square() + 1, scale, shift)

    x = randn(1, 3, 32, 32)
    before = x.clone()
    assert_exact(lambda x: tail(F.conv2d(x.relu(), weight), norm), x)
    assert torch.equal(x, before)
