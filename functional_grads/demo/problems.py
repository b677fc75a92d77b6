"""Five problems as their owners would write them, each beside its plain-autograd loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import grad

import functional_grads as fg

from ..transforms.transform import Transform
from . import models

# What a problem hands to the report.


@dataclass(frozen=True)
class Question:
    """A transform, its arguments, and a way to the same numbers that uses none of this package."""

    wanted: str
    transform: Transform
    args: tuple[Any, ...]
    loop: Callable[[], Any]
    """Plain autograd. Its result has the structure of the transform's."""
    sample: Tensor | None = None
    """Places in the flattened result, where the loop is too slow to make more than those."""
    forward: Callable[[], Any] | None = None
    """With `sample`: the part of the loop that it does once, however many rows it makes."""


def resnet_gradients() -> Iterator[Question]:
    """Each of 64 samples' gradient, for all parameters of a ResNet"""
    model = models.resnet((32, 64, 128, 256), outputs=10)
    x, y = torch.randn(64, 3, 32, 32), torch.randint(10, (64,))
    f, params = fg.make_pure(model)

    def loss(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(f(params, x), y)

    def rows() -> Iterator[Sequence[Tensor]]:
        for image, label in zip(x.split(1), y.split(1), strict=True):
            yield grad(F.cross_entropy(model(image), label), list(model.parameters()))

    def stacked() -> dict[str, Tensor]:
        return dict(zip(params, map(torch.stack, zip(*rows(), strict=True)), strict=True))

    yield Question("the gradients", fg.per_sample_grad(loss), (params, x, y), stacked)
    yield Question(
        "their norms",
        fg.per_sample_grad(loss, reduce=fg.reduce.norm()),
        (params, x, y),
        lambda: torch.stack([_norm(row) for row in rows()]),
    )


def input_gradients() -> Iterator[Question]:
    """A CNN, a softmax and an entropy take 64x1x28x28 to 64x1"""
    model, x = models.digit_cnn(), torch.randn(64, 1, 28, 28)

    def entropy(x: Tensor) -> Tensor:
        p = model(x).softmax(1)
        return -(p * p.log()).sum(1, keepdim=True)

    def loop() -> Tensor:
        images = [image.clone().requires_grad_() for image in x.split(1)]
        return torch.cat([grad(entropy(image), image)[0] for image in images])

    yield Question("d out_i / d x_i", fg.per_sample_grad(entropy), (x,), loop)


def segmentation_pixels() -> Iterator[Question]:
    """A ViT segments (B, C, T, H, W) into (B, K, H, W), with gradients for all parameters"""
    model = models.SegmentationViT(channels=3, frames=4, size=32, classes=5).eval()
    x = torch.randn(2, 3, 4, 32, 32)
    f, params = fg.make_pure(model)

    def rows(outputs: Tensor) -> Iterator[Sequence[Tensor]]:
        for output in outputs.flatten():
            yield grad(output, list(model.parameters()), retain_graph=True)

    def one_pixel() -> Tensor:
        pixel = model(x)[:, :, 3, 7]
        flat = [torch.cat([leaf.flatten() for leaf in row]) for row in rows(pixel)]
        return torch.stack(flat).unflatten(0, pixel.shape)

    yield Question(
        "one pixel's gradient",
        fg.pixel_jacobian(f, pixels=fg.at[:, :, 3, 7], reduce=fg.reduce.flat()),
        (params, x),
        one_pixel,
    )
    sample = torch.randperm(2 * 5 * 32 * 32)[:64]
    yield Question(
        "every pixel's norm",
        fg.pixel_jacobian(f, reduce=fg.reduce.norm()),
        (params, x),
        lambda: torch.stack([_norm(row) for row in rows(model(x).flatten()[sample])]),
        sample,
        forward=lambda: model(x),
    )


def renderer_derivative() -> Iterator[Question]:
    """A renderer turns one scalar into a 2048x2048 image"""
    angle = torch.tensor(0.7)
    sample = 1200 * 2048 + torch.arange(1150, 1850, 90)  # a line across the planet

    def loop() -> Tensor:
        leaf = angle.clone().requires_grad_()
        pixels = models.render(leaf).flatten()[sample]
        return torch.stack([grad(pixel, leaf, retain_graph=True)[0] for pixel in pixels])

    yield Question(
        "the image's derivative",
        fg.pixel_jacobian(models.render),
        (angle,),
        loop,
        sample,
        forward=lambda: models.render(angle.clone().requires_grad_()),
    )


def patch_gradient() -> Iterator[Question]:
    """A CNN embeds a 2048x2048 image; plain autograd computes the whole gradient and crops it"""
    model, image = models.resnet((16, 32), outputs=64), torch.randn(1, 3, 2048, 2048)
    patch = fg.at[:, :, 1000:1032, 600:632]

    def compute_and_crop() -> Tensor:
        leaf = image.detach().requires_grad_()
        return grad(model(leaf).sum(), leaf)[0][patch]

    transform = fg.input_patch_grad(model, patch)
    yield Question("one patch's gradient", transform, (image,), compute_and_crop)


def _norm(row: Sequence[Tensor]) -> Tensor:
    return torch.stack([leaf.norm() for leaf in row]).norm()


PROBLEMS: list[Callable[[], Iterator[Question]]] = [
    resnet_gradients,
    input_gradients,
    segmentation_pixels,
    renderer_derivative,
    patch_gradient,
]
