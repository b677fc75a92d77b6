"""Losses that are not made of one term for each sample, and those that only look so."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, loop_jacobian


def token_mean(out, y):
    return F.cross_entropy(out.mT, y, ignore_index=-100)


def decay(params):
    return sum(p.square().sum() for p in params.values())


def in_batch_negatives(out, y, params):
    a, b = F.normalize(out[:, 0], dim=1), F.normalize(out[:, 1], dim=1)
    return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))


def standardised(out, y, params):
    return token_mean((out - out.mean(0)) / (out.var(0, correction=0) + 1e-5).sqrt(), y)


COUPLED = {
    "in-batch negatives": in_batch_negatives,
    "statistics by hand": standardised,
    "pairwise distances": lambda out, y, p: (out[:, None] - out).square().mean(),
}
APART = {
    "padded token mean": lambda out, y, p: token_mean(out, y),
    "token mean with decay": lambda out, y, p: token_mean(out, y) + 0.1 * decay(p),
    "sum with decay": lambda out, y, p: out.sin().sum() + decay(p),
    "no gradient": lambda out, y, p: out.softmax(-1).sum(),
    "written for one sample": lambda out, y, p: out[0].sin().sum(),
    "takes only one": lambda out, y, p: out.view(6, 5).sin().sum(),
}


def problem(loss, count, dropout=0.0, **options):
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 5))
    (f, params), y = fg.make_pure(model), torch.randint(5, (count, 6))
    y[torch.arange(6) > torch.arange(count)[:, None] * 2 % 6] = -100
    transform = fg.per_sample_grad(lambda p, x, y: loss(f(p, x), y, p), **options)
    return transform, (params, torch.randn(count, 6, 4), y)


CASES = [(2, 0.0), (3, 0.0), (8, 0.0), (8, 0.1), (20, 0.1)]


@pytest.mark.parametrize(("count", "dropout"), CASES)
@pytest.mark.parametrize("name", COUPLED)
def test_a_coupled_loss_warns_once_and_fails_the_check(name, count, dropout, recwarn):
    transform, args = problem(COUPLED[name], count, dropout, reduce=fg.reduce.clipped_sum(1.0))
    transform(*args), transform(*args)
    assert ["couples its samples" in str(w.message) for w in recwarn] == [True]
    assert not fg.check(transform)(*args).ok


@pytest.mark.parametrize("argnums", [0, 1])
@pytest.mark.parametrize(("count", "dropout"), [*CASES, (2, 0.3)])
@pytest.mark.parametrize("name", APART)
def test_other_losses_do_not_warn(name, count, dropout, argnums):
    transform, args = problem(APART[name], count, dropout, argnums=argnums)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transform(*args)
    assert not caught


def test_the_advice_for_a_coupled_loss_gives_each_gradient_within_the_batch():
    model = nn.Linear(4, 3).double()
    (f, params), (a, b) = fg.make_pure(model), torch.randn(2, 8, 4).double()

    def losses(embed, a, b):
        return F.cross_entropy(embed(a) @ embed(b).T, torch.arange(len(a)), reduction="none")

    found = fg.pixel_jacobian(lambda p, a, b: losses(lambda x: f(p, x), a, b))(params, a, b)
    assert_matches(found, loop_jacobian(losses(model, a, b), dict(model.named_parameters())))


@pytest.mark.parametrize("cut", [False, True])
def test_labels_that_are_closed_over(cut):
    model, x, y = nn.Linear(4, 3).double(), torch.randn(6, 4).double(), torch.arange(6) % 3

    def score(x, y):
        return model(x).sin()[torch.arange(len(x)), y[: len(x)] if cut else y].sum()

    closed = fg.per_sample_grad(lambda x: score(x, y))
    with pytest.warns(UserWarning, match="close over.*as an argument"):
        closed(x)
    assert not fg.check(closed)(x).ok
    expected = torch.autograd.functional.jacobian(lambda x: score(x, y), x)
    assert_matches(fg.per_sample_grad(score, in_dims=0)(x, y), expected)


def test_the_review_leaves_the_draws_alone():
    transform, args = problem(APART["padded token mean"], 8, 0.5)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append((transform(*args), torch.rand(3)))
    assert_matches(*results)


@pytest.mark.parametrize("transform", [fg.per_sample_grad, fg.pixel_jacobian])
@pytest.mark.parametrize(
    "update", [lambda old, y: 0.9 * old + 0.1 * y.mean(), lambda old, y: max(old, y.item())]
)
def test_state_between_samples_is_refused_under_a_bound_and_the_advice_works(update, transform):
    w, x, y, state = torch.ones(3), torch.randn(8, 3), torch.tensor([2.0, 1, 1, 9, 1, 1, 1, 1]), [0]

    def loss(w, x, y, baseline):
        return (x @ w - y + baseline).square()

    def stateful(w, x, y):
        state[0] = update(state[0], y)
        return loss(w, x, y, state[0])

    clipped = fg.reduce.clipped_sum(1.0)
    for _ in range(2):
        state[0] = 0
        with pytest.raises(ValueError, match="keeps state"):
            transform(stateful, in_dims=(None, 0, 0), reduce=clipped)(w, x, y)
    found = transform(loss, in_dims=(None, 0, 0, None), reduce=clipped)(w, x, y, torch.tensor(0.5))
    rows = 2 * (x @ w - y + 0.5)[:, None] * x
    assert_matches(found, (rows / rows.norm(dim=1, keepdim=True).clamp(min=1)).sum(0))
