"""Exact values from the narrow point before a widening tail."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import functional_grads as fg
from benchmarks.pixel_workloads import SegViT, SeriesViT, decoder
from tests.pixels import backwards
from tests.pixels.common import norms_of, result_and_route
from tests.support import assert_matches, flat_rows, loop_jacobian
from tests.support.metrics import every_reduction


class Widening(nn.Module):
    """A global trunk to `(B, 2, 5, 5)`, then `tail(self, z)`."""

    def __init__(self, tail, middle=torch.tanh):
        super().__init__()
        self.first, self.second = nn.Linear(6, 20), nn.Linear(20, 50)
        self.grow, self.unfold = nn.ConvTranspose2d(2, 2, 4, 3), nn.Conv2d(2, 18, 1)
        self.tail, self.middle = tail, middle

    def forward(self, x):
        return self.tail(self, self.second(self.middle(self.first(x))).view(-1, 2, 5, 5))


def resized(mode, **options):
    return lambda _, z: F.interpolate(z, (12, 13), mode=mode, **options)


TAILS = {
    "bilinear": resized("bilinear"),
    "corners": resized("bilinear", align_corners=True),
    "bicubic": resized("bicubic"),
    "nearest": resized("nearest"),
    "softmax after": lambda m, z: resized("bilinear")(m, z).softmax(1),
    "transposed convolution": lambda m, z: m.grow(z),
    "pixel shuffle": lambda m, z: F.pixel_shuffle(m.unfold(z), 3),
}


def compare(model, x, device, route="narrow", pixels=None, **options):
    model, x = model.double().to(device), x.double().to(device)
    out = model(x) if pixels is None else model(x)[pixels]
    rows = loop_jacobian(out, dict(model.named_parameters()))
    f, params = fg.make_pure(model)
    reduce = {"all": fg.reduce.norm(), "apart": fg.reduce.norm(per_leaf=True)}
    transform = fg.pixel_jacobian(f, pixels=pixels, reduce=reduce, **options)
    apart = {name: norms_of({name: row}, out.ndim) for name, row in rows.items()}
    assert_matches(transform(params, x), {"all": norms_of(rows, out.ndim), "apart": apart}, 1e-7)
    assert (fg.explain(transform)(params, x).route == "narrow") == (route == "narrow")
    return transform, params, x


@pytest.mark.parametrize("tail", TAILS)
def test_tails(tail, device):
    compare(Widening(TAILS[tail]), torch.randn(1, 6), device)


def test_a_head_that_unfolds_tokens(device):
    model = SegViT(8, patch=4, classes=5, width=8, depth=1)
    transform, params, x = compare(model, torch.randn(1, 4, 4, 8, 8), device)
    report = fg.check(transform)(params, x)
    assert report.ok and report.route == "narrow"


@pytest.mark.parametrize(
    "options", [{"in_dims": (None, 0)}, {"chunk_size": 20}, {"pixels": fg.at[:, 1, 1:]}]
)
def test_options(options, device):
    compare(Widening(TAILS["bilinear"]), torch.randn(2, 6), device, **options)


def test_one_pixel_that_reaches_further_is_noticed(device):
    compare(Widening(far_for_one_pixel), torch.randn(1, 6), device)


def far_for_one_pixel(model, z):
    out = TAILS["bilinear"](model, z)
    out[:, 0, 7, 7] += z.sum()
    return out


NOT_NARROW = {
    "a weight on both sides": Widening(lambda m, z: TAILS["nearest"](m, z) * m.first.bias[0]),
    "a clip before it": Widening(
        TAILS["bilinear"],
        lambda h: backwards.through(lambda g, x: g.clamp(-0.01, 0.01))(h[0, :5])[None, :20],
    ),
}


@pytest.mark.parametrize("name", NOT_NARROW)
def test_where_it_would_be_wrong(name, device):
    compare(NOT_NARROW[name], torch.randn(1, 6), device, route="any other")


def test_a_narrow_tensor_that_is_clipped_straight_through(device):
    def tail(m, z):
        with torch.no_grad():
            z.clamp_(-0.1, 0.1)
        return resized("bilinear")(m, z)

    compare(Widening(lambda m, z: tail(m, z + 0)), torch.randn(1, 6), device)


def test_a_hook_on_the_narrow_tensor_runs_once(device):
    def tail(m, z):
        z.register_hook(lambda grad: 3 * grad)
        return resized("bilinear")(m, z)

    compare(Widening(tail), torch.randn(1, 6), device, route="another")


def test_norms_whose_terms_cancel_keep_their_digits(device):
    """The edges of a nearly flat image."""
    layers = [nn.Conv2d(2, 3, 2, stride=2), nn.GroupNorm(1, 3), nn.Tanh(), nn.Conv2d(3, 2, 1)]
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=4, mode="bilinear")).to(
        device, torch.float64
    )
    x = (torch.randn(1, 2, 1, 1).double() + 1e-8 * torch.randn(1, 2, 8, 8).double()).to(device)
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(
        lambda p, x: f(p, x).diff(), reduce=fg.reduce.norm(), mode="reverse"
    )
    rows = loop_jacobian(model(x).diff(), dict(model.named_parameters()))
    assert_matches(transform(params, x), norms_of(rows, 4), 1e-5)
    assert fg.explain(transform)(params, x).route == "narrow"


@pytest.mark.parametrize(
    ("tail", "kind", "in_dims"),
    [
        ("softmax after", "diagonal", (None, 0)),
        ("transposed convolution", "inverse", None),
        ("pixel shuffle", "kronecker", None),
        ("bicubic", "broadcast", None),
    ],
)
def test_every_reduction_keeps_the_route(tail, kind, in_dims):
    model, x = Widening(TAILS[tail]).double(), torch.randn(1 + bool(in_dims), 6).double()
    f, params = fg.make_pure(model)
    rows = loop_jacobian(model(x), dict(model.named_parameters()))
    for reduce, expected in every_reduction(rows, 4, params, kind).values():
        transform = fg.pixel_jacobian(f, reduce=reduce, in_dims=in_dims, mode="reverse")
        found = transform(params, x)
        assert_matches(getattr(found, "factors", found), expected, 1e-7)
        assert fg.explain(transform)(params, x).route == "narrow"


def test_kernels_that_round_to_tf32_keep_the_route(request):
    class Rounded(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.mm):
                kept = [
                    (a.contiguous().view(torch.int32) & -(2**13)).view(a.dtype) for a in args[:2]
                ]
                args = (*kept, *args[2:])
            return func(*args, **(kwargs or {}))

    model, x = Widening(lambda m, z: m.grow(z.tanh())), torch.randn(1, 6)
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(f, reduce=fg.reduce.norm(), mode="reverse")
    expected = flat_rows(loop_jacobian(model(x).flatten(), dict(model.named_parameters())))
    conv = torch.backends.mkldnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "tf32"
    with Rounded():
        assert_matches(transform(params, x).flatten(), expected.norm(dim=1), 5e-3)
        plan = fg.explain(transform)(params, x)
        assert plan.route == "narrow" and plan.chunk_size <= 2 * 5 * 5


@pytest.mark.parametrize(
    "options", [{}, {"in_dims": (None, 0), "pixels": fg.at[:, :, 1:]}, {"memory": "400MB"}]
)
def test_a_convolutional_decoder_behind_a_global_encoder(options):
    model = SeriesViT(12, 20, 1, decoder(20, (16, 3), stride=3), patch=4, steps=2).double()
    x = torch.randn(1 + ("in_dims" in options), 2, 3, 12, 12, dtype=torch.float64)
    f, params = fg.make_pure(model)
    reduce = {"all": fg.reduce.norm(), "apart": fg.reduce.norm(per_leaf=True)}
    transform = fg.pixel_jacobian(f, reduce=reduce, **options)
    some = fg.at[-1:, :, ::4, ::3]  # inside patches, at their edges and at their corners
    rows = loop_jacobian(model(x)[options.get("pixels", ...)][some], dict(model.named_parameters()))
    found, route = result_and_route(transform, params, x)
    assert_matches(found["all"][some], norms_of(rows, 4), 1e-7)
    for name, row in rows.items():
        assert_matches(found["apart"][name][some], norms_of({name: row}, 4), 1e-7)
    assert route.name == "narrow"


@pytest.mark.parametrize("reduce", ["norm", "blocks"])
def test_large_rows_are_each_made_once(reduce):
    """Only a few fit in a chunk, so tiles are small, and most of a tile is its neighbours' too."""
    model = Widening(TAILS["bilinear"]).double()

    def middle(h):  # each row takes several tensors of 4 MB
        wide = (h.repeat(1, 25_000) * 1.1).sin()
        return wide.view(1, -1, 20).mean(1)

    model.middle = middle
    (f, params), x = fg.make_pure(model), torch.randn(1, 6, dtype=torch.float64)
    own = fg.reduce.norm() if reduce == "norm" else fg.reduce.gram(block=1)
    transform = fg.pixel_jacobian(f, reduce=own, memory="200MB", mode="reverse")
    found, route = result_and_route(transform, params, x)
    rows = loop_jacobian(model(x)[0, :, 5, ::4], dict(model.named_parameters()))
    rows = flat_rows(rows, 2).view(2, 4, -1).transpose(0, 1)
    if reduce == "norm":
        assert_matches(found[0, :, 5, ::4].T, rows.norm(dim=2), 1e-7)
    else:
        assert_matches(found[0, 5, ::4], rows @ rows.mT, 1e-7)
    assert route.name == "narrow" and route.rows == 2 * 5 * 5


