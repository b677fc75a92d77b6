"""What a function does around its calls of a model."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import functional_grads as fg
from tests.models.awkward import build
from tests.models.test_awkward import snapshot
from tests.support import assert_matches, loop_jacobian, loop_rows
from tests.support.tasks import sample_rows
from tests.support.trials import per_sample


class Balanced(nn.Module):
    """It leaves a penalty and its features on itself, for the training loop to pick up."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.dropout = nn.Linear(4, 4), nn.Linear(4, 2), nn.Dropout(1.0)
        self.penalty, self.features, self.calls = 0.0, [], 0

    def forward(self, x):
        h = self.a(x).tanh()
        self.calls += 1
        self.penalty = h.square().sum()
        self.features.append(h)
        return self.b(h + self.dropout(h)) * self.calls


@pytest.fixture
def model(device):
    return Balanced().to(device)


@pytest.fixture
def x(device):
    return torch.randn(3, 4, device=device)


def is_fresh(model):
    plain = all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    hooks = [hook for module in model.modules() for hook in module._forward_hooks]
    return plain and (model.penalty, model.features, model.calls, hooks) == (0.0, [], 0, [])


def through_make_pure(model, params):
    return partial(fg.make_pure(model)[0], params)


def through_functional_call(model, params):
    return partial(torch.func.functional_call, model, params)


def reads_attributes(model, net, x):
    return net(x).sin().sum() + model.penalty + model.features[-1].sum()


def hooks_for_one_call(model, net, x):
    seen = []
    handle = model.a.register_forward_hook(lambda _, args, output: seen.append(output))
    try:
        return net(x).sum() + seen[0].square().sum()
    finally:
        handle.remove()


@pytest.mark.parametrize("bind", [through_make_pure, through_functional_call])
@pytest.mark.parametrize("loss", [reads_attributes, hooks_for_one_call])
def test_reading_what_a_call_left(loss, bind, model, x):
    expected = loop_rows(model, lambda m, x: loss(m, m, x), x)
    params = fg.make_pure(model)[1]
    transform = fg.per_sample_grad(lambda p, x: loss(model, bind(model, p), x), chunk_size=2)
    assert_matches(transform(params, x), expected)
    assert fg.explain(transform)(params, x).route == "factored"
    assert is_fresh(model)


def test_each_pure_call_starts_from_the_same_state(model, x):
    f, params = fg.make_pure(model)
    expected = loop_rows(model, lambda m, x: m(x).square().sum(), x)
    assert_matches(fg.per_sample_grad(lambda p, x: (f(p, x) * f(p, x)).sum())(params, x), expected)
    assert is_fresh(model)


@pytest.mark.parametrize("name", ["spectral_norm", "counter_buffer", "state_in_nested_objects"])
def test_direct_calls_carry_their_state_on(name, device):
    task, twin = build(name, device), build(name, device).model
    x, before = task.signal, snapshot(task)
    actual = fg.pixel_jacobian(lambda x: task.model(task.model(x)).sum())(x)
    assert snapshot(task) == before
    if name == "counter_buffer":  # a count that changes in place spoils the first call's graph
        expected = torch.func.grad(lambda x: 2 * twin.a(twin.a(x)).sum())(x)
    else:
        expected = torch.autograd.functional.jacobian(lambda x: twin(twin(x)).sum(), x)
    assert_matches(actual, expected)


def test_modes_switched_between_calls(model, x):
    def loss(model, net, x):
        target = net(x) if model.eval() else None
        model.calls = 0
        return (target * (net(x) if model.train() else None)).sum()

    f, params = fg.make_pure(model)
    expected = loop_rows(model, lambda m, x: loss(m, m, x), x)
    transform = fg.per_sample_grad(lambda p, x: loss(model, partial(f, p), x), chunk_size=2)
    assert_matches(transform(params, x), expected)


def test_two_sets_of_parameters_for_a_layer_kept_in_a_list(device):
    task = build("layer_in_a_list", device)
    f, params = fg.make_pure(task.model)
    teacher = {name: 2 * p for name, p in params.items()}
    target = f(teacher, task.signal)
    rows = fg.per_sample_grad(lambda p, x: (f(teacher, x) * f(p, x)).sum())(params, task.signal)
    expected = loop_rows(task.model, lambda m, x, y: (y * m(x)).sum(), task.signal, target)
    assert_matches(rows, expected)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
def test_backward_inside_the_function_leaves_no_gradients(model, x):
    def adversarial(params, x):
        probe = x.clone().requires_grad_()
        model(probe).sum().backward()
        return (params["scale"] * probe.grad).sum()

    expected = torch.func.grad(lambda x: copy.deepcopy(model)(x).sum())(x)
    rows = fg.per_sample_grad(adversarial)({"scale": x.new_ones(4)}, x)
    assert_matches(rows["scale"], expected)
    assert is_fresh(model)


def test_caller_inside_cached_parametrizations(device):
    make = partial(build, "weight_norm", device)
    task, expected = make(), sample_rows(make)
    transform, args = per_sample(task, chunk_size=2)
    with parametrize.cached():
        weight = task.model.a.weight
        assert_matches(transform(*args), expected)
        assert task.model.a.weight is weight


def test_cache_that_was_computed_from_the_parameters_warns(device):
    class Cached(nn.Linear):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = self.bias.exp()
            return x @ self.weight + self.table

    model, x = Cached(4, 4, device=device), torch.randn(3, 4, device=device)
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(lambda p, x: f(p, x).sum())
    assert_matches(transform(params, x)["bias"], params["bias"].exp().expand(3, 4))
    model(x)
    with pytest.warns(UserWarning, match="Clear the cache"):
        transform(params, x)


@pytest.mark.filterwarnings("ignore")
def test_batch_norm_traced_in_training_mode_is_refused(x):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(x.device)
    f, params = fg.make_pure(torch.jit.trace(model, x), batch_norm="running")
    with pytest.raises(ValueError, match="traced"):
        fg.per_sample_grad(lambda p, x: f(p, x).sum())(params, x)


@pytest.mark.parametrize("transposed", ["input", "output"])
@pytest.mark.parametrize("layer", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("training", [False, True])
def test_transposed_batch_of_one_through_a_norm(training, layer, transposed, device):
    """Torch's own backward pass is wrong here on a CPU, so finite differences are the judge."""
    norm = layer(4, affine=True).to(device).train(training)

    def fn(x):
        if transposed == "input":
            return (norm(x.mT.unflatten(2, (2, 3))).flatten() * weights.flatten()).sum()
        return (norm(x.view(1, 4, 2, 3)).flatten(2).mT * weights).sum()

    x, weights, shift = torch.randn(3, 1, 6, 4, device=device)
    slope = (fn(x + 1e-6 * shift) - fn(x - 1e-6 * shift)) / 2e-6
    for gradient in (fg.pixel_jacobian(fn)(x), fg.input_patch_grad(fn, fg.at[:])(x)):
        assert_matches((gradient * shift).sum(), slope, 1e-6)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_closed_over_input_that_the_model_writes_to(mode, device):
    task = build("input_in_place", device)
    x, original = task.signal, task.signal.clone()
    f, params = fg.make_pure(task.model, select="a.weight")
    actual = fg.pixel_jacobian(lambda p: f(p, x), mode=mode, chunk_size=5)(params)
    fg.pixel_jacobian(lambda t: t * task.model(x), mode=mode)(x.new_ones(()))
    assert torch.equal(x, original)
    expected = loop_jacobian(task.model(original), {"a.weight": task.model.a.weight})
    assert_matches(actual, expected)
