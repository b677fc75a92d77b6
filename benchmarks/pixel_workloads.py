"""The functions whose pixel Jacobians are timed: float32, random weights, no dropout.

A network's builder returns ``(model, x)``, in eval mode. ``renderer`` returns ``(render, alpha)``.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

Device = torch.device | str


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x))
        q, k, v = rearrange(qkv, "b t (n h d) -> n b h t d", n=3, h=self.heads)
        x = x + self.proj(
            rearrange(F.scaled_dot_product_attention(q, k, v), "b h t d -> b t (h d)")
        )
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class SegViT(nn.Module):
    """``(B, 4, 4, size, size)`` to ``(B, classes, size, size)``: a token for each patch."""

    def __init__(self, size: int, patch: int, classes: int, width: int = 96, depth: int = 4):
        super().__init__()
        self.patch, self.side = patch, size // patch
        self.embed = nn.Linear(4 * 4 * patch**2, width)
        self.position = nn.Parameter(0.02 * torch.randn(1, self.side**2, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes * patch**2)

    def forward(self, x: Tensor) -> Tensor:
        p = self.patch
        patches = rearrange(x, "b c t (h p) (w q) -> b (h w) (c t p q)", p=p, q=p)
        tokens = self.norm(self.blocks(self.embed(patches) + self.position))
        unfold = "b (h w) (k p q) -> b k (h p) (w q)"
        return rearrange(self.head(tokens), unfold, h=self.side, p=p, q=p)


class SeriesViT(nn.Module):
    """A ViT on ``(B, steps, 3, size, size)``, with a token for each patch of each step. ``head``
    gets their mean over the steps, as a map."""

    def __init__(
        self, size: int, width: int, depth: int, head: nn.Module, patch: int = 16, steps: int = 6
    ) -> None:
        super().__init__()
        self.patch, self.side = patch, size // patch
        self.embed = nn.Linear(3 * patch**2, width)
        self.position = nn.Parameter(0.02 * torch.randn(1, steps * self.side**2, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), head

    def forward(self, x: Tensor) -> Tensor:
        p, side = self.patch, self.side
        patches = rearrange(x, "b t c (h p) (w q) -> b (t h w) (c p q)", p=p, q=p)
        tokens = self.norm(self.blocks(self.embed(patches) + self.position))
        return self.head(rearrange(tokens, "b (t h w) c -> b t c h w", h=side, w=side).mean(1))


def decoder(width: int, channels: tuple[int, int] = (32, 16), stride: int = 4) -> nn.Module:
    first, second = channels
    layers = [nn.ConvTranspose2d(width, first, stride, stride), nn.GELU()]
    layers += [nn.ConvTranspose2d(first, second, stride, stride), nn.GELU()]
    return nn.Sequential(*layers, nn.Conv2d(second, 2, 3, padding=1))


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Two poolings, with 16, 32 and 64 channels."""

    def __init__(self, classes: int = 2) -> None:
        super().__init__()
        self.down1, self.down2 = _double_conv(3, 16), _double_conv(16, 32)
        self.bottom = _double_conv(32, 64)
        self.grow2, self.up2 = nn.ConvTranspose2d(64, 32, 2, stride=2), _double_conv(64, 32)
        self.grow1, self.up1 = nn.ConvTranspose2d(32, 16, 2, stride=2), _double_conv(32, 16)
        self.head = nn.Conv2d(16, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down1(x)
        middle = self.down2(F.max_pool2d(fine, 2))
        x = self.bottom(F.max_pool2d(middle, 2))
        x = self.up2(torch.cat([self.grow2(x), middle], 1))
        return self.head(self.up1(torch.cat([self.grow1(x), fine], 1)))


class SegFormer(nn.Module):
    """Hugging Face's SegFormer-B0, its logits upsampled to the input's size."""

    def __init__(self, classes: int = 19) -> None:
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        super().__init__()
        self.net = SegformerForSemanticSegmentation(SegformerConfig(num_labels=classes))

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.net(pixel_values=x).logits, x.shape[-2:], mode="bilinear")


def _built(build: Callable[[], nn.Module], shape: tuple[int, ...], device: Device):
    torch.manual_seed(0)
    return build().eval().to(device), torch.randn(shape).to(device)


def segvit(device: Device = "cpu", batch: int = 1) -> tuple[nn.Module, Tensor]:
    return _built(lambda: SegViT(24, patch=4, classes=5), (batch, 4, 4, 24, 24), device)


