"""`diagonal()`, `sparse()` and `diagonal_estimate()`, against dense Jacobians from the loop."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.cones.networks import Lambda, UNet, convolutions, random_network, trained
from tests.cones.test_hazards import Reverse
from tests.support import assert_matches, flat_rows, loop_jacobian

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian ")
diagonal, sparse, estimate = fg.reduce.diagonal, fg.reduce.sparse, fg.reduce.diagonal_estimate


def dense(fn, x, create_graph=False):
    """`(outputs, inputs)`, a backward pass for each row."""
    x = x if x.requires_grad else x.clone().requires_grad_()
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    return torch.stack(
        [torch.autograd.grad(y, x, **options)[0].flatten() for y in fn(x.clone()).flatten()]
    )


def denoiser(depth=3, width=4, channels=1, norm=nn.Identity):
    layers = [nn.Conv2d(channels, width, 3, padding=1), norm(), nn.Tanh()]
    for _ in range(depth - 2):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.SiLU()]
    return trained(nn.Sequential(*layers, nn.Conv2d(width, channels, 3, padding=1)))


def normed(**options):
    return denoiser(norm=lambda: nn.GroupNorm(2, 4), **options)


def image(*shape):
    return torch.randn(shape, dtype=torch.float64)


def run(fn, x, reduce, route="coloured", **options):
    transform = fg.pixel_jacobian(fn, reduce=reduce, **options)
    assert fg.explain(transform)(x).route == route
    return transform(x)


def assert_is_sparse(matrix, expected):
    assert matrix.layout == torch.sparse_csr
    parts = matrix.crow_indices(), matrix.col_indices(), matrix.values().detach()
    torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True)
    assert matrix.values().ne(0).all()
    assert_matches(matrix.to_dense(), expected)


def tight(fn, x, reduce):
    """A budget that cuts even a test's image into tiles."""
    return max(fg.explain(fg.pixel_jacobian(fn, reduce=reduce))(x).peak_bytes // 4, 60_000)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    layers, x, _ = random_network(5000 + seed, extents=(24, 9, 4))
    x = x[:1] if x.ndim > 3 else x

    def body(x):
        return layers(x)[:, 1:2]

    assert_is_sparse(run(body, x, sparse(), memory=tight(body, x, sparse())), dense(body, x))

    def square(x):
        return x + F.interpolate(body(x.clone()), x.shape[2:])

    assert_matches(
        run(square, x, diagonal(), memory=tight(square, x, diagonal())),
        dense(square, x).diagonal().view_as(x),
    )


def heat(u):
    return u + u * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-2, 1)).tanh()


def walls(u):
    new = u.clone()
    new[1:-1, ..., 1:-1] = (u.diff(2, 0)[:, 1:-1] + u.diff(dim=1).diff()[1:-1]).sin()
    new[0] = 0.5
    new[:, -1] = new[:, -2]
    return new


def circular():
    convs = [nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular") for _ in range(2)]
    return trained(nn.Sequential(convs[0], nn.Tanh(), convs[1]))


def channels_last():
    return Lambda(lambda x, net: net(x.movedim(-1, 1)).movedim(1, -1), denoiser(channels=2))


def weight_normed():
    return trained(nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 3, padding=1)))


LOCAL = {
    "periodic": (lambda: lambda u: heat(heat(u)), (11, 13)),
    "walls": (lambda: lambda u: walls(walls(u)), (9, 8)),
    "circular": (circular, (2, 2, 17)),
    "channels last": (channels_last, (1, 9, 8, 2)),
    "no batch axis": (lambda: denoiser(channels=2), (2, 9, 8)),
    "unet": (lambda: Lambda(lambda x, net: net(x)[:, :1] * x, trained(UNet())), (1, 3, 8, 6)),
    "weight norm": (weight_normed, (1, 1, 7, 7)),
    "pointwise": (lambda: torch.relu, (3, 5)),
    "identity": (lambda: lambda x: x, (5,)),
    "flipped": (lambda: lambda x: x * x.flip(0), (9,)),
    "transposed": (lambda: lambda x: heat(x).transpose(0, 1), (7, 7)),
    "joined": (lambda: lambda x: torch.cat([x[1:], x[:1]]) * x, (12,)),
    "detached statistic": (lambda: lambda x: heat(x) / x.detach().std(), (8, 7)),
    "branches": (lambda: lambda x: heat(x) if heat(x).sum() > 0 else -heat(x), (8, 7)),
}


