"""Local networks as people write them, each with an input and a patch of it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange
from torch import Tensor, nn

import functional_grads as fg
from benchmarks import pixel_workloads

Workload = tuple[Callable[[Tensor], Tensor], Tensor, Any]
SIDE = 1024


def _on_an_image(fn: Callable[[Tensor], Tensor], side: int = SIDE, patch: int = 32) -> Workload:
    return fn, torch.randn(1, 3, side, side), fg.at[:, :, 101 : 101 + patch, 203 : 203 + patch]


def _body(inputs: int = 3, outputs: int = 32) -> nn.Sequential:
    widths = [(inputs, 32), (32, 32), (32, outputs)]
    layers = [(nn.Conv2d(reads, writes, 3, padding=1), nn.GELU()) for reads, writes in widths]
    return nn.Sequential(*[layer for pair in layers for layer in pair])


def _flattened() -> Workload:
    return _on_an_image(nn.Sequential(_body(), Rearrange("b c h w -> (b h w) c")))


def _tokens() -> Workload:
    tokens = Rearrange("b c h w -> b (h w) c"), nn.LayerNorm(32), nn.Linear(32, 32)
    back = Rearrange("b (h w) c -> b c h w", h=SIDE)
    return _on_an_image(nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *tokens, back, _body(32)))


def _space_to_depth() -> Workload:
    deepen = Rearrange("b c (h p) (w q) -> b (c p q) h w", p=2, q=2)
    return _on_an_image(nn.Sequential(deepen, _body(12)))


def _unet_loss(classes: bool) -> Workload:
    unet = pixel_workloads.UNet().eval()
    target = torch.randint(2, (1, SIDE, SIDE)) if classes else torch.randn(1, 2, SIDE, SIDE)
    loss: Any = F.cross_entropy if classes else F.mse_loss
    return _on_an_image(lambda x: loss(unet(x), target))


def _unet_autocast() -> Workload:
    unet = pixel_workloads.UNet().eval()

    def mixed(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return unet(x)

    return _on_an_image(mixed)


def _retinanet(reshapes: bool) -> Workload:
    from torchvision.models.detection import backbone_utils, retinanet

    pyramid = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, returned_layers=[2, 3, 4], trainable_layers=5
    ).eval()
    head = retinanet.RetinaNetClassificationHead(256, 9, 4).eval()

    def logits(x: Tensor) -> Tensor:
        levels = list(pyramid(x).values())
        if reshapes:
            return head(levels)
        return sum(head.cls_logits(head.conv(level)).sum() for level in levels)

    return _on_an_image(logits)


def _swin() -> Workload:
    from torchvision import models

    return _on_an_image(models.swin_t().features[:2].eval(), 896)


def _swin2sr() -> Workload:
    transformers = importlib.import_module("transformers")
    config = transformers.Swin2SRConfig(embed_dim=60, depths=[2], num_heads=[6])
    model = transformers.Swin2SRForImageSuperResolution(config).eval()
    return _on_an_image(lambda x: model(x).reconstruction, 384, 16)


def _kernel_prediction() -> Workload:
    body = _body(outputs=9)

    def filtered(x: Tensor) -> Tensor:
        neighbours = F.unfold(x, 3, padding=1).view(1, 3, 9, SIDE, SIDE)
        return (neighbours * body(x).softmax(1)[:, None]).sum(2)

    return _on_an_image(filtered)


def _resized() -> Workload:
    from torchvision import transforms

    return _on_an_image(nn.Sequential(transforms.Resize(768), _body()))


def _spectrogram() -> Workload:
    window = torch.hann_window(512)
    net = nn.Sequential(
        nn.Conv1d(257, 256, 3, padding=1), nn.GELU(), nn.Conv1d(256, 256, 3, padding=1)
    )

    def features(sound: Tensor) -> Tensor:
        spectrum = torch.stft(sound, 512, 128, window=window, return_complex=True)
        return net((spectrum.abs() + 1e-6).log())

    return features, torch.randn(1, 2_000_000), fg.at[:, 1_000_000:1_000_400]


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "flattened": _flattened,
    "tokens": _tokens,
    "space-to-depth": _space_to_depth,
    "kernel-prediction": _kernel_prediction,
    "resized": _resized,
    "unet-mse": partial(_unet_loss, classes=False),
    "unet-cross-entropy": partial(_unet_loss, classes=True),
    "unet-autocast": _unet_autocast,
    "swin": _swin,
    "swin2sr": _swin2sr,
    "spectrogram": _spectrogram,
    "retinanet": partial(_retinanet, reshapes=True),
    "retinanet-unreshaped": partial(_retinanet, reshapes=False),
}
