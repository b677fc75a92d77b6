"""Small functions of one `(4, 4)` tensor, each around operations that forward mode must serve."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from functional_grads.forward import guards as native


def kinked(device: torch.device) -> Tensor:
    """Zeros, ties, and the bounds that the clamps below use."""
    values = [[0, 0, 1, -1], [0.5, 0.5, -0.5, 0], [1, 1, 2, 2], [0.3, -0.7, 0.5, 1.5]]
    return torch.tensor(values, dtype=torch.float64, device=device)


def fixed(x: Tensor, *shape: int) -> Tensor:
    source = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=source, dtype=x.dtype).to(x.device)


def ids(x: Tensor, *values: int) -> Tensor:
    return torch.tensor(values, device=x.device)


def written(index):
    def write(x: Tensor) -> Tensor:
        canvas = fixed(x, 4, 4)
        canvas[index(x)] = x[:3].sin()
        return canvas

    return write


def written_without_grad(x: Tensor) -> Tensor:
    y = x * 3
    with torch.no_grad():
        y[0] = y[1] ** 2
        y.mul_(2)
    return y.sin()


def viewed_without_grad(x: Tensor) -> Tensor:
    y = x.exp()
    with torch.no_grad():
        row, scale = y[0], y.sum()
    return y * row * scale


def written_through_data(x: Tensor) -> Tensor:
    y = x.exp()
    y.data.clamp_(max=1.5)
    return y


def written_through_a_view(x: Tensor) -> Tensor:
    canvas = x.new_ones(4, 8)
    left = canvas[:, :4]
    left += x.square()
    canvas[1:3].mul_(x.flatten().view(2, 8))
    return canvas


def normals(x: Tensor) -> Tensor:
    points = fixed(x, 5, 4).requires_grad_()
    return torch.autograd.grad((points @ x).tanh().sum(), points, create_graph=True)[0]


def sampled(mode: str, padding: str):
    def sample(x: Tensor) -> Tensor:
        grid = x.view(1, 2, 4, 2) * 0.83 + 0.011
        image = torch.stack([x, x.cos()])[None]
        return F.grid_sample(image, grid, mode, padding, align_corners=False)

    return sample


def attention(x: Tensor) -> Tensor:
    q = x.view(1, 2, 4, 2)
    return F.scaled_dot_product_attention(q, q.sin(), q.square(), is_causal=True)


def _function(name: str):
    return getattr(torch, name, None) or getattr(F, name)


NATIVE = {
    **{name: _function(name) for name in sorted(native.SMOOTH | native.KINKED)},
    **{name: lambda x, n=name: _function(n)(x * 0.2 + 0.4) for name in sorted(native.STEEP)},
    "arithmetic": lambda x: (1 - x) * x / (3 + x.T) - 2 / (x + 2) + 2**x,
    "powers": lambda x: x**2 + x**0 + x**1 + (x.abs() + 1) ** x.T,
    "extremes": lambda x: torch.maximum(x, x.T) + 2 * torch.minimum(x, x.flip(0)),
    "atan2": lambda x: torch.atan2(x, x.T + 3),
    "clamp": lambda x: x.clamp(0, 1) + 2 * x.clamp_min(0.5) + 4 * x.clamp_max(0.5),
    "clamp by tensors": lambda x: x.clamp(x.T, x.flip(0)) + 2 * x.clamp(min=x.T),
    "where": lambda x: torch.where(x > 0, x, x.T).masked_fill(x == 1, 2).lerp(x, x.flip(1)),
    "products": lambda x: torch.einsum("ij,kj->ik", x @ x, F.linear(x, x, x[0])).addcmul(x, x),
    "reductions": lambda x: x.softmax(0) * x.sum(1) + x.cumsum(0) * x.mean(),
    "joins": lambda x: torch.cat([torch.stack(x.unbind(1)[:2]), *x.roll(1).chunk(2)]).repeat(2, 1),
    "picks": lambda x: (
        x[ids(x, 0, 0, 3)].index_add(0, ids(x, 1, 1), x[:2]).gather(0, ids(x, 2)[None])
    ),
    "convolution": lambda x: F.conv2d(x[None, None], x.view(4, 1, 2, 2), x[0], padding=1),
    "slice written": written(lambda x: slice(1, 4)),
    "mask written": written(lambda x: ids(x, 1, 0, 1, 1).bool()),
    "written without grad": written_without_grad,
    "viewed without grad": viewed_without_grad,
    "written through a view": written_through_a_view,
    "root of a clamp": lambda x: (x - 0.4).clamp(min=0).sqrt() + (x - 0.4).relu() ** 0.5,
}


def _both(x: Tensor) -> Tensor:
    """The kinks of activations: 0, ±1, ±3 and 6."""
    return torch.cat([x, 3 * x])


def _image(x: Tensor) -> Tensor:
    return torch.stack([x, x.T])[None]


LAYERS = {
    **{name: lambda x, n=name: getattr(F, n)(_both(x)) for name in sorted(native.ACTIVATIONS)},
    **{
        f"{name} in place": lambda x, n=name: getattr(F, n)(_both(x), inplace=True)
        for name in sorted(
            native.ACTIVATIONS - {"glu", "softsign", "tanhshrink"} | {"leaky_relu", "relu", "silu"}
        )
    },
    "clamp in place": lambda x: (x * 1).clamp_(0, 1) + (x * 1).abs_() + (x * 1).clamp_min_(0.5),
    "log_softmax": lambda x: x.log_softmax(0) + x.logsumexp(1) + 2**x,
    "var": lambda x: x.var(0) + x.std(1),
    "std of equals": lambda x: x[2, :2].std() + x,
    "vector norms": lambda x: torch.linalg.vector_norm(x - x[0], dim=1) + x.norm(1, dim=0),
    "largest entry": lambda x: x.norm(torch.inf, dim=1) + torch.linalg.norm(x, dim=0),
    "normalize": lambda x: F.normalize(x) + F.normalize(x - x[0], eps=0.1),
    "tied extremes": lambda x: x.amax(1) + x.amin(1) + x.max(1).values + x.max() + x.min(x.T),
    "instance norm": lambda x: F.instance_norm(_image(x), weight=x[3, :2], bias=x[1, :2]),
    "lookup": lambda x: F.embedding(ids(x, 0, 2, 2), x),
    "pools 1d": lambda x: F.max_pool1d(x, 2) + F.avg_pool1d(x, 2) * F.adaptive_avg_pool1d(x, 2),
    "pools 2d": lambda x: F.max_pool2d(_image(x), 3, 2, 1) * F.adaptive_max_pool2d(_image(x), 2),
    "pools 3d": lambda x: F.max_pool3d(_image(x), 2) * F.avg_pool3d(_image(x), 2),
    **{
        f"interpolate {mode}": lambda x, mode=mode: F.interpolate(_image(x), 7, mode=mode)
        for mode in ("nearest", "bilinear", "area")
    },
    **{
        f"pad {mode}": lambda x, mode=mode: F.pad(_image(x), [1, 2, 0, 1], mode)
        for mode in ("replicate", "circular")
    },
    "pad with ones": lambda x: F.pad(x, [1, -1], value=1.0),
    "shuffles": lambda x: F.pixel_shuffle(F.pixel_unshuffle(_image(x), 2).flip(1), 2),
    "transposed 1d": lambda x: F.conv_transpose1d(x[None], x.view(4, 2, 2)),
    "transposed 3d": lambda x: F.conv_transpose3d(_image(x)[None], x.view(1, 2, 2, 2, 2)),
    "fused products": lambda x: x.addmm(x, x).tril() + x.baddbmm(x[None], x[None]).triu(),
    "outer": lambda x: torch.outer(x[0], x[3]).repeat_interleave(2, 0),
    "regression": lambda x: F.mse_loss(x, x.T) + F.l1_loss(x, x.T) + F.smooth_l1_loss(x, x.T) + x,
    "classification": lambda x: (
        F.cross_entropy(x, ids(x, 0, 1, -100, 3), x[3].detach().abs(), reduction="none")
        + F.cross_entropy(x, ids(x, 0, 1, 1, 3), label_smoothing=0.1)
        + F.nll_loss(x, ids(x, 0, 1, 1, 3))
        + F.binary_cross_entropy_with_logits(x, x.T.sigmoid(), reduction="none")
    ),
}

TRANSPOSED_ALONE = {
    "written twice": written(lambda x: ids(x, 2, 0, 2)),
    "scattered twice": lambda x: x.new_zeros(4).scatter(0, ids(x, 1, 1, 2, 3), x[3]),
    "padding row": lambda x: F.embedding(ids(x, 0, 2, 2), x, padding_idx=0),
    "ties": lambda x: x.amax(1) + x.max(0).values + x.max() + x.sort(1)[0] + x.median(),
    "norms": lambda x: (x - x[0]).norm(dim=1) + F.normalize(x) + x.std(0) + x.prod(1),
    "layer norm": lambda x: F.layer_norm(x, (4,), x[3], x[2]) + F.layer_norm(x, (4, 4)),
    "rms norm": lambda x: F.rms_norm(x, (4,), x[3], 1e-3),
    "weight norm": lambda x: torch._weight_norm(x, x[:, 3:].contiguous(), 0),
    "gates": lambda x: F.hardsigmoid(3 * x) + F.hardswish(3 * x) + F.mish(x) + F.prelu(x, x[3]),
    "logits": lambda x: torch.xlogy(x, x.T + 2) + x.logit(0.1),
    "changed afterwards": lambda x: F.layer_norm(x, (4,)).div_(2).relu_(),
    "rare rows": lambda x: F.embedding(ids(x, 0, 2, 2), x, scale_grad_by_freq=True),
    "group norm": lambda x: F.group_norm(x.view(1, 4, 4), 2, x[3], x[1]),
    "batch norm": lambda x: F.batch_norm(x, fixed(x, 4), fixed(x, 4).exp(), x[3], x[1]),
    "batch statistics": lambda x: F.batch_norm(x, None, None, x[3], x[1], training=True),
    "pooling": lambda x: F.max_pool2d(x[None], 2) + F.adaptive_avg_pool2d(x[None], 2),
    "resizing": lambda x: F.pad(
        F.interpolate(x[None, None], 6, mode="bicubic"), [1] * 4, "reflect"
    ),
    "transposed convolution": lambda x: F.conv_transpose2d(
        x.view(1, 4, 2, 2), x.view(4, 1, 2, 2), x[0, :2], stride=2, groups=2
    ),
    "solves": lambda x: torch.linalg.solve(x @ x.T + x[3].exp().diag(), x) * x.det(),
    "rotations": lambda x: x.matrix_exp()[:3, :3] + torch.linalg.cross(x[:3, :3], x[1:, 1:]),
    "spectrum": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) ** 2).square(),
    "sparse product": lambda x: torch.sparse.mm(fixed(x, 4, 4).relu().to_sparse(), x),
    "attention": attention,
    "pdist": lambda x: F.pdist(x) + F.pdist(x, 1),
    "volume sampled": lambda x: F.grid_sample(
        x.view(1, 2, 2, 2, 2), x[:, :3].reshape(1, 1, 2, 2, 3) * 0.37, align_corners=True
    ),
    **{f"cdist {p}": lambda x, p=p: torch.cdist(x, x[1:].abs(), p) for p in (1, 2, 3, torch.inf)},
    **{
        f"grid_sample {mode}": sampled(mode, padding)
        for mode, padding in (
            ("bilinear", "zeros"),
            ("bicubic", "reflection"),
            ("nearest", "border"),
        )
    },
}

NEED_THE_GRAPH = {
    "written through data": written_through_data,
    "normals": normals,
    "unusual view": lambda x: x.diagonal() * x.unfold(0, 4, 1)[0],
}

ALL = {**NATIVE, **LAYERS, **TRANSPOSED_ALONE, **NEED_THE_GRAPH}

BY_JACFWD = (NATIVE.keys() | LAYERS.keys()) - {
    "clamp by tensors",
    "written without grad",
    "slice written",
    "mask written",
    "root of a clamp",
} | {
    "layer norm",
    "rms norm",
    "changed afterwards",
    "group norm",
    "batch norm",
    "pooling",
    "resizing",
    "transposed convolution",
}
