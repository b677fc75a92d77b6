"""Jacobians and curvature as operators, against dense matrices in float64."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh, lsqr, svds
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functional_grads as fg
from tests.operators import dense
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KINDS = ["jacobian", "hessian", "gauss_newton"]


class Problem:
    """A small classifier with 31 weights, and 6 samples."""

    def __init__(self, device="cpu", dropout=0.0, detach=True):
        layers = nn.Linear(3, 4), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4, 3)
        self.model = nn.Sequential(*layers).to(device, torch.float64)
        self.f, self.params = fg.make_pure(self.model, detach=detach)
        self.x = torch.randn(6, 3, dtype=torch.float64).to(device)
        self.y, self.runs = torch.randint(3, (6,)).to(device), 0
        self.weights = list(self.model.parameters())

    def gauss_newton(self, params, x, y):
        self.runs += 1
        logits = self.f(params, x)
        return F.cross_entropy(logits, y, reduction="sum"), logits

    def hessian(self, *args):
        return self.gauss_newton(*args)[0]

    def jacobian(self, *args):
        return self.gauss_newton(*args)[1]

    def transform(self, kind, **options):
        return getattr(fg, f"{kind}_operator")(getattr(self, kind), **options)

    def operator(self, kind, **options):
        return self.transform(kind, **options)(self.params, self.x, self.y)

    def loader(self, **options):
        return DataLoader(TensorDataset(self.x.cpu(), self.y.cpu()), 4, **options)

    def matrix(self, kind, create_graph=False, rows=slice(None)):
        logits = self.model(self.x[rows])
        loss = F.cross_entropy(logits, self.y[rows], reduction="sum")
        given = {"jacobian": [logits], "hessian": [loss], "gauss_newton": [loss, logits]}[kind]
        return getattr(dense, kind)(*given, self.weights, create_graph)

    def random(self, *shape):
        return torch.randn(*shape, dtype=torch.float64).to(self.x.device)


def eye(matrix):
    return torch.eye(len(matrix)).to(matrix)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"memory": 100}])
@pytest.mark.parametrize("kind", KINDS)
def test_products(kind, options, device):
    problem = Problem(device)
    A, matrix = problem.operator(kind, **options), problem.matrix(kind)
    u, v = problem.random(len(matrix), 5), problem.random(31, 5)
    assert isinstance(A, fg.Operator) and A.shape == matrix.shape
    assert_matches((A @ v, A @ v[:, 0], A.T @ u), (matrix @ v, matrix @ v[:, 0], matrix.T @ u))
    assert_matches((A.dense(), A.T.dense()), (matrix, matrix.T))
    assert (A @ v[:, :0]).shape == (len(matrix), 0)
    found = A(dict(reversed(problem.params.items())))
    found = [found] if kind == "jacobian" else [found[name] for name in problem.params]
    assert_matches(dense.flat(found), matrix @ dense.flat(problem.weights))


@pytest.mark.parametrize("kind", KINDS)
def test_the_graph_is_kept_while_it_fits(kind):
    for memory, runs in (None, 1), ("1MB", 1), (100, 3):
        problem = Problem()
        A = problem.operator(kind, memory=memory, chunk_size=2)
        A.T(A(problem.params))
        assert problem.runs == runs


def test_chunk_size_counts_the_vectors_of_a_backward_pass():
    passes = []

    def fn(x):
        (y := x.sin()).register_hook(lambda grad: passes.append(None))
        return 2 * y

    for chunk_size, expected in (None, 1), (2, 3), (1, 6):
        J = fg.jacobian_operator(fn, chunk_size=chunk_size)(torch.zeros(6))
        passes.clear()
        assert_matches(J.T @ torch.eye(6), 2 * torch.eye(6))
        assert len(passes) == expected


def test_trees_several_arguments_and_mixed_dtypes():
    def fn(a, scale, rest):
        product = scale * a * rest["z"]
        return {"z": product, "count": (a > 0).sum(), "more": [a.float().sin(), "text"]}

    a, z = torch.randn(3).double(), torch.randn(3, dtype=torch.complex128)
    J = fg.jacobian_operator(fn, (0, 2))(a, 2.0, {"z": z, "unused": a[:1], "none": None})
    inputs = [t.clone().requires_grad_() for t in (a, z, a[:1])]
    out = fn(inputs[0], 2.0, {"z": inputs[1]})
    matrix = dense.jacobian(dense.flat([out["z"], out["more"][0]]), inputs)
    assert_matches((J.dense(), J @ torch.eye(10)), (matrix, matrix), 1e-6)
    assert J.output["more"][1] == "text" and J.output["count"] == (a > 0).sum()
    back, rest = J.T(J.output)
    expected = matrix.T @ dense.flat([out["z"], out["more"][0]])
    assert_matches(dense.flat([back, rest["z"], rest["unused"]]), expected, 1e-6)
    assert rest["none"] is None and J((back, rest))["count"] is None


def test_a_loss_of_several_outputs_with_weight_decay():
    def fn(w):
        mean, scale = (w[:2] * w[2]).sin(), w[2:].exp()
        return (mean / scale).square().sum() + w.square().sum(), {"mean": mean, "scale": scale}

    w = torch.randn(4).double()
    rows = torch.func.jacrev(lambda w: torch.cat(list(fn(w)[1].values())))(w)
    out = torch.cat(list(fn(w)[1].values()))
    inner = torch.func.hessian(lambda out: (out[:2] / out[2:]).square().sum())(out)
    assert_matches(fg.gauss_newton_operator(fn)(w).dense(), rows.T @ inner @ rows)


def test_a_hook_on_the_output_acts_once():
    def fn(x):
        (y := x.clone()).register_hook(lambda grad: 3 * grad)
        return y.square().sum(), y

    assert_matches(fg.gauss_newton_operator(fn)(torch.ones(2)).dense(), 18 * torch.eye(2))


def test_a_backward_that_is_not_linear_is_taken_row_by_row():
    def fn(x):
        x.register_hook(lambda grad: grad.clamp(-1, 1))
        return x * torch.tensor([0.5, 3.0])

    with pytest.warns(UserWarning, match="every row"):
        J = fg.jacobian_operator(fn)(torch.ones(2, requires_grad=True))
    assert_matches(found := J.T(torch.tensor([10.0, 10.0])), torch.tensor([5.0, 10.0]))
    with pytest.raises(RuntimeError, match="not known to be linear"):
        found.sum().backward()


def test_algebra():
    problem = Problem()
    J, H, G = map(problem.operator, KINDS)
    j, h, g = map(problem.matrix, KINDS)
    A = J @ (2 * H + G * np.float64(0.5) - torch.tensor(3.0) * (J.T @ J))
    expected = j @ (2 * h + 0.5 * g - 3 * j.T @ j)
    assert_matches((A.dense(), A @ eye(h), (J @ J.T).dense()), (expected, expected, j @ j.T))


def test_scipy():
    problem = Problem(detach=False)
    J, G = problem.operator("jacobian").to_scipy(), problem.operator("gauss_newton").to_scipy()
    j, g = problem.matrix("jacobian").numpy(), problem.matrix("gauss_newton").numpy()
    np.testing.assert_allclose(eigsh(G, k=3)[0], np.linalg.eigvalsh(g)[-3:])
    np.testing.assert_allclose(np.sort(svds(J, k=2)[1]), np.linalg.svd(j)[1][1::-1])
    b = j @ np.ones(31)
    np.testing.assert_allclose(j @ lsqr(J, b, atol=1e-12, btol=1e-12, iter_lim=200)[0], b, 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_product_sees_the_same_draws(kind, device):
    problem = Problem(device, dropout=0.5)
    torch.manual_seed(1)
    expected, following = problem.matrix(kind), torch.rand(1)
    torch.manual_seed(1)
    A = problem.operator(kind, memory=100)
    assert torch.rand(1) == following
    state = torch.get_rng_state()
    problem.model.eval()
    assert_matches([A.dense(), A.dense()], [expected] * 2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_data_set_is_the_sum_of_its_batches(kind, device):
    problem = Problem(device)
    A = fg.over_batches(problem.transform(kind, chunk_size=8), problem.loader())(problem.params)
    assert_matches(A.dense(), problem.matrix(kind))

    noisy = Problem(device, dropout=0.5)
    torch.manual_seed(1)
    expected = noisy.matrix(kind, rows=slice(4)) + noisy.matrix(kind, rows=slice(4, 6))
    batches = list(zip(noisy.x.split(4), noisy.y.split(4), strict=True))
    torch.manual_seed(1)
    A = fg.over_batches(noisy.transform(kind), batches)(noisy.params)
    assert_matches([A.dense(), A.dense()], [expected] * 2)


def test_inference_mode_and_autocast():
    problem = Problem()
    with torch.inference_mode():
        params = {name: p.clone() for name, p in problem.params.items()}
        G = problem.transform("gauss_newton")(params, problem.x.clone(), problem.y.clone())
        x = G.solve(b := problem.random(31), 1.0, tol=1e-12)
    assert_matches(problem.matrix("gauss_newton") @ x.clone() + x, b)

    layer, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(3)
    with torch.autocast("cpu", torch.bfloat16):
        J = fg.jacobian_operator(layer, memory=1)(x)
    assert J(x).dtype == torch.bfloat16
    assert_matches(J.dense(), layer.weight.bfloat16().float())


# Derivatives


@pytest.mark.parametrize("kind", KINDS)
def test_products_are_differentiable(kind, device):
    problem = Problem(device, dropout=0.3, detach=False)
    v = problem.random(31, 3).requires_grad_()

    def gradients(A):
        penalty = (A.T @ (A @ v).sin()).square().sum()
        return torch.autograd.grad(penalty, [v, *problem.weights], materialize_grads=True)

    torch.manual_seed(1)
    expected = gradients(problem.matrix(kind, create_graph=True))
    torch.manual_seed(1)
    assert_matches(gradients(problem.operator(kind, chunk_size=2)), expected)


def test_a_spectral_penalty_reaches_closed_over_weights():
    problem = Problem()
    x, v = problem.x[0].clone().requires_grad_(), problem.random(3)
    J = fg.jacobian_operator(problem.model)(x)
    found = torch.autograd.grad(J(v).norm() + J.output.sin().sum(), [x, *problem.weights])
    out = problem.model(x)
    plain = (dense.jacobian(out, [x], True) @ v).norm() + out.sin().sum()
    assert_matches(found, torch.autograd.grad(plain, [x, *problem.weights]))
    with torch.no_grad():
        assert not J(v).requires_grad


def test_a_hessian_for_the_input_reaches_closed_over_weights():
    problem = Problem()
    x, weights = problem.x[0].clone().requires_grad_(), problem.weights[:3]
    found = fg.hessian_operator(lambda x: problem.model(x).sum())(x.detach()).dense().trace()
    plain = dense.hessian(problem.model(x).sum(), [x], True).trace()
    assert_matches(torch.autograd.grad(found, weights), torch.autograd.grad(plain, weights))


def test_a_solve_over_batches_is_differentiable():
    problem = Problem(detach=False)
    b, damping = problem.random(31).requires_grad_(), torch.tensor(0.5).double().requires_grad_()
    G = fg.over_batches(problem.transform("gauss_newton"), problem.loader())(problem.params)
    g, inputs = problem.matrix("gauss_newton", True), [b, damping, *problem.weights]
    plain = torch.linalg.solve(g + damping * eye(g), b)
    found, expected = (
        torch.autograd.grad(x.sin().sum(), inputs, retain_graph=True)
        for x in (G.solve(b, damping, tol=1e-12), plain)
    )
    assert_matches(found, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_inside_other_transforms(kind):
    problem = Problem()
    vectors, matrix = problem.random(2, 31), problem.matrix(kind, create_graph=True)

    def penalty(params, x, y):
        return (problem.transform(kind)(params, x, y) @ vectors.T).square().sum()

    expected = torch.autograd.grad(
        (matrix @ vectors.T).square().sum(), problem.weights, materialize_grads=True
    )
    found = torch.func.grad(penalty)(problem.params, problem.x, problem.y)
    assert_matches(list(found.values()), expected)
    assert_matches(torch.vmap(problem.operator(kind).__matmul__)(vectors), vectors @ matrix.T)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = fg.per_sample_grad(penalty)(problem.params, problem.x[:2], problem.y[:2])
    one = (problem.matrix(kind, True, slice(1, 2)) @ vectors.T).square().sum()
    expected = torch.autograd.grad(one, problem.weights, materialize_grads=True)
    assert_matches([own[1] for own in rows.values()], expected)


# Solving


def test_solve(device):
    problem = Problem(device)
    G, g = problem.operator("gauss_newton"), problem.matrix("gauss_newton")
    b = problem.random(31, 4) * torch.tensor([1, 1e-30, 1e30, 0], dtype=torch.float64).to(device)
    expected = torch.linalg.solve(g + 0.1 * eye(g), b)
    for found, own in zip(G.solve(b, 0.1, tol=1e-12).T, expected.T, strict=True):
        assert_matches(found, own)
    assert_matches(G.solve(b[:, 0], 0.1, tol=1e-12), expected[:, 0])
    found = G.solve(problem.params, 0.1, tol=1e-12)
    assert list(found) == list(problem.params)
    assert_matches((g + 0.1 * eye(g)) @ dense.flat(found.values()), dense.flat(problem.weights))


def test_an_exact_preconditioner_needs_one_step():
    x, w = torch.randn(9, 4).double(), {"w": torch.randn(3, 4).double()}
    G = fg.hessian_operator(lambda p: (x @ p["w"].T).square().sum() / 2)(w)
    exact = fg.Kronecker({"w": (torch.eye(3).double(), x.T @ x)}).inverse(0.1)
    found = G.solve(w, 0.1, preconditioner=exact, max_steps=1, tol=1e-10)
    assert_matches(found["w"], w["w"] @ (x.T @ x + 0.1 * eye(x.T)).inverse(), 1e-7)

    scales = torch.logspace(0, 6, 12).double()
    H = fg.hessian_operator(lambda v: (scales * v.square()).sum() / 2)(scales)
    found = H.solve(scales, preconditioner=1 / scales, max_steps=1)
    assert_matches(found, torch.ones_like(scales))


def test_a_solve_that_fails_says_so():
    problem = Problem()
    G, g, b = problem.operator("gauss_newton"), problem.matrix("gauss_newton"), problem.random(31)
    with pytest.warns(UserWarning, match="did not converge. After 2 steps") as caught:
        x = G.solve(b, 0.01, max_steps=2)
    assert f"residual is {(g @ x + 0.01 * x - b).norm() / b.norm():.3g}" in str(caught[0].message)
    with pytest.warns(UserWarning, match="negative curvature.*residual"):
        problem.operator("hessian").solve(b)
    with pytest.warns(UserWarning, match="rounding"):
        G.solve(b, 0.01, tol=1e-20)
    with pytest.warns(UserWarning, match="not finite"):
        assert G.solve(b * torch.nan, 0.01).isnan().all()


def test_levenberg_marquardt_fits_a_renderer_that_calls_numpy():
    grid = torch.linspace(-1, 1, 24)

    def render(pose):
        distance = ((grid[:, None] - pose[0]).square() + (grid - pose[1]).square() + 1e-6).sqrt()
        image = 0.5 * torch.sigmoid(8 * (pose[2] - distance))
        with torch.no_grad():
            hidden = torch.from_numpy(np.abs(distance.numpy()) > 5)
        image[hidden] = 0
        return image

    truth, pose = torch.tensor([0.1, -0.2, 0.5]), torch.tensor([0.0, 0.0, 0.4])
    for _ in range(6):
        J = fg.jacobian_operator(render)(pose)
        pose = pose + (J.T @ J).solve(J.T(render(truth) - J.output), damping=1e-3)
    assert_matches(pose, truth)


# Errors


def test_bad_vectors_and_combinations():
    problem = Problem()
    J, G, params = problem.operator("jacobian"), problem.operator("gauss_newton"), problem.params
    flipped = problem.transform("hessian")(dict(reversed(params.items())), problem.x, problem.y)
    for kind, message, action in [
        (ValueError, "has 31 columns", lambda: J @ torch.ones(30)),
        (ValueError, "has 31 columns", lambda: G.solve(torch.ones(2, 31))),
        (TypeError, r"with `A\(tree\)`", lambda: J @ params),
        (ValueError, "with `A @ v`", lambda: J(torch.ones(31))),
        (ValueError, "one entry for each", lambda: J({"0.weight": params["0.weight"]})),
        (ValueError, r"0.bias.*\(4,\)", lambda: J({**params, "0.bias": torch.ones(1)})),
        (ValueError, "sides of 31 and 18", lambda: J @ J),
        (ValueError, "sides of 18 and 31", lambda: J + G),
        (ValueError, "different orders", lambda: G + flipped),
        (TypeError, "one number", lambda: G * torch.ones(31)),
        (ValueError, "symmetric", lambda: J.solve(torch.ones(31))),
        (ValueError, "damping", lambda: G.solve(params, -1.0)),
        (ValueError, "max_steps", lambda: G.solve(params, 1.0, max_steps=0)),
    ]:
        with pytest.raises(kind, match=message):
            action()


def test_bad_functions():
    x = torch.ones(3)
    for maker, fn, kind, message in [
        (fg.hessian_operator, torch.sin, ValueError, r"shape \(3,\). Return one scalar"),
        (fg.hessian_operator, lambda x: 1.0, TypeError, "scalar"),
        (fg.jacobian_operator, torch.argmax, TypeError, "no floating-point tensor"),
        (fg.jacobian_operator, lambda x: x.detach(), ValueError, "does not depend"),
        (fg.gauss_newton_operator, torch.sum, TypeError, r"Return \(loss, output\)"),
        (fg.gauss_newton_operator, lambda x: (x, x.sum()), ValueError, "scalar"),
        (fg.gauss_newton_operator, lambda x: (x.sum(), x + 0), ValueError, "very tensor"),
        (fg.gauss_newton_operator, lambda x: ((y := x + 1).sum(), [x, y]), ValueError, "twice"),
    ]:
        with pytest.raises(kind, match=message):
            maker(fn)(x)


@pytest.mark.parametrize("memory", [None, 100])
def test_weights_that_change_are_refused(memory):
    problem = Problem()
    problem.model[0].requires_grad_(False)
    f, params = fg.make_pure(problem.model)
    for change in (
        lambda: params["3.bias"].add_(1),
        lambda: problem.model[3].weight.data.mul_(1.001),
        lambda: problem.model[0].weight.add_(1),
        lambda: problem.x.neg_(),
    ):
        J = fg.jacobian_operator(f, memory=memory)(params, problem.x)
        change()
        with pytest.raises(RuntimeError, match="changed since the operator was made"):
            J(params)


def test_a_model_may_train_on_beside_an_operator_at_a_copy_of_its_weights():
    problem = Problem()
    problem.params = {name: p.clone() for name, p in problem.params.items()}
    G, expected = problem.operator("gauss_newton", memory=1), problem.matrix("gauss_newton")
    problem.model[0].weight.data.zero_()
    assert_matches(G.dense(), expected)


def test_an_operator_lets_go_of_its_graph_at_once():
    problem, outputs = Problem(), []
    problem.model[1].register_forward_hook(
        lambda _, args, out: outputs.append(weakref.ref(out.untyped_storage()))
    )
    gc.disable()
    try:
        for kind in KINDS:
            A = problem.operator(kind)
            A(problem.params)
            assert outputs[-1]() is not None
            del A
            assert outputs[-1]() is None
    finally:
        gc.enable()


def test_a_backward_pass_refuses_a_function_that_has_changed():
    scale, x = [2.0], torch.ones(2, requires_grad=True)
    product = fg.hessian_operator(lambda x: scale[0] * x.pow(3).sum())(x) @ torch.ones(2)
    scale[0] = 2.01
    with pytest.raises(RuntimeError, match="no longer gives"):
        product.sum().backward()


def test_a_function_that_changes_is_refused_where_it_runs_again():
    scale = [2.0]
    kept, again = (
        fg.jacobian_operator(lambda x: scale[0] * x, memory=memory)(torch.ones(2))
        for memory in (None, 1)
    )
    scale[0] = 2.01
    assert_matches(kept.dense(), 2 * torch.eye(2))
    with pytest.raises(RuntimeError, match="no longer gives"):
        again.dense()


def test_bad_batches():
    problem = Problem()
    transform, params = problem.transform("hessian"), problem.params
    with pytest.raises(TypeError, match="only once"):
        fg.over_batches(transform, iter(problem.loader()))
    with pytest.raises(TypeError, match="do not add up"):
        fg.over_batches(problem.transform("jacobian"), problem.loader())
    with pytest.raises(ValueError, match="Leave out `store`"):
        fg.over_batches(transform, problem.loader(), store="folder")
    with pytest.raises(ValueError, match="empty"):
        fg.over_batches(transform, [])(params)
    with pytest.raises(ValueError, match="requires grad"):
        fg.over_batches(transform, [(problem.x.clone().requires_grad_(), problem.y)])(params)
    with pytest.raises(ValueError, match="one of the batch's"):
        fg.over_batches(problem.transform("hessian", argnums=1), problem.loader())(params)
    with pytest.raises(ValueError, match="shuffle=False"):
        fg.over_batches(transform, problem.loader(shuffle=True))(params)(params)
    batches = list(problem.loader(shuffle=True))
    H = fg.over_batches(transform, batches)(params)
    assert_matches(H.dense(), problem.matrix("hessian"))
    batches.pop()
    with pytest.raises(ValueError, match="fewer than the 2 batches"):
        H(params)
