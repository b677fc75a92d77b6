"""`metric=`, stacked queries and `kronecker()`, against dense rows and a dense matrix."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows
from tests.support.classifier import classifier
from tests.support.metrics import (
    KINDS,
    kronecker_factors,
    metric_and_matrix,
    projected,
    square_root,
)


class EveryForm(nn.Module):
    """Its rows come as lookups, outer products, convolutions, bands, tied sums and dense."""

    def __init__(self):
        super().__init__()
        self.table, self.other = nn.Embedding(9, 4), nn.Embedding(9, 4)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.conv, self.depthwise = nn.Conv1d(4, 12, 3), nn.Conv1d(12, 12, 2, groups=12)
        self.wide, self.last = nn.Linear(12, 14), nn.Linear(14, 4)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, ids):
        x = self.table(ids) + self.other(ids.flip(1))
        x = x + self.attention(x, x.tanh(), x.sin())[0]
        x = self.depthwise(self.conv(x.mT).tanh()).mT
        return F.linear(self.last(self.wide(x).tanh().mean(1)) * self.gain.exp(), self.table.weight)


@pytest.fixture(scope="module")
def task():
    torch.manual_seed(0)
    model, ids = EveryForm().double(), torch.randint(9, (5, 5))
    f, params = fg.make_pure(model)
    rows = loop_rows(model, lambda net, ids: net(ids).logsumexp(1), ids)
    return (lambda params, ids: f(params, ids).logsumexp(1)), params, ids, rows


def measures(metric, params):
    queries = {name: torch.randn(3, *p.shape, dtype=p.dtype) for name, p in params.items()}
    first = {name: own[0] for name, own in queries.items()}
    return flat_rows(queries), {
        "norm": fg.reduce.norm(metric=metric),
        "estimate": fg.reduce.norm_estimate(10**4, metric=metric),
        "dot": fg.reduce.dot(first, metric=metric),
        "dots": fg.reduce.dot(queries, stacked=True, metric=metric),
        "project": fg.reduce.project(8, metric=metric),
    }


def expected_of(flat, matrix, queries, params):
    norms = ((flat @ matrix) * flat).sum(1).sqrt()
    return {
        "norm": norms,
        "estimate": norms,
        "dot": flat @ matrix @ queries[0],
        "dots": flat @ matrix @ queries.T,
        "project": projected(flat @ square_root(matrix), params, 8),
    }


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_form_of_rows_takes_a_metric(task, kind):
    loss, params, ids, rows = task
    metric, matrix = metric_and_matrix(kind, params)
    queries, reduce = measures(metric, params)
    transform = fg.per_sample_grad(loss, reduce=reduce, chunk_size=3)
    found, expected = transform(params, ids), expected_of(flat_rows(rows), matrix, queries, params)
    assert_matches({**found, "estimate": found["estimate"].value}, expected)
    assert fg.explain(transform)(params, ids).route == "factored"


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_both_modes_take_a_metric(kind, mode):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Linear(4, 2)).double()
    (f, params), x = fg.make_pure(model), torch.randn(2, 2, 6, dtype=torch.float64)
    flat = flat_rows(loop_jacobian(model(x).flatten(), dict(model.named_parameters())))
    metric, matrix = metric_and_matrix(kind, params)
    queries, reduce = measures(metric, params)
    for name, expected in expected_of(flat, matrix, queries, params).items():
        transform = fg.pixel_jacobian(f, mode=mode, reduce=reduce[name])
        found = transform(params, x)
        assert_matches((found.value if name == "estimate" else found).flatten(0, 2), expected)
    route = fg.explain(transform)(params, x).route
    assert route == ("forward" if mode == "forward" else "factored")


@pytest.mark.parametrize("max_side", [4096, 8, 0])
def test_kronecker_is_the_two_sides_second_moments(task, max_side):
    loss, params, ids, rows = task
    transform = fg.per_sample_grad(loss, reduce=fg.reduce.kronecker(max_side), chunk_size=2)
    expected = kronecker_factors(rows, max_side)
    assert_matches(transform(params, ids).factors, expected)
    assert_matches(fg.over_batches(transform, ids.split(3))(params).factors, expected)


def test_kronecker_of_pixels_and_of_large_layers():
    model = nn.Sequential(nn.Linear(200, 210), nn.Tanh(), nn.Linear(210, 30)).double()
    (f, params), x = fg.make_pure(model), torch.randn(3, 3, 200, dtype=torch.float64)
    rows = loop_jacobian(model(x).flatten(), dict(model.named_parameters()))
    for in_dims in (None, (None, 0)):
        found = fg.pixel_jacobian(f, in_dims=in_dims, reduce=fg.reduce.kronecker())(params, x)
        assert_matches(found.factors, kronecker_factors(rows))


def test_a_kronecker_survives_saving(tmp_path):
    task = classifier(6)
    curvature = fg.per_sample_grad(task.loss, reduce=fg.reduce.kronecker())(*task.args)
    torch.save([curvature, curvature.inverse(0.1)], tmp_path / "curvature.pt")
    for before, after in zip(
        [curvature, curvature.inverse(0.1)], torch.load(tmp_path / "curvature.pt"), strict=True
    ):
        both = {n: fg.reduce.norm(metric=m) for n, m in enumerate([before, after])}
        norms = fg.per_sample_grad(task.loss, reduce=both)(*task.args)
        assert isinstance(after, fg.Kronecker)
        assert_matches(norms[1], norms[0])


WRITES = {
    "in place": lambda t: t.mul_(4),
    "data": lambda t: t.data.mul_(4),
    "new data": lambda t: setattr(t, "data", 4 * t),
    "numpy": lambda t: t.numpy().__imul__(4),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_nothing_that_the_user_changes_is_kept(write, inference):
    with torch.inference_mode(inference):
        left, diagonal, damping, query, weights = (
            torch.eye(2),
            *(torch.ones(n) for n in (2, (), 2, 1)),
        )
    factors = fg.Kronecker((left, torch.ones(1)))
    reduce = {
        "factor": fg.reduce.norm(metric=factors),
        "inverse": fg.reduce.norm(metric=factors.inverse(damping)),
        "relative": fg.reduce.norm(metric=factors.inverse(1.0, relative=True)),
        "diagonal": fg.reduce.norm(metric=diagonal),
        "query": fg.reduce.dot(query, metric=factors),
        "weights": fg.reduce.sum(weights),
    }
    transform = fg.pixel_jacobian(lambda x: x[:1], reduce=reduce)
    for scale in (1, 4):
        found = torch.stack([own[0] for own in transform(torch.ones(2)).values()])
        inverse = (2 * scale) ** -0.5
        expected = [scale**0.5, inverse, inverse, scale**0.5, scale**2, scale]
        assert_matches(found, torch.tensor(expected))
        with torch.inference_mode(inference):
            for tensor in (left, diagonal, damping, query, weights):
                WRITES[write](tensor)


def test_a_tree_of_queries_may_be_refilled():
    queries = {"w": torch.ones(1, 2)}
    dots = fg.pixel_jacobian(lambda p: p["w"][0], reduce=fg.reduce.dot(queries, stacked=True))
    assert dots({"w": torch.ones(2)}).tolist() == [1]
    queries["w"] = 2 * torch.eye(2)
    assert dots({"w": torch.ones(2)}).tolist() == [2, 0]


def dense_blocks(factors):
    return {
        name: torch.kron(*(f if f.dim() == 2 else f.diag() for f in pair))
        for name, pair in factors.items()
    }


@pytest.mark.parametrize("relative", [False, True])
def test_each_leaf_has_its_own_damping(relative, tmp_path):
    task = classifier(6)
    curvature = fg.per_sample_grad(task.loss, reduce=fg.reduce.kronecker(4))(*task.args)
    curvature.factors["0.bias"][0].zero_()
    damping = {name: 0.1 * (n + 1) for n, name in enumerate(task.params)}
    torch.save(curvature.inverse(damping, relative=relative), tmp_path / "inverse.pt")
    inverses = []
    for name, block in dense_blocks(curvature.factors).items():
        scale = float(block.diagonal().mean()) if relative and block.any() else 1
        inverses.append((block + damping[name] * scale * torch.eye(len(block)).double()).inverse())
    gram = fg.reduce.gram(metric=torch.load(tmp_path / "inverse.pt"))
    flat = flat_rows(task.rows())
    found = fg.per_sample_grad(task.loss, reduce=gram)(*task.args)
    assert_matches(found, flat @ torch.block_diag(*inverses) @ flat.T)
    with pytest.raises(ValueError, match=r"damping\['4.bias'\]"):
        curvature.inverse(damping | {"4.bias": -1})
    with pytest.raises(ValueError, match=r"`damping` has the entries \['0.bias'\]"):
        curvature.inverse({"0.bias": 1.0})


def _root(matrix):
    """Denman and Beavers' iteration, which autograd can follow at repeated eigenvalues."""
    other = torch.eye(len(matrix), dtype=matrix.dtype)
    for _ in range(12):
        matrix, other = (matrix + other.inverse()) / 2, (other + matrix.inverse()) / 2
    return matrix


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("kind", ["singular", "product", "inverse", "relative"])
def test_derivatives_for_factors_with_repeated_eigenvalues(kind, mode):
    weight, x = torch.randn(3, 4, dtype=torch.float64), torch.randn(4, 2, dtype=torch.float64)
    flat = torch.func.jacrev(lambda w: (w @ x).tanh())(weight).view(6, 12)
    turn = torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q
    low = 0.5 if kind == "product" else 0.0
    given = [
        torch.tensor([low, low, 2]).double().diag(),
        turn * turn.new_tensor([1, 1, 3, 3]) @ turn.T,
    ]
    given = [factor.requires_grad_() for factor in given]
    left, right = ((factor + factor.T) / 2 for factor in given)
    metric, matrix = fg.Kronecker((left, right)), torch.kron(left, right)
    if kind in ("inverse", "relative"):
        metric = metric.inverse(0.3, relative=kind == "relative")
        scale = matrix.diagonal().mean() if kind == "relative" else 1
        matrix = (matrix + 0.3 * scale * torch.eye(12).double()).inverse()
    cases = [
        (fg.reduce.gram(metric=metric), flat @ matrix @ flat.T),
        (fg.reduce.dot(weight, metric=metric), flat @ matrix @ weight.flatten()),
    ]
    if kind != "singular":
        cases.append((fg.reduce.norm(metric=metric), (flat @ matrix * flat).sum(1).sqrt()))
        cases.append(
            (fg.reduce.project(5, metric=metric), projected(flat @ _root(matrix), {"w": weight}, 5))
        )
    for reduce, expected in cases:
        found = fg.pixel_jacobian(lambda w: (w @ x).tanh().flatten(), reduce=reduce, mode=mode)(
            weight
        )
        assert_matches(found, expected)
        first = [
            torch.autograd.grad(v.sin().sum(), given, create_graph=True) for v in (found, expected)
        ]
        assert_matches(*first, 1e-7)
        second = [
            torch.autograd.grad(g[0].sum() + g[1].sin().sum(), given, retain_graph=True)
            for g in first
        ]
        if kind == "singular" or "project" in repr(reduce):  # no number passes for the right one
            assert second[0][0].isnan().any()
        else:
            assert_matches(*second)


