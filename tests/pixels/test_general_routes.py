"""`jacrev` and `jacfwd` of the function itself: when they run, and that they mean reverse mode."""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from benchmarks.pixel_workloads import renderer, simulator
from tests.pixels.common import jacobian, method_of, route_of
from tests.support import assert_matches, flat_rows, loop_jacobian

pytestmark = pytest.mark.filterwarnings("error")


def mlp(*sizes):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


@pytest.fixture
def entered(monkeypatch):
    """The name and the options of each call of `jacrev` or `jacfwd` that has returned."""
    found = []

    def spy(name, transform):
        def made(fn, *args, **options):
            def run(*primals):
                result = transform(fn, *args, **options)(*primals)
                found.append((name, options.get("chunk_size"), primals[0].numel()))
                return result

            return run

        return made

    for name in ("jacrev", "jacfwd"):
        monkeypatch.setattr(torch.func, name, spy(name, getattr(torch.func, name)))
    return found


@pytest.mark.parametrize("chunk_size", ["auto", None, 16])
def test_an_input_jacobian_is_one_jacrev(chunk_size, entered):
    model, x = mlp(256, 128, 128, 64), torch.randn(256, dtype=torch.float64)
    assert_matches(fg.pixel_jacobian(model, chunk_size=chunk_size)(x), jacobian(model, x))
    assert entered == [("jacrev", 16 if chunk_size == 16 else None, 256)]


def test_a_batch_of_input_jacobians_is_one_jacrev(entered):
    model, x = mlp(16, 128, 128, 16), torch.randn(256, 16, dtype=torch.float64)
    found = fg.pixel_jacobian(model, in_dims=0)(x)
    assert_matches(found[::51], torch.stack([jacobian(model, own) for own in x[::51]]))
    assert entered == [("jacrev", None, x.numel())]


def moving_discs(size):
    render, alpha = renderer("cpu", size, dtype=torch.float64)
    return (lambda x: render(x[0]) * x[1] + x[2]), alpha.repeat(3)


FEW_INPUTS = {
    "renderer": lambda: moving_discs(256),
    "simulator": lambda: simulator(steps=20, dtype=torch.float64),
}


@pytest.mark.parametrize(("chunk_size", "chunks"), [("auto", [3]), (2, [2, 1])])
@pytest.mark.parametrize("name", FEW_INPUTS)
def test_a_few_inputs_go_through_jacfwd(name, chunk_size, chunks, entered):
    fn, x = FEW_INPUTS[name]()
    found = fg.pixel_jacobian(fn, chunk_size=chunk_size)(x)
    assert entered == [("jacfwd", None, columns) for columns in chunks]
    weights = torch.randn(found.shape[:-1], dtype=x.dtype)
    expected = torch.autograd.grad(fn(x.requires_grad_()), x, weights)[0]
    assert_matches(torch.tensordot(weights, found, weights.ndim), expected)


def test_many_chunks_share_one_transposed_pass(entered):
    fn, x = mlp(8, 30), torch.randn(8, dtype=torch.float64)
    assert_matches(fg.pixel_jacobian(fn, chunk_size=1)(x), jacobian(fn, x))
    assert not entered


CONVOLUTIONS = [nn.Conv2d(2, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 2, 3, padding=1)]
JOBS = {
    "norms of weights": {"reduce": fg.reduce.norm(), "mode": "reverse"},
    "columns of weights": {"chunk_size": 7},
    "samples": {"reduce": fg.reduce.flat(), "in_dims": (None, 0), "chunk_size": 40},
    "sum": {"reduce": fg.reduce.sum()},
    "projection": {"reduce": fg.reduce.project(1), "in_dims": (None, 0)},
    "diagonal": {"reduce": fg.reduce.diagonal(), "argnums": 1},
    "ragged": {"pixels": torch.arange(144).view(2, 2, 6, 6) % 5 == 0, "in_dims": (None, 0)},
}


