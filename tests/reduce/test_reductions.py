"""Every reduction, on every form that rows take, against the loop."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import functional_grads as fg
from functional_grads.rows import Leaf
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows
from tests.support.weights import USES


def every_reduction(params, weights, limit):
    direction = {name: torch.randn_like(p) for name, p in params.items()}
    return direction, {
        "rows": None,
        "flat": fg.reduce.flat(),
        "norm": fg.reduce.norm(),
        "leaves": fg.reduce.norm(per_leaf=True),
        "dot": fg.reduce.dot(direction),
        "gram": fg.reduce.gram(),
        "sum": fg.reduce.sum(weights),
        "clipped": fg.reduce.clipped_sum(limit),
        "moments": fg.reduce.moments(),
        "map": fg.reduce.map(lambda row: sum(leaf.abs().sum() for leaf in row.values())),
    }


def from_rows(rows, shape, direction, weights, limit):
    flat = flat_rows(rows, len(shape))
    each = {name: own.flatten(0, len(shape) - 1) for name, own in rows.items()}
    scales = (limit / flat.norm(dim=1)).clamp(max=1)
    return {
        "rows": rows,
        "flat": flat.view(*shape, -1),
        "norm": flat.norm(dim=1).view(shape),
        "leaves": {k: v.reshape(len(flat), -1).norm(dim=1).view(shape) for k, v in each.items()},
        "dot": (flat @ torch.cat([d.flatten() for d in direction.values()])).view(shape),
        "gram": flat @ flat.T,
        "sum": {k: torch.tensordot(weights.flatten(), v, 1) for k, v in each.items()},
        "clipped": {k: torch.tensordot(scales, v, 1) for k, v in each.items()},
        "moments": (
            {k: v.mean(0) for k, v in each.items()},
            {k: v.square().mean(0) for k, v in each.items()},
            {k: v.var(0, correction=0) for k, v in each.items()},
        ),
        "map": flat.abs().sum(1).view(shape),
    }


def projected(rows, axes, dim):
    """The projection of dense rows: the gradient of `⟨leaf, row⟩` is the row."""
    each = {name: own.flatten(0, axes - 1) for name, own in rows.items()}
    zeros = {name: torch.zeros_like(own[0]) for name, own in each.items()}

    def pairing(leaves, row):
        return sum((leaves[name] * row[name]).sum() for name in leaves)

    return fg.per_sample_grad(pairing, in_dims=(None, 0), reduce=fg.reduce.project(dim))(
        zeros, each
    )


def leaves_from_autograd(transform, *args):
    """How many leaves get dense rows from autograd, and so not from factors alone."""
    with mock.patch.object(Leaf, "rows", autospec=True, side_effect=Leaf.rows) as rows:
        transform(*args)
    return len({id(call.args[0]) for call in rows.call_args_list})


def score(out):
    return out.sin().sum()


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("use", USES)
def test_per_sample(use, chunk_size, device):
    model, x = USES[use].build(5, device)
    f, params = fg.make_pure(model)
    rows = loop_rows(model, lambda m, x: score(m(x)), x)
    weights = torch.randn(5, dtype=torch.float64, device=device)
    limit = flat_rows(rows).norm(dim=1).mean().item()
    direction, reduce = every_reduction(params, weights, limit)
    reduce |= {"project": fg.reduce.project(4), "outer": fg.reduce.outer_sum(weights)}

    transform = fg.per_sample_grad(
        lambda p, x: score(f(p, x)), reduce=reduce, chunk_size=chunk_size
    )
    expected = from_rows(rows, (5,), direction, weights, limit) | {"project": projected(rows, 1, 4)}
    expected["outer"] = flat_rows(rows).T * weights @ flat_rows(rows)
    found = transform(params, x)
    for key in expected:
        assert_matches({key: found[key]}, {key: expected[key]})
    assert fg.explain(transform)(params, x).route == "factored"
    assert leaves_from_autograd(transform, params, x) == USES[use].dense - (use == "unused")


@pytest.mark.parametrize("use", USES)
def test_pixels(use, device):
    model, x = USES[use].build(2, device)
    f, params = fg.make_pure(model)
    picked = torch.randperm(model(x).numel(), device=device)[:6]
    rows = loop_jacobian(model(x).flatten()[picked], dict(model.named_parameters()))
    weights = torch.randn(len(picked), dtype=torch.float64, device=device)
    limit = flat_rows(rows).norm(dim=1).median().item()
    direction, reduce = every_reduction(params, weights, limit)
    reduce |= {"project": fg.reduce.project(4), "outer": fg.reduce.outer_sum(weights)}

    transform = fg.pixel_jacobian(
        lambda p, x: f(p, x).flatten(), pixels=picked, reduce=reduce, mode="reverse", chunk_size=4
    )
    expected = from_rows(rows, picked.shape, direction, weights, limit)
    expected["project"] = projected(rows, 1, 4)
    expected["outer"] = flat_rows(rows).T * weights @ flat_rows(rows)
    found = transform(params, x)
    for key in expected:
        assert_matches({key: found[key]}, {key: expected[key]})
    assert fg.explain(transform)(params, x).route == "factored"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cancelling_tokens_keep_the_dense_accuracy(dtype, device):
    f, params = fg.make_pure(nn.Linear(256, 256, bias=False).to(device, dtype))
    gap = 1e-3 if dtype == torch.float32 else 1e-4
    a = torch.randn(6, 1, 256, dtype=dtype, device=device)
    x = torch.cat([a, a + gap * torch.randn_like(a)], 1)
    v = torch.randn(256, dtype=dtype, device=device)
    reduce = {"norm": fg.reduce.norm(), "gram": fg.reduce.gram()}
    found = fg.per_sample_grad(lambda p, x: f(p, x).diff(dim=1) @ v, reduce=reduce)(params, x)
    exact = x.double().diff(dim=1).norm(dim=(1, 2)) * v.double().norm()
    tolerance = 1e-3 if dtype == torch.float32 else 1e-6
    assert_matches(found["norm"], exact, tolerance)
    assert_matches(found["gram"].diagonal().sqrt(), exact, tolerance)


def test_large_rows(device):
    """Large enough for inner products in pieces."""
    model = nn.Linear(256, 128).to(device, torch.float64)
    f, params = fg.make_pure(model)
    x = torch.randn(20, 40, 256, dtype=torch.float64, device=device)
    flat = flat_rows(loop_rows(model, lambda m, x: score(m(x)), x))
    reduce = {"flat": fg.reduce.flat(), "gram": fg.reduce.gram()}
    found = fg.per_sample_grad(lambda p, x: score(f(p, x)), reduce=reduce)(params, x)
    assert_matches(found, {"flat": flat, "gram": flat @ flat.T})


def test_no_share_of_a_clipped_sum_exceeds_the_limit(device):
    model = nn.Sequential(nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 3)).to(device)
    f, params = fg.make_pure(model)
    clipped = fg.per_sample_grad(
        lambda p, x: 100 * score(f(p, x)), reduce=fg.reduce.clipped_sum(0.7)
    )
    for x in torch.randn(40, 1, 3, 40, device=device):
        share = torch.cat([leaf.flatten() for leaf in clipped(params, x).values()]).double().norm()
        assert 0.69999 < share <= 0.7


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_in_a_clipped_sum(bad, device):
    f, params = fg.make_pure(nn.Linear(3, 1).to(device))
    x = torch.randn(4, 3, device=device)
    x[2, 1] = bad
    total = fg.per_sample_grad(f, reduce=fg.reduce.clipped_sum(1.0))(params, x)
    assert total["weight"].isnan().all() if x.is_cpu else total["weight"][0, 1].isnan()


def test_variance_survives_a_large_mean(device):
    x = (1e4 + torch.randn(64, 5, device=device)).float()
    moments = fg.per_sample_grad(
        lambda x: x.square().sum() / 2, reduce=fg.reduce.moments(), chunk_size=7
    )
    assert_matches(moments(x).variance, x.double().var(0, correction=0), 5e-3)


def test_half_precision_is_reduced_in_float32(device):
    f, params = fg.make_pure(nn.Linear(64, 1).to(device, torch.float16))
    x = torch.full((3, 64), 300.0, dtype=torch.float16, device=device)
    norms = fg.per_sample_grad(f, reduce=fg.reduce.norm())(params, x)
    assert_matches(norms, torch.full((3,), (64 * 300**2 + 1) ** 0.5))


def test_projection_has_at_most_twice_a_gaussians_error():
    model = nn.Sequential(nn.Linear(48, 96), nn.ReLU(), nn.Linear(96, 10))
    f, params = fg.make_pure(model)
    x, y = torch.rand(32, 48), torch.randint(10, (32,))
    flat = flat_rows(loop_rows(model, lambda m, x, y: F.cross_entropy(m(x), y), x, y))
    lengths = flat.norm(dim=1, keepdim=True)

    def error(projection):
        return ((projection @ projection.T - flat @ flat.T) / (lengths * lengths.T)).square().mean()

    def loss(p, x, y):
        return F.cross_entropy(f(p, x), y)

    ours = [
        fg.per_sample_grad(loss, reduce=fg.reduce.project(256, s))(params, x, y) for s in range(12)
    ]
    gaussian = [flat @ torch.randn(flat.shape[1], 256) / 16 for _ in range(12)]
    assert 0 < sum(map(error, ours)) <= 4 * sum(map(error, gaussian))
    assert not torch.allclose(ours[0], ours[1])


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: fg.reduce.clipped_sum(0), ValueError, "max_norm"),
        (lambda: fg.reduce.clipped_sum("1"), TypeError, "max_norm"),
        (lambda: fg.reduce.project(0), ValueError, "dim"),
        (lambda: fg.reduce.project(2.5), TypeError, "dim"),
        (lambda: fg.reduce.norm(1), TypeError, "per_leaf"),
        (lambda: fg.reduce.map(3), TypeError, "fn"),
        (lambda: fg.reduce.norm, TypeError, r"fg.reduce.norm\(\)"),
        (lambda: "norm", TypeError, "not a reduction"),
        (lambda: fg.reduce.sum(torch.ones(3)), ValueError, "one weight for each row"),
        (lambda: fg.reduce.dot({"weight": torch.ones(1, 3)}), ValueError, "bias"),
        (
            lambda: fg.reduce.dot({"weight": torch.ones(3), "bias": torch.ones(1)}),
            ValueError,
            "1, 3",
        ),
    ],
)
def test_bad_reductions(make, error, words):
    f, params = fg.make_pure(nn.Linear(3, 1))
    with pytest.raises(error, match=words):
        fg.per_sample_grad(f, reduce=make())(params, torch.randn(5, 3))


@pytest.mark.parametrize("groups", [None, [2, 0, 0, 1, 0]])
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_rows_of_an_embedding_are_never_dense(start, groups):
    table = torch.randn(200_000, 3, dtype=torch.float64, requires_grad=True)
    ids, ids_of = torch.randint(6, (5, 4)) * 30_000, torch.tensor(groups or range(5))

    def loss(table, ids):
        return F.embedding(ids, table[start:] if start else table).sin().sum()

    rows = [torch.autograd.grad(loss(table, ids[ids_of == n]), table)[0] for n in ids_of.unique()]
    expected = torch.stack(rows).flatten(1).to_sparse_csr()
    transform = fg.per_sample_grad(loss, reduce=fg.reduce.sparse(), groups=groups, chunk_size=5)
    transform(table.detach(), ids)  # a function's first call also looks for coupled samples
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        found = transform(table.detach(), ids)
    assert max(event.cpu_memory_usage for event in seen.events()) < table.nbytes / 100
    assert torch.equal(found.crow_indices(), expected.crow_indices())
    assert torch.equal(found.col_indices(), expected.col_indices())
    assert_matches(found.values(), expected.values())