def segvit_wide(device: Device = "cpu", batch: int = 1) -> tuple[nn.Module, Tensor]:
    return _built(lambda: SegViT(96, patch=16, classes=10), (batch, 4, 4, 96, 96), device)


def segvit_decoder(device: Device = "cpu", size: int = 96) -> tuple[nn.Module, Tensor]:
    return _built(lambda: SeriesViT(size, 96, 3, decoder(96)), (1, 6, 3, size, size), device)


def segvit_real(device: Device = "cpu", size: int = 224) -> tuple[nn.Module, Tensor]:
    """2.2M weights, and a narrow tensor of 392 elements."""

    def build() -> nn.Module:
        upsample = nn.Upsample(scale_factor=16, mode="bilinear")
        return SeriesViT(size, 192, 4, nn.Sequential(nn.Conv2d(192, 2, 1), upsample))

    return _built(build, (1, 6, 3, size, size), device)


def unet(device: Device = "cpu", size: int = 128) -> tuple[nn.Module, Tensor]:
    return _built(UNet, (1, 3, size, size), device)


def segformer(device: Device = "cpu", size: int = 256) -> tuple[nn.Module, Tensor]:
    return _built(SegFormer, (1, 3, size, size), device)


class _Gamma(torch.autograd.Function):
    """A tone curve with a backward and nothing else, as renderers write them."""

    @staticmethod
    def forward(ctx, image: Tensor) -> Tensor:
        ctx.save_for_backward(image)
        return (image + 0.05).sqrt()

    @staticmethod
    def backward(ctx, grad: Tensor) -> Tensor:
        (image,) = ctx.saved_tensors
        return grad * 0.5 * (image + 0.05).rsqrt()


def renderer(
    device: Device = "cpu",
    size: int = 2048,
    *,
    custom: bool = False,
    hook: bool = False,
    dtype: torch.dtype = torch.float32,
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Soft discs that one scalar moves, in a ``(size, size)`` image.

    NumPy decides, inside ``no_grad``, where a wall hides each disc. ``custom`` ends with an
    ``autograd.Function`` that has only a ``backward``; ``hook`` scales the discs' gradients.
    """
    axis = torch.linspace(-1, 1, size, device=device, dtype=dtype)
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    columns = np.linspace(-1, 1, size)
    discs = [(-0.41, -0.3, 0.35, 0.9), (0.3, 0.11, 0.3, 0.6), (-0.1, 0.47, 0.25, 0.8)]

    def render(alpha: Tensor) -> Tensor:
        image = torch.zeros(size, size, device=device, dtype=dtype)
        for turn, (x0, y0, radius, shade) in enumerate(discs):
            cx, cy = x0 + 0.3 * torch.cos(alpha + turn), y0 + 0.3 * torch.sin(alpha + turn)
            distance = ((x - cx) ** 2 + (y - cy) ** 2 + 1e-6).sqrt()
            cover = torch.sigmoid((radius - distance) * 40)
            if hook and cover.requires_grad:
                cover.register_hook(lambda grad: 0.5 * grad)
            with torch.no_grad():
                behind = np.abs(columns - cx.detach().cpu().numpy() - 0.2) < 0.05
                visible = torch.ones_like(cover)
                visible[:, torch.from_numpy(behind).to(device)] = 0
                visible *= 1 - 0.5 * image
            image = image + shade * cover * visible
        return _Gamma.apply(image) if custom else image

    return render, torch.tensor(0.3, device=device, dtype=dtype)


def simulator(
    device: Device = "cpu", steps: int = 300, size: int = 96, dtype: torch.dtype = torch.float32
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Gray-Scott reaction-diffusion, as a function of its feed, kill and diffusion rates."""
    noise = torch.rand(size, size, generator=torch.Generator().manual_seed(0), dtype=dtype)
    start = 1 - 0.5 * noise.to(device), 0.25 * noise.to(device)

    def laplacian(field: Tensor) -> Tensor:
        return (
            field.roll(1, 0) + field.roll(-1, 0) + field.roll(1, 1) + field.roll(-1, 1) - 4 * field
        )

    def simulate(rates: Tensor) -> Tensor:
        (feed, kill, diffusion), (u, v) = rates, start
        for _ in range(steps):
            reaction = u * v**2
            u = u + diffusion * laplacian(u) - reaction + feed * (1 - u)
            v = v + 0.5 * diffusion * laplacian(v) + reaction - (feed + kill) * v
        return v

    return simulate, torch.tensor([0.035, 0.06, 0.16], device=device, dtype=dtype)