@pytest.mark.parametrize("memory", [None, 40_000], ids=["whole", "tiles"])
@pytest.mark.parametrize("name", LOCAL)
def test_local_functions(name, memory):
    build, shape = LOCAL[name]
    fn, x = build(), image(*shape)
    expected = dense(fn, x)
    assert_matches(run(fn, x, diagonal(), memory=memory), expected.diagonal().view(shape))
    assert_is_sparse(run(fn, x, sparse(), memory=memory), expected)


@pytest.mark.parametrize(("reduce", "passes"), [(diagonal, 16), (sparse, 49)])
def test_the_passes_do_not_depend_on_the_size(reduce, passes):
    transform = fg.pixel_jacobian(denoiser(), reduce=reduce(), chunk_size=1)
    for side in (16, 45):  # three convolutions in each backward pass, and two in the forward pass
        assert len(convolutions(transform, image(2, 1, side, side))) // 3 in range(
            passes, passes + 4
        )


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (normed, "group_norm"),
        (lambda: Lambda(lambda x: x * x.mean((2, 3), keepdim=True)), "mean"),
        (lambda: Lambda(lambda x: torch.fft.fft2(x).real * x), "fft2"),
        (lambda: Lambda(lambda x, net: net(Reverse.apply(x)), denoiser()), "Reverse"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"in_dims": 0, "memory": "20MB"}, {"chunk_size": None}])
def test_other_functions_go_row_by_row_and_warn_once(build, cause, options):
    fn, x = build(), image(1, 1, 6, 5)
    expected = dense(fn, x)
    with pytest.warns(UserWarning, match=f"diagonal_estimate.*{cause}") as caught:
        found = fg.pixel_jacobian(fn, reduce=diagonal(), **options)(x)
        matrix = fg.pixel_jacobian(fn, reduce=sparse(), **options)(x)
    assert len(caught) == 1
    assert_matches(found, expected.diagonal().view_as(x))
    assert_is_sparse(matrix, expected)


def test_a_nan_spreads_as_in_the_loop():
    model, x = denoiser(), image(1, 1, 9, 9)
    x[0, 0, 0, 0] = torch.nan
    with pytest.warns(UserWarning, match="NaN"):
        matrix = fg.pixel_jacobian(model, reduce=sparse())(x)
    assert_matches(matrix.to_dense(), dense(model, x))


