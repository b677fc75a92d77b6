"""Calls that the rules must leave to torch, and forms that only rare calls reach."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import functional_grads as fg
from tests.support import assert_matches

REFUSED = {
    "a kernel of another rank": lambda w, x: F.conv1d(x[None], w[None, None]),
    "too many strides": lambda w, x: F.conv2d(x[None], w[None, None], stride=(1, 1, 1)),
    "a shape that is a number": lambda w, x: F.layer_norm(x, 3, w[0]),
    "a table with one axis": lambda w, x: F.embedding(x.long() * 0, w[0]),
    "too many labels": lambda w, x: F.cross_entropy(x[0] @ w, torch.zeros(5, dtype=torch.long)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_torch_raises_its_own_error(name):
    w, x = torch.randn(3, 3), torch.randn(2, 3, 3)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as plain:
        REFUSED[name](w, x[:1])
    with pytest.raises(plain.type) as ours:
        fg.per_sample_grad(lambda w, x: REFUSED[name](w, x).sum())(w, x)
    assert str(plain.value) in str(ours.value)


@pytest.mark.filterwarnings("ignore:per_sample_grad runs one row")
def test_a_kernel_called_with_names_that_no_rule_has():
    def loss(w, x):
        return torch.ops.aten.select_scatter(self=x * w, src=w[None, 0], dim=1, index=1).sin().sum()

    w, x = torch.randn(3, dtype=torch.float64), torch.randn(2, 3, dtype=torch.float64)
    expected = torch.stack([torch.func.grad(loss)(w, own[None]) for own in x])
    assert_matches(fg.per_sample_grad(loss)(w, x), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(("kind", "options"), [(nn.GRU, {}), (nn.LSTM, {"proj_size": 2})])
def test_packed_sequences_unrolled_for_a_second_derivative(kind, options, device):
    layer = kind(2, 3, 2, bidirectional=True, **options).double().to(device).eval()
    x = torch.randn(4, 3, 2, dtype=torch.float64, device=device, requires_grad=True)

    def fn(x):
        out, state = layer(pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False))
        return torch.stack([out.data.cumsum(0).sin().sum(), state[-1].cumsum(1).sin().sum()])

    def with_its_penalty(rows):
        return rows.detach(), torch.autograd.grad(rows.square().sum(), x)[0]

    with torch.backends.cudnn.flags(enabled=False):
        expected = with_its_penalty(torch.autograd.functional.jacobian(fn, x, create_graph=True))
    assert_matches(with_its_penalty(fg.pixel_jacobian(fn, mode="reverse")(x)), expected)
