"""Samples that each go their own way are not split again and again."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        *experts, router = self
        share, chosen = router(x[0]).softmax(1).max(1)
        out = torch.zeros_like(x[0])
        for number, expert in enumerate(experts):
            if len(token := torch.where(chosen == number)[0]):
                out.index_add_(0, token, expert(x[0, token]).tanh() * share[token, None])
        return out.square().sum(0)[None, :2]


@pytest.fixture
def task(device):
    torch.manual_seed(0)
    x = 3 * torch.randn(20, 24, 4, dtype=torch.float64, device=device)
    x[3] = x[3, 0]  # one that leaves most experts out
    model = Experts().to(device, torch.float64)
    return model, x, loop_rows(model, lambda m, x: m(x), x)


def test_rows_aux_and_the_number_of_evaluations(task):
    model, x, rows = task
    (f, params), runs = fg.make_pure(model), []

    def loss(params, x):
        runs.append(None)
        return f(params, x).sum(), x.sum()

    transform = fg.per_sample_grad(loss, has_aux=True, chunk_size=None)
    assert_matches(transform(params, x), (rows, x.sum((1, 2))))
    assert len(runs) <= 1.5 * len(x)
    runs.clear()
    assert_matches(transform(params, x), (rows, x.sum((1, 2))))
    assert len(runs) == len(x)  # a later call does not try them side by side


def test_groups_and_a_penalty_on_their_norms(task):
    model, x, _ = task
    f, params = fg.make_pure(model, detach=False)
    ids = torch.arange(20) % 3
    norms = fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=fg.reduce.norm(), groups=ids)
    weights, expected = list(params.values()), []
    for group in range(3):
        total = sum(model(sample[None]).sum() for sample in x[ids == group])
        grads = torch.autograd.grad(total, weights, create_graph=True, materialize_grads=True)
        expected.append(flat_rows(dict(enumerate(grads)), 0).norm())
    found = norms(params, x)
    assert_matches(found, torch.stack(expected))
    assert_matches(*(torch.autograd.grad(own, weights) for own in (found.sum(), sum(expected))))


def test_several_pixels_for_each_sample(task):
    model, x, _ = task
    f, params = fg.make_pure(model)
    found = fg.pixel_jacobian(f, in_dims=(None, 0))(params, x)
    out = torch.cat([model(sample[None]) for sample in x])
    assert_matches(found, loop_jacobian(out, dict(model.named_parameters())))
