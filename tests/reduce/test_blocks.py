"""`gram` with a metric, blocks and traces, on every route, against dense rows."""

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_jacobian
from tests.support.classifier import classifier
from tests.support.metrics import KINDS, dense_gram, metric_and_matrix

from .test_metrics import EveryForm

AXES = [
    {},
    {"block": 0},
    {"block": 1},
    {"block": -1},
    {"trace": 0},
    {"trace": 1},
    {"block": 1, "trace": 0},
    {"block": 0, "trace": 2},
    {"block": 1, "trace": 2},
]


def rows_of(model, x, **options):
    output, params = model(x), dict(model.named_parameters())
    if not options:
        return flat_rows(loop_jacobian(output.flatten(), params)).view(*output.shape, -1)
    rows = [
        torch.autograd.grad(pixel, list(params.values()), **options) for pixel in output.flatten()
    ]
    return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).view(
        *output.shape, -1
    )


def small(count=5):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Linear(4, 2)).double()
    return model, torch.randn(count, 2, 6, dtype=torch.float64)


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_blocks_and_traces_in_every_way(axes):
    model, x = small()
    f, params = fg.make_pure(model)
    metric, matrix = metric_and_matrix("inverse", params)
    rows = rows_of(model, x)
    reduce = {"gram": fg.reduce.gram(metric=metric, **axes), "flat": fg.reduce.flat()}
    expected = {"gram": dense_gram(rows, matrix, **axes), "flat": rows}
    for options in [
        {},
        {"chunk_size": 2},
        {"chunk_size": None},
        {"in_dims": (None, 0)},
        {"in_dims": (None, 0), "chunk_size": 7},
        {"mode": "forward"},
    ]:
        assert_matches(fg.pixel_jacobian(f, reduce=reduce, **options)(params, x), expected)
    for options in [
        {"in_dims": (None, 0)},
        {"mode": "forward"},
        {"mode": "forward", "in_dims": (None, 0)},
    ]:
        alone = fg.pixel_jacobian(f, reduce=reduce["gram"], **options)
        assert_matches(alone(params, x), expected["gram"])
        assert_matches(fg.over_batches(alone, x.split(2))(params), expected["gram"])
        assert fg.check(alone)(params, x).ok
    assert fg.explain(alone)(params, x).route == "forward"


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_form_of_rows_gives_blocks(kind):
    model, ids = EveryForm().double(), torch.randint(9, (3, 5))
    f, params = fg.make_pure(model)
    metric, matrix = metric_and_matrix(kind, params)
    rows = rows_of(model, ids)[:, :3]
    reduce = {
        "blocks": fg.reduce.gram(metric=metric, block=1),
        "all": fg.reduce.gram(metric=metric),
    }
    expected = {"blocks": dense_gram(rows, matrix, block=1), "all": dense_gram(rows, matrix)}
    for in_dims, chunk_size in [(None, 4), ((None, 0), "auto")]:
        options = {"pixels": fg.at[:, :3], "in_dims": in_dims, "chunk_size": chunk_size}
        transform = fg.pixel_jacobian(f, reduce=reduce, **options)
        assert_matches(transform(params, ids), expected)
    assert fg.explain(transform)(params, ids).route == "factored"


def test_blocks_of_wide_layers_come_from_their_factors():
    model = nn.Sequential(nn.Embedding(60, 50), nn.Linear(50, 70), nn.Tanh(), nn.Linear(70, 2))
    model, ids = model.double(), torch.randint(4, (4, 2))
    f, params = fg.make_pure(model)
    rows = rows_of(model, ids)
    for in_dims, memory in [(None, None), ((None, 0), None), ((None, 0), "400kB")]:
        blocks = fg.pixel_jacobian(
            f, in_dims=in_dims, memory=memory, reduce=fg.reduce.gram(block=2)
        )
        assert_matches(blocks(params, ids), rows @ rows.mT)


def test_the_loop_gives_blocks():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: torch.from_numpy(g.numpy().clip(-0.5, 0.5)))

    model, x = small(2)
    f, params = fg.make_pure(model)
    metric, matrix = metric_and_matrix("kronecker", params)
    reduce = fg.reduce.gram(block=1, metric=metric)
    transform = fg.pixel_jacobian(lambda *a: Clipped.apply(f(*a)), reduce=reduce, chunk_size=2)
    with pytest.warns(UserWarning, match="one row at a time"):
        assert_matches(transform(params, x), dense_gram(rows_of(model, x) / 2, matrix, block=1))
    assert fg.explain(transform)(params, x).route == "loop"