@pytest.mark.parametrize("job", JOBS)
def test_the_general_routes_alone_give_the_same_numbers(job, entered, monkeypatch):
    f, params = fg.make_pure(nn.Sequential(*CONVOLUTIONS).double())
    x = torch.randn(2, 2, 6, 6, dtype=torch.float64)
    accelerated = fg.pixel_jacobian(f, **JOBS[job])(params, x)
    entered.clear()
    module = importlib.import_module("functional_grads.transforms.pixel_jacobian")
    monkeypatch.setattr(module, "ACCELERATORS", [])
    assert_matches(fg.pixel_jacobian(f, **JOBS[job])(params, x), accelerated)
    assert entered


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


@pytest.mark.parametrize("name", MODELS)
def test_every_column_of_a_model(name, device):
    shape, layers = MODELS[name]
    model = nn.Sequential(*layers()).double().to(device)
    x = torch.randn(shape, dtype=torch.float64, device=device)
    f, params = fg.make_pure(model)
    transform = fg.pixel_jacobian(f, mode="forward", chunk_size=16)
    torch.manual_seed(0)
    found = transform(params, x)
    torch.manual_seed(0)
    assert_matches(found, loop_jacobian(model(x), dict(model.named_parameters())))
    assert method_of(transform, params, x) == ("transposed" if name == "transformer" else "jacfwd")


def test_each_sample_by_its_own_input(device):
    x = torch.randn(3, 2, dtype=torch.float64, device=device)
    transform = fg.pixel_jacobian(lambda x: x.cumsum(1).sin(), in_dims=0, mode="forward")
    expected = [jacobian(lambda x: x.cumsum(0).sin(), own) for own in x]
    assert_matches(transform(x), torch.stack(expected))
    assert method_of(transform, x) == "jacfwd"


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


def hooked_if_it_has_a_graph(x):
    if (y := x.exp()).requires_grad:
        y.register_hook(torch.neg)
    return y


def returned_under_no_grad(x):
    with torch.no_grad():
        same, constant = x.contiguous(), x * 1
    return same * constant


def trajectory(x):
    states, state = torch.zeros(3, 3, dtype=x.dtype), torch.ones(3, dtype=x.dtype)
    for step in range(3):
        state += (x * state.clone()).sin()
        states[step] = state
    return states


def refusal_swallowed(x):
    try:
        return F.hardshrink(x, 0.1)
    except BaseException:
        return x * 0


