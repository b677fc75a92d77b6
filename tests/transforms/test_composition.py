"""Transforms inside and outside each other, `torch.func` and `.backward()`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_rows
from tests.support.classifier import classifier, reductions


def flat(tree):
    leaves = tree.values() if isinstance(tree, dict) else tree
    return torch.cat([leaf.flatten() for leaf in leaves])


def clipped(rows):
    return (rows * (1.5 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


# For each reduction: its result as one tensor, and the same from the dense rows.
READINGS = {
    "rows": (flat_rows, lambda rows, params: rows),
    "norm": (lambda r: r, lambda rows, params: rows.norm(dim=1)),
    "dot": (lambda r: r, lambda rows, params: rows @ flat(params).detach().cos()),
    "gram": (lambda r: r, lambda rows, params: rows @ rows.T),
    "sum": (flat, lambda rows, params: torch.linspace(-1, 2, len(rows)).to(rows) @ rows),
    "clipped": (flat, lambda rows, params: clipped(rows)),
    "moments": (
        lambda r: flat(r.variance) + 2 * flat(r.second) + 3 * flat(r.mean),
        lambda rows, params: (
            rows.var(0, correction=0) + 2 * rows.square().mean(0) + 3 * rows.mean(0)
        ),
    ),
    "map": (lambda r: r["top"], lambda rows, params: rows[:, :24].amax(1)),
}


@pytest.mark.parametrize("outer", ["backward", "torch.func.grad", "jvp"])
@pytest.mark.parametrize("name", READINGS)
def test_gradient_of_a_reduction(name, outer, device):
    task = classifier(5, device, detach=False)
    read, reference = READINGS[name]
    transform = fg.per_sample_grad(task.loss, reduce=reductions(task.params, 5)[name], chunk_size=2)
    x = task.x.clone().requires_grad_()
    targets = [*task.params.values(), x]
    expected = torch.autograd.grad(
        reference(task.rows_with_graph(x=x), task.params).sin().sum(), targets
    )

    def penalty(params, x):
        return read(transform(params, x, task.y)).sin().sum()

    detached = {key: p.detach() for key, p in task.params.items()}
    if outer == "backward":
        assert_matches(torch.autograd.grad(penalty(task.params, x), targets), expected)
    elif outer == "torch.func.grad":
        for_params, for_x = torch.func.grad(penalty, (0, 1))(detached, task.x)
        assert_matches([*for_params.values(), for_x], expected)
    else:
        tangent = torch.randn_like(x)
        _, slope = torch.func.jvp(lambda x: penalty(detached, x), (task.x,), (tangent,))
        assert_matches(slope, (expected[-1] * tangent).sum())


def test_the_route_keeps_no_graph_until_a_backward_pass_comes():
    task = classifier(5, detach=False)
    saved = []
    norms = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm())(*task.args)
    assert type(norms.grad_fn).__name__ == "_RecomputedBackward"
    saved += [node for node, _ in norms.grad_fn.next_functions if node is not None]
    assert all(type(node).__name__ == "AccumulateGrad" for node in saved)
    with torch.no_grad():
        assert not fg.per_sample_grad(task.loss)(*task.args)["0.bias"].requires_grad


def test_third_derivatives(device):
    """Against finite differences: torch's own third derivative of LayerNorm is wrong."""
    task = classifier(3, device)
    norms = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm(), chunk_size=2)
    x = task.x.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: norms(task.params, x, task.y), x, fast_mode=True)


@pytest.mark.parametrize("in_dims", [None, 0])
def test_a_jacobian_penalty_trains_closed_over_weights(in_dims, device):
    task = classifier(4, device)
    twin = copy.deepcopy(task.model)
    for model, jacobian in (
        (task.model, fg.pixel_jacobian(task.model, in_dims=in_dims, chunk_size=5)),
        (twin, lambda x: torch.autograd.functional.jacobian(twin, x, create_graph=True)),
    ):
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(3):
            optimiser.zero_grad()
            (F.cross_entropy(model(task.x), task.y) + jacobian(task.x).square().sum()).backward()
            optimiser.step()
    assert_matches(task.model.state_dict(), twin.state_dict())


def test_closed_over_values_with_a_graph_of_their_own():
    w = torch.randn(3, dtype=torch.float64, requires_grad=True)
    x = torch.randn(4, 3, dtype=torch.float64)
    z = w.exp()
    rows = fg.per_sample_grad(lambda x: (x * z * w).sin().sum())(x)
    expected = (x * z * w).cos() * z * w
    grads = [
        torch.autograd.grad(r.square().sum(), (w, z), retain_graph=True) for r in (rows, expected)
    ]
    assert_matches(*grads)


def test_the_backward_pass_sees_the_masks_and_mode_of_the_call(device):
    task = classifier(5, device, dropout=0.5, detach=False)
    norms = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm())
    torch.manual_seed(3)
    expected = torch.func.grad(lambda p: norms(p, task.x, task.y).sum())(task.params)
    torch.manual_seed(3)
    total = norms(*task.args).sum()
    task.model.eval()
    assert_matches(torch.autograd.grad(total, list(task.params.values())), list(expected.values()))


def test_a_function_that_changes_before_the_backward_pass_is_caught():
    w, scale = torch.ones(3, requires_grad=True), [1.0]
    rows = fg.per_sample_grad(lambda x: (scale[0] * w * x * x).sum())(torch.ones(2, 3))
    scale[0] = 2.0
    with pytest.raises(RuntimeError, match="has changed"):
        rows.sum().backward()


