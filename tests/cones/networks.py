"""Local networks, random and chosen, and the plain-autograd answers for them."""

import random

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from functional_grads import torch_private
from functional_grads.cones import patch_route, pixel_route, tiler


def prefer_cones(monkeypatch):
    """On inputs as small as a test's, one ordinary pass would be chosen as the cheaper way."""
    for chooser in (patch_route.PatchTrace, pixel_route.PixelCones, tiler.PatchTiler):
        monkeypatch.setattr(chooser, "pays", lambda *_, **__: True)
    monkeypatch.setattr(patch_route.PatchTrace, "is_large", lambda *_: False)
    monkeypatch.setattr(patch_route.PatchCones, "runs_whole", lambda *_: False)


class Convolutions(torch_private.DispatchMode):
    """Records the input shape of every convolution that really runs."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "conv" in func.__name__ and not args[0].is_meta:
            self.shapes.append(args[0].shape)
        return func(*args, **(kwargs or {}))


def convolutions(transform, *args):
    with Convolutions() as seen:
        transform(*args)
    return seen.shapes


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


def in_windows(x, sides, mix):
    """`mix` of the `(windows, tokens, channels)` of an image whose extents `sides` divide."""
    (p, q), (b, _, height, _) = sides, x.shape
    tokens = rearrange(x, "b c (h p) (w q) -> (b h w) (p q) c", p=p, q=q)
    return rearrange(mix(tokens), "(b h w) (p q) c -> b c (h p) (w q)", b=b, h=height // p, p=p)


def random_layout(rng, c, wraps):
    """A layer from `c` channels to `c` that splits, merges and permutes an image's axes."""
    pick = rng.choice
    p, q = pick([1, 2, 3, 4]), pick([2, 3, 5])
    shift, fused = pick([0, 1]) * wraps, pick([True, False])
    order, cuts = rng.sample("bchpwq", 6), sorted(rng.sample(range(1, 6), 2))

    def divisible(x):
        """With at least two windows along each axis, so that none is global."""
        more = [max(-n % side, 2 * side - n) for n, side in zip(x.shape[2:], (p, q), strict=True)]
        return F.pad(x, (0, more[1], 0, more[0]))

    def attention(x, qkv):
        def mix(tokens):
            query, key, value = qkv(tokens).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            if fused:
                return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            weights = (query @ key.mT).softmax(-1)
            return torch.einsum("whts,whsc->wthc", weights, value).flatten(2)

        y = in_windows(divisible(x).roll((-shift, -shift), (2, 3)), (p, q), mix)
        return x + y.roll((shift, shift), (2, 3))[..., : x.shape[2], : x.shape[3]]

    def scrambled(x, conv):
        """Any order and grouping of the split axes, a pointwise step there, and back."""
        x = divisible(x)
        sizes = {"b": len(x), "c": c, "h": x.shape[2] // p, "p": p, "w": x.shape[3] // q, "q": q}
        bounds = zip([0, *cuts], [*cuts, 6], strict=True)
        other = " ".join(f"({' '.join(order[low:high])})" for low, high in bounds)
        y = rearrange(x, f"b c (h p) (w q) -> {other}", **sizes).sin()
        return conv(rearrange(y, f"{other} -> b c (h p) (w q)", **sizes))

    def tokens(x, norm, mix):
        flat = x.flatten(2).mT
        return (flat + mix(norm(flat))).mT.reshape(x.shape)

    def to_depth(x, conv):
        return conv(rearrange(divisible(x), "b c (h p) (w q) -> b (c p q) h w", p=p, q=q))

    def to_space(x, conv):
        return rearrange(conv(x), "b (c p) h w -> b c (h p) w", p=2)

    def predicted(x, conv):
        blocks = F.unfold(x, (3, 1), padding=(1, 0)).view(len(x), c, 3, *x.shape[2:])
        return (blocks * conv(x).softmax(1)[:, None]).sum(2)

    def refolded(x):
        options = {"kernel_size": (2, 3), "stride": (min(p, 3), 2), "padding": 1}
        x = divisible(x)
        return F.fold(F.unfold(x, **options).cumsum(1).sin(), x.shape[2:], **options)

    def unpooled(x, conv):
        ramp = (
            torch.arange(x.shape[2:].numel(), device=x.device).view(x.shape[2:]) * 1e-6
        )  # no ties
        values, places = F.max_pool2d(x + ramp, 2, return_indices=True)
        return F.max_unpool2d(conv(values), places, 2, output_size=x.shape)

    def repeated(x):
        """With a ramp added, since rounding would decide a later pooling's ties."""
        wide = x[:, [2, 0, 3, 1]].repeat_interleave(2, 3)
        return wide + torch.linspace(0, 1, wide.shape[3], dtype=x.dtype, device=x.device)

    def resized(x):
        return F.interpolate(x, scale_factor=(0.7, 0.6), mode="bilinear", antialias=True)

    return pick(
        [
            lambda: Lambda(attention, nn.Linear(c, 3 * c)),
            lambda: Lambda(attention, nn.Linear(c, 3 * c)),
            lambda: Lambda(scrambled, nn.Conv2d(c, c, 3, padding=1)),
            lambda: Lambda(tokens, nn.LayerNorm(c), nn.Linear(c, c)),
            lambda: Lambda(to_depth, nn.Conv2d(c * p * q, c, 3, padding=1)),
            lambda: Lambda(to_space, nn.Conv2d(c, 2 * c, 1)),
            lambda: Lambda(predicted, nn.Conv2d(c, 3, 3, padding=1)),
            lambda: Lambda(unpooled, nn.Conv2d(c, c, 3, padding=1)),
            lambda: Lambda(pick([refolded, resized])),
            lambda: Lambda(repeated),
        ]
    )()


def random_network(seed, extents, wraps=True, layouts=False):
    """A float64 network and an input for it. `extents` bounds a side in 1, 2 and 3 dimensions.

    With `layouts`, the input is an image, and most layers are of `random_layout`.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes, channels = 2 if layouts else rng.choice([1, 2, 2, 3]), 4
    sides = [rng.randint(extents[axes - 1] // 2, extents[axes - 1]) for _ in range(axes)]
    x = torch.randn(rng.choice([1, 2]), channels, *sides, dtype=torch.float64)
    layers, y = [], x
    for _ in range(rng.randint(2, 6)):
        if layouts and rng.random() < 0.7:
            layer = trained(random_layout(rng, channels, wraps))
        else:
            layer = trained(random_layer(rng, axes, channels, wraps))
        try:
            with torch.no_grad():
                z = layer(y.clone())
        except (RuntimeError, ValueError):  # the tensor has become too small for this layer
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
