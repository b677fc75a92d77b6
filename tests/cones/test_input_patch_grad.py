"""`input_patch_grad`: indices, trees, routes, composition and bad input."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads.ops import Convolution
from tests.support import assert_matches

from .networks import convolutions, cropped, small_stem, trained

PATCH = fg.at[:, :, 21:26, 33:37]


@pytest.fixture
def model(device):
    return trained(small_stem(), device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 61, 67, dtype=torch.float64, device=device)


def mask(*shape):
    chosen = torch.zeros(shape, dtype=torch.bool)
    chosen[..., 7:11, 60:] = torch.rand(*shape[:-2], 4, 7, generator=torch.Generator()) > 0.5
    return chosen


@pytest.mark.parametrize(
    "patch",
    [
        fg.at[..., -5:, :3],
        fg.at[1, :, 3:12:4, -9:-2:3],
        fg.at[:, [2, 0], 58:99, 4],
        fg.at[-1, 0, -61, 66],
        fg.at[None, 0, ..., None, 4:6, 4:6],
        fg.at[[0, 1], :, [3, 5], [-60, 9]],
        fg.at[:, :, torch.tensor([[4], [6]]), torch.tensor([1, 2, 2])],
        np.s_[:, 1:, np.int64(3) : np.int64(5), np.array([3, 1])],
        fg.at[:, :, mask(61, 67)],
        fg.at[0, :, mask(61, 67).numpy()],
        mask(2, 3, 61, 67),
    ],
)
def test_any_index(patch, model, x):
    transform = fg.input_patch_grad(model, patch)
    assert_matches(transform(x), cropped(model, x, patch))
    assert fg.explain(transform)(x).route == "cone"


def test_the_work_does_not_depend_on_the_image(model, device):
    transform = fg.input_patch_grad(model, PATCH)
    pixel = torch.ones((), dtype=torch.float64, device=device)
    small, huge = (convolutions(transform, pixel.expand(1, 3, n, n)) for n in (64, 2**20))
    assert small == huge != []


def test_a_sparse_cotangent_narrows_the_cone(model, x):
    cotangent = torch.zeros_like(model(x))
    cotangent[1, 0, 6, 8] = 2
    dense, sparse = (fg.input_patch_grad(model, PATCH, cotangent=c) for c in (None, cotangent))
    assert_matches(sparse(x), cropped(model, x, PATCH, cotangent))
    work = [sum(shape.numel() for shape in convolutions(t, x)) for t in (dense, sparse)]
    assert work[1] < work[0] / 3
    cotangent.zero_()
    assert not sparse(x).any()


@pytest.mark.parametrize(
    ("head", "full_passes"),
    [
        (lambda h: F.adaptive_avg_pool2d(h, 1).flatten(1) * 2, 0),
        (lambda h: h.mean((2, 3)).log_softmax(1)[:, 0], 1),
        (lambda h: F.cross_entropy(h.amax((2, 3)), h.new_zeros(2, dtype=torch.long)), 1),
        (lambda h: h.flatten(2).sort().values.cumsum(2).sin(), 1),
    ],
)
def test_a_global_head_goes_back_through_the_cone_alone(head, full_passes, model, x):
    def fn(x):
        return head(model(x))

    transform = fg.input_patch_grad(fn, PATCH)
    assert_matches(transform(x), cropped(fn, x, PATCH))
    wide = [shape for shape in convolutions(transform, x) if shape[-1] in (67, 34, 17)]
    assert len(wide) <= 3 * full_passes


def test_a_view_of_features_that_leave_some_input_unread(x, device):
    conv = nn.Conv2d(3, 2, 2, stride=4).double().to(device)

    def fn(x):
        return conv(x.sin()).view(2, -1).softmax(1)[:, 83]

    assert_matches(fg.input_patch_grad(fn, PATCH)(x), cropped(fn, x, PATCH))


def test_a_small_aux_value_does_not_cost_a_forward_pass(model, x):
    transform = fg.input_patch_grad(lambda x: (model(x), x.mean()), PATCH, has_aux=True)
    assert convolutions(transform, x) == convolutions(fg.input_patch_grad(model, PATCH), x)
    assert_matches(transform(x), (cropped(model, x, PATCH), x.mean()))


def test_training_on_an_aux_value(model, x):
    _, loss = fg.input_patch_grad(
        lambda x: (y := model(x), y.square().mean()), PATCH, has_aux=True
    )(x)
    leaves = list(model.parameters())
    assert_matches(*(torch.autograd.grad(y, leaves) for y in (loss, model(x).square().mean())))


def test_a_cone_that_fails_steps_down_with_a_warning(model, x, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no kernel for this window")

    monkeypatch.setattr(Convolution, "forward", refuse)
    with pytest.warns(Warning, match="no kernel for this window"):
        assert_matches(fg.input_patch_grad(model, PATCH)(x), cropped(model, x, PATCH))


def test_check_can_fail(model, x, monkeypatch):
    forward, backward = Convolution.forward, Convolution.backward
    with monkeypatch.context() as patched:
        patched.setattr(Convolution, "forward", lambda *args: 1.01 * forward(*args))
        assert not fg.check(fg.input_patch_grad(model, PATCH))(x).ok
    monkeypatch.setattr(Convolution, "backward", lambda *args: [1.01 * backward(*args)[0]])
    assert not fg.check(fg.receptive_field_grad(model))(x).ok


def test_an_empty_batch(model, x):
    assert fg.input_patch_grad(model, PATCH)(x[:0]).shape == (0, 3, 5, 4)


def test_a_stream_notices_weights_that_change_under_it(model, x, always_cone):
    patches = [PATCH, fg.at[:, :, :2, :2]]
    stream = fg.stream(fg.input_patch_grad(model, patches, chunk_size=1))(x)
    next(stream)
    with torch.no_grad():
        model[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed"):
        next(stream)


def test_a_budget_stops_work_on_the_whole_input(model, x):
    with pytest.raises(MemoryError, match="needs"):
        fg.input_patch_grad(lambda x: model(F.group_norm(x, 1)), PATCH, memory=100_000)(x)


def test_global_throughout_is_one_ordinary_pass(x, device):
    def block():
        return nn.Conv2d(3, 3, 3), nn.GroupNorm(1, 3), nn.ReLU(inplace=True)

    model = trained(nn.Sequential(*block(), *block(), nn.Conv2d(3, 2, 1)), device)
    transform = fg.input_patch_grad(model, PATCH)
    with pytest.warns(UserWarning, match="group_norm"):
        assert_matches(transform(x), cropped(model, x, PATCH))
    assert len(convolutions(transform, x)) == 6
    assert fg.explain(transform)(x).route == "crop"


@pytest.mark.parametrize("chunk_size", [1, 2, None, "auto"])
def test_many_patches(chunk_size, model, x, always_cone):
    patches = [fg.at[:, :, i : i + 3, j : j + 3] for i, j in [(0, 0), (1, 1), (30, 64), (58, 9)]]
    patches += [fg.at[0, 1, 40:49, 5], mask(2, 3, 61, 67), patches[0]]
    transform = fg.input_patch_grad(model, patches, chunk_size=chunk_size)
    expected = cropped(model, x, patches)
    assert_matches(transform(x), expected)
    if chunk_size in (1, 2):
        assert max(shape[0] for shape in convolutions(transform, x)) == 2 * chunk_size
    for rows, results in fg.stream(transform)(x):
        assert_matches(results, expected[rows])
    assert rows.stop == len(patches)


def test_patches_that_cover_the_image_cost_one_pass(model, x):
    patches = [fg.at[:, :, i : i + 9, j : j + 9] for i in range(0, 60, 4) for j in range(0, 60, 4)]
    transform = fg.input_patch_grad(model, patches)
    assert_matches(transform(x), cropped(model, x, patches))
    assert len(convolutions(transform, x)) == 6
    assert fg.explain(transform)(x).route == "crop"


def test_a_budget_cuts_a_large_patch_into_tiles(model, x):
    patch = fg.at[:, :, 1:60, 2:66]
    transform = fg.input_patch_grad(model, patch, memory=150_000)
    assert_matches(transform(x), cropped(model, x, patch))
    assert max(shape.numel() for shape in convolutions(transform, x)) < x.numel() / 4
    assert fg.explain(transform)(x).peak_bytes <= 150_000
    with pytest.raises(MemoryError, match="memory"):
        fg.input_patch_grad(model, patch, memory=1000)(x)


def test_tree_outputs_aux_and_argnums(model, x):
    f, params = fg.make_pure(model)
    weights = torch.randn_like(model(x))

    def fn(params, x, *, gain):
        out = f(params, x)
        tree = {"map": out, "skipped": out.exp(), "more": (gain * out.sin(), out.argmax(1), None)}
        return tree, {"mean": out.mean(), "note": "kept"}

    cotangent = {"map": weights, "skipped": None, "more": (2.0, None, None)}
    transform = fg.input_patch_grad(fn, PATCH, 1, cotangent=cotangent, has_aux=True)
    got, aux = transform(params, x, gain=3)
    assert_matches(got, cropped(lambda x: model(x) * weights + 6 * model(x).sin(), x, PATCH))
    assert type(aux["mean"]) is torch.Tensor and aux["note"] == "kept"
    assert_matches(aux["mean"], model(x).mean())
    everything = fg.input_patch_grad(fn, PATCH, 1, has_aux=True)(params, x, gain=1)[0]
    assert_matches(everything, cropped(lambda x: (y := model(x)) + y.exp() + y.sin(), x, PATCH))
    assert fg.check(transform)(params, x, gain=3).ok


def test_several_arguments(model, x):
    y = torch.randn_like(x)
    got = fg.input_patch_grad(lambda x, y: model(x * y["a"]), PATCH, (0, 1))(x, {"a": y})
    expected = cropped(lambda x: model(x * y), x, PATCH), cropped(lambda y: model(x * y), y, PATCH)
    assert_matches(got, (expected[0], {"a": expected[1]}))


def test_a_patch_that_no_output_reads(x):
    assert not fg.input_patch_grad(lambda x: x[..., :5, :5].sin(), PATCH)(x).any()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_with_gradients_switched_off(context, model, x):
    expected = cropped(model, x, PATCH)
    with context():
        for patch in (PATCH, fg.at[...]):
            got = fg.input_patch_grad(model, patch)(x.clone())
            assert not got.requires_grad
            assert_matches(got if patch is PATCH else got[PATCH], expected)


def test_composition(model, x):
    x, patch = x[:1, :, :12, :12].clone(), fg.at[0, 0, 3:5, 4:6]
    ours = fg.input_patch_grad(model, patch)

    def plain(x):
        return torch.func.grad(lambda x: model(x).sum())(x)[patch]

    assert_matches(torch.func.jacfwd(ours)(x), torch.func.jacfwd(plain)(x))
    assert_matches(torch.func.jacrev(ours)(x), torch.func.jacrev(plain)(x))
    stack = torch.stack([x, -x])
    assert_matches(torch.vmap(ours)(stack), torch.vmap(plain)(stack))
    assert_matches(*(torch.func.grad(lambda x, g=g: g(x).square().sum())(x) for g in (ours, plain)))


@pytest.mark.parametrize("tail", [torch.sin, lambda h: F.group_norm(h, 1)])
def test_backward_through_the_result(tail, model, x):
    x.requires_grad_()
    cotangent = torch.randn_like(model(x)).requires_grad_()
    leaves = [x, cotangent, *model.parameters()]
    (whole,) = torch.autograd.grad(tail(model(x)), x, cotangent, create_graph=True)
    expected = torch.autograd.grad(whole[PATCH].square().sum(), leaves)
    got = fg.input_patch_grad(lambda x: tail(model(x)), PATCH, cotangent=cotangent)(x)
    assert all(leaf.grad is None for leaf in leaves)
    got.square().sum().backward()
    assert_matches([leaf.grad for leaf in leaves], list(expected))


@pytest.mark.parametrize(
    ("patch", "error", "message"),
    [
        (fg.at[:, :, 5:5, :], ValueError, "empty"),
        (fg.at[:, :, 100:132], ValueError, "empty"),
        (torch.zeros(2, 3, dtype=torch.bool), ValueError, "empty"),
        ([], ValueError, "empty"),
        (fg.at[:, :, 61], IndexError, "61, which is out of range on axis 2"),
        (fg.at[:, [0, -4]], IndexError, "-4, which is out of range"),
        (fg.at[0, 0, 0, 0, 0], IndexError, "too many"),
        (fg.at[[0, 1], [0, 1, 2]], IndexError, "broadcast"),
        (torch.ones(61, 67, dtype=torch.bool), IndexError, "mask of shape"),
        (fg.at[..., ::-1], ValueError, "step"),
        (fg.at[..., 1.5], TypeError, "no index"),
        ([PATCH, fg.at[5, :]], IndexError, r"patch\[1\]"),
    ],
)
def test_a_bad_patch_is_refused_before_the_function_runs(patch, error, message, x):
    with pytest.raises(error, match=message):
        fg.input_patch_grad(pytest.fail, patch)(x)


def test_other_bad_input(model, x):
    f, params = fg.make_pure(model)
    with pytest.raises(TypeError, match="argnums=1"):
        fg.input_patch_grad(f, PATCH)(params, x)
    with pytest.raises(TypeError, match="int64"):
        fg.input_patch_grad(model, PATCH)(x.long())
    with pytest.raises(ValueError, match="chunk_size"):
        fg.input_patch_grad(model, PATCH, chunk_size=0)
    with pytest.raises(ValueError, match="cotangent"):
        fg.input_patch_grad(model, PATCH, cotangent=x)(x)
    with pytest.raises(ValueError, match="does not depend"):
        fg.input_patch_grad(lambda _: model(x), PATCH)(x)
    with pytest.raises(TypeError, match="has_aux"):
        fg.input_patch_grad(model, PATCH, has_aux=True)(x)


def test_the_functions_own_error_surfaces_as_itself(model, x):
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        fg.input_patch_grad(model, PATCH)(x[:, :2])
    with pytest.raises(ZeroDivisionError):
        fg.input_patch_grad(lambda x: model(x) * (1 // 0), PATCH)(x)


def test_a_mask_of_bytes_is_a_mask(model, x):
    mask = torch.rand(x.shape[2:], device=x.device) < 0.01
    expected = cropped(model, x, fg.at[..., mask])
    assert_matches(fg.input_patch_grad(model, fg.at[..., mask.byte()])(x), expected)
