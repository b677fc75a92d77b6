"""Local networks, random and chosen, and the plain-autograd answers for them."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from functional_grads.cones import patch_route, pixel_route, tiler


def prefer_cones(monkeypatch):
    """On inputs as small as a test's, one ordinary pass would be chosen as the cheaper way."""
    for chooser in (patch_route.PatchTrace, pixel_route.PixelCones, tiler.PatchTiler):
        monkeypatch.setattr(chooser, "pays", lambda *_, **__: True)
    monkeypatch.setattr(patch_route.PatchTrace, "is_large", lambda *_: False)


def cropped(fn, x, patch, cotangent=None):
    """Compute the whole gradient, then index it."""
    x = x.detach().clone().requires_grad_()
    out = fn(x.clone())
    (grad,) = torch.autograd.grad((out if cotangent is None else out * cotangent).sum(), x)
    return [grad[one] for one in patch] if isinstance(patch, list) else grad[patch]


def whole_gradients(fn, x, channels="sum"):
    """`(B, [K], *positions, C, *extents)`: one backward pass for each output position."""
    x = x.detach().clone().requires_grad_()
    out = fn(x.clone())
    out = out.sum(1) if channels == "sum" else out
    per_sample = out[0].numel()
    rows = [
        torch.autograd.grad(element, x, retain_graph=True)[0][number // per_sample]
        for number, element in enumerate(out.flatten())
    ]
    return torch.stack(rows).reshape(*out.shape, *x.shape[1:])


def pasted(result, shape):
    """A `receptive_field_grad` result with each window put back into a blank input of `shape`."""
    axes = len(shape) - 2
    values, origins = result.values, result.origins.reshape(-1, axes).tolist()
    lead = values.shape[: -axes - 1]
    values = values.reshape(-1, len(origins), *values.shape[-axes - 1 :])
    whole = values.new_zeros(*values.shape[:2], *shape[1:])
    for number, origin in enumerate(origins):
        margins = [
            (start, extent - start - size)
            for start, extent, size in zip(origin, shape[2:], values.shape[3:], strict=True)
        ]
        wide = F.pad(values[:, number], [max(m, 0) for pair in margins[::-1] for m in pair])
        cut = [
            slice(max(-low, 0), max(-low, 0) + n)
            for (low, _), n in zip(margins, shape[2:], strict=True)
        ]
        whole[:, number] = wide[(..., *cut)]
        outside = wide.clone()
        outside[(..., *cut)] = 0
        assert not outside.any(), "a window is not zero where it leaves the input"
    return whole.reshape(*lead, *shape[1:])


class Lambda(nn.Module):
    def __init__(self, fn, *modules):
        super().__init__()
        self.fn, self.parts = fn, nn.ModuleList(modules)

    def forward(self, x):
        return self.fn(x, *self.parts)


def trained(model, device="cpu"):
    """In float64 and eval mode, with statistics and gains that are not the initial ones."""
    for module in model.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            nn.init.normal_(module.weight, 1, 0.3)
            nn.init.normal_(module.bias, 0, 0.3)
    return model.double().eval().to(device)


def small_stem(channels=4):
    """Field 13, stride 4, offset -6."""
    return nn.Sequential(
        nn.Conv2d(3, channels, 3, 2, 1),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
        Lambda(lambda x, conv: conv(x).add_(x).tanh(), nn.Conv2d(channels, channels, 3, padding=1)),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(channels, 2, 1),
    )


class UNet(nn.Module):
    def __init__(self, width=3, bilinear=False):
        super().__init__()

        def block(reads, writes):
            conv = nn.Conv2d(reads, writes, 3, padding=1)
            return nn.Sequential(conv, nn.BatchNorm2d(writes), nn.ReLU(inplace=True))

        self.down, self.bottom, self.up = (
            block(3, width),
            block(width, width),
            block(2 * width, width),
        )
        self.grow = (
            nn.Upsample(scale_factor=2, mode="bilinear")
            if bilinear
            else nn.ConvTranspose2d(width, width, 2, 2)
        )
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        coarse = self.grow(self.bottom(F.max_pool2d(skip, 2)))
        return self.head(self.up(torch.cat([coarse, skip], 1)))


def random_layer(rng, axes, c, wraps):
    """A layer from `c` channels to `c`."""
    pick = rng.choice

    def each(options):
        return tuple(pick(options) for _ in range(axes))

    def layer(name, *args, **kwargs):
        return getattr(nn, name.format(axes))(*args, **kwargs)

    modes = ["zeros", "zeros", "reflect", "replicate"] + ["circular"] * wraps
    linear = ["linear", "bilinear", "trilinear"][axes - 1]
    margins = [pick([-1, 0, 1, 2]) for _ in range(2 * axes)]
    slices = [slice(pick([None, 1]), pick([None, -1]), pick([1, 1, 2])) for _ in range(axes)]
    fill = pick([0.0, 0.5])

    def convolution():
        options = each([1, 2, 3, 4]), each([1, 1, 2, 3]), each([0, 1, 2]), each([1, 1, 2])
        return layer("Conv{}d", c, c, *options, pick([1, 2, c]), padding_mode=pick(modes))

    def same():
        options = {"dilation": each([1, 2]), "padding": "same", "padding_mode": pick(modes)}
        return layer("Conv{}d", c, c, each([1, 3]), **options)

    def transposed():
        stride = each([1, 2, 3])
        extra = tuple(rng.randrange(step) for step in stride)
        options = each([1, 2, 3, 4]), stride, each([0, 1]), extra, pick([1, 2])
        return layer("ConvTranspose{}d", c, c, *options, dilation=each([1, 2]))

    def pooling(name, **options):
        sizes = each([2, 3]), each([1, 2]), each([0, 1])
        return layer(name, *sizes, ceil_mode=pick([True, False]), **options)

    def resize():
        mode = pick(["nearest", "nearest-exact", linear, linear] + ["bicubic"] * (axes == 2))
        corners = None if "nearest" in mode else pick([True, False])
        return nn.Upsample(scale_factor=pick([2, 2, 3, 1.5, 0.5]), mode=mode, align_corners=corners)

    def skip(x, down, merge):
        coarse = F.interpolate(down(x), x.shape[2:], mode=linear)
        return merge(torch.cat([x, coarse], 1))

    def shuffle():
        if axes != 2:
            return nn.GELU()
        return nn.Sequential(nn.Conv2d(c, 4 * c, 1), nn.PixelShuffle(2))

    def over_channels(x, norm, mix):
        return mix(norm(x.movedim(1, -1))).movedim(-1, 1)

    return pick(
        [
            convolution,
            convolution,
            same,
            transposed,
            resize,
            shuffle,
            lambda: pooling("MaxPool{}d"),
            lambda: pooling("AvgPool{}d", count_include_pad=pick([True, False])),
            lambda: pick([nn.Tanh(), nn.SiLU(), nn.LeakyReLU(0.3), nn.PReLU(c), nn.Softmax(1)]),
            lambda: nn.Sequential(layer("BatchNorm{}d", c), nn.ELU(inplace=True)),
            lambda: Lambda(lambda x, conv: conv(x).sin().add_(x), same()),
            lambda: Lambda(lambda x, conv: x * conv(x).mean(1, keepdim=True).sigmoid(), same()),
            lambda: Lambda(skip, layer("Conv{}d", c, c, 3, 2, 1), layer("Conv{}d", 2 * c, c, 1)),
            lambda: Lambda(over_channels, nn.LayerNorm(c), nn.Linear(c, c)),
            lambda: Lambda(lambda x: F.pad(x, margins, value=fill)),
            lambda: Lambda(lambda x: x[(..., *slices)]),
            lambda: Lambda(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).cos()),
        ]
    )()


