"""Autocast, half precision and channels-last."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, loop_jacobian, loop_rows
from tests.support.tasks import flattened, gradients, jitter, stacked

HALVES = {torch.bfloat16: 4e-2, torch.float16: 5e-3}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.group = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, F.gelu, batch_first=True)

    def forward(self, x):
        tokens = self.group(self.conv(x)).flatten(2).mT
        return self.head(self.norm(self.block(tokens)).mean(1))


def loss_of(net, x, y):
    return F.cross_entropy(net(x), y)


def make(device, dtype=torch.float32):
    torch.manual_seed(0)
    model = Net()
    jitter(model)
    return (
        model.to(device, dtype),
        torch.randn(4, 3, 5, 5).to(device, dtype),
        torch.arange(4).to(device) % 3,
    )


def transform_of(model, loss=loss_of, **options):
    f, params = fg.make_pure(model)
    return fg.per_sample_grad(lambda p, *batch: loss(lambda x: f(p, x), *batch), **options), params


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("inside", [False, True], ids=["around the call", "inside the function"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast(dtype, inside, device):
    model, x, y = make(device)
    kind, logit_types = x.device.type, set()

    def cast_loss(net, x, y, enabled=True):
        with torch.autocast(kind, dtype) if enabled else torch.enable_grad():
            logits = net(x)
            logit_types.add(logits.dtype)
            return F.cross_entropy(logits, y)

    expected = flattened(loop_rows(model, cast_loss, x, y))
    for reduce, value in [(fg.reduce.flat(), expected), (fg.reduce.norm(), expected.norm(dim=1))]:
        transform, params = transform_of(model, lambda *a: cast_loss(*a, inside), reduce=reduce)
        with torch.autocast(kind, dtype, enabled=not inside):
            actual = transform(params, x, y)
            assert fg.explain(transform)(params, x, y).route != "loop"
        assert actual.dtype == torch.float32
        assert error(actual, value) < HALVES[dtype]
    assert logit_types == {dtype}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_jacobian_under_autocast(mode, device):
    model, x, _ = make(device)
    expected = torch.autograd.functional.jacobian(model, x[:1])
    with torch.autocast(x.device.type, torch.bfloat16):
        actual = fg.pixel_jacobian(model, mode=mode)(x[:1])
    assert 1e-4 < error(actual, expected) < HALVES[torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_weights(dtype, device):
    model, x, y = make(device, dtype)
    expected = flattened(loop_rows(model, loss_of, x, y)).double()
    transform, params = transform_of(model)
    rows = transform(params, x, y)
    assert {g.dtype for g in rows.values()} == {dtype}
    assert error(flattened(rows), expected) < HALVES[dtype]
    assert fg.explain(transform)(params, x, y).route != "loop"
    norms = transform_of(model, reduce=fg.reduce.norm())[0](params, x, y)
    assert norms.dtype == torch.float32
    assert error(norms, expected.norm(dim=1)) < HALVES[dtype]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_reductions_accumulate_in_single_precision(dtype, device):
    f, params = fg.make_pure(nn.Linear(4, 1, bias=False).to(device, dtype))
    x = torch.full(
        (600, 4), 256.0, dtype=dtype, device=device
    )  # 256² and 600 × 256 overflow float16
    reduce = {"norm": fg.reduce.norm(), "moments": fg.reduce.moments(), "sum": fg.reduce.sum()}
    result = fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=reduce, chunk_size=7)(params, x)
    assert result["norm"].tolist() == [512.0] * 600
    assert result["sum"]["weight"].tolist() == [[600 * 256.0] * 4]
    assert result["moments"].second["weight"].tolist() == [[256.0**2] * 4]


def test_channels_last(device):
    model, x, y = make(device, torch.float64)
    expected = loop_rows(model, loss_of, x, y)
    model.to(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    transform, params = transform_of(model)
    assert_matches(transform(params, x, y), expected)
    assert fg.explain(transform)(params, x, y).route != "loop"
    for reduce, value in [
        (fg.reduce.flat(), flattened(expected)),
        (fg.reduce.norm(), flattened(expected).norm(dim=1)),
    ]:
        assert_matches(transform_of(model, reduce=reduce)[0](params, x, y), value)


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d(4).eval(), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)]
)
def test_pixels_of_a_normalised_network_under_autocast(norm, device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), norm, nn.Conv2d(4, 2, 1)).to(device, torch.float32)
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(f, pixels=fg.at[:, :, 3])
    x = torch.randn(2, 4, 8, 8, device=device).float()
    expected = loop_jacobian(model(x)[:, :, 3], dict(model.named_parameters()))
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches(transform(params, x), expected, 8e-2)
        assert fg.explain(transform)(params, x).route == "factored"


def test_a_check_allows_for_the_functions_own_autocast():
    (f, params), x = fg.make_pure(nn.Linear(4, 4).float()), torch.randn(5, 4).float()

    def loss(params, x):
        with torch.autocast("cpu"):
            return f(params, x).float().sin().sum()

    plain = fg.check(fg.per_sample_grad(lambda p, x: f(p, x).sum()))(params, x)
    assert fg.check(fg.per_sample_grad(loss))(params, x).tolerance > plain.tolerance


@pytest.mark.filterwarnings("ignore")
def test_each_sample_has_quantisation_observers_of_its_own(device):
    quantisation = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantisation.QuantStub(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model.qconfig = quantisation.get_default_qat_qconfig("x86")
    model = quantisation.prepare_qat(model).to(device, torch.float32)
    model.insert(3, model[1])  # its second use sees what the first has observed
    x = 3 * torch.randn(6, 4).to(device, torch.float32)
    twins = [copy.deepcopy(model) for _ in x]
    pairs = zip(twins, x.split(1), strict=True)
    expected = stacked([gradients(m, lambda m=m, x=x: m(x).sin().sum()) for m, x in pairs])
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(lambda p, x: f(p, x).sin().sum())
    assert_matches(transform(params, x), expected)
    assert fg.explain(transform)(params, x).route != "loop"
