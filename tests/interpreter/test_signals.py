"""A bare `except` in the user's code does not keep the interpreter from starting over."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, loop_rows


def branches(self, h):
    return h.sin() if h.sum().item() > 0 else h.cos()


def writes(self, h):
    self.linear.bias.data.add_(1)
    return h * self.linear.bias


def leaves_torch(self, h):
    return h * float(h.detach().numpy().sum())


class Forgiving(nn.Module):
    def __init__(self, step, rescue):
        super().__init__()
        self.linear, self.step, self.rescue = nn.Linear(3, 3), step, rescue

    def forward(self, x):
        h = self.linear(x)
        try:
            return self.step(self, h).sum()
        except BaseException:
            return self.rescue(h)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize("rescue", [torch.sum, lambda h: {}["no way out"]])
@pytest.mark.parametrize("step", [branches, writes, leaves_torch])
def test_inside_the_model(step, rescue):
    model, x = Forgiving(step, rescue).double(), 3 * torch.randn(8, 3, dtype=torch.float64)
    f, params = fg.make_pure(model)
    expected = loop_rows(model, lambda m, x: m(x), x)
    assert_matches(fg.per_sample_grad(f)(params, x), expected)
    assert_matches(f(params, x[:1]), model(x[:1]))


def test_around_a_module_that_the_function_closes_over():
    net, x = nn.DataParallel(nn.Tanh()), torch.randn(4, 3, dtype=torch.float64)

    def loss(x):
        try:
            return net(x).sum()
        except BaseException:
            return x.sum()

    assert_matches(fg.per_sample_grad(loss)(x), 1 - x.tanh() ** 2)
