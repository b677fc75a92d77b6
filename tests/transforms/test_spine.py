"""What a default call on an ordinary model runs, and what it leaves alone."""

import pydoc
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import functional_grads as fg
from functional_grads.errors import FaultWarning
from functional_grads.ops.taps import Site
from functional_grads.rows import Outer
from functional_grads.transforms import per_sample_grad
from functional_grads.transforms.per_sample_grad import AcrossSamples
from tests.support import assert_matches, loop_rows


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Conv2d(3, 2, 3)).double()


def image(count=1, side=6):
    return torch.randn(count, 2, side, side, dtype=torch.float64)


def samples(model):
    f, params = fg.make_pure(model)
    return fg.per_sample_grad(lambda p, x: f(p, x).sum())(params, image(3))


def pixels(model, **options):
    f, params = fg.make_pure(model)
    return fg.pixel_jacobian(f, **options)(params, image())


CALLS = {
    "samples": (samples, {"functional_call", "vmap"}),
    "pixels": (pixels, {"functional_call", "vmap"}),
    "pixels at once": (
        lambda model: fg.pixel_jacobian(model, chunk_size=None)(image()),
        {"jacrev"},
    ),
    "few inputs": (
        lambda model: fg.pixel_jacobian(lambda a: model(image() * a))(image()[0, :, :1, :1]),
        {"jacfwd"},
    ),
    "patch": (
        lambda model: fg.input_patch_grad(model, fg.at[:, :, 3:5, 3:5])(image(side=40)),
        {"vjp"},
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_spine_is_public_torch_func(name, monkeypatch):
    (call, expected), seen = CALLS[name], set()
    for used in expected:

        def spy(*args, used=used, original=getattr(torch.func, used), **kwargs):  # noqa: B008
            seen.add(used)
            return original(*args, **kwargs)

        monkeypatch.setattr(torch.func, used, spy)
    call(network())
    assert seen == expected


def process_state():
    owners = nn.Module, nn.Conv2d, torch.Tensor, torch.autograd.Function, torch.jit.ScriptFunction
    owners += torch, torch.autograd, nn.functional, nn.modules.module, torch.utils.checkpoint
    attributes = [{name: id(value) for name, value in vars(own).items()} for own in owners]
    return attributes, signal.getsignal(signal.SIGINT), set(threading.enumerate())


@pytest.mark.parametrize("name", CALLS)
def test_an_ordinary_model_patches_nothing(name):
    model, during = network(), []
    CALLS[name][0](model)  # torch imports some of its modules at their first use
    model[1].register_forward_hook(lambda *_: during.append(process_state()))
    before = process_state()
    CALLS[name][0](model)
    assert during and all(state == before for state in during)


def test_a_pure_call_compiles_whole_and_leaves_the_model_alone():
    model, x = nn.Sequential(network(), nn.BatchNorm2d(2).double()), image(3)
    f, params = fg.make_pure(model)
    params = {name: 2 * weight for name, weight in params.items()}
    torch.compiler.reset()
    found = torch.compile(f, fullgraph=True, backend="eager")(params, x)
    assert_matches(found, f(params, x))
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert_matches(found, torch.func.functional_call(model, params, x))


def kernel_bug(*_):
    return torch.ones(2) @ torch.ones(3)


def wrong_shape(self, out, *_, **__):
    return self.back(out[..., 1:])


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (AcrossSamples, "fill", lambda self, rows, sink: self.no_such_attribute),
        (AcrossSamples, "fill", lambda self, rows, sink: len(None)),
        (AcrossSamples, "fill", kernel_bug),
        (Site, "enter", kernel_bug),  # in a rule, while `fn` runs
        (Site, "leave", wrong_shape),  # which only `fn`'s next operation meets
        (Outer, "__init__", kernel_bug),  # in the backward pass
        (Outer, "squares", kernel_bug),
    ],
)
def test_a_bug_of_ours_is_no_step_down(owner, method, bug, monkeypatch):
    monkeypatch.setattr(owner, method, bug)
    (f, params), weights = fg.make_pure(nn.Linear(300, 300)), torch.randn(300)
    norms = fg.per_sample_grad(lambda p, x: (f(p, x) @ weights).sum(), reduce=fg.reduce.norm())
    with pytest.raises((AttributeError, TypeError, RuntimeError, FaultWarning)):
        norms(params, torch.randn(4, 2, 300))


def test_a_slip_of_the_users_is_raised_as_it_is():
    f, params = fg.make_pure(nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fg.per_sample_grad(lambda p, x: f(p, x).sum())(params, torch.randn(4, 5))


def test_samples_need_no_accelerator(monkeypatch):
    model, x = network(), image(3)
    f, params = fg.make_pure(model)
    rows = fg.per_sample_grad(lambda p, x: f(p, x).sin().sum())
    expected = loop_rows(model, lambda model, x: model(x).sin(), x)
    assert_matches(rows(params, x), expected)
    assert fg.explain(rows)(params, x).route == "factored"
    monkeypatch.setattr(per_sample_grad, "ACCELERATORS", [])
    assert_matches(rows(params, x), expected)
    assert fg.explain(rows)(params, x).route == "vectorised"


def test_help_on_a_transform_shows_its_manual():
    transform = fg.per_sample_grad(lambda x: x.sum())
    assert isinstance(transform, fg.Transform)
    assert "Each sample's gradient" in pydoc.render_doc(transform)


def test_a_missing_private_name_costs_only_the_route_that_needs_it():
    program = """
import torch
del torch._C._functorch._add_batch_dim, torch._weight_norm
import functional_grads as fg
f, params = fg.make_pure(torch.nn.Linear(3, 1))
rows, x = fg.per_sample_grad(f), torch.randn(4, 3)
assert torch.equal(rows(params, x)["weight"][:, 0], x)
assert "_add_batch_dim" in fg.explain(rows)(params, x).why
"""
    subprocess.run([sys.executable, "-c", program], check=True)
