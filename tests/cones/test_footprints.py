"""Each operation's footprint: it is used, it is exact at every edge, and it is not global."""

import pytest
import torch
import torch.nn.functional as F

import functional_grads as fg
from functional_grads.cones.trace import Trace
from functional_grads.ops import FOOTPRINTS, pointwise
from tests.support import assert_matches

from .networks import cropped, random_box, random_network


def weights(x, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(x.device)


OPERATIONS = {
    "same, even kernel": lambda x: F.conv2d(x, weights(x, 2, 4, 2, 4), padding="same"),
    "unbatched convolution": lambda x: F.conv2d(x[1], weights(x, 2, 4, 3, 3), stride=2)[None],
    "stride over kernel": lambda x: F.conv_transpose2d(x, weights(x, 4, 2, 1, 2), weights(x, 2), 3),
    "dilated max pool": lambda x: F.max_pool2d(x, 2, 1, 1, 2),
    "divisor": lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5),
    "pool one axis": lambda x: F.adaptive_avg_pool2d(x, (None, 5)),
    "max over one axis": lambda x: F.adaptive_max_pool2d(x, (1, None)),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x[..., 1:], 2),
    "resize to a size": lambda x: F.interpolate(x, (33, 11), mode="bicubic"),
    "circular": lambda x: F.pad(x, (2, 1, 0, 3), "circular"),
    "flip and roll": lambda x: x.flip(2, 3).roll((3, -2), (2, 3)),
    "cat along space": lambda x: torch.cat([x, weights(x, 2, 4, 3, 21), x[:, :, :4].exp()], 2),
    "stack": lambda x: torch.stack([x, x.exp()], 1).sum(2),
    "channel shuffle": lambda x: x.view(2, 2, 2, 18, 21).transpose(1, 2).reshape(x.shape),
    "split": lambda x: (
        torch.mul(*x.split([1, 3], 1)) + x.narrow(1, -1, 1) + x.unbind(1)[0][:, None]
    ),
    "integer index": lambda x: x[:, -1, None, 3:, ::3],
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1).repeat(1, 2, 1, 1),
    "broadcast constants": lambda x: (x - weights(x, 4, 1, 1)) / weights(x, 18, 21).exp(),
    "reflected operators": lambda x: (1 - x) ** 2 + 2 / (3 + x.abs()) + 2**x,
    "where": lambda x: torch.where(x > 0.2, x, -x * x).masked_fill(x < -1, 0.5),
    "clamp to a tensor": lambda x: x.clamp(min=x[:, :1] - 0.1),
    "casts": lambda x: x.float().contiguous().to(x) * (x > 0).type_as(x) + x.new_ones(21),
    "channel statistics": lambda x: (
        (x - x.mean(1, True)) / x.std(1, keepdim=True) + x.amax(1, True)
    ),
    "channel norms": lambda x: F.normalize(x) * x.norm(dim=1, keepdim=True).log(),
    "local response": lambda x: F.local_response_norm(x, 3, alpha=1.0),
    "rms norm": lambda x: F.rms_norm(x.permute(0, 2, 3, 1), (4,)) @ weights(x, 4, 2),
    "max with indices": lambda x: x.max(1, keepdim=True).values * torch.min(x, dim=1)[1][:, None],
    "glu": lambda x: F.glu(x, 1),
    "cumsum along one axis": lambda x: x.cumsum(-1),
}


def corners_and_middle(x):
    spans = [slice(0, 2), slice(7, 10), slice(-3, None)]
    return [fg.at[:, :, rows, columns] for rows in spans for columns in spans]


def check_without_real_operations(fn, x):
    with Trace(x) as trace:
        assert trace.node_of(fn(trace.input())) is not None
    assert not any(node.value is not None for node in trace.nodes)
    cotangent = torch.randn_like(fn(x))
    patches = corners_and_middle(x)
    for patch, expected in zip(patches, cropped(fn, x, patches, cotangent), strict=True):
        assert_matches(fg.input_patch_grad(fn, patch, cotangent=cotangent)(x), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name, device, always_cone):
    x = torch.randn(2, 4, 18, 21, dtype=torch.float64, device=device)
    check_without_real_operations(lambda x: OPERATIONS[name](x.sin()).tanh(), x)


def test_every_listed_pointwise_operation_is_pointwise():
    x = torch.rand(2, 3, 4, dtype=torch.float64) * 0.8 + 0.1
    tried = 0
    for func, rule in FOOTPRINTS.items():
        if rule is not pointwise.pointwise:
            continue
        for others in ([], [x.flip(2)], [x.flip(2), x.flip(1)], [0.5], [0.5, 0.2], [x > 0.5, 0.2]):
            try:
                whole = func(x.clone(), *others)
            except (TypeError, RuntimeError, IndexError):
                continue
            if isinstance(whole, torch.Tensor):
                parts = [o[1:, 1:2, 2:] if isinstance(o, torch.Tensor) else o for o in others]
                alone = pointwise.OUT_OF_PLACE.get(func, func)(x[1:, 1:2, 2:], *parts)
                torch.testing.assert_close(
                    alone, whole[1:, 1:2, 2:], equal_nan=True, check_dtype=False
                )
                tried += 1
                break
    assert tried > 200


@pytest.mark.parametrize("seed", range(120))
def test_random_networks_sizes_and_patches(seed, device, always_cone):
    model, x, rng = random_network(seed, extents=(40, 20, 10))
    model, x = model.to(device), x.to(device)
    patches = [random_box(rng, x.shape) for _ in range(rng.choice([1, 1, 5]))]
    cotangent = torch.randn_like(model(x.clone()))
    if seed % 3 == 0:
        cotangent[..., : cotangent.shape[-1] // 2] = 0
    transform = fg.input_patch_grad(model, patches, cotangent=cotangent)
    assert_matches(transform(x), cropped(model, x, patches, cotangent))
    assert fg.explain(transform)(x).route == "cone"


def test_thin_strided_convolution_in_a_large_batch(device, always_cone):
    conv = torch.nn.Conv2d(3, 32, (7, 4), (2, 3), 2).double().to(device)
    x = torch.randn(2, 3, 150, 150, dtype=torch.float64, device=device)
    patch, cotangent = fg.at[:, :, 2:140, 5:145], torch.randn_like(conv(x))
    for poison in (1.0, torch.nan):
        cotangent[0, 0, 20, 20] = poison
        got = fg.input_patch_grad(conv, patch, cotangent=cotangent)(x)
        torch.testing.assert_close(got, cropped(conv, x, patch, cotangent), equal_nan=True)
