"""`groups=`: a row for each id, which is the sum of its samples' rows."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads.rows import Outer
from tests.reduce.test_reductions import every_reduction, from_rows, projected, score
from tests.support import assert_matches, flat_rows, loop_rows
from tests.support.classifier import classifier
from tests.support.weights import USES

IDS = torch.tensor([7, -2, 7, 40, 3, 7, -2, 9, 7, 40])
"""Groups of 2, 1, 4, 1 and 2."""


def by_group(rows, ids):
    if isinstance(rows, dict):
        return {name: by_group(own, ids) for name, own in rows.items()}
    return torch.stack([rows[(ids == own).to(rows.device)].sum(0) for own in ids.unique()])


def assert_every_reduction(fn, args, rows, ids, **options):
    rows = by_group(rows, ids)
    flat = flat_rows(rows)
    weights, limit = torch.randn_like(flat[:, 0]), flat.norm(dim=1).median().item()
    direction, reduce = every_reduction(args[0], weights, limit)
    reduce["project"] = fg.reduce.project(4)
    expected = from_rows(rows, (len(flat),), direction, weights, limit)
    expected["project"] = projected(rows, 1, 4)
    transform = fg.per_sample_grad(fn, reduce=reduce, groups=ids, **options)
    found = transform(*args)
    for key in expected:
        assert_matches({key: found[key]}, {key: expected[key]})
    return transform


@pytest.mark.parametrize("use", USES)
def test_every_form_of_rows(use, device):
    model, x = USES[use].build(len(IDS), device)
    f, params = fg.make_pure(model)
    rows = loop_rows(model, lambda m, x: score(m(x)), x)
    for chunk_size in (None, 3):
        transform = assert_every_reduction(
            lambda p, x: score(f(p, x)), (params, x), rows, IDS.to(device), chunk_size=chunk_size
        )
    assert fg.explain(transform)(params, x).route == "factored"


@pytest.mark.parametrize("chunk_size", [1, 5, "auto"])
@pytest.mark.parametrize("ids", [[0] * 12, range(12, 0, -1), [1, 0, 2] * 4, [*IDS, 9, 9]])
def test_wide_layers_stay_as_factors(ids, chunk_size):
    model = nn.Sequential(nn.Embedding(200, 40), nn.Linear(40, 200, bias=False)).double()
    model[1].weight = model[0].weight
    model.extend([nn.Tanh(), nn.Linear(200, 60).double()])
    (f, params), x = fg.make_pure(model), torch.randint(200, (12, 2))
    rows = loop_rows(model, lambda m, x: score(m(x)), x)
    assert_every_reduction(
        lambda p, x: score(f(p, x)), (params, x), rows, torch.tensor(ids), chunk_size=chunk_size
    )


@pytest.mark.parametrize("chunk_size", [3, "auto"])
@pytest.mark.filterwarnings("ignore:.*couples its samples")
def test_a_groups_samples_may_take_different_branches(chunk_size):
    task = classifier(len(IDS))

    def loss(net, x):
        return score(net(x)) if x.sum() > 0 else net(x * 2).square().sum()

    def fn(params, x):
        return loss(lambda x: task.f(params, x), x)

    rows = loop_rows(task.model, loss, task.x)
    transform = assert_every_reduction(fn, task.args[:2], rows, IDS, chunk_size=chunk_size)
    assert fg.explain(transform)(*task.args[:2]).route == "factored"


def test_items_go_through_the_loop():
    task = classifier(len(IDS))
    items = [task.x[: 1 + n % 3] * n for n in range(len(IDS))]
    rows = loop_rows(task.model, lambda m, x: score(m(x[0])), items)
    options = {"in_dims": (None, "items"), "chunk_size": 3}
    assert_every_reduction(
        lambda p, x: score(task.f(p, x[0])), (task.params, items), rows, IDS, **options
    )


@pytest.mark.parametrize("chunk_size", [3, "auto"])
def test_samples_keep_their_masks_and_their_aux(chunk_size):
    task = classifier(len(IDS), dropout=0.5)

    def loss(params, x, y, user):
        return (task.loss(params, x, y),) * 2

    def call(**options):
        torch.manual_seed(1)
        return fg.per_sample_grad(loss, (0, 1), has_aux=True, **options)(*task.args, user=IDS)

    (rows, saliency), losses = call()
    found = call(groups=lambda params, x, y, user: user, chunk_size=chunk_size)
    assert_matches(found, ((by_group(rows, IDS), by_group(saliency, IDS)), losses))


def test_a_stream_gives_whole_groups_and_their_samples_aux():
    task, done = classifier(len(IDS)), 0
    rows = by_group(task.rows(), IDS)
    transform = fg.per_sample_grad(
        lambda p, x, y: (task.loss(p, x, y), x), has_aux=True, groups=IDS, chunk_size=2
    )
    for span, (found, aux) in fg.stream(transform)(*task.args):
        assert_matches(found, {name: own[span] for name, own in rows.items()})
        assert_matches(aux, task.x[torch.isin(IDS, IDS.unique()[span])])
        done += span.stop - span.start
    assert done == 5


@pytest.mark.parametrize("chunk_size", [3, "auto"])
def test_derivatives(chunk_size):
    task = classifier(len(IDS), detach=False)
    reduce = {"norm": fg.reduce.norm(), "gram": fg.reduce.gram()}
    found = fg.per_sample_grad(task.loss, reduce=reduce, groups=IDS, chunk_size=chunk_size)(
        *task.args
    )
    rows = by_group(task.rows_with_graph(), IDS)
    scores = (
        score(found["norm"]) + score(found["gram"]),
        score(rows.norm(dim=1)) + score(rows @ rows.T),
    )
    assert_matches(*(torch.autograd.grad(own, list(task.params.values())) for own in scores))


def test_check_explain_and_cross_gram():
    task = classifier(len(IDS))
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm(), groups=IDS.numpy())
    report = fg.check(transform)(*task.args)
    assert report.ok and report.adds_up
    assert fg.explain(transform)(*task.args).chunk_size == len(IDS)
    flat = flat_rows(by_group(task.rows(), IDS))
    assert_matches(fg.cross_gram(transform)(task.args, task.args), flat @ flat.T)


def test_samples_that_cancel_keep_their_digits():
    f, params = fg.make_pure(nn.Linear(64, 64, bias=False))
    x = torch.randn(1, 64).repeat(3, 1) + 1e-3 * torch.randn(3, 64)
    signs = torch.tensor([1.0, -1.0, 1.0])
    transform = fg.per_sample_grad(
        lambda p, x, sign: sign * f(p, x).sum(), reduce=fg.reduce.norm(), groups=[0, 0, 1]
    )
    assert_matches(transform(params, x, signs)[0], 8 * (x[0] - x[1]).norm())


def test_a_group_larger_than_the_budget():
    f, params = fg.make_pure(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)))
    x, ids = torch.randn(200, 64, 32), torch.arange(200) // 150
    options = {"reduce": fg.reduce.norm(), "groups": ids}
    bounded = fg.per_sample_grad(lambda p, x: score(f(p, x)), memory="2MB", **options)
    plan = fg.explain(bounded)(params, x)
    assert plan.chunk_size < 50 and plan.peak_bytes <= 2e6
    rows = [torch.func.grad(lambda p, x: score(f(p, x)))(params, part) for part in x.split(150)]
    expected = [torch.cat([leaf.flatten() for leaf in row.values()]).norm() for row in rows]
    assert_matches(bounded(params, x), torch.stack(expected))


def test_no_samples():
    task = classifier(0)
    reduce = {"norm": fg.reduce.norm(), "sum": fg.reduce.clipped_sum(1.0)}
    found = fg.per_sample_grad(task.loss, reduce=reduce, groups=IDS[:0])(*task.args)
    zeros = {name: torch.zeros_like(p) for name, p in task.params.items()}
    assert_matches(found, {"norm": task.x[:, 0], "sum": zeros})


@pytest.mark.parametrize(
    ("groups", "kind", "words"),
    [
        (IDS[:3], ValueError, r"`groups` has the shape \(3,\).*4 samples"),
        (lambda params, x, y: y[:, None], ValueError, r"`groups` has the shape \(4, 1\)"),
        (IDS[:4].double(), TypeError, "`groups`.*float64.*integer ids"),
        (list("abab"), TypeError, "`groups`.*list.*integer ids"),
    ],
)
def test_bad_ids_are_refused_by_name(groups, kind, words):
    task = classifier(4)
    with pytest.raises(kind, match=words):
        fg.per_sample_grad(task.loss, groups=groups)(*task.args)


@pytest.mark.parametrize("chunk_size", [3, "auto"])
def test_metrics_estimates_and_kronecker_factors(chunk_size):
    model = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 20)).double()
    (f, params), x = fg.make_pure(model), torch.randn(len(IDS), 30, dtype=torch.float64)
    rows = by_group(loop_rows(model, lambda m, x: score(m(x)), x), IDS)

    def of_rows(reduce):
        def pairing(leaves, row):
            return sum((leaves[name] * row[name]).sum() for name in leaves)

        return fg.per_sample_grad(pairing, in_dims=(None, 0), reduce=reduce)(params, rows)

    def of_groups(reduce):
        options = {"reduce": reduce, "groups": IDS, "chunk_size": chunk_size}
        return fg.per_sample_grad(lambda p, x: score(f(p, x)), **options)(params, x)

    kronecker = of_rows(fg.reduce.kronecker())
    assert_matches(of_groups(fg.reduce.kronecker()).factors, kronecker.factors)
    for metric in (kronecker.inverse(0.1), {name: p.square() for name, p in params.items()}):
        reduce = {
            "norm": fg.reduce.norm(metric=metric),
            "dot": fg.reduce.dot(rows, stacked=True, metric=metric),
            "project": fg.reduce.project(4, metric=metric),
            "gram": fg.reduce.gram(metric=metric),
            "estimate": fg.reduce.norm_estimate(4, metric=metric),
        }
        assert_matches(of_groups(reduce), of_rows(reduce))


def test_one_group_goes_on_after_running_out_of_memory(monkeypatch):
    task, ids, original = classifier(9), torch.zeros(9, dtype=torch.long), Outer.__init__

    def failing(self, left, *rest):
        if len(left) > 2:
            raise torch.OutOfMemoryError("out of memory")
        original(self, left, *rest)

    monkeypatch.setattr(Outer, "__init__", failing)
    assert_matches(
        fg.per_sample_grad(task.loss, groups=ids)(*task.args), by_group(task.rows(), ids)
    )