def test_a_zero_of_a_diagonal_metric_has_a_derivative():
    metric = torch.tensor([0.0, 1.0], requires_grad=True)
    norm = fg.pixel_jacobian(lambda x: 3 * x[0] + x[1], reduce=fg.reduce.norm(metric=metric))
    assert_matches(torch.autograd.grad(norm(torch.ones(2)) ** 2, metric)[0], torch.tensor([9.0, 1]))


def test_sums_over_a_million_rows_do_not_drift():
    rows = torch.rand(2**20 + 7, 3) + 1
    reduce = {
        "kronecker": fg.reduce.kronecker(),
        "outer": fg.reduce.outer_sum(),
        "sum": fg.reduce.sum(),
    }
    found = fg.pixel_jacobian(lambda p: rows @ p, reduce=reduce)(torch.ones(3))
    left, right = found["kronecker"].factors
    exact = rows.double().T @ rows.double()
    assert_matches(left * right * len(rows), exact, 2e-6)
    assert_matches(found["outer"], exact, 2e-6)
    assert_matches(found["sum"], rows.double().sum(0), 2e-6)


def test_batches_share_the_queries_through_the_metric_but_calls_do_not():
    task = classifier(5)
    (metric, matrix), queries = metric_and_matrix("inverse", task.params), task.rows()
    scores = fg.per_sample_grad(
        task.loss, reduce=fg.reduce.dot(queries, stacked=True, metric=metric)
    )
    batches, flat = list(zip(task.x.split(2), task.y.split(2), strict=True)), flat_rows(queries)
    for _ in range(2):
        expected = flat @ matrix @ flat_rows(queries).T
        assert_matches(fg.over_batches(scores, batches)(task.params), expected)
        queries["0.bias"].numpy()[:] += 1


