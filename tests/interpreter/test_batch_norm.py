"""What a BatchNorm in training mode means once a batch is split."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, loop_rows
from tests.support.tasks import jitter, stacked

LAYERS = {
    "features": (nn.BatchNorm1d, ()),
    "1d": (nn.BatchNorm1d, (5,)),
    "2d": (nn.BatchNorm2d, (2, 3)),
    "3d": (nn.BatchNorm3d, (2, 1, 2)),
    "sync": (nn.SyncBatchNorm, (2, 3)),
    "cumulative": (partial(nn.BatchNorm2d, momentum=None), (2, 3)),
}


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.mix, self.norm, self.again = nn.Linear(3, 3), layer(3), layer(3)

    def forward(self, x):
        h = self.norm(self.mix(x.movedim(1, -1)).movedim(-1, 1)).tanh()
        return self.again(self.again(h).sin() + x)


def losses(net, x):
    return (net(x) - x).sin().flatten(1).sum(1)


def make(kind, device, **options):
    layer, grid = LAYERS[kind]
    torch.manual_seed(0)
    model = Net(partial(layer, **options))
    jitter(model)
    return model.to(device), torch.randn(5, 3, *grid, device=device)


def transform_of(model, batch_norm, **options):
    f, params = fg.make_pure(model, batch_norm=batch_norm)
    return fg.per_sample_grad(lambda p, x: losses(partial(f, p), x), **options), params


def backward_each(model, values):
    names, params = zip(*model.named_parameters(), strict=True)
    rows = (torch.autograd.grad(value, params, retain_graph=True) for value in values)
    return stacked([dict(zip(names, row, strict=True)) for row in rows])


def with_constant_statistics(norm, x):
    axes = [0, *range(2, x.ndim)]
    variance, mean = torch.var_mean(x.detach(), axes, correction=0)
    return F.batch_norm(x, mean, variance, norm.weight, norm.bias, eps=norm.eps)


@pytest.mark.parametrize("kind", LAYERS)
def test_error_names_the_layer_and_the_choices(kind, device):
    model, x = make(kind, device)
    transform, params = transform_of(model, "error")
    with pytest.raises((ValueError, RuntimeError), match=r'(?s)`norm`.*eval.*"running".*"batch"'):
        transform(params, x)


def test_closed_over_model_is_refused_too(device):
    model, x = make("2d", device)
    with pytest.raises((ValueError, RuntimeError), match="BatchNorm2d"):
        fg.per_sample_grad(partial(losses, model))(x)


def test_layer_without_running_statistics_couples_samples_in_eval_mode_too(device):
    model, x = make("2d", device, track_running_stats=False)
    for choice in ("error", "running"):
        transform, params = transform_of(model.eval(), choice)
        with pytest.raises((ValueError, RuntimeError), match="norm"):
            transform(params, x)


@pytest.mark.parametrize("kind", LAYERS)
def test_running(kind, device):
    model, x = make(kind, device)
    state = copy.deepcopy(model.state_dict())
    transform, params = transform_of(model, "running")
    expected = loop_rows(copy.deepcopy(model).eval(), lambda m, x: losses(m, x).sum(), x)
    assert_matches(transform(params, x), expected)
    assert fg.explain(transform)(params, x).route != "loop"
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.norm.training


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("tracks", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_batch(kind, tracks, chunk_size, device):
    model, x = make(kind, device, track_running_stats=tracks)
    state, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    for norm in (twin.norm, twin.again):
        norm.forward = partial(with_constant_statistics, norm)
    transform, params = transform_of(model, "batch", chunk_size=chunk_size)
    assert_matches(transform(params, x), backward_each(twin, losses(twin, x)))
    assert fg.explain(transform)(params, x).route != "loop"
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_clipped_sum_refuses_batch_statistics(device):
    model, x = make("2d", device)
    transform, params = transform_of(model, "batch", reduce=fg.reduce.clipped_sum(1.0))
    with pytest.raises(ValueError, match="clipped_sum"):
        transform(params, x)


@pytest.mark.parametrize("kind", LAYERS)
def test_coupled_gradients_are_the_jacobian_of_the_losses(kind, device):
    model, x = make(kind, device)
    state, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    expected = backward_each(twin, losses(twin, x))
    f, params = fg.make_pure(model)
    jacobian = partial(fg.pixel_jacobian, lambda p, x: losses(partial(f, p), x))
    assert_matches(jacobian(chunk_size=2)(params, x), expected)
    assert_matches(jacobian(mode="forward")(params, x), expected)
    norms = torch.cat([g.flatten(1) for g in expected.values()], 1).norm(dim=1)
    assert_matches(jacobian(reduce=fg.reduce.norm())(params, x), norms)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_patch_of_a_model_in_training_mode(device):
    model, x = make("2d", device)
    state, cotangent = copy.deepcopy(model.state_dict()), torch.randn_like(x)
    actual = fg.input_patch_grad(model, fg.at[:, :, :1], cotangent=cotangent)(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    (expected,) = torch.autograd.grad(model(x.requires_grad_()), x, cotangent)
    assert_matches(actual, expected[:, :, :1])


class Functional(nn.Module):
    """Batch statistics through the function alone, with no BatchNorm module in sight."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3))
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("variance", torch.ones(3))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, self.scale, training=self.training)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("build", [Functional, lambda: torch.jit.script(Net(nn.BatchNorm2d))])
def test_hidden_batch_statistics_are_refused(build, device):
    transform, params = transform_of(build().to(device), "error")
    with pytest.raises((ValueError, RuntimeError), match="eval"):
        transform(params, torch.randn(5, 3, 2, 3, device=device))


def test_the_functional_spelling_with_no_running_statistics(device):
    class Functional(nn.Sequential):
        def forward(self, x):
            return F.batch_norm(self[0](x), None, None, self[1].weight, self[1].bias, True)

    layers = nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4, track_running_stats=False)
    x = torch.randn(3, 2, 5, dtype=torch.float64, device=device)

    def rows(kind, choice):
        f, params = fg.make_pure(kind(*layers).to(x), batch_norm=choice)
        return fg.per_sample_grad(lambda p, x: f(p, x).sin().sum())(params, x)

    assert_matches(rows(Functional, "batch"), rows(nn.Sequential, "batch"))
    with pytest.raises(ValueError, match="no running statistics"):
        rows(Functional, "error")


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_statistics_are_read_as_the_same_pass_has_updated_them(layer, device):
    model = layer(2, affine=True, track_running_stats=True).to(device, torch.float64)
    x = torch.randn(3, 2, 5, dtype=torch.float64, device=device)

    def fn(x, model):
        return (model(x).sin().sum((0, 2)) * model.running_var + x[0, :, 0] * model.running_mean)[0]

    found = fg.pixel_jacobian(lambda x: fn(x, model))(x)
    assert not model.running_mean.any()
    assert_matches(found, torch.autograd.grad(fn(x.requires_grad_(), model), x)[0])
