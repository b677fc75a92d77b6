"""Awkward models under a transform that is itself differentiated."""

from functools import partial

import pytest
import torch

import functional_grads as fg
from tests.models.awkward import build
from tests.support import assert_matches, loop_rows
from tests.support.trials import per_sample

SMOOTH = [
    "attention",
    "branch_where_samples_differ",
    "checkpoint_reentrant",
    "embedding_bag_mean",
    "function_with_no_vmap_or_jvp",
    "lstm_deep_projected",
    "other_norms",
    "tied",
    "weight_norm",
    "writing_into_zeros",
]


@pytest.mark.parametrize("name", SMOOTH)
def test_gradient_of_the_norms(name, device):
    """Finite differences judge: torch's own second derivative of `weight_norm` is wrong."""
    transform, (params, x) = per_sample(build(name, device), fg.reduce.norm())
    along = {key: torch.randn_like(p) for key, p in params.items()}

    def penalty(t):
        return transform({key: p + t * along[key] for key, p in params.items()}, x).sum()

    slope = (penalty(1e-6) - penalty(-1e-6)) / 2e-6
    t = x.new_zeros((), requires_grad=True)
    assert_matches(torch.autograd.grad(penalty(t), t)[0], slope, 1e-6)
    assert_matches(torch.func.grad(penalty)(t.detach()), slope, 1e-6)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize("name", ["gradient_reversal", "detached_in_place", "gru", "spectral_norm"])
def test_rows_of_a_jacobian_penalty(name, device):
    task = build(name, device)
    f, params = fg.make_pure(task.model)

    def penalty(params, x):
        return fg.pixel_jacobian(lambda x: task.loss(partial(f, params), x))(x).square().sum()

    def plain(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(task.loss(model, x), x, create_graph=True)[0].square().sum()

    actual = fg.per_sample_grad(penalty)(params, task.signal)
    with torch.backends.cudnn.flags(enabled=False):  # its RNNs have no second derivative
        assert_matches(actual, loop_rows(task.model, plain, task.signal))