def test_a_result_is_differentiable_for_its_metric():
    task = classifier(4)
    flat, prior = flat_rows(task.rows()), torch.tensor(0.5, dtype=torch.float64).requires_grad_()
    factors = {n: (torch.ones(len(p)), torch.ones(p[0].numel())) for n, p in task.params.items()}
    expected = torch.autograd.grad((flat.norm(dim=1) / (1 + prior).sqrt()).sum(), prior)
    for metric in (1 / (1 + prior), fg.Kronecker(factors).inverse(prior)):
        transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm(metric=metric))
        assert_matches(torch.autograd.grad(transform(*task.args).sum(), prior), expected)
        with torch.no_grad():
            assert not transform(*task.args).requires_grad


def test_complex_leaves_share_a_weight_between_their_parts():
    z, weights = torch.randn(3, 2, dtype=torch.complex128), torch.rand(2, dtype=torch.float64)
    norm = fg.reduce.norm(metric=weights)
    found = fg.per_sample_grad(lambda z: z.abs().square().sum() / 2, reduce=norm)(z)
    assert_matches(found, (z.abs().square() * weights).sum(1).sqrt())


def _factors(left, right):
    return fg.Kronecker({"weight": (left, right), "bias": (torch.ones(2), torch.ones(1))})


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ({"weight": -1.0, "bias": 1}, "weight.*the entry -1"),
        ({"weight": 1, "bias": torch.tensor([1, torch.nan])}, "bias.*a NaN"),
        ({"weight": 1, "bias": torch.tensor([1, torch.inf])}, "bias.*inf"),
        ({"weight": 1}, "no entry for 'bias'"),
        ({"weight": 1, "bias": 1, "gain": 1}, "entry for 'gain'"),
        ({"weight": torch.ones(2), "bias": 1}, r"weight.*\(2,\).*\(2, 3\)"),
        ({"weight": (torch.eye(2), torch.eye(3)), "bias": 1}, "weight.*fg.Kronecker"),
        ({"weight": None, "bias": 1}, "weight.*NoneType"),
        (_factors(torch.eye(3), torch.eye(2)), r"weight.*\(3, 2\).*\(2, 3\)"),
        (_factors(torch.tensor([[1.0, 2], [2, 1]]), torch.eye(3)), "weight.*left.*eigenvalue -1"),
        (_factors(torch.eye(2), torch.ones(3, 3).tril()), "weight.*right.*not symmetric"),
        (_factors(torch.eye(2), -torch.ones(3)), "weight.*right.*the entry -1"),
        (_factors(torch.eye(2) * torch.nan, torch.eye(3)), "weight.*left.*a NaN"),
        (fg.Kronecker({"weight": (torch.eye(2), torch.eye(3))}), "no entry for 'bias'"),
    ],
)
def test_a_bad_metric_is_refused_by_its_leaf(metric, message):
    f, params = fg.make_pure(nn.Linear(3, 2))
    for reduce in (fg.reduce.norm(metric=metric), fg.reduce.dot(params, metric=metric)):
        with pytest.raises((ValueError, TypeError), match=message):
            fg.pixel_jacobian(f, reduce=reduce)(params, torch.ones(4, 3))


