"""The backward pass of a result: kept graphs, factors, and functions that change in between."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads.engine.memory import Meter
from tests.support import assert_matches


def streamed(transform):
    return lambda x: torch.cat([part for _, part in fg.stream(transform)(x)])


WAYS = {
    "samples": lambda fn: fg.per_sample_grad(lambda x: fn(x).sum()),
    "norms": lambda fn: fg.per_sample_grad(lambda x: fn(x).sum(), reduce=fg.reduce.norm()),
    "gram": lambda fn: fg.per_sample_grad(lambda x: fn(x).sum(), reduce=fg.reduce.gram()),
    "pixels": lambda fn: fg.pixel_jacobian(fn, in_dims=0),
    "columns": lambda fn: lambda x: fg.pixel_jacobian(lambda t: fn(x * t))(torch.tensor(1.0)),
    "patch": lambda fn: fg.input_patch_grad(fn, fg.at[1:3]),
    "stream": lambda fn: streamed(fg.per_sample_grad(lambda x: fn(x).sum(), chunk_size=3)),
    "aux": lambda fn: lambda x: fg.per_sample_grad(lambda x: (x.sum(), fn(x)), has_aux=True)(x)[1],
    "cross": lambda fn: lambda x: fg.cross_gram(WAYS["samples"](fn))((x,), (x[:2],)),
}


@pytest.mark.parametrize("change", ["none", "number", "tensor", "in place"])
@pytest.mark.parametrize("way", WAYS)
def test_a_small_change_before_the_backward_pass_is_caught(way, change):
    model, config = nn.Linear(3, 3), {"number": 1.0, "tensor": torch.ones(3)}
    result = WAYS[way](lambda x: (model(x) * config["number"] * config["tensor"]).sin())
    penalty = result(torch.randn(5, 3)).mul_(2).square().sum()
    if change == "none":
        assert torch.autograd.grad(penalty, model.weight)[0].any()
        return
    if change == "in place":
        config["tensor"][1] = 1.001
    else:
        config[change] = config[change] * 1.001
    with pytest.raises(RuntimeError, match="has changed"):
        torch.autograd.grad(penalty, model.weight)


def plain_penalty(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize("transform", [fg.per_sample_grad, WAYS["pixels"]])
def test_a_result_keeps_its_graph_only_while_it_is_being_trained_on(transform):
    model, runs = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double(), []
    model.register_forward_hook(lambda *_: runs.append(None))
    x, weight = torch.randn(6, 3).double(), model[0].weight
    expected = torch.autograd.grad(4 * plain_penalty(model, x), weight)

    def evaluations_in_backward():
        penalty = transform(model)(x).mul_(2).square().sum()
        runs.clear()
        assert_matches(torch.autograd.grad(penalty, weight), expected)
        return len(runs)

    assert evaluations_in_backward() > 0
    assert evaluations_in_backward() == evaluations_in_backward() == 0
    transform(model)(x)  # not differentiated
    assert evaluations_in_backward() > 0
    model.requires_grad_(False)
    assert not transform(model)(x).requires_grad


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 6, padding_idx=0), nn.LayerNorm(6)
        self.conv, self.depthwise = nn.Conv1d(6, 6, 3, padding=1), nn.Conv1d(6, 6, 1, groups=6)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.twice, self.unused = nn.Linear(6, 6), nn.Linear(2, 2)
        self.rnn = nn.GRU(6, 6, batch_first=True)

    def forward(self, ids):
        h = self.depthwise(self.conv(self.norm(self.table(ids)).mT).tanh()).mT
        h = self.twice(self.twice(self.attention(h, h, h)[0]).tanh()) + self.twice.weight.sum(0)
        return F.cross_entropy((self.rnn(h)[0] @ self.table.weight.T).mT, ids)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("kind", ["norm", "dot", "sum"])
def test_gradients_through_factors(kind, tokens):
    model, ids = Tied().double(), torch.randint(11, (4, tokens))
    f, params = fg.make_pure(model, detach=False)
    weights, tree = list(params.values()), {k: torch.randn_like(p) for k, p in params.items()}
    grads = [
        torch.autograd.grad(model(one), weights, create_graph=True, materialize_grads=True)
        for one in ids.split(1)
    ]
    rows = torch.stack([torch.cat([g.flatten() for g in row]) for row in grads])
    flat, scales = torch.cat([t.flatten() for t in tree.values()]), torch.randn(4).double()
    reduce, expected = {
        "norm": (fg.reduce.norm(), rows.norm(dim=1)),
        "dot": (fg.reduce.dot(tree), rows @ flat),
        "sum": (fg.reduce.sum(scales), scales @ rows),
    }[kind]
    expected = torch.autograd.grad(expected.sin().sum(), weights, materialize_grads=True)
    for _ in range(2):  # made again, and then kept
        found = fg.per_sample_grad(f, reduce=reduce)(params, ids)
        total = sum(t.sin().sum() for t in (found.values() if kind == "sum" else [found]))
        assert_matches(torch.autograd.grad(total, weights, materialize_grads=True), expected)


@pytest.mark.parametrize("kind", ["norm", "dot", "sum"])
def test_those_gradients_make_no_dense_rows(kind):
    f, params = fg.make_pure(nn.Sequential(nn.Linear(256, 256), nn.Tanh()), detach=False)
    reduce = {
        "norm": fg.reduce.norm(),
        "dot": fg.reduce.dot({k: p.detach() for k, p in params.items()}),
        "sum": fg.reduce.sum(),
    }
    found = fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=reduce[kind])(
        params, torch.randn(64, 256)
    )
    with Meter() as meter:
        (found["0.weight"] if kind == "sum" else found).square().sum().backward()
    assert meter.main.peak < 16 * params["0.weight"].nbytes
