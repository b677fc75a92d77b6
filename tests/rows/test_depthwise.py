"""Depthwise convolutions and the BatchNorms beside them, which have kernels of their own."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows


def score(out):
    return out.sin().sum()


def assert_rows_match(model, x):
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(lambda p, x: score(f(p, x)))
    assert_matches(transform(params, x), loop_rows(model, lambda m, x: score(m(x)), x))
    assert fg.explain(transform)(params, x).route == "factored"


@pytest.mark.parametrize(
    ("layer", "space"),
    [
        (nn.Conv2d(3, 3, 7, padding=3, groups=3), (3, 2)),
        (nn.Conv2d(3, 3, 5, stride=2, padding=2, groups=3), (10, 9)),
        (nn.Conv2d(3, 3, (4, 2), (3, 1), (0, 1), (2, 3), groups=3), (12, 7)),
        (nn.Conv1d(3, 3, 6, padding="same", groups=3), (9,)),
        (nn.ConvTranspose2d(3, 3, 4, 2, 1, 1, groups=3), (4, 3)),
        (nn.Conv2d(3, 6, 5, groups=3), (6, 6)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_wide_kernels(layer, space):
    layer, x = layer.double(), torch.randn(4, 3, *space, dtype=torch.float64)
    assert_rows_match(layer, x)
    f, params = fg.make_pure(layer)
    found = fg.pixel_jacobian(lambda p: f(p, x[:1]).flatten()[:5], reduce=fg.reduce.flat())(params)
    rows = loop_jacobian(layer(x[:1]).flatten()[:5], dict(layer.named_parameters()))
    assert_matches(found, flat_rows(rows))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_stored_statistics_of_large_maps(layout):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.BatchNorm2d(4))
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.2)
    x = torch.randn(3, 2, 32, 32, dtype=torch.float64).contiguous(memory_format=layout)
    assert_rows_match(model.double().eval(), x)