def test_bad_factors_dampings_and_stacks_are_refused():
    with pytest.raises(TypeError, match=r"factors\['w'\].*pair"):
        fg.Kronecker({"w": torch.eye(2)})
    with pytest.raises(ValueError, match=r"factors\['w'\].*square"):
        fg.Kronecker({"w": (torch.ones(2, 3), torch.eye(2))})
    singular = fg.Kronecker({"w": (torch.ones(2, 2), torch.eye(2))})
    with pytest.raises(ValueError, match=r"factors\['w'\].*singular"):
        singular.inverse(0)
    with pytest.raises(ValueError, match="damping"):
        singular.inverse(-1e-3)
    task = classifier(2)
    queries = task.rows()
    with pytest.raises(ValueError, match="pass stacked=True"):
        fg.per_sample_grad(task.loss, reduce=fg.reduce.dot(queries))(*task.args)
    queries["4.bias"] = queries["4.bias"][:1]
    with pytest.raises(ValueError, match=r"4.bias.*\(2, 3\)"):
        fg.per_sample_grad(task.loss, reduce=fg.reduce.dot(queries, stacked=True))(*task.args)


def test_a_projection_of_reordered_parameters_warns_once():
    task = classifier(2)
    project = fg.per_sample_grad(task.loss, reduce=fg.reduce.project(8))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        project(*task.args)
        assert not seen
        for _ in range(2):
            project(dict(sorted(task.params.items())), task.x, task.y)
    assert ["'0.bias' comes in another order" in str(w.message) for w in seen] == [True]