@pytest.mark.parametrize("shape", [(3, 2, 7, 6), (40, 2, 2, 2), (0, 2, 7, 6)])
def test_in_dims_batches_and_streams(shape):
    model, x = denoiser(channels=2), image(*shape)
    f, params = fg.make_pure(model)
    each = x.shape[1:].numel()
    blocks = torch.cat([x.new_zeros(0, each), *[dense(model, one[None]) for one in x]])
    both = {"diagonal": diagonal(), "sparse": sparse(), "norm": fg.reduce.norm()}
    transform = fg.pixel_jacobian(f, 1, in_dims=(None, 0), reduce=both)
    results = [transform(params, x)]
    if len(x):
        results.append(fg.over_batches(transform, x.split(len(x) // 2 + 1))(params))
        assert fg.check(transform)(params, x).ok
    for found in results:
        assert_matches(found["diagonal"], blocks.view(-1, each, each).diagonal(0, 1, 2).view_as(x))
        assert_matches(found["norm"], blocks.norm(dim=1).view_as(x))
        assert_is_sparse(found["sparse"], blocks)
    chunked = fg.pixel_jacobian(f, 1, in_dims=(None, 0), reduce=sparse(), chunk_size=100)
    for rows, part in fg.stream(chunked)(params, x):
        assert_is_sparse(part, blocks[rows])


def test_small_samples_share_their_passes_only_where_they_run_alike():
    model, x, shifts = denoiser(), image(4, 1, 9, 9), torch.tensor([0, 0, 0, 3])

    def shifted(x, shift):
        return model(x.roll(int(shift), 3))

    transform = fg.pixel_jacobian(shifted, in_dims=0, reduce=diagonal(), chunk_size=3)
    for own in (shifts, shifts * 0):
        each = [
            dense(lambda x, n=n: shifted(x, n), one[None]) for one, n in zip(x, own, strict=True)
        ]
        assert_matches(transform(x, own), torch.stack(each).diagonal(0, 1, 2).view_as(x))
    plan = fg.explain(fg.pixel_jacobian(model, in_dims=0, reduce=diagonal()))(x)
    assert plan.route == "coloured" and plan.chunk_size == len(x)


@pytest.mark.parametrize("reduce", [diagonal(), estimate(8)], ids=repr)
def test_under_vmap(reduce):
    transform, x = fg.pixel_jacobian(denoiser(), reduce=reduce), image(2, 1, 1, 6, 6)
    found, expected = torch.vmap(transform)(x), transform(x[1])
    assert_matches(getattr(found, "value", found)[1], getattr(expected, "value", expected))


def test_chosen_pixels_several_outputs_and_aux():
    model, x = denoiser(), image(1, 1, 10, 9)
    expected, index = dense(model, x), fg.at[0, 0, [9, 2, 2, 6], [0, 3, 3, 3]]
    chosen = torch.arange(90).view_as(x)[index]
    assert_matches(run(model, x, diagonal(), pixels=index), expected.diagonal()[chosen])
    assert_is_sparse(run(model, x, sparse(), pixels=index), expected[chosen])

    def pair(x):
        return {"fine": model(x), "coarse": F.avg_pool2d(x, 3)}, x.sum()

    found, aux = run(lambda x: (pair(x)[0], x[0, 0, 0]), x, sparse(), has_aux=True)
    assert_is_sparse(found["fine"], expected)
    assert_is_sparse(found["coarse"], dense(lambda x: pair(x)[0]["coarse"], x))
    assert_matches(aux, x[0, 0, 0])


def test_sparse_rows_for_parameters():
    model = trained(nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 1)))
    (f, params), ids = fg.make_pure(model), torch.tensor([[1, 4], [4, 4], [0, 8]])
    rows = flat_rows(loop_jacobian(model(ids).sum((1, 2)), dict(model.named_parameters())))
    losses = fg.per_sample_grad(lambda p, ids: f(p, ids).sum(), reduce=sparse(), chunk_size=2)
    assert_is_sparse(losses(params, ids), rows)
    pixels = fg.pixel_jacobian(lambda p: f(p, ids).sum((1, 2)), reduce=sparse())
    assert_is_sparse(pixels(params), rows)


@pytest.mark.parametrize("build", [denoiser, normed])
@pytest.mark.parametrize("options", [{}, {"in_dims": 0}, {"pixels": fg.at[:, 0, [1, 1, 5]]}])
@pytest.mark.parametrize("reduce", [diagonal, sparse])
def test_gradients_of_the_result(build, options, reduce):
    model, x = build(), image(2, 1, 6, 5).requires_grad_()
    rows = torch.arange(60).view_as(x)[options.get("pixels", ...)].flatten()
    expected = dense(model, x, create_graph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if build is normed else "error")
        found = fg.pixel_jacobian(model, reduce=reduce(), **options)(x)
    if reduce is diagonal:
        found, expected = found.flatten(), expected.diagonal()[rows]
    else:
        expected = expected.view(60, 2, 30).sum(1) if "in_dims" in options else expected[rows]
        found = found.to_dense()
    weights, wrt = torch.randn_like(expected), [x, *model.parameters()]
    grads = [
        torch.autograd.grad((own.square() * weights).sum(), wrt, materialize_grads=True)
        for own in (found, expected)
    ]
    assert_matches(*grads)


@pytest.mark.parametrize("reduce", [diagonal(), estimate(16)], ids=repr)
def test_sure_as_a_loss_under_torch_func(reduce):
    model, x = denoiser(), image(2, 1, 7, 7)
    f, params = fg.make_pure(model)

    def sure(params):
        found = fg.pixel_jacobian(f, 1, in_dims=(None, 0), reduce=reduce)(params, x)
        return (f(params, x) - x).square().sum() + 2 * getattr(found, "value", found).sum()

    params = {name: value.detach().requires_grad_() for name, value in params.items()}
    by_autograd = torch.autograd.grad(sure(params), list(params.values()))
    assert_matches(list(torch.func.grad(sure)(params).values()), list(by_autograd))
    along = {name: torch.randn_like(value) for name, value in params.items()}
    ends = [sure({k: v.detach() + h * along[k] for k, v in params.items()}) for h in (1e-6, -1e-6)]
    slope = sum((g * v).sum() for g, v in zip(by_autograd, along.values(), strict=True))
    assert_matches(slope, (ends[0] - ends[1]) / 2e-6, 1e-6)


def test_a_large_image_goes_in_tiles_inside_the_budget():
    model, x = denoiser(), image(1, 1, 100, 100)
    transform = fg.pixel_jacobian(model, reduce=diagonal(), memory="1MB")
    plan = fg.explain(transform)(x)
    assert plan.route == "coloured" and plan.chunk_size < x.numel() and plan.peak_bytes <= 1e6
    assert_matches(transform(x), fg.pixel_jacobian(model, reduce=diagonal())(x))


@pytest.mark.parametrize("reduce", [diagonal, estimate])
def test_refusals(reduce):
    x = image(1, 1, 12, 12)
    with pytest.raises(ValueError, match=r"input is \(1, 1, 12, 12\).*output \(1, 1, 6, 6\)"):
        fg.pixel_jacobian(nn.AvgPool2d(2), reduce=reduce())(x)
    f, params = fg.make_pure(denoiser())
    with pytest.raises(ValueError, match="argnums=1"):
        fg.pixel_jacobian(f, reduce=reduce())(params, x)
    with pytest.raises(TypeError, match="pixel_jacobian"):
        fg.per_sample_grad(torch.sum, reduce=reduce())(x)


def mixing():
    matrix = image(300, 300) / 17
    return lambda x: (x.flatten(1) @ matrix).tanh().view_as(x)


@pytest.mark.parametrize(
    ("build", "shape"),
    [(normed, (1, 1, 18, 18)), (lambda: normed(channels=3), (1, 3, 10, 10)), (mixing, (1, 300))],
)
def test_the_estimate_is_unbiased_and_its_error_honest(build, shape):
    fn, x, seeds = build(), image(*shape), range(40)
    exact = dense(fn, x).diagonal().view(shape)
    with torch.no_grad():
        found = [fg.pixel_jacobian(fn, reduce=estimate(16, seed))(x) for seed in seeds]
    values, stderr = map(torch.stack, zip(*found, strict=True))
    errors = values - exact
    scores = errors.mean(0) / (errors.std(0) / len(seeds) ** 0.5)
    assert scores.square().mean() < 1.4 and scores.mean().abs() < 0.3
    assert 0.9 < (errors.abs() <= 2 * stderr).double().mean() < 0.99
    assert 0.85 < errors.square().sum() / stderr.square().sum() < 1.2


def test_the_estimate_beats_plain_random_signs():
    model, x = normed(), image(1, 1, 20, 20)
    matrix = dense(model, x)
    plain = (matrix.square().sum() - matrix.diagonal().square().sum()) / 64
    value = run(model, x, estimate(), "probes").value
    assert (value.flatten() - matrix.diagonal()).square().sum() < plain / 4


def test_the_estimate_does_not_depend_on_chunks_or_batches():
    model, x = normed(), image(5, 1, 9, 9)

    def transform(fn=model, **options):
        return fg.pixel_jacobian(fn, in_dims=0, reduce=estimate(8), **options)

    expected = transform()(x)
    assert_matches(transform(chunk_size=2)(x), expected)
    assert_matches(fg.over_batches(transform(), x.split(2))(), expected)
    disagreeing = transform(lambda x: model(x) if x[0, 0, 0, 0] > 0 else model(x) + 1)
    assert_matches(disagreeing(x), expected)


def test_estimates_of_few_pixels_are_exact_and_one_probe_has_no_error_bar():
    model, x = normed(), image(1, 1, 6, 6)
    value, stderr = fg.pixel_jacobian(model, reduce=estimate())(x)
    assert_matches(value, dense(model, x).diagonal().view_as(x))
    assert stderr.max() < 1e-9
    assert fg.pixel_jacobian(model, reduce=estimate(1))(x).stderr.isinf().all()


def test_an_estimate_does_not_probe_a_backward_that_is_not_linear():
    def clipped(x):
        y = heat(x)
        y.register_hook(lambda grad: grad.clamp(min=0))
        return y

    x = image(6, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = fg.pixel_jacobian(clipped, reduce=estimate(8))(x).value
    assert any("not for each probe" in str(own.message) for own in caught)
    assert_matches(value, dense(clipped, x).diagonal().view_as(x))
