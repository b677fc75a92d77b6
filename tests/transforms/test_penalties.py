"""Derivatives of a transform's result, where the function makes them hard."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian

import functional_grads as fg
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:.*(is slow|torch.jit)")


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


LAYERS = {
    "instance norm": lambda: nn.InstanceNorm1d(2, affine=True),
    "batch norm": lambda: nn.BatchNorm1d(2),
    "scripted norm": lambda: torch.jit.script(nn.LayerNorm(5)),
    "native norm": lambda: Apply(lambda h: torch.native_layer_norm(h, [5], None, None, 1e-5)[0]),
    "logcumsumexp": lambda: Apply(lambda h: h.logcumsumexp(2)),
}


@pytest.mark.parametrize("of", ["input", "parameters"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_penalty_on_a_generator(layer, of, device):
    """The input's Jacobian goes in forward mode, and the parameters' in reverse."""
    layers = nn.Linear(3, 10), nn.Unflatten(1, (2, 5)), LAYERS[layer](), nn.Tanh()
    model = nn.Sequential(*layers).to(device, torch.float64)
    z = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    f, params = fg.make_pure(model, detach=False)
    inputs = [z] if of == "input" else list(params.values())
    rows = [torch.autograd.grad(y, inputs, create_graph=True) for y in model(z).flatten()]
    penalty = sum(grad.square().sum() for row in rows for grad in row)
    (expected,) = torch.autograd.grad(penalty, params["0.weight"])

    def ours(params):
        flat = fg.pixel_jacobian(f, int(of == "input"), reduce=fg.reduce.flat())
        return flat(params, z.detach()).square().sum()

    assert_matches(torch.autograd.grad(ours(params), params["0.weight"])[0], expected, 1e-8)
    assert_matches(torch.func.grad(ours)(params)["0.weight"], expected, 1e-8)


TRANSFORMS = {
    "samples": fg.per_sample_grad,
    "pixels": lambda fn: fg.pixel_jacobian(fn, in_dims=0),
    "patch": lambda fn: fg.input_patch_grad(fn, fg.at[...]),
}


def plain_penalty(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x).sum(), x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_buffers_may_move_before_the_backward_pass(kind, device):
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(16, 1)).to(device, torch.float64)
    twin, x = copy.deepcopy(model), torch.randn(4, 16, dtype=torch.float64, device=device)
    penalties = TRANSFORMS[kind](model)(x).square().sum(), plain_penalty(twin, x)
    model(x)
    moved = copy.deepcopy(model.state_dict())
    weights = [own[0].parametrizations.weight.original for own in (model, twin)]
    assert_matches(*map(torch.autograd.grad, penalties, weights))
    assert_matches(model.state_dict(), moved)


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_closed_over_value_that_a_script_uses_counts_once(kind):
    script = torch.jit.CompilationUnit("def f(x, t):\n    return (x @ t).sin()\n").f
    w, x = torch.randn(3, 3).double().requires_grad_(), torch.randn(4, 3).double()
    t = w.exp()

    def fn(x):
        return (script(x, t) @ w + t.sum()).sin().sum(1)

    penalties = TRANSFORMS[kind](fn)(x).square().sum(), plain_penalty(fn, x)
    assert_matches(*(torch.autograd.grad(own, w, retain_graph=True) for own in penalties))


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_weight_that_only_the_backward_pass_uses(kind):
    class Feedback(nn.Linear):
        def forward(self, x):
            h = F.linear(x, self.weight)
            h.register_hook(lambda grad: grad * self.bias)
            return h.sin().sum(1)

    model, x = Feedback(3, 3).double(), torch.randn(4, 3).double()
    penalties = TRANSFORMS[kind](model)(x).square().sum(), plain_penalty(model, x)
    assert_matches(*(torch.autograd.grad(own, model.bias) for own in penalties))


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_forward_mode_around_a_transform_obeys_no_grad(kind):
    def fn(x):
        with torch.no_grad():
            gate = x.sin()
        return (x * gate).tanh().sum(1)

    x = torch.randn(2, 3).double()
    expected = torch.autograd.functional.hessian(lambda x: fn(x).sum(), x)
    assert_matches(torch.func.jacfwd(TRANSFORMS[kind](fn))(x), expected)


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_transform_inside_one_that_would_take_cones(kind):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Conv1d(4, 1, 3), nn.Flatten(0)).double()
    inner, x, patch = TRANSFORMS[kind](model), torch.randn(1, 2, 5).double(), fg.at[:, :, 1:3]
    expected = jacobian(lambda x: jacobian(model, x, create_graph=True)[0], x)
    assert_matches(fg.pixel_jacobian(inner)(x), expected)
    assert_matches(fg.input_patch_grad(inner, patch)(x), expected.sum((0, 1, 2))[patch])
