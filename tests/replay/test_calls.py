"""Every transform, reduction and way to call one, compiled."""

import os
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jacrev

import functional_grads as fg
from functional_grads.engine.memory import Meter
from tests.replay.common import Case, Runs, batch, maybe_eager, mlp
from tests.support import assert_matches
from tests.support.tasks import flattened

pytestmark = pytest.mark.filterwarnings("error")

ONES = {name: torch.ones_like(p, dtype=torch.float64) for name, p in mlp().named_parameters()}
REDUCTIONS = {
    "rows": None,
    "flat": fg.reduce.flat(),
    "norm": fg.reduce.norm(per_leaf=True, metric=ONES),
    "dot": fg.reduce.dot(ONES),
    "project": fg.reduce.project(8),
    "map": fg.reduce.map(lambda row: row["0.bias"].max()),
    "gram": fg.reduce.gram(),
    "sum": fg.reduce.sum(),
    "clipped_sum": fg.reduce.clipped_sum(0.5),
    "normalised": fg.reduce.clipped_sum({"0.*": 0.5, "2.*": 1.0}, rule="normalize"),
    "moments": fg.reduce.moments(),
    "several": {"norm": fg.reduce.norm_estimate(), "total": fg.reduce.clipped_sum(0.5)},
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_batches_whose_size_keeps_changing(name):
    case = Case(reduce=REDUCTIONS[name])
    sizes = [8, 8, 11, 9, 0, 14, 5, 12, 7, 8]
    replayed = [case.replays_like_eager(*batch(size)) for size in sizes]
    # Padding would change the moments, which get a recording for each size.
    assert replayed[1] and (all(replayed[5:]) or name == "moments")


def test_poisson_sampling_with_dropout_and_aux():
    f, params = fg.make_pure(mlp(nn.Dropout()))
    runs, recordings = Runs(), 0

    def loss(params, x, y):
        runs.note(x)
        return F.cross_entropy(logits := f(params, x), y), {"logits": logits, "none": None}

    eager = fg.per_sample_grad(loss, reduce=fg.reduce.clipped_sum(0.5), has_aux=True)
    fast, (x, y) = fg.compile(eager), batch(500)
    for step in range(30):
        taken = torch.rand(500) < 0.05
        torch.manual_seed(step)
        expected = eager(params, x[taken], y[taken])
        torch.manual_seed(step)
        runs.clear()
        assert_matches(fast(params, x[taken], y[taken]), expected)
        recordings += bool(runs)
    assert recordings <= 3


class AddsLoss(torch.autograd.Function):
    """As mixtures of experts add their balancing loss."""

    forward = staticmethod(lambda ctx, out, extra: out.clone())
    backward = staticmethod(lambda ctx, grad: (grad, torch.ones(())))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("added", ["function", "hook"])
def test_backward_code_that_comes_to_add_to_zero_gradients_keeps_the_bound(added, frozen):
    weight = torch.zeros(())

    def logits(net, x):
        out = net(x)
        if added == "function":
            return AddsLoss.apply(out, weight * out.sum())
        out.register_hook(lambda grad: grad + weight)
        return out

    case = Case(logits=logits, frozen=frozen, reduce=fg.reduce.clipped_sum(1.0))
    with maybe_eager():
        for size in (4, 5, 6, 5):
            case.replays_like_eager(*batch(size))
    weight.fill_(1.0)
    for size in (3, 5, 1):
        case.replays_like_eager(*(data := batch(size)))
    assert torch.nn.utils.get_total_norm(case.call(*data)[0].values()) <= 1


def test_statistics_of_the_batch_are_not_padded():
    case = Case(mlp(nn.BatchNorm1d(6)), pure={"batch_norm": "batch"}, reduce=fg.reduce.norm())
    replayed = [case.replays_like_eager(*batch(size)) for size in (4, 4, 5, 6, 6, 6, 6, 6)]
    assert replayed[1] and replayed[-1]


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator = draw, torch.Generator()

    def forward(self, x):
        return x * self.draw(self, x)


DRAWS = {
    "dropout": lambda m, x: F.dropout(x),
    "streams": lambda m, x: torch.randint(1, 9, x.shape) * torch.randperm(6),
    "own generator": lambda m, x: torch.randn(x.shape, generator=m.generator),
    "checkpoint": lambda m, x: torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=False),
}