def random_network(seed, extents, wraps=True):
    """A float64 network and an input for it. `extents` bounds a side in 1, 2 and 3 dimensions."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes, channels = rng.choice([1, 2, 2, 3]), 4
    sides = [rng.randint(extents[axes - 1] // 2, extents[axes - 1]) for _ in range(axes)]
    x = torch.randn(rng.choice([1, 2]), channels, *sides, dtype=torch.float64)
    layers, y = [], x
    for _ in range(rng.randint(2, 6)):
        layer = trained(random_layer(rng, axes, channels, wraps))
        try:
            with torch.no_grad():
                z = layer(y.clone())
        except RuntimeError:  # the tensor has become too small for this layer
            continue
        if 0 < z.numel() <= 4 * x.numel():
            layers, y = [*layers, layer], z
    return nn.Sequential(*layers, nn.Tanh()), x, rng


def random_box(rng, shape, longest=5):
    """Slices that touch the edges more often than chance would have it."""
    spatial = []
    for extent in shape[2:]:
        size = rng.randint(1, min(longest, extent))
        start = rng.choice([0, extent - size, *[rng.randint(0, extent - size)] * 2])
        spatial.append(slice(start, start + size))
    return (rng.choice([slice(None), 0]), rng.choice([slice(None), slice(1, 3)]), *spatial)
