"""Stages of well-known networks, on a photograph."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches

from .networks import UNet, cropped, pasted, trained, whole_gradients

models = pytest.importorskip("torchvision.models")
timm = pytest.importorskip("timm")
data = pytest.importorskip("skimage.data")


@pytest.fixture
def photograph(device):
    image = torch.from_numpy(data.astronaut()[40:200, 150:282]).permute(2, 0, 1)[None]
    return (image.double() / 127.5 - 1).to(device)


def check_patches(model, x):
    patches = [fg.at[:, :, :5, -7:], fg.at[:, :, 77:84, 59:64]]
    cotangent = torch.randn_like(model(x))
    for patch, expected in zip(patches, cropped(model, x, patches, cotangent), strict=True):
        transform = fg.input_patch_grad(model, patch, cotangent=cotangent)
        assert_matches(transform(x), expected)
        assert fg.explain(transform)(x).route == "cone"


def test_pretrained_resnet18(pretrained, photograph, device):
    net = pretrained(lambda: timm.create_model("resnet18.a1_in1k", pretrained=True))
    stem = nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool, net.layer1)
    stem = stem.double().eval().to(device)
    check_patches(stem, photograph)
    field = fg.receptive_field(stem)(photograph)
    assert (field.size, field.stride, field.offset) == ((43, 43), (4, 4), (-21, -21))
    corner = photograph[..., :20, :24]
    result = fg.receptive_field_grad(stem)(corner)
    assert_matches(pasted(result, corner.shape), whole_gradients(stem, corner))


def convnext():
    stages = [models.convnext.CNBlockConfig(16, 32, 2), models.convnext.CNBlockConfig(32, None, 1)]
    return models.ConvNeXt(stages, layer_scale=0.5).features[:3]


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.vgg.make_layers([8, 8, "M", 16, 16, "M", 32], batch_norm=True),
        convnext,
        lambda: models.mobilenet_v2(width_mult=0.35).features[:5],
        lambda: timm.create_model("tf_mobilenetv3_small_minimal_100", features_only=True).conv_stem,
        lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1)).stem,
        lambda: UNet(8),
        lambda: UNet(8, bilinear=True),
    ],
    ids=["vgg", "convnext", "mobilenet_v2", "same padding", "timm convnext", "unet", "bilinear"],
)
def test_stages(build, photograph, device):
    check_patches(trained(build(), device), photograph)
