"""The demo's models: ordinary PyTorch, with random weights.

They are smooth, so the errors can be held to a tight bound on any machine. At a ReLU's kink,
rounding alone can move a float32 gradient by a visible amount.
"""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.SiLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.body(x) + self.shortcut(x))


def resnet(widths: tuple[int, ...], outputs: int) -> nn.Module:
    """An RGB image of any size to a vector, with one residual block for each width."""
    first = widths[0]
    return nn.Sequential(
        nn.Conv2d(3, first, 7, 2, 3, bias=False),
        nn.BatchNorm2d(first),
        nn.SiLU(inplace=True),
        nn.AvgPool2d(3, 2, 1),
        Residual(first, first),
        *(Residual(a, b, stride=2) for a, b in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], outputs),
    ).eval()


def digit_cnn() -> nn.Module:
    """`(B, 1, 28, 28)` to ten logits."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, 2, 3),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(16, 32, 3, 2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32 * 3 * 3, 10),
    )


class SegmentationViT(nn.Module):
    """`(B, C, T, size, size)` to `(B, classes, size, size)`, with a token for each patch."""

    def __init__(self, channels: int, frames: int, size: int, classes: int) -> None:
        super().__init__()
        self.patch, self.side, width = 8, size // 8, 96
        self.embed = nn.Linear(channels * frames * self.patch**2, width)
        self.position = nn.Parameter(0.02 * torch.randn(self.side**2, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(3)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes * self.patch**2))

    def forward(self, x: Tensor) -> Tensor:
        sizes = {"h": self.side, "p": self.patch, "q": self.patch}
        patches = rearrange(x, "b c t (h p) (w q) -> b (h w) (c t p q)", **sizes)
        tokens = self.blocks(self.embed(patches) + self.position)
        return rearrange(self.head(tokens), "b (h w) (k p q) -> b k (h p) (w q)", **sizes)


def render(angle: Tensor, size: int = 2048) -> Tensor:
    """A planet with a soft edge orbits a sun, and passes in front of it: `()` to `(size, size)`."""
    axis = torch.linspace(-1, 1, size)

    def disc(x: Tensor | float, y: Tensor | float, radius: float) -> Tensor:
        squared = (axis - x) ** 2 + (axis[:, None] - y) ** 2
        return torch.sigmoid(40 * (radius**2 - squared))

    planet = disc(0.6 * angle.cos(), 0.3 * angle.sin(), 0.3)
    return disc(0.0, 0.0, 0.5) * (1 - planet) + 0.4 * planet
