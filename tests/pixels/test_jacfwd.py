"""Ordinary models run through `torch.func.jacfwd`; awkward ones still match reverse mode."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import functional_grads as fg
from benchmarks.pixel_workloads import renderer
from tests.pixels.common import jacobian, why
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error")

MODELS = {
    "mlp": ((9, 3), lambda: [nn.Linear(3, 4), nn.GELU(), nn.Dropout(), nn.Linear(4, 2)]),
    "cnn": (
        (2, 1, 6, 6),
        lambda: [
            nn.Conv2d(1, 2, 3, padding=1),
            nn.BatchNorm2d(2).eval(),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Dropout2d(0.2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        ],
    ),
    "transformer": ((2, 3, 4), lambda: [nn.TransformerEncoderLayer(4, 2, 4).eval()]),
}


@pytest.fixture
def chunks(monkeypatch):
    """The number of columns of each call of `jacfwd`."""
    found, jacfwd = [], torch.func.jacfwd

    def spy(fn, **options):
        def counted(t):
            found.append(len(t))
            return jacfwd(fn, **options)(t)

        return counted

    monkeypatch.setattr(torch.func, "jacfwd", spy)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_every_column_of_a_model(name, chunks, device):
    shape, layers = MODELS[name]
    model = nn.Sequential(*layers()).double().to(device)
    x = torch.randn(shape, dtype=torch.float64, device=device)
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(f, mode="forward", chunk_size=16)
    torch.manual_seed(0)
    found = transform(params, x)
    assert sum(chunks) == sum(p.numel() for p in params.values())
    assert max(chunks) <= 16
    torch.manual_seed(0)
    weights, out = dict(model.named_parameters()), model(x)
    rows = [torch.autograd.grad(y, [*weights.values()], retain_graph=True) for y in out.flatten()]
    for (key, weight), own in zip(weights.items(), zip(*rows, strict=True), strict=True):
        assert_matches(found[key], torch.stack(own).view(*out.shape, *weight.shape))
    assert "jacfwd" in why(transform, params, x)


def test_a_renderer_by_default(chunks, device):
    render, alpha = renderer(device, 8, dtype=torch.float64)

    def fn(x):
        return render(x[0]) * x[1]

    x = alpha.repeat(2)
    assert_matches(fg.pixel_jacobian(fn)(x), jacobian(fn, x))
    assert chunks[-1] == 2
    assert "jacfwd" in why(fg.pixel_jacobian(fn), x)


def test_each_sample_by_its_own_input(device):
    x = torch.randn(3, 2, dtype=torch.float64, device=device)
    transform = fg.pixel_jacobian(lambda x: x.cumsum(1).sin(), in_dims=0, mode="forward")
    expected = [jacobian(lambda x: x.cumsum(0).sin(), own) for own in x]
    assert_matches(transform(x), torch.stack(expected))
    assert "jacfwd" in why(transform, x)


def constant_changed(change):
    def fn(x):
        shift = torch.ones_like(x)
        y = (x + shift).sin()
        change(shift)
        return y

    return fn


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(torch.sin, x * 2).result()


def detached_in_place(x):
    y = x.exp()
    return x * y.detach_()


AWKWARD = {
    "constant changed": constant_changed(lambda shift: shift.add_(1)),
    "constant changed through data": constant_changed(lambda shift: shift.data.add_(1)),
    "constant changed by NumPy": constant_changed(lambda shift: shift.numpy().fill(3)),
    "thread": in_a_thread,
    "detached in place": detached_in_place,
    "vmap": lambda x: x * torch.func.vmap(torch.sin)(x),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_a_recording_would_miss(name):
    fn, x = AWKWARD[name], torch.rand(3, dtype=torch.float64)
    transform = fg.pixel_jacobian(fn, mode="forward")
    assert_matches(transform(x), jacobian(fn, x))
    assert "transposed" in why(transform, x)


def test_first_use_is_quiet():
    call = "fg.pixel_jacobian(torch.sin, mode='forward')(torch.ones(2))"
    code = f"import torch, warnings, functional_grads as fg; warnings.simplefilter('error'); {call}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_narrow_automatic_chunks_share_one_transposed_pass():
    ramp, x = torch.linspace(0, 1, 2**20, dtype=torch.float64), torch.ones(2, dtype=torch.float64)
    transform = fg.pixel_jacobian(lambda x: (ramp * x[0]).sin() + x[1])
    assert_matches(transform(x), torch.stack([ramp * ramp.cos(), ramp**0], 1))
    assert "transposed" in why(transform, x)
