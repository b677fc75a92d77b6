"""Every awkward model as an operator."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import functional_grads as fg
from tests.models.awkward import AWKWARD, build
from tests.models.test_awkward import snapshot
from tests.operators import dense
from tests.support import assert_matches
from tests.support.tasks import float64, pull_back

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PICKED = slice(None, None, 13)


@pytest.fixture(autouse=True)
def _float64():
    with float64():
        yield


def picked(net, x):
    return net(x).flatten()[PICKED]


@pytest.mark.parametrize("name", AWKWARD)
def test_jacobian_and_gauss_newton(name):
    make = partial(build, name)
    task, reference = make(), make()
    out = reference.model(reference.signal.clone()).detach().flatten()
    seeds = torch.eye(len(out))[PICKED]
    rows = torch.stack([dense.flat(pull_back(make, seed)[0].values()) for seed in seeds])
    out, before = out[PICKED], snapshot(task)
    f, params = fg.make_pure(task.model)
    u, v = torch.randn(len(rows), 2), torch.randn(rows.shape[1], 2)

    J = fg.jacobian_operator(lambda p, x: picked(partial(f, p), x))(params, task.signal)
    assert_matches(
        (J.output, J @ v, J.T @ u, J @ v[:, 0]), (out, rows @ v, rows.T @ u, rows @ v[:, 0])
    )

    def loss(p, x):
        own = picked(partial(f, p), x)
        return own.sin().sum(), own

    G = fg.gauss_newton_operator(loss, memory=1)(params, task.signal)
    assert_matches(G @ v[:, 0], rows.T @ (-out.sin() * (rows @ v[:, 0])))
    assert snapshot(task) == before


# Plain autograd has no second derivative of these, or a wrong one. Finite differences judge.
BY_DIFFERENCES = {
    "cached_parametrization",
    "checkpoint_reentrant",
    "checkpoints_nested_and_sequential",
    "compiled",
    "compiled_in_place",
    "cond",
    "embedding_bag_mean",
    "embedding_bag_with_offsets",
    "embedding_bags_that_are_ragged_or_empty",
    "loss_fused_with_its_head",
    "weight_norm",
    "weight_norm_hook",
}
NO_HESSIAN = {
    "checkpoint_by_hand": "with no graph",
    "embedding_bag_max": "derivative for '_embedding_bag_backward'",
    "function_in_numpy": "numpy",
    "function_with_weight_and_several_outputs": "once_differentiable",
    "reversible_block": "with no graph",
}


def weights_and_loss(name, shift=0):
    task = build(name)
    weights = [p for p in task.model.parameters() if p.requires_grad]
    if torch.is_tensor(shift):
        vector_to_parameters(parameters_to_vector(weights) + shift, weights)
    with sdpa_kernel(SDPBackend.MATH):
        return weights, task.loss(task.model, task.signal)


def gradient(name, shift):
    weights, loss = weights_and_loss(name, shift)
    loss.backward()
    return dense.flat(torch.zeros_like(p) if p.grad is None else p.grad for p in weights)


# Neither judges a bag with `max_norm`, whose rescaling is no part of the gradient.
@pytest.mark.parametrize("name", [name for name in AWKWARD if name != "embedding_bag_sparse_sum"])
def test_hessian(name):
    task = build(name)
    f, params = fg.make_pure(task.model)
    hessian = fg.hessian_operator(lambda p: task.loss(partial(f, p), task.signal.clone()))
    if name in NO_HESSIAN:
        with pytest.raises(RuntimeError, match=NO_HESSIAN[name]):
            hessian(params)(params)
        return
    H = hessian(params)
    v = torch.randn(H.shape[1], 2)
    found = H.T @ v
    if name != "embedding_scaled_by_frequency":  # whose gradient is that of no function
        assert_matches(v[:, 1] @ (H @ v[:, 0]), found[:, 1] @ v[:, 0])
    if name in BY_DIFFERENCES:
        slope = (gradient(name, 1e-6 * v[:, 1]) - gradient(name, -1e-6 * v[:, 1])) / 2e-6
        assert_matches(found[:, 1], slope, 1e-6)
    else:
        weights, loss = weights_and_loss(name)
        slope = dense.jacobian(loss, weights, create_graph=True)[0]
        if name in ("function_that_normalises_its_gradient", "tensor_hook_that_clips"):
            assert_matches(found, dense.jacobian(slope, weights).T @ v)  # only its rows are defined
        else:
            assert_matches(found[:, 1], dense.jacobian(slope @ v[:, 1], weights)[0])