AWKWARD = {
    "constant changed": (constant_changed(lambda shift: shift.add_(1)), "jacfwd"),
    "constant changed through data": (constant_changed(lambda s: s.data.add_(1)), "transposed"),
    "constant changed by NumPy": (constant_changed(lambda s: s.numpy().fill(3)), "jacfwd"),
    "thread": (in_a_thread, "transposed"),
    "detached in place": (detached_in_place, "transposed"),
    "vmap": (lambda x: x * torch.func.vmap(torch.sin)(x), "transposed"),
    "hooked if it has a graph": (hooked_if_it_has_a_graph, "transposed"),
    "returned under no_grad": (returned_under_no_grad, "jacfwd"),
    "through NumPy": (lambda x: x * torch.from_numpy(x.detach().numpy() ** 2), "jacfwd"),
    "sorted by NumPy": (lambda x: x[x.argsort().numpy().tolist()] * x[0].item(), "jacfwd"),
    "trajectory": (trajectory, "jacfwd"),
    "refusal swallowed": (refusal_swallowed, "transposed"),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_where_bare_jacfwd_would_fail_or_differ(name):
    (fn, method), x = AWKWARD[name], torch.rand(3, dtype=torch.float64)
    transform = fg.pixel_jacobian(fn, mode="forward")
    assert_matches(found := transform(x), jacobian(fn, x))
    assert not found.requires_grad
    assert method_of(transform, x) == method


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_closed_over_weights_and_aux_keep_their_gradients(mode):
    model, x = mlp(3, 5, 7), torch.rand(3, dtype=torch.float64, requires_grad=True)
    transform = fg.pixel_jacobian(lambda x: (model(x), x.exp()), has_aux=True, mode=mode)
    losses = [
        rows.square().sum() + aux.sum()
        for rows, aux in (transform(x), (jacobian(model, x, create_graph=True), x.exp()))
    ]
    assert_matches(*(torch.autograd.grad(loss, [x, model[0].weight]) for loss in losses))
    assert type(route_of(transform, x)).__name__ == ("Jacfwd" if mode == "forward" else "Jacrev")


def unseen(fn):
    """As a compiled extension runs: with no mode to see its operations."""

    def run(*args):
        with torch._C.DisableTorchFunction():
            return fn(*args)

    return run


USES = {
    "as it is": lambda x, w: x * w,
    "computed": lambda x, w: x * w.exp(),
    "cast like the input": lambda x, w: x * w.float().type_as(x),
    "beside a constant of the input": lambda x, w: x * (x.detach() * w),
    "written in": lambda x, w: x * x.sin().index_put_((torch.tensor([1]),), w[:1]),
    "in an inner transform": lambda x, w: torch.vmap(lambda own: own * w.exp().sum())(x),
    "in another thread": lambda x, w: in_a_thread(x * w),
    "in an extension": unseen(torch.mul),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("transform", ["reverse", "forward", "patch"])
def test_a_closed_over_weight_is_found_however_it_is_used(name, transform, monkeypatch):
    monkeypatch.setattr(sys.modules[fg.input_patch_grad.__module__], "ACCELERATORS", [])
    x, w = torch.rand(3).double(), torch.rand(3).double().requires_grad_()

    def fn(x):
        return USES[name](x, w).sin()

    expected = jacobian(fn, x, create_graph=True)
    if transform == "patch":
        found, expected = fg.input_patch_grad(fn, fg.at[:2])(x), expected.sum(0)[:2]
    else:
        found = fg.pixel_jacobian(fn, mode=transform)(x)
    assert_matches(found, expected)
    assert_matches(*(torch.autograd.grad(own.square().sum(), w) for own in (found, expected)))


def test_a_detached_weight_leaves_no_graph():
    x, w = torch.rand(3), torch.rand(3, requires_grad=True)
    for mode in ("forward", "reverse"):
        assert not fg.pixel_jacobian(lambda x: x * w.detach(), mode=mode)(x).requires_grad


def test_jacfwd_goes_column_by_column_where_the_jacobian_does_not_fit(entered):
    x, times = torch.rand(24, dtype=torch.float64), torch.rand(20_000, dtype=torch.float64)

    def fn(x):
        wave = times
        for rate in x:
            wave = (wave + rate).sin()
        return wave

    rows = torch.func.jacfwd(fn)(x)
    entered.clear()
    transform = fg.pixel_jacobian(fn, reduce=fg.reduce.outer_sum(), memory=rows.nbytes * 3 // 4)
    assert_matches(transform(x), rows.T @ rows)
    assert_matches(rows[7], torch.autograd.grad(fn(x.requires_grad_())[7], x)[0])
    assert len(entered) > len(x) and {name for name, *_ in entered} == {"jacfwd"}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_function_whose_output_grows_between_calls(mode):
    x, sizes = torch.rand(3, dtype=torch.float64), [4]

    def fn(x):
        return torch.outer(torch.linspace(0, 1, sizes[-1]).double(), x).sin()

    transform = fg.pixel_jacobian(fn, mode=mode, reduce=fg.reduce.norm())
    for size in (4, 9, 2, 9):
        sizes.append(size)
        assert_matches(transform(x).flatten(), flat_rows({"x": jacobian(fn, x)}, 2).norm(dim=1))


def test_first_use_is_quiet():
    call = "fg.pixel_jacobian(torch.sin, mode='forward')(torch.ones(2))"
    code = f"import torch, warnings, functional_grads as fg; warnings.simplefilter('error'); {call}"
    subprocess.run([sys.executable, "-c", code], check=True)