def with_a_large_head(device):
    model = SegViT(32, patch=16, classes=16, width=64, depth=1).double().to(device)
    return model, torch.randn(1, 4, 4, 32, 32, dtype=torch.float64, device=device)


def test_norms_keep_no_entries_of_the_heads_rows(device):
    """A metric needs them, and they would pass this budget."""
    model, x = with_a_large_head(device)
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(f, reduce=fg.reduce.norm(), memory="70MB")
    assert fg.explain(transform)(params, x).route == "narrow"
    some = fg.at[:, ::5, ::11, ::13]
    rows = loop_jacobian(model(x)[some], dict(model.named_parameters()))
    assert_matches(transform(params, x)[some], norms_of(rows, 4), 1e-7)

    metric = {name: torch.ones_like(p) for name, p in params.items()}
    weighed = fg.pixel_jacobian(f, reduce=fg.reduce.norm(metric=metric), memory="70MB")
    assert fg.explain(weighed)(params, x).route != "narrow"


def test_the_search_for_a_narrow_point_stops_at_the_budget(device):
    model, x = with_a_large_head(device)
    f, params = fg.make_pure(model)
    plan = fg.explain(fg.pixel_jacobian(f, reduce=fg.reduce.norm(), memory="40MB"))(params, x)
    assert plan.route != "narrow"
    assert plan.peak_bytes < 1.1 * 40e6
