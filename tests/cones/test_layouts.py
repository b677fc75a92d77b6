"""Locality follows axes that are split, merged and permuted, for every transform that uses it."""

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

import functional_grads as fg
from functional_grads.ops import reshapes
from tests.support import assert_matches

from .networks import (
    Lambda,
    convolutions,
    cropped,
    in_windows,
    pasted,
    random_box,
    random_network,
    trained,
    whole_gradients,
)
from .test_pixel_cones import flat_rows, looped

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian ")
ENDINGS = [
    "b c h w -> b c h w",
    "b c h w -> (b h w) c",
    "b c h w -> b (h w) c",
    "b c h w -> (w c b h)",
]


def ending(seed):
    return Lambda(lambda x: rearrange(x, ENDINGS[seed % len(ENDINGS)]))


def dense(fn, x):
    return torch.autograd.functional.jacobian(fn, x).reshape(-1, x.numel())


@pytest.mark.parametrize("seed", range(60))
def test_patches_of_random_networks(seed, device, always_cone):
    body, x, rng = random_network(seed, extents=(0, 37), layouts=True)
    model, x = nn.Sequential(body, ending(seed)).to(device), x.to(device)
    patches = [random_box(rng, x.shape) for _ in range(rng.choice([1, 1, 5]))]
    cotangent = torch.randn_like(model(x.clone()))
    if seed % 3 == 0:
        cotangent[..., : cotangent.shape[-1] // 2] = 0
    transform = fg.input_patch_grad(model, patches, cotangent=cotangent)
    assert_matches(transform(x), cropped(model, x, patches, cotangent))
    assert fg.explain(transform)(x).route == "cone"


@pytest.mark.parametrize("seed", range(16))
def test_fields_of_random_networks(seed, device):
    model, x, _ = random_network(100 + seed, extents=(0, 11), wraps=False, layouts=True)
    model, x = model.to(device), x.to(device)
    transform = fg.receptive_field_grad(model)
    assert_matches(pasted(transform(x), x.shape), whole_gradients(model, x))
    assert fg.explain(transform)(x).route == "cone"


@pytest.mark.parametrize("seed", range(16))
def test_pixels_of_random_networks(seed, device, always_cone):
    body, x, _ = random_network(200 + seed, extents=(0, 17), layouts=True)
    model, x = trained(nn.Sequential(nn.Conv2d(4, 4, 1), body, ending(seed)), device), x.to(device)
    pixels = tuple(torch.randint(extent, (16,)) for extent in model(x).shape)
    assert_matches(flat_rows(model, x, pixels=pixels), looped(model, x, pixels))


@pytest.mark.parametrize("seed", range(12))
def test_structure_of_random_networks(seed):
    layers, x, _ = random_network(300 + seed, extents=(0, 10), layouts=True)

    shifts = torch.randn(4, 1, 1, dtype=x.dtype)

    def flat(x):
        return ending(seed)(layers((x + shifts).sin())[:, :1])

    def square(x):
        return x + F.interpolate(layers((x + shifts).sin())[:, :1], x.shape[2:])

    x = x[:, :1].clone()
    matrix, diagonal = fg.reduce.sparse(), fg.reduce.diagonal()
    assert_matches(fg.pixel_jacobian(flat, reduce=matrix)(x).to_dense(), dense(flat, x))
    found = fg.pixel_jacobian(square, reduce=diagonal)(x)
    assert_matches(found, dense(square, x).diagonal().view_as(x))


def attend(tokens):
    return F.scaled_dot_product_attention(tokens, tokens, tokens)


def pyramid(h):
    levels = h, F.avg_pool2d(h, 2)
    return torch.cat([rearrange(own, "b (a k) h w -> b (h w a) k", k=2) for own in levels], 1)


def segnet(h):
    return F.max_unpool2d(*F.max_pool2d(h, 2, return_indices=True), 2)


LOCAL = {  # each with the size, stride and offset of its field after a 3×3 convolution
    "flattened": (lambda h: rearrange(h, "b c h w -> (b h w) c"), (3, 1, -1)),
    "tokens": (lambda h: h.flatten(2).mT.softmax(-1).mT.view_as(h), (3, 1, -1)),
    "split and merged": (lambda h: in_windows(h, (4, 4), torch.sin), (3, 1, -1)),
    "to depth": (lambda h: rearrange(h, "b c (h p) (w q) -> b (c p q) h w", p=2, q=2), (4, 2, -1)),
    "to space": (lambda h: rearrange(h, "b (p q) h w -> b 1 (h p) (w q)", p=2), (3, 0.5, -1)),
    "windows": (lambda h: in_windows(h, (4, 4), attend), (9, 1, -4)),
    "unfold": (lambda h: F.unfold(h, 3, padding=1).softmax(1), (5, 1, -2)),
    "unpool": (segnet, (5, 1, -2)),
    "bgr": (lambda h: h[:, [2, 1, 0]], (3, 1, -1)),
    "shifted windows": (lambda h: in_windows(h.roll((2, 2), (2, 3)), (4, 4), attend), None),
    "pyramid": (pyramid, None),
}


@pytest.mark.parametrize("name", LOCAL)
def test_the_field_and_the_work_do_not_depend_on_the_image(name):
    (middle, field), conv = LOCAL[name], nn.Conv2d(3, 4, 3, padding=1)

    def fn(x):
        return middle(conv(x).tanh()).sin()

    images = [torch.ones(()).expand(1, 3, side, side) for side in (64, 4096)]
    transform = fg.input_patch_grad(fn, fg.at[:, :, 21:26, 33:37])
    assert convolutions(transform, images[0]) == convolutions(transform, images[1]) != []
    if field is not None:
        found = fg.receptive_field(fn)(images[0])
        assert (found.size, found.stride, found.offset) == tuple((n, n) for n in field)


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.reshape(1, 2, 9, 8), lambda x: rearrange(x, "b c (h p) w -> b c (p h) w", p=2)],
)
def test_an_axis_that_a_reshape_scatters_has_no_field(fn):
    assert fg.receptive_field(fn)(torch.zeros(1, 2, 8, 9)).made_global_by[0] == "reshape"


def test_a_window_with_very_many_positions(always_cone):
    x, patch = torch.randn(1, 1, 2048, 2048), fg.at[:, :, 5:1600, 7:1500]
    assert x[patch].numel() > reshapes._MOST_POSITIONS

    def fn(x):
        return x.ravel().sin().view_as(x).cos()

    torch.testing.assert_close(fg.input_patch_grad(fn, patch)(x), cropped(fn, x, patch))
