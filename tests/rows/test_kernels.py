"""The kernels that only large layers take, against the loop in float64."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads.rows import Convolved, onednn
from tests.reduce.test_clipping import RULES, clipped
from tests.support import assert_matches, flat_rows, loop_rows


def score(out):
    return out.float().sin().sum() if out.element_size() < 4 else out.sin().sum()


def assert_reductions_match(model, x, tolerance, select=None):
    f, params = fg.make_pure(model, select=select)
    rows = loop_rows(copy.deepcopy(model).double(), lambda m, x: score(m(x)), x.double())
    rows = {name: rows[name] for name in params}
    norms = flat_rows(rows).norm(dim=1)
    for reduce, expected in [
        (fg.reduce.norm(), norms),
        (fg.reduce.sum(), {name: own.sum(0) for name, own in rows.items()}),
        (fg.reduce.clipped_sum(norms.median()), clipped(rows, norms.median(), RULES["clip"][1])),
    ]:
        transform = fg.per_sample_grad(lambda p, x: score(f(p, x)), reduce=reduce, chunk_size=None)
        assert_matches(transform(params, x), expected, tolerance)
    assert fg.explain(transform)(params, x).route == "factored"


def calls_of(owner, name, monkeypatch):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or original(*args))
    return calls


@pytest.mark.parametrize("seed", range(11))
def test_norms_of_wide_convolutions_come_from_pairs_of_pixels(seed, monkeypatch):
    draw, axes = random.Random(seed), 1 + seed % 3
    kernel, padding, dilation = (
        [draw.choice(own) for _ in range(axes)] for own in ([2, 3], [1, 2], [1, 1, 2])
    )
    stride = [draw.choice([1, 2]), *[1] * (axes - 1)]
    layer = getattr(nn, f"Conv{axes}d")(192, 160, kernel, stride, padding, dilation).double()
    x = torch.randn(2, 1 + seed % 2, 192, *[3] * axes, dtype=torch.float64)
    model = nn.Sequential(nn.Flatten(0, 1), layer)
    (f, params), calls = fg.make_pure(model), calls_of(Convolved, "_squares_by_pixels", monkeypatch)
    found = fg.per_sample_grad(lambda p, x: score(f(p, x)), reduce=fg.reduce.norm())(params, x)
    assert_matches(found, flat_rows(loop_rows(model, lambda m, x: score(m(x)), x)).norm(dim=1))
    assert calls


def test_pairs_of_pixels_that_cancel():
    f, params = fg.make_pure(nn.Conv2d(256, 256, 3, padding=1, bias=False))
    a, v = torch.randn(3, 1, 256, 2, 2), torch.randn(256, 2, 2)
    x = torch.cat([a, a + torch.tensor([1, 1e-4, 1]).view(3, 1, 1, 1, 1) * torch.randn_like(a)], 1)

    def loss(params, x):
        return (f(params, x[0]).diff(dim=0) * v.to(x)).sum()

    found = fg.per_sample_grad(loss, reduce=fg.reduce.norm())(params, x)
    wide = {"weight": params["weight"].double()}
    exact = torch.stack(
        [torch.func.grad(loss)(wide, own)["weight"].norm() for own in x.double().split(1)]
    )
    assert (found / exact - 1).abs().max() < 1e-3


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(256, 300), nn.Linear(300, 256, bias=False)
        self.flipped = nn.Parameter(torch.randn(256, 256) / 16)

    def forward(self, x):
        return F.gelu(self.frozen(self.first(x).mul_(2))) @ self.flipped


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_products_through_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_processor", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    calls, model, x = calls_of(onednn, "linear", monkeypatch), Tokens(), torch.randn(8, 64, 256)
    assert_reductions_match(model, x, 1e-5, ["first.*", "flipped"])
    assert calls
    f, params = fg.make_pure(model)
    total = fg.per_sample_grad(lambda p, x: score(f(p, x)), reduce=fg.reduce.sum())
    compiled = fg.compile(total)
    for _ in range(3):
        assert_matches(compiled(params, x), total(params, x))
    assert_reductions_match(nn.Conv2d(32, 8, 3, padding=1), torch.randn(3, 32, 16, 16), 1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_many_cotangents_through_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_processor", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    calls, model, x = calls_of(onednn, "linear", monkeypatch), Tokens(), torch.randn(16, 256)
    f, params = fg.make_pure(model, select=["first.*", "flipped"])
    found = fg.pixel_jacobian(lambda p: f(p, x).cumsum(0)[:, :4], reduce=fg.reduce.norm())(params)
    wide = copy.deepcopy(model).double()
    weights = [wide.get_parameter(name) for name in params]
    outputs = wide(x.double()).cumsum(0)[:, :4].flatten()
    rows = (torch.autograd.grad(y, weights, retain_graph=True) for y in outputs)
    norms = torch.stack([torch.cat([g.flatten() for g in row]).norm() for row in rows])
    assert_matches(found, norms.view(16, 4), 1e-5)
    assert calls


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda: nn.Linear(256, 256), (40, 256)), (lambda: nn.Conv2d(32, 32, 3), (32, 12, 12))],
    ids=["linear", "convolution"],
)
def test_large_products_in_bfloat16(layer, shape, device):
    x = torch.randn(8, *shape, device=device, dtype=torch.bfloat16)
    assert_reductions_match(layer().to(x), x, 1e-2)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_bfloat16_tokens_that_cancel(as_on_a_gpu, monkeypatch, device):
    f, params = fg.make_pure(nn.Linear(2048, 2048, bias=False).to(device, torch.bfloat16))
    a, v = (torch.randn(*shape, 2048).to(params["weight"]) for shape in [(2, 1, 12), (12,)])
    x = a.repeat(1, 2, 1, 1)
    x[1, 1, 0, 0] += 1
    norm = fg.per_sample_grad(lambda p, x: (f(p, x).diff(dim=1) * v).sum(), reduce=fg.reduce.norm())
    if as_on_a_gpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    exact = x.double().diff(dim=1).flatten(1).norm(dim=1) * v[0].double().norm()
    assert_matches(norm(params, x), exact, 1e-3)
