"""Reductions, trees, batches and composition on the forward route."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.pixels import backwards
from tests.pixels.common import jacobian, method_of, route_of
from tests.support import assert_matches, flat_rows, loop_jacobian

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian")


@pytest.fixture
def net(device):
    """A network with 34 parameters and 2×10×10 outputs for each sample."""
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 2, (1, 3), padding=(0, 1))
    )
    x = torch.randn(2, 1, 10, 10, dtype=torch.float64, device=device)
    model = model.double().to(device)
    return *fg.make_pure(model), x, loop_jacobian(model(x), dict(model.named_parameters()))


@pytest.mark.parametrize("in_dims", [None, (None, 0)])
@pytest.mark.parametrize("chunk_size", ["auto", 7])
def test_reductions(net, in_dims, chunk_size):
    f, params, x, rows = net
    flat, shape = flat_rows(rows, 4), (2, 2, 10, 10)
    along = {name: torch.randn_like(p) for name, p in params.items()}
    dots = flat @ torch.cat([v.flatten() for v in along.values()])
    cases = [
        (None, rows),
        (fg.reduce.flat(), flat.view(*shape, -1)),
        (fg.reduce.norm(), flat.norm(dim=1).view(shape)),
        (fg.reduce.norm(per_leaf=True), {k: r.flatten(4).norm(dim=4) for k, r in rows.items()}),
        (fg.reduce.dot(along), dots.view(shape)),
        (fg.reduce.gram(), flat @ flat.T),
        (
            {"a": None, "b": fg.reduce.sum()},
            {"a": rows, "b": {k: r.sum((0, 1, 2, 3)) for k, r in rows.items()}},
        ),
    ]
    for reduce, expected in cases:
        transform = fg.pixel_jacobian(f, in_dims=in_dims, reduce=reduce, chunk_size=chunk_size)
        assert_matches(transform(params, x), expected)
        assert method_of(transform, params, x)


def test_samples_have_their_own_inputs_draws_and_aux(device):
    ramp = torch.linspace(0, 1, 60, dtype=torch.float64, device=device)

    def render(pose):
        gain = torch.rand(1, 60, dtype=pose.dtype, device=device)
        return gain * (ramp * pose[:, :1] + pose[:, 1:]), gain

    poses = torch.randn(3, 2).to(ramp)
    transform = fg.pixel_jacobian(render, in_dims=0, has_aux=True)
    found, gains = transform(poses)
    assert_matches(found, torch.stack([gains * ramp, gains], -1))
    assert not torch.equal(gains[0], gains[1])
    assert method_of(transform, poses)
    assert transform(poses[:0])[0].shape == (0, 60, 2)


@pytest.mark.parametrize("dim", [1, 8, 50])
def test_projection_is_the_same_in_both_modes(net, dim):
    f, params, x, rows = net
    reduce = fg.reduce.project(dim, seed=3)

    def linear(p, row):
        return sum((p[name] * row[name][0]).sum() for name in p)

    as_samples = {name: row.flatten(0, 3) for name, row in rows.items()}
    expected = fg.per_sample_grad(linear, in_dims=(None, 0), reduce=reduce)(params, as_samples)
    transform = fg.pixel_jacobian(f, reduce=reduce, chunk_size=3)
    assert_matches(transform(params, x).flatten(0, 3), expected)
    assert route_of(transform, params, x).columns == min(dim, 34)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_kinds_of_index(net, mode):
    f, params, x, rows = net
    mask = torch.rand(10, 10, device=x.device) > 0.7
    for index in (
        fg.at[1, 0, 3, -1],
        fg.at[:, 1, 2:9:3],
        fg.at[..., torch.tensor([4, 4, 0]), 2],
        fg.at[:, :, mask],
    ):
        full = index if ... not in index else (slice(None), slice(None), *index[1:])
        found = fg.pixel_jacobian(f, pixels=index, mode=mode)(params, x)
        assert_matches(found, {name: row[full] for name, row in rows.items()})


@pytest.mark.parametrize("reduce", [None, fg.reduce.norm(), fg.reduce.project(4)])
def test_stream_and_check(net, reduce):
    f, params, x, _ = net
    reduce = reduce or fg.reduce.flat()
    transform = fg.pixel_jacobian(f, reduce=reduce, chunk_size=150)
    spans, parts = zip(*fg.stream(transform)(params, x), strict=True)
    assert spans == (slice(0, 150), slice(150, 300), slice(300, 400))
    reverse = fg.pixel_jacobian(f, reduce=reduce, mode="reverse")(params, x)
    assert_matches(torch.cat(parts), reverse.flatten(0, 3))
    report = fg.check(transform)(params, x)
    assert report.ok and report.route == "forward"


def test_trees_unused_and_complex_leaves(device):
    ramp = torch.linspace(0, 1, 12, dtype=torch.float64, device=device)

    def fn(p):
        wave = (p["z"] * ramp[:, None]).exp().sum(1)
        return {"image": wave.abs() * p["a"], "fixed": ramp, "count": 3, "phase": wave.imag[:5]}

    p = {"a": ramp[3], "z": torch.randn(2, dtype=torch.complex128, device=device), "b": ramp[:2]}
    own = {name: leaf.clone().requires_grad_() for name, leaf in p.items()}
    found = fg.pixel_jacobian(fn)(p)
    for name in ("image", "phase"):
        assert_matches(found[name], loop_jacobian(fn(own)[name], own))
    assert found["count"] is None and not found["fixed"]["a"].any()
    assert method_of(fg.pixel_jacobian(fn), p)


@pytest.mark.parametrize("inputs", [1, 3])
@pytest.mark.parametrize("reduce", [None, fg.reduce.norm(), fg.reduce.sum()])
def test_results_are_differentiable(inputs, reduce, device):
    weight = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
    x = torch.rand(inputs, dtype=torch.float64, device=device, requires_grad=True)

    def fn(x):
        return backwards.LINEAR["honest"](x * weight)

    rows = jacobian(fn, x, create_graph=True)
    expected = {"None": rows, "norm()": rows.norm(dim=1), "sum()": rows.sum(0)}[repr(reduce)]
    found = fg.pixel_jacobian(fn, reduce=reduce)(x)
    assert_matches(*(torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (found, expected)))


def test_inside_other_transforms(device):
    ramp = torch.linspace(0, 1, 8, dtype=torch.float64, device=device)

    def fn(x):
        with torch.no_grad():
            scale = x.sum()
        return nn.functional.layer_norm((ramp * x[0] + x[1] * scale).sin(), (8,))

    xs = torch.rand(3, 2, dtype=torch.float64, device=device)
    ours = fg.pixel_jacobian(fn)
    assert_matches(torch.vmap(ours)(xs), torch.stack([jacobian(fn, x) for x in xs]))
    second = jacobian(lambda x: jacobian(fn, x, create_graph=True), xs[0])
    assert_matches(torch.func.jacrev(ours)(xs[0]), second)


def test_nested_forward_mode_does_not_go_row_by_row():
    ramp = torch.linspace(0, 1, 10**6, dtype=torch.float64)  # a million backward passes would hang
    ours = fg.pixel_jacobian(lambda x: (ramp * x).sin())
    x = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    expected = -(ramp**2 * (ramp * x).sin()).sum()
    assert_matches(torch.func.grad(lambda x: ours(x).sum())(x), expected)
    assert_matches(torch.autograd.grad(ours(x).sum(), x)[0], expected)


@pytest.mark.parametrize("in_dims", [None, (None, 0)])
def test_sum_is_one_backward_pass(net, in_dims):
    f, params, x, rows = net
    weights = torch.randn(2, 2, 10, 10).to(x)
    transform = fg.pixel_jacobian(f, in_dims=in_dims, reduce=fg.reduce.sum(weights))
    assert_matches(
        transform(params, x), {k: torch.tensordot(weights, r, 4) for k, r in rows.items()}
    )
    assert fg.explain(transform)(params, x).route == "summed"


@pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])
def test_a_result_that_cannot_fit_is_refused(mode):
    x = torch.ones(2 * 10**6)
    with pytest.raises(MemoryError, match=r"16 TB.*pixels=.*reduce=.*stream"):
        fg.pixel_jacobian(torch.sin, mode=mode)(x)


def test_the_budget_sets_the_columns_of_a_chunk():
    mix = torch.randn(40, 20_000)

    def plan(memory):
        return fg.explain(fg.pixel_jacobian(lambda x: (x @ mix).sin(), memory=memory))(mix[:, 0])

    small, large = plan("3MB"), plan("100MB")
    assert small.route == "forward" and small.chunk_size < large.chunk_size
    assert small.peak_bytes <= 3e6
    with pytest.raises(MemoryError, match="needs about"):
        plan("100kB")
