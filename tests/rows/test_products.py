"""A clipped share stays within its bound where kernels round their operands."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_rows
from tests.support.kernels import CONVOLUTIONS, PRODUCTS, Rounding

MODELS = {
    "few positions": lambda: (nn.Conv2d(8, 16, 3), (8, 4, 4)),
    "many positions": lambda: (nn.Conv1d(2, 2, 1, bias=False), (2, 30)),
    "grouped": lambda: (nn.Conv2d(8, 8, 3, groups=2), (8, 3, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(8, 8, 3), (8, 2, 2)),
    "linear": lambda: (nn.Linear(8, 8), (8,)),
    "alike": lambda: (nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), (2, 4)),
}


def shares(model, shape, device, dtype=torch.float32):
    """Each sample's share of a clipped sum, in a batch whose other losses are zero."""
    f, params = fg.make_pure(model.to(device))
    total = fg.per_sample_grad(
        lambda p, x, on: on * f(p, x).float().sin().sum(), reduce=fg.reduce.clipped_sum(1e-3)
    )
    x = torch.randn(8, *shape, device=device, dtype=dtype)
    assert fg.explain(total)(params, x, x.new_ones(8)).route == "factored"
    sums = [total(params, x, on) for on in torch.eye(8, device=device)]
    return torch.stack([flat_rows(own, 0).double().norm() for own in sums]) / 1e-3


def assert_at_the_bound(lengths):
    assert lengths.max() <= 1 and lengths.min() > 1 - 1e-4


@pytest.fixture
def precision():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv
    before = [backend.fp32_precision for backend in backends]

    def lower(name, products=True):
        backends[2].fp32_precision = name
        if products:
            backends[0].fp32_precision, backends[1].fp32_precision = "tf32", name

    yield lower
    for backend, own in zip(backends, before, strict=True):
        backend.fp32_precision = own


@pytest.mark.parametrize("name", MODELS)
def test_default_precision(name, device):
    assert_at_the_bound(shares(*MODELS[name](), device))


def test_a_float16_product_while_cublas_may_add_up_in_float16(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_at_the_bound(shares(nn.Linear(8, 8).half(), (70, 8), "cuda", torch.float16))


@pytest.mark.parametrize("name", MODELS)
def test_convolutions_in_tf32(name, precision, device):
    precision("tf32", products=False)
    with Rounding(CONVOLUTIONS):
        assert_at_the_bound(shares(*MODELS[name](), device))


@pytest.mark.parametrize(("kind", "bits"), [("tf32", 11), ("bf16", 8)])
@pytest.mark.parametrize("name", MODELS)
def test_matrix_products_rounded_too(name, kind, bits, precision, device):
    precision(kind)
    with Rounding(CONVOLUTIONS | PRODUCTS, bits if device.type == "cpu" else 11):
        assert_at_the_bound(shares(*MODELS[name](), device))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_weight_whose_two_uses_cancel_in_tf32(groups, precision, device):
    precision("tf32")
    f, params = fg.make_pure(nn.Conv2d(64, 64, 3, groups=groups, bias=False).to(device))
    x, v = torch.randint(256, (1, 64, 4, 4)) / 256, torch.randn(64, 2, 2, device=device).sign()

    def loss(params, x):
        return ((f(params, x) - f(params, x * (1 + 2**-13))) * 2**13 * v).sum()

    with Rounding(CONVOLUTIONS | PRODUCTS):
        total = fg.per_sample_grad(loss, reduce=fg.reduce.clipped_sum(1.0))(params, x.to(device))
    assert total["weight"].norm() <= 1


@pytest.mark.parametrize("name", MODELS)
def test_autocast(name, precision, device):
    precision("tf32", products=False)
    with torch.autocast(device.type, torch.bfloat16), Rounding(CONVOLUTIONS):
        assert_at_the_bound(shares(*MODELS[name](), device))


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("scale", [1e-24, 1e20])
def test_factors_whose_squares_leave_float32(scale, tokens, device):
    model = nn.Linear(1024, 1024, bias=False).to(device)
    f, params = fg.make_pure(model)
    x, v = torch.randn(3, tokens, 1024, device=device), torch.randn(tokens, 1024, device=device)

    def loss(model, x):
        return (model(x * scale) * (v.to(x) * (1e-4 / scale))).sum()

    norm = fg.per_sample_grad(lambda p, x: loss(lambda x: f(p, x), x), reduce=fg.reduce.norm())
    found = norm(params, x)
    assert_matches(found, flat_rows(loop_rows(model.double(), loss, x.double())).norm(dim=1))