@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("draw", DRAWS)
def test_draws_are_those_of_the_eager_call(draw, randomness):
    case = Case(mlp(Noise(DRAWS[draw])), randomness=randomness, chunk_size=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*by its place in the batch")
        assert [case.replays_like_eager() for _ in range(3)] == [False, True, True]


def test_a_generator_that_is_closed_over_gives_new_draws():
    source = torch.Generator()
    fast = fg.compile(fg.per_sample_grad(lambda x: x.sum() * torch.rand((), generator=source)))
    with pytest.warns(UserWarning, match="generator"):
        assert fast(torch.ones(1, 1)) != fast(torch.ones(1, 1))


def test_a_metric_is_read_afresh():
    metric = Case(reduce=fg.reduce.kronecker())
    assert not metric.call(*batch())[1]
    curvature, replayed = metric.call(*(data := batch()))
    assert replayed
    assert_matches(curvature.factors, metric.eager(metric.params, *data).factors)
    case = Case(reduce=fg.reduce.norm(metric=curvature.inverse(0.1)))
    assert [case.replays_like_eager() for _ in range(2)] == [False, True]
    with torch.profiler.profile() as profile:
        case.call(*data)
    assert not any("eigh" in event.name for event in profile.events())
    for factor in (curvature.factors["0.weight"][0], curvature.factors["2.weight"][1].data):
        factor.mul_(5)
        case.replays_like_eager()


def test_a_bound_that_adapts_is_read_afresh():
    case = Case(reduce=fg.reduce.clipped_sum(bound := torch.tensor(1.0)))
    case.call(*batch())
    for _ in range(3):
        bound.mul_(0.5)
        assert case.replays_like_eager()


def test_groups():
    ids = torch.tensor([3, 1, 3, 0])
    case = Case(groups=ids, reduce=fg.reduce.clipped_sum(0.5))
    assert [case.replays_like_eager() for _ in range(2)] == [False, True]
    ids[1] = 3
    case.replays_like_eager()


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 3, padding=1))


OF_IMAGES = {
    "pixels": lambda fn: fg.pixel_jacobian(fn, pixels=fg.at[:, 0, 3, 2:4]),
    "pixel sum": lambda fn: fg.pixel_jacobian(fn, reduce=fg.reduce.sum()),
    "samples' pixels": lambda fn: fg.pixel_jacobian(fn, in_dims=0, pixels=fg.at[:, 0, 3, 3]),
    "diagonal": lambda fn: fg.pixel_jacobian(fn, reduce=fg.reduce.diagonal()),
    "probes": lambda fn: fg.pixel_jacobian(fn, in_dims=0, reduce=fg.reduce.diagonal_estimate(4)),
    "patches": lambda fn: fg.input_patch_grad(fn, [fg.at[..., 2:4, 3:5], fg.at[..., 0, :2]]),
    "fields": fg.receptive_field_grad,
}


@pytest.mark.parametrize("name", OF_IMAGES)
def test_other_transforms_and_their_gradients(name):
    model, runs = convolutions(), Runs()
    eager = OF_IMAGES[name](lambda x: runs.note(x) or model(x))
    fast = fg.compile(eager)

    def with_gradients(transform, x):
        result = transform(x)
        first = result if isinstance(result, torch.Tensor) else result[0]
        return result, torch.autograd.grad(first.square().sum(), (x, model[0].weight))

    for step in range(2):
        x = torch.randn(2, 2, 8, 8, requires_grad=True)
        model[0].weight.data.mul_(1.5)
        expected = with_gradients(eager, x)
        runs.clear()
        assert_matches(with_gradients(fast, x), expected)
        assert bool(runs) == (step == 0)
    with torch.no_grad():
        batches = torch.randn(6, 2, 8, 8).split(2)
        assert_matches(fg.over_batches(fast, batches)(), fg.over_batches(eager, batches)())


def test_a_physics_step_replays_both_passes():
    model, runs = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), Runs()
    slopes = fg.compile(fg.per_sample_grad(lambda x: runs.note(x) or model(x)))
    for step in range(3):
        x = torch.randn(6, 2, requires_grad=True)
        (plain,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        expected = torch.autograd.grad(plain.square().sum(), model[0].weight)
        runs.clear()
        model.zero_grad()
        slopes(x.detach()).square().sum().backward()
        assert_matches((model[0].weight.grad,), expected)
        assert bool(runs) == (step == 0)
        model[0].weight.data -= 0.1 * model[0].weight.grad


def test_second_derivatives_through_an_argument_made_from_a_closed_over_weight():
    w = torch.randn(3, requires_grad=True)
    fast = fg.compile(fg.per_sample_grad(lambda x: (x * w).sin().sum()))

    def derivatives(rows):
        (first,) = torch.autograd.grad(rows(x + w).square().sum(), w, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), w)

    for _ in range(2):
        x = torch.randn(4, 3)
        assert_matches(derivatives(fast), derivatives(lambda x: (x * w).cos() * w))


