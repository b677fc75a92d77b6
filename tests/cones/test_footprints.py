"""Each operation's footprint: it is used, it is exact at every edge, and it is not global."""

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange

import functional_grads as fg
from functional_grads.cones.trace import Trace
from functional_grads.ops import FOOTPRINTS, pointwise
from tests.support import assert_matches

from .networks import convolutions, cropped, in_windows, random_box, random_network


def weights(x, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(x.device)


def labels(x, ignored=-100):
    """For each pixel, one of four classes, or none."""
    found = (weights(x, 2, 18, 21) * 7).long() % 5
    return found.masked_fill(found == 4, ignored)


def unpooled(x, pool, unpool, *options, **more):
    values, places = pool(x, *options, return_indices=True, **more)
    return unpool(values.cos(), places, *options, output_size=x.shape[2:])


def spectrum(x, **options):
    window = torch.hann_window(6, dtype=x.dtype, device=x.device)
    return torch.stft(x.flatten(0, 2), 8, 3, 6, window, return_complex=True, **options)


def attended(x, **options):
    return in_windows(x, (6, 7), lambda t: F.scaled_dot_product_attention(t, t.cos(), t, **options))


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
    "flattened": lambda x: rearrange(x, "b c h w -> (b h w) c"),
    "ravelled": lambda x: x.ravel().cos().view(8, 1, 18, 21),
    "axes that do not divide": lambda x: F.avg_pool2d(x.reshape(2, 4, 21, 18), 3, 1),
    "class token": lambda x: torch.cat([weights(x, 2, 4, 1), x.flatten(2)], 2).cos()[..., 1:],
    "space to depth": lambda x: rearrange(x, "b c (h p) (w q) -> b (c p q) h w", p=2, q=3).softmax(
        1
    ),
    "window attention": attended,
    "causal windows": lambda x: attended(x, is_causal=True, scale=0.3),
    "masked windows": lambda x: attended(x, attn_mask=weights(x, 18, 42, 42) > -0.5),
    "biased windows": lambda x: attended(x.roll((2, 3), (2, 3)), attn_mask=weights(x, 42, 42)),
    "products in windows": lambda x: in_windows(x, (3, 7), lambda t: (t @ t.mT).softmax(-1).bmm(t)),
    "baddbmm": lambda x: in_windows(
        x, (2, 3), lambda t: t[..., :1].baddbmm(t, t.mT, alpha=2)[..., :4]
    ),
    "addmm": lambda x: torch.addmm(weights(x, 3), x.movedim(1, 3).flatten(0, 2), weights(x, 4, 3)),
    "matrix on the left": lambda x: weights(x, 3, 4) @ x.flatten(2),
    "vector": lambda x: x.movedim(1, -1) @ weights(x, 4),
    "einsum": lambda x: torch.einsum("bchw,dc,bdhw->bdwh", x, weights(x, 4, 4), x.cos()),
    "implicit einsum": lambda x: torch.einsum("bc...,cd", x, weights(x, 4, 2)),
    "unfold": lambda x: F.unfold(x, (3, 2), (1, 2), (1, 2), (2, 1)),
    "fold": lambda x: F.fold(x.flatten(2), (37, 61), 2, (2, 1), (0, 1), (2, 3)),
    "sliding": lambda x: x.unfold(3, 4, 2).amax(-1),
    "stft": lambda x: spectrum(x).abs(),
    "stft's parts": lambda x: (
        (z := spectrum(x, center=False, onesided=False)).real * z.imag + (z * z.conj()).real
    ),
    "complex as real": lambda x: torch.view_as_real(spectrum(x, pad_mode="constant").mT * 1j),
    "fft of frames": lambda x: torch.fft.irfft(torch.fft.rfft(x.unfold(3, 6, 3)) ** 2),
    "unpool": lambda x: unpooled(x, F.max_pool2d, F.max_unpool2d, 2),
    "overlapping unpool": lambda x: unpooled(x, F.max_pool2d, F.max_unpool2d, 3, 2, 1),
    "unpool a signal": lambda x: unpooled(x.flatten(1, 2), F.max_pool1d, F.max_unpool1d, 2, 3),
    "pooling's indices": lambda x: torch.mul(*F.max_pool2d(x, 3, 2, 1, 2, True, True)) / 300,
    "repeat_interleave": lambda x: x.repeat_interleave(2, 2).repeat_interleave(
        torch.arange(21, device=x.device) % 3, -1
    ),
    "cat of two dtypes": lambda x: torch.cat([x, x > 0], 1),
    "index the channels": lambda x: x[:, [2, 1, 0, -1, 1]],
    "index with slices": lambda x: x[1, None, 1:, torch.arange(18).flip(0).view(6, 3), ::2],
    "index two axes": lambda x: x[..., torch.arange(17)[:, None], torch.tensor([20, 0, 8, 9, -1])],
    "mask": lambda x: x[:, :, weights(x, 18, 21) > 0],
    "index_select": lambda x: x.index_select(-1, torch.arange(-3, 24).clamp(0, 20).to(x.device)),
    "gather": lambda x: x.gather(1, labels(x, 0)[:, None]),
    "antialias": lambda x: F.interpolate(x, (7, 16), mode="bilinear", antialias=True),
    "cubic antialias": lambda x: F.interpolate(x, None, (0.4, 1.3), "bicubic", antialias=True),
    "area": lambda x: F.interpolate(x, (5, 13), mode="area"),
}


