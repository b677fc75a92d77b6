"""Per-token rows: a padding mask as `pixels`, and samples side by side in forward mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.cones.networks import Lambda, UNet, prefer_cones, trained
from tests.cones.test_hazards import Reverse
from tests.pixels.common import method_of
from tests.support import assert_matches, flat_rows, loop_jacobian

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian ")
LENGTHS = [9, 4, 0, 9, 7]


class Language(nn.Module):
    def __init__(self, extra=lambda h, mask: h):
        super().__init__()
        self.extra, self.embed = extra, nn.Embedding(11, 4, padding_idx=0)
        self.norm, self.qkv, self.head = nn.LayerNorm(4), nn.Linear(4, 12), nn.Linear(4, 11)

    def forward(self, ids, mask):
        h = self.embed(ids)
        q, k, v = self.qkv(self.norm(h))[:, None].chunk(3, -1)
        h = self.extra(h + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0], mask)
        return F.cross_entropy(self.head(h).mT, ids.roll(-1, 1), reduction="none")


def in_place(h, mask):
    h = h.clone()
    with torch.no_grad():
        scale = h.abs().mean()
    h[:, 0] = h[:, 1].relu().sqrt()
    return (h + h.cumprod(-1)).div_(scale)


EXTRAS = {
    "plain": lambda h, mask: h,
    "branches on the padding": lambda h, mask: h if mask.all() else h * mask[..., None],
    "mixes its batch": lambda h, mask: h - h.mean(),
    "custom Function": lambda h, mask: Reverse.apply(h),
    "writes and no_grad": in_place,
    "reads a value": lambda h, mask: h * h[0, 0, 0].item(),
}


@pytest.fixture
def batch():
    mask = torch.arange(9) < torch.tensor(LENGTHS)[:, None]
    return torch.randint(1, 11, mask.shape) * mask, mask


def looped(model, *batch):
    """`(B, tokens, n_params)`, each sample on its own."""
    params = dict(model.named_parameters())
    ones = zip(*(part.split(1) for part in batch), strict=True)
    return torch.stack([flat_rows(loop_jacobian(model(*one)[0], params)) for one in ones])


def direction(params, *lead):
    tree = {name: torch.randn(*lead, *p.shape, dtype=p.dtype) for name, p in params.items()}
    return tree, torch.cat([leaf.reshape(*lead, -1) for leaf in tree.values()], -1)


def tokens(f, reduce, **options):
    return fg.pixel_jacobian(f, in_dims=(None, 0, 0), reduce=reduce, **options)


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("masked", [False, True])
def test_scores_of_all_samples_come_from_one_evaluation(extra, masked, batch):
    model = Language(EXTRAS[extra]).double()
    (f, params), pixels = fg.make_pure(model), batch[1] if masked else None
    rows = looped(model, *batch)[... if pixels is None else pixels]
    (one, along), (three, stacked) = direction(params), direction(params, 3)
    transform = tokens(f, fg.reduce.dot(one), pixels=pixels)
    assert_matches(transform(params, *batch), rows @ along)
    means = "transposed" if extra == "custom Function" else "dual"
    assert method_of(transform, params, *batch) == means
    transform = tokens(f, fg.reduce.dot(three, stacked=True), pixels=pixels)
    assert_matches(transform(params, *batch), rows @ stacked.T)
    assert fg.explain(transform)(params, *batch).route == "forward"


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"memory": "1MB"}, {"mode": "forward"}])
def test_every_kind_of_reduction_sees_only_the_masked_rows(options, batch):
    model = Language().double()
    (f, params), mask = fg.make_pure(model), batch[1]
    rows, weights = looped(model, *batch)[mask], torch.randn(sum(LENGTHS), dtype=torch.float64)

    def found(reduce):
        return tokens(f, reduce, pixels=mask, **options)(params, *batch)

    def flat(tree):
        return torch.cat([leaf.flatten() for leaf in tree.values()])

    assert_matches(found(fg.reduce.flat()), rows)
    assert_matches(found(fg.reduce.norm()), rows.norm(dim=1))
    assert_matches(found(fg.reduce.gram()), rows @ rows.T)
    assert_matches(flat(found(fg.reduce.sum(weights))), weights @ rows)
    assert_matches(flat(found(fg.reduce.moments()).mean), rows.mean(0))
    assert fg.check(tokens(f, fg.reduce.norm(), pixels=mask, **options))(params, *batch).ok


def test_a_mask_for_each_batch_with_aux_and_streams(batch):
    model = Language().double()
    (f, params), (ids, mask) = fg.make_pure(model), batch
    rows, (tree, along) = looped(model, *batch)[mask], direction(params)

    def with_losses(params, ids, mask):
        return (losses := f(params, ids, mask)), losses

    options = {"pixels": lambda params, ids, mask: mask, "has_aux": True}
    for reduce, expected in [(fg.reduce.dot(tree), rows @ along), (fg.reduce.flat(), rows)]:
        transform = tokens(with_losses, reduce, **options, chunk_size=5)
        batches = list(zip(ids.split(2), mask.split(2), strict=True))
        assert_matches(fg.over_batches(transform, batches)(params), (expected, model(*batch)))
        parts = [part for _, (part, _) in fg.stream(transform)(params, *batch)]
        assert_matches(torch.cat(parts), expected)
    nothing = tokens(f, fg.reduce.dot(tree), pixels=mask & False)
    assert nothing(params, *batch).shape == (0,)


def test_dropout_is_each_samples_own_on_every_route(batch):
    model = Language(lambda h, mask: F.dropout(h, 0.5)).double()
    f, params = fg.make_pure(model)
    reduce, found = fg.reduce.dot(direction(params)[0]), []
    for mode in ("auto", "reverse"):
        torch.manual_seed(1)
        found.append(tokens(f, reduce, mode=mode)(params, *batch))
    assert_matches(*found)


def test_groups_of_samples_under_a_budget_and_several_outputs():
    model = trained(nn.Sequential(nn.Linear(3, 200), nn.Tanh(), nn.Linear(200, 1)))
    (f, params), x = fg.make_pure(model), torch.randn(7, 12, 3, dtype=torch.float64)
    (tree, along), mask = direction(params), torch.rand(7, 12) < 0.7
    rows = flat_rows(loop_jacobian(model(x), dict(model.named_parameters())), 2).view(7, 12, -1)
    calls = []

    def pair(params, x):
        calls.append(None)
        return (out := f(params, x)[..., 0]), 2 * out[:, :5]

    options = {"pixels": (mask, ...), "in_dims": (None, 0), "memory": "1MB"}
    found = fg.pixel_jacobian(pair, reduce=fg.reduce.dot(tree), **options)(params, x)
    assert_matches(found, (rows[mask] @ along, 2 * rows[:, :5] @ along))
    assert 2 < len(calls) < len(x)


@pytest.mark.parametrize("reduce", ["dot", "sum"])
def test_the_result_is_differentiable(reduce):
    model = trained(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    f, params = fg.make_pure(model)
    params = {name: value.detach().requires_grad_() for name, value in params.items()}
    x, mask = torch.randn(3, 6, 3, dtype=torch.float64, requires_grad=True), torch.rand(3, 6) < 0.8
    tree, wrt = direction(params)[0], [x, *params.values()]
    rows = [
        torch.autograd.grad(y, list(params.values()), create_graph=True)
        for y in f(params, x)[mask].flatten()
    ]
    scores = [sum((g * v).sum() for g, v in zip(row, tree.values(), strict=True)) for row in rows]
    own = fg.reduce.dot(tree) if reduce == "dot" else fg.reduce.sum()
    found = fg.pixel_jacobian(f, pixels=mask, in_dims=(None, 0), reduce=own)(params, x)
    total = found.sum() if reduce == "dot" else sum((found[k] * tree[k]).sum() for k in tree)
    grads = [torch.autograd.grad(t, wrt, materialize_grads=True) for t in (total, sum(scores))]
    assert_matches(*grads)


def test_a_mask_for_each_image(monkeypatch):
    prefer_cones(monkeypatch)
    model = Lambda(lambda x, net: net(x)[:, :1] * x, trained(UNet()))
    (f, params), x = fg.make_pure(model), torch.randn(3, 3, 6, 6, dtype=torch.float64)
    mask, x = torch.rand(x.shape) < 0.2, x.requires_grad_()
    mask[0] = False
    rows = loop_jacobian(model(x)[mask], {"x": x, **dict(model.named_parameters())})
    expected = rows.pop("x")[:, mask].diagonal(), flat_rows(rows).norm(dim=1)
    jobs = [(1, fg.reduce.diagonal(), "coloured"), (0, fg.reduce.norm(), "cone")]
    for (argnums, reduce, route), own in zip(jobs, expected, strict=True):
        transform = fg.pixel_jacobian(f, argnums, pixels=mask, in_dims=(None, 0), reduce=reduce)
        assert_matches(transform(params, x), own)
        assert fg.explain(transform)(params, x).route == route


def test_each_samples_own_class(batch):
    model = Language().double()
    (f, params), chosen = fg.make_pure(model), fg.at[range(5), [3, 0, 8, 8, 1]]
    found = tokens(f, fg.reduce.flat(), pixels=chosen)(params, *batch)
    assert_matches(found, looped(model, *batch)[chosen])


def test_an_integer_mask_is_refused(batch):
    f, params = fg.make_pure(Language())
    with pytest.raises(ValueError, match=r"\.bool\(\)"):
        tokens(f, fg.reduce.norm(), pixels=batch[1].long())(params, *batch)


def test_explain_says_what_leaving_out_in_dims_costs(batch):
    f, params = fg.make_pure(Language())
    without = fg.pixel_jacobian(f, reduce=fg.reduce.gram())
    assert "`in_dims` makes the call up to 5× cheaper" in fg.explain(without)(params, *batch).why
    assert "in_dims" not in fg.explain(tokens(f, fg.reduce.gram()))(params, *batch).why
    assert "in_dims" not in fg.explain(without)(params, *(part[:1] for part in batch)).why