def test_samples_and_cross_products_take_a_metric():
    task = classifier(5)
    metric, matrix = metric_and_matrix("inverse", task.params)
    expected = dense_gram(flat_rows(task.rows()), matrix)
    reduce = [fg.reduce.gram(metric=metric, **axes) for axes in ({}, {"block": 0}, {"trace": 0})]
    reduce = dict(enumerate([*reduce, fg.reduce.gram_estimate(0, metric=metric)]))
    transform = fg.per_sample_grad(task.loss, reduce=reduce, chunk_size=2)
    batches = list(zip(task.x.split(3), task.y.split(3), strict=True))
    for found in (transform(*task.args), fg.over_batches(transform, batches)(task.params)):
        assert_matches([found[0], found[1], found[3].value], [expected] * 3)
        assert_matches(found[2], expected.trace().view(1, 1))
    cross = fg.cross_gram(transform, metric=metric)(*((task.params, *b) for b in batches))
    assert_matches(cross, expected[:3, 3:])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_blocks_of_several_outputs_and_their_stream(mode):
    model, x = small(3)
    f, params = fg.make_pure(model)
    rows = rows_of(model, x)

    def fn(params, x):
        y = f(params, x)
        return {"all": y, "first": 2 * y[..., 0]}, x.sum((1, 2))

    blocks = fg.reduce.gram(block=1)
    options = {"in_dims": (None, 0), "has_aux": True, "chunk_size": 7, "mode": mode}
    transform = fg.pixel_jacobian(fn, reduce=blocks, **options)
    expected = {"all": dense_gram(rows, block=1), "first": dense_gram(2 * rows[:, :, 0], block=1)}
    assert_matches(transform(params, x), (expected, x.sum((1, 2))))
    flat = torch.cat([own.view(-1, 3, 3) for own in expected.values()])
    parts = list(fg.stream(transform)(params, x))
    assert [span.stop for span, _ in parts] == [2, 4, 6, 8, 9]
    assert_matches([part for _, (part, _) in parts], [flat[span] for span, _ in parts])

    batches = fg.over_batches(fg.pixel_jacobian(f, reduce=blocks, mode=mode), x.split(2))
    parts = list(fg.stream(batches)(params))
    assert parts[-1][0].stop == 6
    assert_matches([part for _, part in parts], [flat[span] for span, _ in parts])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("axes", [{}, {"block": 0}, {"block": 1}, {"trace": 1}, AXES[6]], ids=str)
def test_products_are_differentiable(axes, mode):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh()).double()
    (f, params), x = fg.make_pure(model, detach=False), torch.randn(3, 2, 2, dtype=torch.float64)
    metric, matrix = metric_and_matrix("inverse", params)
    dense = dense_gram(rows_of(model, x, create_graph=True), matrix, **axes)
    weights = torch.randn_like(dense)
    expected = torch.autograd.grad((dense * weights).sum(), list(params.values()))
    transform = fg.pixel_jacobian(f, reduce=fg.reduce.gram(metric=metric, **axes), mode=mode)
    for run in (transform, lambda p, x: fg.over_batches(transform, x.split(2))(p)):
        score = (run(params, x) * weights).sum()
        assert_matches(torch.autograd.grad(score, list(params.values())), expected)
        found = torch.func.grad(lambda p, run=run: (run(p, x) * weights).sum())(params)
        assert_matches(list(found.values()), expected)


def test_no_pixels_give_no_blocks():
    model, x = small(2)
    f, params = fg.make_pure(model)
    for pixels, shape in [(fg.at[:, :, :0], (2, 0, 3, 3)), (fg.at[:, :0], (2, 2, 0, 0))]:
        blocks = fg.pixel_jacobian(f, pixels=pixels, reduce=fg.reduce.gram(block=1))
        assert blocks(params, x).shape == shape


def test_axes_that_do_not_fit_are_refused():
    model, x = small(4)
    f, params = fg.make_pure(model)

    def transform(fn=f, **axes):
        return fg.pixel_jacobian(fn, reduce=fg.reduce.gram(**axes))

    with pytest.raises(TypeError, match="`block` is True"):
        fg.reduce.gram(block=True)
    with pytest.raises(ValueError, match=r"`block` is 3.*\(4, 3, 2\)"):
        transform(block=3)(params, x)
    with pytest.raises(ValueError, match="not the axis of `block`"):
        transform(block=2, trace=-1)(params, x)
    with pytest.raises(ValueError, match="differ along that axis"):
        transform(lambda *a: (f(*a), f(*a)[:, :2]), block=1)(params, x)
    with pytest.raises(ValueError, match="axis of the batches"):
        fg.over_batches(transform(block=-3), x.split(2))(params)
    with pytest.raises(ValueError, match="Pad them"):
        fg.over_batches(transform(lambda p, x: f(p, x)[:, : len(x)], trace=1), x.split(3))(params)
    with pytest.raises(ValueError, match="no value for a chunk"):
        fg.stream(transform(trace=1))(params, x)
    both = {"blocks": fg.reduce.gram(block=1), "norms": fg.reduce.norm()}
    with pytest.raises(ValueError, match="Stream it alone"):
        fg.stream(fg.pixel_jacobian(f, reduce=both))(params, x)


@pytest.mark.parametrize("kind", [None, "diagonal", "inverse"])
def test_estimated_blocks_are_positive_and_know_their_error(kind):
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 3, 3)]
    model, x = nn.Sequential(*layers).double(), torch.randn(2, 3, 16, 16, dtype=torch.float64)
    f, params = fg.make_pure(model)
    metric, matrix = metric_and_matrix(kind, params)
    exact = dense_gram(rows_of(model, x), matrix, block=1)

    def transform(reduce, **options):
        return fg.pixel_jacobian(f, in_dims=(None, 0), reduce=reduce, **options)

    estimate = fg.reduce.gram_estimate(1, 64, metric=metric)
    value, stderr = found = transform(estimate)(params, x)
    assert fg.explain(transform(estimate))(params, x).route == "forward"
    assert torch.linalg.eigvalsh(value).min() > 0
    errors = (value - exact) / stderr
    assert (errors.abs() < 2).float().mean() > 0.92 and 0.6 < errors.std() < 1.1
    assert_matches(transform(estimate, chunk_size=5)(params, x), found)
    assert_matches(fg.over_batches(transform(estimate), x.split(1))(params), found)
    streamed = [part.value for _, part in fg.stream(transform(estimate))(params, x)]
    assert_matches(torch.cat(streamed), value.view(-1, 3, 3))
    norms = transform(fg.reduce.norm_estimate(64, metric=metric))(params, x).value
    assert_matches(value.diagonal(dim1=3, dim2=4), norms.square().movedim(1, 3))