def test_a_backward_pass_is_of_the_call_as_it_was():
    case = Case(mlp(nn.Dropout()), pure={"detach": False}, reduce=fg.reduce.norm())
    for seed in range(3):
        data, found = batch(4 + seed), []
        for transform in (case.fast, case.eager):
            torch.manual_seed(seed)
            norms = transform(case.params, *data)
            case.model.eval()
            found.append(torch.autograd.grad(norms.sum(), list(case.params.values())))
            case.model.train()
        assert_matches(*found)


def penalty_steps(transform, model, count=3):
    """Each step's gradient, beside plain autograd's."""
    for _ in range(count):
        x = torch.randn(6, 2, requires_grad=True)
        (plain,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        wanted = x, model[0].weight
        yield transform(x), wanted, torch.autograd.grad(plain.square().sum(), wanted)
        model[0].weight.data *= 1.1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_saved_backward_pass_outlives_changes_and_may_run_twice(backend):
    model, gain = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), [1.0]
    fast = fg.compile(fg.per_sample_grad(lambda x: model(x) * gain[0]), backend)
    for step, (slopes, wanted, expected) in enumerate(penalty_steps(fast, model)):
        penalty = slopes.clone().square().sum()
        slopes.detach().zero_()
        gain[0] = 1.03 if step else 1.0
        for _ in range(2):
            assert_matches(torch.autograd.grad(penalty, wanted, retain_graph=True), expected)
        gain[0] = 1.0


