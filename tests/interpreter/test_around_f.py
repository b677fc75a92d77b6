"""Weights and other tensors that a function reaches without going through `f`."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 2)

    def get_input_embeddings(self):
        return self.embed

    def encode(self, ids):
        return self.embed(ids).tanh()

    def forward(self, ids=None, inputs_embeds=None):
        return self.head(self.embed(ids) if inputs_embeds is None else inputs_embeds)


IDS = torch.tensor([[0, 1], [2, 3], [4, 4]])


def looped(model, loss, batch=IDS):
    named = dict(model.named_parameters())
    rows = [
        torch.autograd.grad(loss(one), list(named.values()), materialize_grads=True)
        for one in batch.split(1)
    ]
    return dict(zip(named, map(torch.stack, zip(*rows, strict=True)), strict=True))


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


AROUND = {
    "head.weight": lambda m, f, p, ids: f(p, ids).sum() + m.head.weight.square().sum(),
    "head.": lambda m, f, p, ids: m.head(f.method("encode")(p, ids)).sum(),
    "embed.weight": lambda m, f, p, ids: f(p, inputs_embeds=m.get_input_embeddings()(ids)).sum(),
}
TRANSFORMS = {
    "samples": fg.per_sample_grad,
    "pixels": fg.pixel_jacobian,
    "forward": lambda fn: fg.pixel_jacobian(fn, mode="forward"),
    "sum": lambda fn: fg.pixel_jacobian(fn, reduce=fg.reduce.sum()),
}


@pytest.mark.parametrize("detach", [True, False])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", AROUND)
def test_a_weight_outside_f_is_warned_of_once_and_fails_the_check(name, transform, detach):
    model = Net().double()
    f, params = fg.make_pure(model, detach=detach)
    grads = TRANSFORMS[transform](lambda p, ids: AROUND[name](model, f, p, ids))
    (message,) = warnings_of(lambda: [grads(params, IDS) for _ in range(2)])
    assert f"`{name}" in message and "detach" in message
    report = fg.check(grads)(params, IDS)
    assert not report.ok and report.cautions == (message,) and name in repr(report)


def test_a_caller_under_no_grad_is_warned_too():
    model = Net()
    f, params = fg.make_pure(model)
    grads = fg.per_sample_grad(lambda p, ids: AROUND["head.weight"](model, f, p, ids))
    with torch.no_grad(), pytest.warns(UserWarning, match="head.weight"):
        grads(params, IDS)


def test_a_constant_that_is_meant_passes_in_silence():
    model = Net().double()
    f, params = fg.make_pure(model, select="head.*")

    def loss(p, ids):
        with torch.no_grad():
            teacher = model(ids)
        near = (p["head.weight"] - model.head.weight.detach()).sum()
        return (f(p, inputs_embeds=model.embed(ids)) * teacher).sum() + near

    assert not warnings_of(lambda: fg.per_sample_grad(loss)(params, IDS))
    assert fg.check(fg.per_sample_grad(loss))(params, IDS).ok


@pytest.mark.parametrize(
    "method", ["encode", "embed", lambda module, ids: module.get_input_embeddings()(ids)]
)
def test_another_method_than_forward(method):
    model = Net().double()
    f, params = fg.make_pure(model)
    plain = getattr(model, method) if isinstance(method, str) else model.embed
    grads = fg.per_sample_grad(lambda p, i: f(p, inputs_embeds=f.method(method)(p, i)).sum())
    expected = looped(model, lambda ids: model(inputs_embeds=plain(ids)).sum())
    assert_matches(grads(params, IDS), expected)
    assert fg.explain(grads)(params, IDS).route == "factored"


def test_a_hook_on_a_parameter_is_warned_of():
    model = Net()
    f, params = fg.make_pure(model)
    model.embed.weight.register_hook(lambda grad: grad * 0)
    grads = fg.per_sample_grad(lambda p, ids: f(p, ids).sum())
    (message,) = warnings_of(lambda: [grads(params, IDS) for _ in range(2)])
    assert "embed.weight" in message and not fg.check(grads)(params, IDS).ok


STALE = {
    "data": lambda m: setattr(m.head.bias, "data", torch.zeros(2)),
    "vector": lambda m: nn.utils.vector_to_parameters(torch.randn(23), m.parameters()),
    "assign": lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    "new layer": lambda m: setattr(m, "head", nn.Linear(3, 2)),
    "cast": lambda m: m.double().float(),
}


@pytest.mark.parametrize("change", STALE)
def test_params_that_no_longer_share_the_models_storage_are_warned_of(change):
    model = Net()
    f, params = fg.make_pure(model)
    grads = fg.per_sample_grad(lambda p, ids: f(p, ids).sum())
    model.load_state_dict(Net().state_dict())
    assert not warnings_of(lambda: grads(params, IDS))
    STALE[change](model)
    assert not warnings_of(lambda: grads({k: p.clone() for k, p in params.items()}, IDS))
    (message,) = warnings_of(lambda: grads(params, IDS))
    assert "make_pure again" in message


def test_a_cache_with_a_graph_fails_the_check():
    class Cached(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.cache, self.bias)

    model = Cached(3, 1)
    model.cache = model.weight * 2
    f, params = fg.make_pure(model)
    with pytest.warns(UserWarning, match="cache"):
        assert not fg.check(fg.per_sample_grad(f))(params, torch.randn(4, 3)).ok


KEYED = {
    "dict": lambda weight: {weight: 0.5},
    "ids": lambda weight: {id(weight): 0.5},
    "nested": lambda weight: [{"decay": {weight: 0.5}}],
}


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("kind", KEYED)
def test_a_dict_keyed_by_parameters_finds_them_or_says_so(kind, closed_over):
    class Decayed(nn.Linear):
        def forward(self, x):
            own = table if closed_over else self.table
            own = own[0]["decay"] if kind == "nested" else own
            key = id if kind == "ids" else lambda p: p
            decay = sum(own.get(key(p), 0.0) * p.square().sum() for p in self.parameters())
            return super().forward(x) + decay

    model, x = Decayed(3, 1).double(), torch.randn(4, 3, dtype=torch.float64)
    table = KEYED[kind](model.weight)
    model.table = None if closed_over else table
    f, params = fg.make_pure(model)
    found = []
    if not warnings_of(lambda: found.append(fg.per_sample_grad(f)(params, x))):
        assert_matches(found[0], looped(model, model, x))


def test_a_dict_keyed_by_the_tensors_of_params_is_warned_of():
    f, params = fg.make_pure(nn.Linear(3, 1), detach=False)
    decay = {params["weight"]: 0.5}

    def penalty(params):
        return sum(decay.get(p, 0.0) * p.square().sum() for p in params.values())

    grads = fg.per_sample_grad(lambda p, x: f(p, x) + penalty(p))
    (message,) = warnings_of(lambda: [grads(params, torch.randn(4, 3)) for _ in range(2)])
    assert "`decay`" in message


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale(), None


def by_hook(h, scale):
    h.register_hook(lambda grad: grad * scale())
    return h


@pytest.mark.parametrize("transform", [fg.per_sample_grad, fg.pixel_jacobian])
@pytest.mark.parametrize("scaled", [by_hook, Scaled.apply])
def test_a_penalty_reaches_a_tensor_that_only_backward_code_uses(scaled, transform):
    s = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    x, twice = torch.randn(3, 2, dtype=torch.float64), s * 2
    rows = transform(lambda x: scaled(x.sin(), lambda: twice * s).sum())(x)
    assert_matches(torch.autograd.grad(rows.sum(), s)[0], 4 * s.detach() * x.cos().sum())


def test_an_aliased_function_reads_what_the_forward_pass_left():
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * model.mask

    masked = Masked.apply

    class Masking(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            self.mask = (h > 0).to(h.dtype)
            return masked(h).sum()

    model, x = Masking(3, 4).double(), torch.randn(5, 3, dtype=torch.float64)
    model.mask = torch.ones(4, dtype=torch.float64)
    f, params = fg.make_pure(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = fg.per_sample_grad(f)(params, x)
    assert_matches(found, looped(model, model, x))


def test_instance_norms_running_statistics_read_in_the_pass_that_updates_them():
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = (
                nn.Conv1d(2, 2, 1),
                nn.InstanceNorm1d(2, track_running_stats=True),
            )

        def forward(self, x):
            return (self.norm(self.conv(x)).sin() * self.norm.running_mean[:, None].clone()).sum()

    def fresh(x):
        model.norm.reset_running_stats()
        return model(x)

    model, x = Tracking().double(), torch.randn(3, 2, 5, dtype=torch.float64)
    f, params = fg.make_pure(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = fg.per_sample_grad(f)(params, x)
    assert_matches(found, looped(model, fresh, x))


def test_a_long_list_on_the_model_is_left_as_it_was():
    class Logging(nn.Linear):
        def forward(self, x):
            self.seen.append(x)
            return super().forward(x) * len(self.seen)

    model, x = Logging(3, 1).double(), torch.randn(4, 3, dtype=torch.float64)
    model.seen = [torch.zeros(1) for _ in range(999)]
    f, params = fg.make_pure(model)
    assert_matches(fg.per_sample_grad(f)(params, x)["weight"], 1000 * x[:, None])
    assert len(model.seen) == 999
