"""Functions on which a naive cone would be silently wrong."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import functional_grads as fg
from tests.support import assert_matches

from .networks import cropped, small_stem, trained

PATCH = fg.at[:, :, 11:15, 0:3]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


class Smear(torch.autograd.Function):
    """Local on the way forward and global on the way back."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad + grad.mean()


class Outside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().cpu().numpy() ** 3).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


class Blind(torch.autograd.Function):
    """Never reads its input's values."""

    @staticmethod
    def forward(ctx, x):
        return torch.ones(x.shape, dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad


smear = Smear.apply


def hooked(h):
    h.register_hook(lambda grad: grad / grad.norm())
    return h


def hooked_after_use(h):
    used = h.sin()
    h.flatten(0, 0).sort(1)
    h.register_hook(lambda grad: 3 * grad)
    return used


def scale_without_grad(h):
    with torch.no_grad():
        scale = F.avg_pool2d(h.abs(), 3, 1, 1)
    return h * scale


def write_without_grad(h):
    with torch.no_grad():
        h.mul_(3)
    return h


def same_tensor_without_grad(h):
    with torch.no_grad():
        same = h.contiguous()
    return same


def write_through_view(h):
    h[:, :1].mul_(2)
    return h


def read_view_after_write(h):
    view = h[:, :1]
    h.tanh_()
    return h + view


def write_through_unknown_view(h):
    h.diagonal(dim1=2, dim2=3).zero_()
    return h


def write_under_unknown_view(h):
    view = h.unfold(1, 1, 1)
    h.mul_(2)
    return h + view[..., 0]


def write_through_data(h):
    h.data.clamp_(-0.2, 0.2)
    return h


def write_through_numpy(h):
    h.detach().cpu().numpy()[:, 0] *= 2
    return h


def assign(h):
    before = (2 * h).sin()
    h[:, 0] = h[:, 1] * 2
    return h + before


def fill_a_buffer(h):
    out = h.new_zeros(h.shape)
    out[:, :, 1:] += h[:, :, :-1]
    return out + h


def change_a_constant(h):
    gain = torch.ones(h.shape[-1], dtype=h.dtype, device=h.device)
    h = (h + gain).sin()
    gain += 1
    return h


def change_a_constant_through_data(h):
    gain = h.new_ones(h.shape[-1])
    h = (h + gain).sin()
    gain.data.mul_(0.5)
    return h


def swap_a_weights_data(h):
    weight = torch.linspace(-1, 2, 16, dtype=h.dtype, device=h.device).view(4, 4, 1, 1)
    real, weight.data = weight.data, weight.sign()
    h = F.conv2d(h, weight)
    weight.data = real
    return h


def reuse_an_array(h):
    array = np.zeros((4, 1, 1))
    shift = torch.from_numpy(array)
    for step in (1, 2, 1):
        array[:] = step
        h = (h + shift.to(h.device)).sin()
    return h


def change_a_constant_through_numpy(h):
    shift = torch.ones(4, 1, 1, dtype=h.dtype)
    h = (h + shift.to(h.device)).sin()
    shift.numpy()[:] = 3
    return h


def constant_from_numpy(h):
    return h * torch.from_numpy(np.arange(4.0).reshape(4, 1, 1)).to(h.device)


def write_to_a_saved_tensor(h):
    out = h.sin()
    h.data.clamp_(-0.2, 0.2)
    return out


def write_through_data_of_unknown_view(h):
    h.diagonal(dim1=2, dim2=3).data.zero_()
    return h


def write_through_plus(h):
    (+h).mul_(2)
    return h


def change_shape_in_place(h):
    h = h * 2
    h.unsqueeze_(0)
    return h[0] * h.shape[1]


def inner_gradient(h):
    (grad,) = torch.autograd.grad(h.sin().sum(), h, create_graph=True)
    return grad


def swallow_errors(h):
    try:
        return hooked(h)
    except BaseException:
        return h


def coordinates(h):
    return h * torch.linspace(-1, 1, h.shape[-1], dtype=h.dtype, device=h.device) / h.size(2)


def dynamic_same_padding(h):
    return F.max_pool2d(F.pad(h, (0, -h.shape[3] % 5, -h.shape[2] % 5, 0)), 5)


HAZARDS = {
    "gradient reversal": Reverse.apply,
    "global backward": lambda h: Smear.apply(h),
    "bound apply": smear,
    "numpy function": lambda h: Outside.apply(h) + h,
    "function that reads nothing": lambda h: Blind.apply(h) * h,
    "function behind a global op": lambda h: smear(F.group_norm(h, 1)),
    "function on a copy": lambda h: smear(h) + F.group_norm(h, 1),
    "detach": lambda h: h * h.detach() + h.data,
    "detached statistics": lambda h: (h - h.mean().detach()) / h.detach().std((2, 3), keepdim=True),
    "live statistics": lambda h: h / h.abs().max(),
    "branch": lambda h: h.sin() if h.mean() > 0 else h.cos(),
    "other branch": lambda h: h.sin() if h.mean() < 0 else h.cos(),
    "item": lambda h: (h * h.max().item()).relu_(),
    "weights from the input": lambda h: F.conv2d(h, h[:, :, :3, :3].repeat(2, 1, 1, 1), padding=1),
    "squeeze and excite": lambda h: h * h.mean((2, 3), keepdim=True).sigmoid(),
    "group norm with a skip": lambda h: h + F.group_norm(h.sin(), 2),
    "fixed size": lambda h: F.interpolate(h, (9, 9), mode="bilinear", antialias=True),
    "fourier": lambda h: torch.fft.fft2(h).abs(),
    "complex": lambda h: (h * (1 + 2j)).exp().real,
    "checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=False),
    "torch.func inside": torch.func.grad(lambda h: h.sin().sum()),
    "vmap inside": torch.vmap(torch.sin),
    "dropout": lambda h: F.dropout(h, 0.5),
    "dropout in place": lambda h: F.dropout(h, 0.5, inplace=True),
    "channel dropout": lambda h: F.dropout2d(h, 0.3),
    "alpha dropout": lambda h: F.alpha_dropout(h, 0.5, training=True),
    "noise": lambda h: h + torch.randn_like(h),
    "dropout, then a hook": lambda h: hooked(F.dropout(h, 0.5)),
} | {
    fn.__name__: fn
    for fn in [
        hooked,
        hooked_after_use,
        scale_without_grad,
        write_without_grad,
        same_tensor_without_grad,
        write_through_view,
        read_view_after_write,
        write_through_unknown_view,
        write_under_unknown_view,
        write_through_data,
        write_through_numpy,
        assign,
        fill_a_buffer,
        change_a_constant,
        change_a_constant_through_data,
        swap_a_weights_data,
        reuse_an_array,
        change_a_constant_through_numpy,
        constant_from_numpy,
        write_to_a_saved_tensor,
        write_through_data_of_unknown_view,
        write_through_plus,
        change_shape_in_place,
        inner_gradient,
        swallow_errors,
        coordinates,
        dynamic_same_padding,
    ]
}
KEEP_THE_CONE = {
    "detach", "detached statistics", "branch", "other branch", "item", "checkpoint", "dropout",
    "scale_without_grad", "coordinates", "dynamic_same_padding", "constant_from_numpy",
}  # fmt: skip


@pytest.fixture
def x(device):
    return torch.randn(1, 3, 37, 41, dtype=torch.float64, device=device)


def quietly(transform, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return transform(*args)


def around(hazard, device):
    first = nn.Conv2d(3, 4, 3, padding=1).double().to(device)
    return lambda x: F.avg_pool2d(hazard(first(x) + 0).sin(), 3, 1, 1).square()


@pytest.mark.parametrize("patch", [PATCH, fg.at[...]], ids=["small", "whole"])
@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name, patch, x, device):
    fn = around(HAZARDS[name], device)
    torch.manual_seed(1)
    expected, next_draw = cropped(fn, x, patch), torch.rand(3, device=device)
    torch.manual_seed(1)
    assert_matches(quietly(fg.input_patch_grad(fn, patch), x), expected)
    assert torch.equal(torch.rand(3, device=device), next_draw)
    if name in KEEP_THE_CONE and patch is PATCH:
        assert fg.explain(fg.input_patch_grad(fn, patch))(x).route == "cone"


@pytest.mark.parametrize("kind", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_module_backward_hooks_are_obeyed(kind, x, device):
    model = trained(small_stem(), device)
    getattr(model[4], kind)(lambda module, grads, *_: (grads[0] + grads[0].mean(),))
    assert_matches(quietly(fg.input_patch_grad(model, PATCH), x), cropped(model, x, PATCH))


def test_forward_hooks_change_and_keep_activations(x, device):
    model, kept = trained(small_stem(), device), []
    model[0].register_forward_hook(lambda module, args, out: out * 2)
    model[4].register_forward_hook(lambda module, args, out: kept.append(out))
    transform = fg.input_patch_grad(model, PATCH)
    assert_matches(transform(x), cropped(model, x, PATCH))
    assert_matches(kept[0] + 0, kept[1].detach())
    assert fg.explain(transform)(x).route == "cone"
    x += 1
    with pytest.raises(RuntimeError, match="has_aux"):
        kept[2].sum()


def test_train_mode_batch_norm_is_global_and_left_alone(x, device):
    model = trained(small_stem(), device).train()
    state = copy.deepcopy(model.state_dict())
    got = fg.input_patch_grad(model, PATCH)(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert_matches(got, cropped(model, x, PATCH))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_module(x, device):
    model = trained(nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Conv2d(2, 2, 3)), device)
    transform = fg.input_patch_grad(torch.jit.script(model), PATCH)
    assert_matches(quietly(transform, x), cropped(model, x, PATCH))
    assert quietly(fg.explain(transform), x).route == "crop"


def test_autocast(x, device):
    model, x = small_stem().eval().to(device), x.float()

    def mixed(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x)

    with torch.autocast(x.device.type, torch.bfloat16):
        outside = quietly(fg.input_patch_grad(model, PATCH), x)
    assert_matches(outside, cropped(mixed, x, PATCH), 2e-2)  # windows round otherwise
    torch.testing.assert_close(quietly(fg.input_patch_grad(mixed, PATCH), x), outside)


def test_a_function_that_writes_to_its_input(x, device):
    model, before = trained(small_stem(), device), x.clone()

    def fn(x):
        return model(x.sub_(0.5).mul_(2))

    for patch in (PATCH, fg.at[...]):
        assert_matches(fg.input_patch_grad(fn, patch)(x), cropped(fn, x, patch))
        assert torch.equal(x, before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("row", [12, 17, 30])
def test_nan_and_inf_go_exactly_as_far_as_in_autograd(value, row, x, device):
    fn = around(torch.sin, device)
    x[0, 1, row, 2] = value
    sparse = torch.zeros_like(fn(x))
    sparse[0, 0, 10, 0] = 1
    for cotangent in (None, sparse):
        got = fg.input_patch_grad(fn, PATCH, cotangent=cotangent)(x)
        torch.testing.assert_close(got, cropped(fn, x, PATCH, cotangent), equal_nan=True)


def test_nothing_goes_stale_between_calls(x, device):
    model, gain = trained(small_stem(), device), [1.0]

    def fn(x):
        return model(x * gain[0]).sin()

    transform = fg.input_patch_grad(fn, PATCH)
    for change in [
        lambda: None,
        lambda: model[0].weight.data.mul_(2),
        lambda: model[1].running_mean.add_(0.3),
        lambda: gain.insert(0, 3.0),
        lambda: model.__setitem__(2, nn.Softplus()),
        model.train,
    ]:
        change()
        assert_matches(transform(x), cropped(fn, x, PATCH))
