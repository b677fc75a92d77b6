"""Cones that start from the output's end, and what is said when there is no cone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import functional_grads as fg
from tests.support import assert_matches

from .networks import Lambda, UNet, convolutions, cropped, trained

PATCH, PIXEL = fg.at[:, :, 40:46, 50:54], fg.at[0, 1, 70, 33]


@pytest.fixture
def x(device):
    return torch.randn(1, 3, 128, 96, dtype=torch.float64, device=device)


def layers(count, inputs=8):
    return [
        nn.Sequential(nn.Conv2d(n, 8, 3, padding=1), nn.Tanh())
        for n in [inputs] + [8] * (count - 1)
    ]


def widest(transform, *args):
    return max(shape[-1] for shape in convolutions(transform, *args))


@pytest.mark.parametrize("tail", [nn.Identity(), nn.Flatten(2)])
def test_a_one_hot_cotangent_narrows_a_whole_patch(tail, x):
    model = trained(nn.Sequential(*layers(2, 3), tail), x.device)
    cotangent = torch.zeros(1, 8, 128, 96, dtype=x.dtype, device=x.device)
    cotangent[PIXEL] = 2
    transform = fg.input_patch_grad(model, ..., cotangent=tail(cotangent))
    assert_matches(transform(x), cropped(model, x, ..., tail(cotangent)))
    assert widest(transform, x) < 10


def test_a_function_that_picks_one_pixel_narrows_a_whole_patch(x):
    model = trained(nn.Sequential(*layers(2, 3), Lambda(lambda y: y[PIXEL])), x.device)
    transform = fg.input_patch_grad(model, ...)
    assert_matches(transform(x), cropped(model, x, ...))
    assert widest(transform, x) < 10


@pytest.mark.parametrize("poison", [0.0, torch.nan])
def test_one_pixels_row_needs_no_pass_over_the_image(poison, device):
    model = trained(nn.Sequential(*layers(3, 3)), device).requires_grad_(False)
    x = torch.randn(1, 3, 400, 400, dtype=torch.float64, device=device)
    x[0, 0, 200, 200] = poison
    transform, expected = (
        fg.pixel_jacobian(model, pixels=PIXEL),
        cropped(lambda x: model(x)[PIXEL], x, ...),
    )
    torch.testing.assert_close(transform(x), expected, equal_nan=True)
    assert (widest(transform, x) < 10) == (poison == 0)


GLOBAL = {
    "adaptive_avg_pool2d": lambda h: h * F.adaptive_avg_pool2d(h, 1).sigmoid(),
    "group_norm": lambda h: F.group_norm(h, 2),
    "softmax": lambda h: h + h.flatten(2).softmax(2).view_as(h),
    "kron": lambda h: torch.kron(h, h.new_ones(1, 1, 1, 1)),
}


@pytest.mark.parametrize("options", [{}, {"memory": "1GB"}])
@pytest.mark.parametrize("before", [1, 5])
@pytest.mark.parametrize("cause", GLOBAL)
def test_one_warning_names_what_ended_the_cone(cause, before, options, x):
    model = trained(nn.Sequential(*layers(before, 3), Lambda(GLOBAL[cause]), *layers(5)), x.device)
    transform = fg.input_patch_grad(model, PATCH, **options)
    with pytest.warns(UserWarning, match=f"`{cause}`") as caught:
        results = transform(x), transform(x)
    assert len(caught) == 1 and ("global" in str(caught[0].message)) == (cause != "kron")
    assert_matches(results, (cropped(model, x, PATCH),) * 2)
    assert fg.explain(transform)(x).route == "crop"


def test_a_global_step_at_the_very_end_leaves_a_cone(x):
    tail = Lambda(lambda h: F.group_norm(h[:, :1], 1).exp())
    model = trained(nn.Sequential(*layers(5, 3), tail), x.device)
    transform = fg.input_patch_grad(model, PATCH)
    assert_matches(transform(x), cropped(model, x, PATCH))
    assert fg.explain(transform)(x).route == "cone"


def test_a_field_that_merely_grows_to_the_image_is_no_cause_for_a_warning(x):
    wide = [nn.Conv2d(3, 3, 3, padding=24, dilation=24) for _ in range(8)]
    model = trained(nn.Sequential(*wide, nn.Tanh()), x.device)
    assert_matches(fg.input_patch_grad(model, PATCH)(x), cropped(model, x, PATCH))


@pytest.mark.parametrize(
    ("middle", "name"), [(GLOBAL["kron"], "kron"), (lambda h: h.sort(1).values, "sort")]
)
def test_an_unknown_operation_is_not_reported_as_global(middle, name, x):
    with pytest.warns(UserWarning, match=f"`{name}` has no footprint"):
        field = fg.receptive_field(middle)(x)
    assert (field.made_global_by, field.unknown) == ((None, None), (name, name))
    assert field.size == x.shape[2:]


def test_a_hook_that_asks_for_a_grad_fn_is_obeyed(x):
    def reverse(module, inputs, out):
        if out.grad_fn is not None:
            out.register_hook(torch.neg)

    model = trained(nn.Sequential(*layers(2, 3)), x.device)
    model[0].register_forward_hook(reverse)
    with pytest.warns(UserWarning, match="grad_fn"):
        assert_matches(fg.input_patch_grad(model, PATCH)(x), cropped(model, x, PATCH))
    row = fg.pixel_jacobian(model, pixels=fg.at[0, 1, 70, :9], mode="reverse")(x)[4]
    assert_matches(row, cropped(lambda x: model(x)[0, 1, 70, 4], x, ...))


def test_the_flops_of_a_cone_can_be_counted(x):
    model = trained(nn.Sequential(*layers(2, 3)), x.device)
    with FlopCounterMode(display=False) as whole:
        model(x)
    with FlopCounterMode(display=False) as cone:
        got = fg.input_patch_grad(model, PATCH)(x)
    assert_matches(got, cropped(model, x, PATCH))
    assert 0 < cone.get_total_flops() < whole.get_total_flops() / 20


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("bilinear", [True, False])
def test_autocast_keeps_the_cone_and_its_dtypes(bilinear, inside, x):
    model, x = trained(UNet(8, bilinear), x.device).float(), x.float()
    target, dtypes = torch.randn(1, 2, 128, 96, device=x.device), []

    def loss(x):
        out = model(x)
        value = F.mse_loss(out, target, reduction="sum")
        dtypes.append((out.dtype, value.dtype))
        return value

    autocast = torch.autocast(x.device.type, torch.bfloat16)
    expected, exact = cropped(autocast(loss), x, PATCH), cropped(loss, x, PATCH)
    transform = fg.input_patch_grad(autocast(loss) if inside else loss, PATCH)
    transform = transform if inside else autocast(lambda x, run=transform: run(x))
    got = transform(x)
    assert dtypes[2] == dtypes[0] != dtypes[1]
    assert (got - expected).norm() < 2 * (exact - expected).norm()  # windows round otherwise
    assert widest(transform, x) < 30
