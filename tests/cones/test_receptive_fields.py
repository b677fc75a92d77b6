"""`receptive_field` and `receptive_field_grad`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches

from .networks import UNet, pasted, random_network, small_stem, trained, whole_gradients
from .test_hazards import Reverse


def resnet50_trunk(models):
    """As published, which strides in each block's first convolution; torchvision's does not."""
    model = models.resnet50()
    for stage in (model.layer2, model.layer3, model.layer4):
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    return nn.Sequential(*list(model.children())[:-2])


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda models: models.alexnet().features, 195),
        (lambda models: models.vgg16().features, 212),
        (resnet50_trunk, 483),
    ],
    ids=["alexnet", "vgg16", "resnet50"],
)
def test_published_figures_with_no_values_at_all(build, size):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model, x = build(models).eval(), torch.empty(1, 3, 4096, 224)
    field = fg.receptive_field(model)(x)
    assert (field.size, field.stride) == ((size, size), (32, 32))
    assert field.made_global_by == (None, None)


def test_the_field_is_the_support_of_true_gradients():
    model = nn.Sequential(
        nn.Conv2d(1, 2, (3, 5), (2, 1), (1, 0)),
        nn.AvgPool2d(2),
        nn.Conv2d(2, 1, 3, padding=2, dilation=(2, 1)),
    )
    x = torch.randn(1, 1, 60, 40, requires_grad=True)
    field = fg.receptive_field(model)(x)
    (grad,) = torch.autograd.grad(model(x)[0, 0, 7, 9], x)
    hits = grad[0, 0].nonzero()
    first = [o + i * s for o, i, s in zip(field.offset, (7, 9), field.stride, strict=True)]
    assert hits.amin(0).tolist() == first
    assert tuple((hits.amax(0) - hits.amin(0) + 1).tolist()) == field.size


def test_upsampling_has_a_fractional_stride():
    field = fg.receptive_field(nn.Upsample(scale_factor=(2, 1)))(torch.empty(1, 1, 9, 9))
    assert (field.size, field.stride, field.offset) == ((1, 1), (0.5, 1), (0, 0))


@pytest.mark.parametrize(
    ("tail", "causes"),
    [
        (lambda h: F.adaptive_avg_pool2d(h, 1).flatten(1), ("adaptive_avg_pool2d",) * 2),
        (lambda h: F.group_norm(h, 1).relu(), ("group_norm",) * 2),
        (lambda h: h * h.mean(3, keepdim=True), (None, "mean")),
        (lambda h: h / h.max(), ("max",) * 2),
        (lambda h: F.pad(h, (0, 0, 1, 1), "circular"), ("circular pad", None)),
        (lambda h: torch.cat([h[..., -1:], h], 3), (None, "cat")),
        (lambda h: h.sort(2).values, ("sort",) * 2),
    ],
)
def test_global_axes_name_their_operation(tail, causes):
    conv, x = nn.Conv2d(3, 2, 3), torch.randn(1, 3, 12, 14)

    def fn(x):
        return tail(conv(x))

    field = fg.receptive_field(fn)(x)
    assert field.made_global_by == causes
    assert field.size == tuple(n if c else 3 for n, c in zip((12, 14), causes, strict=True))
    with pytest.raises(ValueError, match=next(filter(None, causes))):
        fg.receptive_field_grad(fn)(x)


def test_an_unknown_operation_is_not_run():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.GroupNorm(1, 2), nn.Conv2d(2, 2, 3))
    field = fg.receptive_field(model)(torch.zeros(()).expand(1, 3, 2**20, 2**20))
    assert field.made_global_by == ("group_norm", "group_norm")


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed, device):
    model, x, _ = random_network(1000 + seed, extents=(24, 9, 5), wraps=False)
    model, x = model.to(device), x.to(device)
    transform = fg.receptive_field_grad(model, chunk_size=[7, None, "auto"][seed % 3])
    assert_matches(pasted(transform(x), x.shape), whole_gradients(model, x))
    assert fg.explain(transform)(x).route == "cone"


@pytest.mark.parametrize("channels", ["sum", "each"])
@pytest.mark.parametrize("build", [small_stem, UNet])
def test_shapes_origins_and_channels(build, channels, device):
    model = trained(build(), device)
    x = torch.randn(2, 3, 10, 8, dtype=torch.float64, device=device)
    out, field = model(x), fg.receptive_field(model)(x)
    result = fg.receptive_field_grad(model, channels=channels)(x)
    lead = out.shape if channels == "each" else out[:, 0].shape
    assert result.values.shape == (*lead, 3, *field.size)
    assert result.origins.device == x.device
    assert result.origins[2, 1].tolist() == [
        field.offset[0] + 2 * field.stride[0],
        field.offset[1] + field.stride[1],
    ]
    assert_matches(pasted(result, x.shape), whole_gradients(model, x, channels))


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: h.sin() if h.mean() > 0 else h.cos().mul_(2),
        lambda h: h / h.detach().std(),
        lambda h: F.dropout(h, 0.5),
        lambda h: h.abs().add(0.1).log(),
    ],
    ids=["branch", "detached statistics", "dropout", "singular at zero"],
)
def test_functions_that_need_real_values(middle, device):
    conv = nn.Conv2d(2, 2, 3, padding=1).double().to(device)
    x = torch.randn(1, 2, 7, 6, dtype=torch.float64, device=device)

    def fn(x):
        return conv(middle(conv(x))).tanh()

    torch.manual_seed(0)
    expected = whole_gradients(fn, x)
    torch.manual_seed(0)
    transform = fg.receptive_field_grad(fn, chunk_size=5)
    assert_matches(pasted(transform(x), x.shape), expected)
    assert fg.explain(transform)(x).route == "cone"


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.05, 0.05)


def with_hook(h):
    h.register_hook(lambda grad: grad.clamp(min=0))
    return h


@pytest.mark.parametrize("middle", [Reverse.apply, Step.apply, with_hook])
def test_a_backward_of_the_users_is_obeyed_by_the_loop(middle, device):
    conv = nn.Conv2d(2, 2, 3).double().to(device)
    x = torch.randn(1, 2, 7, 8, dtype=torch.float64, device=device)

    def fn(x):
        return conv(middle(conv(x)))

    assert fg.receptive_field(fn)(x).size == (5, 5)
    with pytest.warns(UserWarning, match="loop"):
        result = fg.receptive_field_grad(fn)(x)
    assert_matches(pasted(result, x.shape), whole_gradients(fn, x))


def test_nan_goes_exactly_as_far_as_in_autograd(device):
    conv = nn.Conv1d(1, 1, 3).double().to(device)
    x = torch.randn(1, 1, 30, dtype=torch.float64, device=device)
    x[0, 0, 14] = torch.nan

    def fn(x):
        return conv(conv(x).sin())

    expected = torch.stack([row[:, i : i + 5] for i, row in enumerate(whole_gradients(fn, x)[0])])
    got = fg.receptive_field_grad(fn)(x).values[0]
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_stream_check_and_argnums(device):
    model = trained(small_stem(), device)
    f, params = fg.make_pure(model)
    x = torch.randn(2, 3, 13, 9, dtype=torch.float64, device=device)
    transform = fg.receptive_field_grad(f, 1, chunk_size=5)
    whole = transform(params, x)
    origins = whole.origins.flatten(0, 1).repeat(2, 1)
    seen = 0
    for rows, part in fg.stream(transform)(params, x):
        assert (rows.start, rows.stop) == (seen, min(seen + 5, 24))
        assert_matches(part.values, whole.values.flatten(0, 2)[rows])
        assert torch.equal(part.origins, origins[rows])
        seen = rows.stop
    assert seen == 24
    assert fg.check(transform)(params, x).ok


def test_a_budget_cuts_the_forward_pass_too(device):
    model = trained(small_stem(), device)
    x = torch.randn(1, 3, 80, 48, dtype=torch.float64, device=device)
    tight, free = (fg.receptive_field_grad(model, memory=memory) for memory in (100_000, None))
    assert_matches(tight(x).values, free(x).values)
    assert fg.explain(tight)(x).peak_bytes < fg.explain(free)(x).peak_bytes / 4
    with pytest.raises(MemoryError, match="one position's cone needs"):
        fg.receptive_field_grad(model, memory=2000)(x)


def test_differentiating_the_result(device):
    model = trained(small_stem(), device)
    x = torch.randn(1, 3, 8, 8, dtype=torch.float64, device=device, requires_grad=True)
    wrt = [x, model[0].weight]
    rows = [torch.autograd.grad(y, x, create_graph=True)[0] for y in model(x).sum(1).flatten()]
    expected = torch.autograd.grad(torch.stack(rows).square().sum(), wrt)

    def penalty(x):
        return fg.receptive_field_grad(model, chunk_size=3)(x).values.square().sum()

    assert_matches(torch.autograd.grad(penalty(x), wrt), expected)
    assert_matches(torch.func.grad(penalty)(x.detach()), expected[0])
    stack = torch.stack([x, 2 * x]).detach()
    assert_matches(torch.vmap(penalty)(stack), torch.stack([penalty(one) for one in stack]))


def test_an_empty_batch_gives_no_rows():
    result = fg.receptive_field_grad(nn.Conv2d(3, 2, 3))(torch.zeros(0, 3, 6, 7))
    assert (result.values.shape, result.origins.shape) == ((0, 4, 5, 3, 3, 3), (4, 5, 2))


@pytest.mark.parametrize(
    ("fn", "x", "error", "message"),
    [
        (torch.sin, torch.zeros(4, 4), ValueError, "channels-first"),
        (torch.sin, torch.zeros(1, 1, 4, dtype=torch.long), TypeError, "int64"),
        (lambda x: (x, x), torch.zeros(1, 1, 4), TypeError, "one tensor"),
        (torch.Tensor.detach, torch.zeros(1, 1, 4), ValueError, "does not depend"),
        (lambda x: x.permute(0, 2, 3, 1), torch.zeros(1, 2, 4, 4), ValueError, "channels-first"),
        (lambda x: x - x.mean(0), torch.zeros(2, 1, 4), ValueError, "samples"),
    ],
)
def test_bad_input(fn, x, error, message):
    with pytest.raises(error, match=message):
        fg.receptive_field_grad(fn)(x)


def test_bad_options():
    with pytest.raises(ValueError, match="channels"):
        fg.receptive_field_grad(torch.sin, channels="mean")
    f, params = fg.make_pure(nn.Conv1d(1, 1, 3))
    for transform in (fg.receptive_field, fg.receptive_field_grad):
        with pytest.raises(TypeError, match="argnums=1"):
            transform(f)(params, torch.zeros(1, 1, 5))