def test_aux_and_a_reductions_own_tensors_are_differentiable():
    task = classifier(4, detach=False)
    targets = list(task.params.values())
    with_loss = fg.per_sample_grad(lambda *args: (task.loss(*args),) * 2, has_aux=True)
    losses = with_loss(*task.args)[1]
    assert_matches(
        torch.autograd.grad(losses.mean(), targets),
        torch.autograd.grad(task.loss(*task.args), targets),
    )

    task = classifier(4)
    rows, weights = flat_rows(task.rows()), torch.ones(4, dtype=torch.float64, requires_grad=True)
    total = fg.per_sample_grad(task.loss, reduce=fg.reduce.sum(weights))(*task.args)
    assert_matches(torch.autograd.grad(flat(total).sum(), weights)[0], rows.sum(1))
    mapped = fg.per_sample_grad(
        task.loss, reduce=fg.reduce.map(lambda row: flat(row)[:4] @ weights)
    )
    assert_matches(torch.autograd.grad(mapped(*task.args).sum(), weights)[0], rows[:, :4].sum(0))


def test_cross_gram_is_differentiable():
    task = classifier(5, detach=False)
    a, b = ((task.params, task.x[s], task.y[s]) for s in (slice(3), slice(3, 5)))
    rows = task.rows_with_graph()
    found = fg.cross_gram(fg.per_sample_grad(task.loss, chunk_size=2))(a, b)
    targets = list(task.params.values())
    assert_matches(
        *(torch.autograd.grad(g.sin().sum(), targets) for g in (found, rows[:3] @ rows[3:].T))
    )


@pytest.mark.parametrize("chunk_size", ["auto", 2])
def test_vmap_over_an_ensemble(chunk_size, device):
    members = [classifier(5, device) for _ in range(3)]
    task = members[0]
    stacked = {name: torch.stack([m.params[name] for m in members]) for name in task.params}
    transform = fg.per_sample_grad(task.loss, reduce=reductions(task.params), chunk_size=chunk_size)
    found = torch.vmap(transform, (0, None, None))(stacked, task.x, task.y)
    for number, member in enumerate(members):
        own = torch.utils._pytree.tree_map(lambda leaf, number=number: leaf[number], found)
        assert_matches(own, transform(member.params, task.x, task.y))
        assert_matches(own["rows"], member._replace(x=task.x, y=task.y).rows())


@pytest.mark.parametrize(
    "inner", ["pixel_jacobian", "torch.func.grad", "autograd.grad", "per_sample_grad"]
)
def test_a_loss_that_differentiates(inner, device):
    task = classifier(4, device)

    def slope(fn, x):
        if inner == "autograd.grad":
            return torch.autograd.grad(fn(x.requires_grad_()), x, create_graph=True)[0]
        outer = torch.func.grad if inner == "torch.func.grad" else getattr(fg, inner)
        return outer(fn)(x)

    def loss(params, x):
        return (
            slope(lambda x: task.f(params, x).sin().sum(), x).square().sum()
            + task.f(params, x).sum()
        )

    def plain(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return slope.square().sum() + model(x).sum()

    transform = fg.per_sample_grad(loss)
    assert_matches(transform(task.params, task.x), loop_rows(task.model, plain, task.x))
    assert fg.explain(transform)(task.params, task.x).route != "loop"
    assert not task.x.requires_grad


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd, fg.pixel_jacobian])
def test_hessians(outer, device):
    task = classifier(2, device)

    def fn(x):
        return task.f(task.params, x).sin().sum()

    expected = torch.autograd.functional.hessian(fn, task.x)
    assert_matches(outer(fg.pixel_jacobian(fn))(task.x), expected)
    assert_matches(outer(fg.per_sample_grad(fn))(task.x), expected)
    with torch.no_grad():
        assert_matches(outer(fg.per_sample_grad(fn))(task.x), expected)


def test_branches_under_an_outer_transform():
    x = torch.randn(6, 3, dtype=torch.float64)
    rows = fg.per_sample_grad(lambda x: x.pow(3).sum() if x.sum() > 0 else x.square().sum())
    expected = torch.where(x.sum(1, keepdim=True) > 0, 6 * x, 2)
    assert_matches(torch.func.grad(lambda x: rows(x).sum())(x), expected)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_what_cannot_be_differentiated_again_is_named():
    transform = fg.per_sample_grad(lambda x: Once.apply(x).sum())
    x = torch.randn(3, 2, requires_grad=True)
    rows = transform(x)
    assert_matches(rows, 2 * x)
    with pytest.raises(RuntimeError, match="Once"):
        rows.sum().backward()
    with pytest.raises(RuntimeError, match="Once"):
        torch.func.grad(lambda x: transform(x).sum())(x.detach())


def test_torch_compile_gives_the_same_numbers():
    model = nn.Linear(3, 2).double()
    f, params = fg.make_pure(model)
    x = torch.randn(4, 3).double()
    transform = fg.per_sample_grad(lambda p, x: f(p, x).sin().sum(), reduce=fg.reduce.norm())
    expected = flat_rows(loop_rows(model, lambda m, x: m(x).sin(), x)).norm(dim=1)
    assert_matches(torch.compile(transform, backend="aot_eager")(params, x), expected)
    doubled = torch.compile(lambda p, x: 2 * transform(p, x + 0), backend="aot_eager")
    assert_matches(doubled(params, x), 2 * expected)