LOSSES = {
    "mse": lambda x, **how: F.mse_loss(x, weights(x, *x.shape), **how),
    "weighted mse": lambda x, **how: F.mse_loss(
        x, x.cos(), weight=weights(x, *x.shape).exp(), **how
    ),
    "l1": lambda x, **how: F.l1_loss(weights(x, *x.shape), x, **how),
    "smooth l1": lambda x, **how: F.smooth_l1_loss(x, weights(x, *x.shape), beta=0.5, **how),
    "huber": lambda x, **how: F.huber_loss(x, x * 3, delta=0.4, weight=weights(x, *x.shape), **how),
    "bce": lambda x, **how: F.binary_cross_entropy(
        x.sigmoid(), weights(x, *x.shape).sigmoid(), weights(x, 21).exp(), **how
    ),
    "bce with logits": lambda x, **how: F.binary_cross_entropy_with_logits(
        x, weights(x, *x.shape).sigmoid(), pos_weight=weights(x, 4, 1, 1).exp(), **how
    ),
    "kl": lambda x, reduction: F.kl_div(
        x, weights(x, *x.shape).exp(), reduction=reduction.replace("mean", "batchmean")
    ),
    "cross entropy": lambda x, **how: F.cross_entropy(x, labels(x), **how),
    "weighted, smoothed": lambda x, **how: F.cross_entropy(
        x, labels(x, 255), weights(x, 4).exp(), ignore_index=255, label_smoothing=0.1, **how
    ),
    "soft targets": lambda x, **how: F.cross_entropy(
        x, weights(x, *x.shape).softmax(1), weights(x, 4).exp(), **how
    ),
    "flattened nll": lambda x, **how: F.nll_loss(
        x.movedim(1, -1).reshape(-1, 4), labels(x, 2).flatten(), ignore_index=2, **how
    ),
    "sum of losses": lambda x, **how: (
        0.5 * F.mse_loss(x, x.cos(), **how).sum() - x.diff().abs().mean() / x.new_full((), 3)
    ),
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


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_runs_on_the_patch_alone(name, reduction, device, always_cone):
    x = torch.randn(2, 4, 18, 21, dtype=torch.float64, device=device)

    def fn(x):
        return LOSSES[name](F.conv2d(x, weights(x, 4, 4, 3, 3), padding=1), reduction=reduction)

    patches = corners_and_middle(x)
    assert_matches(fg.input_patch_grad(fn, patches)(x), cropped(fn, x, patches))
    assert max(shape[-1] for shape in convolutions(fg.input_patch_grad(fn, patches[4]), x)) < 10


def test_a_bad_label_far_from_the_patch_is_torchs_error():
    x = torch.randn(2, 4, 18, 21, dtype=torch.float64)
    target = labels(x)
    target[0, 17, 20] = 4
    with pytest.raises(IndexError, match="out of bounds"):
        fg.input_patch_grad(lambda x: F.cross_entropy(x, target), fg.at[..., :2, :2])(x)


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


@pytest.mark.parametrize("stride", [2, 3, (2, 3)], ids=str)
def test_thin_strided_convolution_in_a_large_batch(stride, device, always_cone, monkeypatch):
    shuffles, shuffle = [], F.pixel_shuffle
    monkeypatch.setattr(F, "pixel_shuffle", lambda *args: shuffles.append(0) or shuffle(*args))
    conv = torch.nn.Conv2d(3, 32, (7, 4), stride, 2).double().to(device)
    x = torch.randn(2, 3, 150, 150, dtype=torch.float64, device=device)
    many = [fg.at[:, :, i : i + 30, i : i + 30] for i in range(0, 120, 2)]
    cotangent = torch.randn_like(conv(x))
    for poison in (1.0, torch.nan):
        cotangent[0, 0, 20, 20] = poison
        for patch in (fg.at[:, :, 2:140, 5:145], many):
            got = fg.input_patch_grad(conv, patch, cotangent=cotangent)(x)
            torch.testing.assert_close(got, cropped(conv, x, patch, cotangent), equal_nan=True)
    assert bool(shuffles) == (device.type == "cpu" and stride != (2, 3))