@pytest.mark.parametrize("change", ["number", "tensor", "weight"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_first_backward_pass_refuses_what_has_changed(change, frozen):
    weight, state = torch.ones(3, requires_grad=True), {"number": 1.0, "tensor": torch.ones(())}

    def loss(x):
        return (x * weight * state["number"] * state["tensor"]).sin().sum()

    rows = fg.compile(fg.per_sample_grad(loss), frozen=frozen)(torch.randn(4, 3))
    with torch.no_grad():
        state["weight"] = weight
        state[change] *= 1.001
    with pytest.raises(RuntimeError, match=r"has changed|modified by an inplace"):
        rows.sum().backward()


@pytest.mark.parametrize("inside", [False, True])
def test_a_laplacian_trains(inside):
    model, runs, gain = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), Runs(), 1.0

    def potential(x):
        runs.note(x)
        return model(x) * gain

    slopes = (
        (lambda x: fg.per_sample_grad(potential)(x)) if inside else fg.per_sample_grad(potential)
    )
    fast = fg.compile(fg.pixel_jacobian(slopes, in_dims=0, reduce=fg.reduce.diagonal()))
    for step in range(4):
        x, gain = torch.randn(5, 2), 1.0 + step // 3
        hessians = torch.func.vmap(jacrev(jacrev(lambda x: potential(x)[0])))(x)
        runs.clear()
        found = fast(x), hessians.diagonal(dim1=1, dim2=2)
        assert_matches(*found)
        assert_matches(*(torch.autograd.grad(own.square().sum(), model[0].weight) for own in found))
        assert bool(runs) == (step in (0, 3))


def test_a_rare_shape_is_not_recorded():
    runs = Runs()
    fast = fg.compile(fg.per_sample_grad(lambda x: runs.note(x) or x.sin().sum(), chunk_size=None))

    def real_runs(length):
        runs.clear()
        assert_matches(fast(x := torch.randn(2, length)), x.cos())
        return len(runs)

    real_runs(1)
    assert {real_runs(length) for _ in range(2) for length in range(2, 12)} == {1}
    assert [real_runs(5) for _ in range(8)][-1] == 0


def test_a_hook_on_a_closed_over_weight_runs_once():
    w = torch.ones(3, requires_grad=True)
    w.register_hook(lambda grad: 2 * grad)
    fast = fg.compile(fg.per_sample_grad(lambda x: (x * w).sum()))
    with pytest.warns(UserWarning, match="hooks"):
        fast(torch.ones(1, 3)).sum().backward()
    assert_matches(w.grad, torch.full((3,), 2.0))


def test_inside_another_transform():
    fast, x = fg.compile(fg.per_sample_grad(lambda x: x.sin().sum())), torch.randn(2, 4, 3)
    fast(x[0])
    assert_matches(torch.func.vmap(fast)(x), x.cos())
    assert_matches(torch.func.grad(lambda x: fast(x).sum())(x[0]), -x[0].sin())


@pytest.mark.parametrize("outside", [False, True])
def test_over_batches(outside):
    x, y = batch(22)
    weights, batches = torch.randn(22), list(zip(x.split(4), y.split(4), strict=True))
    reduce = {"norm": fg.reduce.norm(), "sum": fg.reduce.sum(weights), "all": fg.reduce.moments()}
    case = Case(mlp(nn.Dropout()), reduce=reduce)
    whole = fg.over_batches(case.eager if outside else case.fast, batches)
    whole = fg.compile(whole) if outside else whole
    for seed in range(3):
        torch.manual_seed(seed)
        expected, end = case.eager(case.params, x, y), torch.get_rng_state()
        torch.manual_seed(seed)
        case.runs.clear()
        assert_matches(whole(case.params), expected)
        assert torch.equal(torch.get_rng_state(), end)
    assert not case.runs
    assert fg.explain(whole)(case.params).route == "replay"


def test_pairs_streams_and_stores(tmp_path):
    case, (x, y) = Case(reduce={"norm": fg.reduce.norm(), "gram": fg.reduce.gram()}), batch(6)
    rows = flattened(case.loop(x, y))
    batches = list(zip(x.split(3), y.split(3), strict=True))
    expected = {"norm": rows.norm(dim=1), "gram": rows @ rows.T}
    assert_matches(fg.over_batches(case.fast, batches)(case.params), expected)
    both = (case.params, x, y)
    assert_matches(fg.cross_gram(case.fast)(both, both), expected["gram"])
    flat = fg.compile(fg.per_sample_grad(case.loss, reduce=fg.reduce.flat(), chunk_size=4))
    assert_matches(torch.cat([part for _, part in fg.stream(flat)(*both)]), rows)
    assert_matches(fg.over_batches(flat, batches, store=tmp_path / "rows")(case.params), rows)


def test_explain_and_check():
    case, data = Case(reduce=fg.reduce.clipped_sum(1.0)), batch()
    plan = fg.explain(case.fast)(case.params, *data)
    assert plan.route == "replay"
    assert case.call(*data)[1]
    report = fg.check(case.fast)(case.params, *data)
    assert report.ok and report.route == "replay"


def test_check_finds_what_is_frozen(monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    case, data = Case(logits=lambda net, x: net(x) * int(os.environ["GAIN"]), frozen=True), batch()
    case.call(*data)
    monkeypatch.setenv("GAIN", "2")
    assert not fg.check(case.fast)(case.params, *data).ok


def test_a_budget_holds():
    model = nn.Sequential(nn.Linear(5, 4000), nn.Tanh(), nn.Linear(4000, 3))
    case, data = Case(model, reduce=fg.reduce.norm(), memory="3MB"), batch(64)
    case.call(*data)
    with Meter() as meter:
        norms, replayed = case.call(*data)
    assert replayed and 0 < meter.main.peak < 3e6 < 64 * 4000 * 8 * 2
    assert_matches(norms, flattened(case.loop(*data)).norm(dim=1))


def test_a_backend_gets_the_recording_and_guards_still_hold():
    graphs, state = [], torch.ones(())

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def logits(net, x):
        return net(x) * (2 if state > 0 else 3) * torch.randint(1, 9, (3,))

    case = Case(mlp(nn.Dropout()), logits, backend, reduce=fg.reduce.clipped_sum(0.5))
    assert not case.replays_like_eager()
    compiled = len(graphs)
    assert case.replays_like_eager() and case.replays_like_eager()
    assert len(graphs) == compiled > 0
    state.neg_()
    assert not case.replays_like_eager()


@pytest.mark.parametrize("fault", ["raised", "gave other values"])
def test_a_backend_that_fails_leaves_the_plain_replay(fault):
    def backend(graph, _):
        assert fault != "raised"
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    case = Case(backend=backend)
    with pytest.warns(UserWarning, match=f"the backend {fault}"):
        case.replays()
    assert case.replays()


def test_it_is_a_transform_that_can_be_saved():
    fast, x = fg.compile(fg.per_sample_grad(torch.sum)), torch.randn(4, 3)
    fast(x)
    assert isinstance(fast, fg.Transform)
    assert repr(fg.compile(fast, "eager")) == "compile(per_sample_grad(sum), backend='eager')"
    assert_matches(pickle.loads(pickle.dumps(fast))(x), torch.ones(4, 3))


def test_bad_arguments():
    with pytest.raises(TypeError, match="compile: `transform` is a Linear"):
        fg.compile(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="`frozen` is 'no'"):
        fg.compile(fg.per_sample_grad(torch.sum), frozen="no")
    with pytest.raises(ValueError, match="`backend` is 'inducter'"):
        fg.compile(fg.per_sample_grad(torch.sum), "inducter")


def test_a_store_of_pairs_alone_takes_its_own_sample_of_the_rows(tmp_path):
    case, (x, y) = Case(reduce=fg.reduce.gram()), batch(6)
    rows, batches = flattened(case.loop(x, y)), list(zip(x.split(3), y.split(3), strict=True))
    assert_matches(fg.over_batches(case.fast, batches, store=tmp_path)(case.params), rows @ rows.T)
