"""What `check` says where the loop itself is no firm reference."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches


def test_a_masked_nan_is_named_and_the_advice_works():
    r, s = torch.linspace(-1, 1, 12).double(), torch.tensor(1.3).double()
    report = fg.check(fg.pixel_jacobian(lambda s: torch.where(r > 0, (r * s).sqrt(), r * s)))(s)
    assert report.ok or "NaN" in report.cautions[0]
    safe = fg.pixel_jacobian(
        lambda s: torch.where(r > 0, torch.where(r > 0, r * s, 1).sqrt(), r * s)
    )
    assert fg.check(safe)(s).ok


def test_rounding_that_tips_a_kink_is_no_wrong_route():
    """Each sample sits within rounding of a kink, and batching may round the other way."""
    w, x = torch.randn(512, 512), torch.randn(1, 512).repeat(9, 1)
    shift = x[:1] @ w
    shift[:, 32:] = -30
    report = fg.check(fg.per_sample_grad(lambda x: (x @ w - shift).relu().sum()))(x)
    assert report.ok


@pytest.mark.parametrize("transform", [fg.per_sample_grad, fg.pixel_jacobian])
def test_each_forward_pass_has_one_backward_pass(transform):
    """Guided backpropagation pushes in the one, and pops in the other."""
    model, stack = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)).double(), []
    model[1].register_forward_hook(lambda module, inputs, out: stack.append(out))
    model[1].register_full_backward_hook(lambda module, _, g: ((stack.pop() > 0) * g[0].relu(),))
    x = torch.randn(6 if transform is fg.per_sample_grad else 1, 4).double().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).sum(), x)

    def fn(x):
        stack.clear()
        return model(x).sum()

    assert_matches(transform(fn)(x.detach()), expected)
