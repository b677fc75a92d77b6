"""A custom backward or hook is transposed only where its operations show it to be linear."""

import warnings

import pytest
import torch

import functional_grads as fg
from tests.pixels import backwards
from tests.pixels.common import jacobian, method_of
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian", "ignore:There is a performance")


def with_inputs(fn, count, device):
    """`fn` as a new function of one number, for dual numbers, or of three."""
    point = torch.tensor([0.3, 0.9, -0.4], dtype=torch.float64, device=device)
    return (lambda x: fn(point * x)), point.new_ones(count)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", backwards.LINEAR)
def test_linear_backward_runs_forward(name, count, device):
    fn, x = with_inputs(backwards.LINEAR[name], count, device)
    assert_matches(fg.pixel_jacobian(fn)(x), jacobian(fn, x))
    means = "dual" if count == 1 and "hook" not in name else "transposed"
    assert method_of(fg.pixel_jacobian(fn), x) == means


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", backwards.NOT_LINEAR)
def test_other_backward_steps_down_with_one_warning(name, count, device):
    inner, named = backwards.NOT_LINEAR[name]
    fn, x = with_inputs(inner, count, device)
    with pytest.warns(UserWarning, match=f'9 backward passes.*{named}.*mode="forward"') as caught:
        found = fg.pixel_jacobian(fn)(x)
    assert_matches(found, jacobian(fn, x))
    assert sum("pixel_jacobian" in str(warning.message) for warning in caught) == 1


def test_reverse_mode_is_quiet(device):
    fn, x = with_inputs(backwards.NOT_LINEAR["clip"][0], 3, device)
    assert_matches(fg.pixel_jacobian(fn, mode="reverse")(x), jacobian(fn, x))


@pytest.mark.parametrize("name", ["NumPy", "kernel"])
def test_forced_forward_tabulates_an_opaque_backward(name, device):
    fn, x = with_inputs(backwards.NOT_LINEAR[name][0], 3, device)
    transform = fg.pixel_jacobian(fn, mode="forward")
    with pytest.warns(UserWarning, match="may differ"):
        assert_matches(transform(x), jacobian(fn, x))
    assert method_of(transform, x)


def test_forced_forward_takes_a_clip_where_it_does_not_bite(device):
    fn, x = with_inputs(backwards.NOT_LINEAR["clip"][0], 3, device)
    unclipped, _ = with_inputs(backwards.through(lambda g, x: g * x), 3, device)
    with pytest.warns(UserWarning, match="may differ.*clamp"):
        assert_matches(fg.pixel_jacobian(fn, mode="forward")(x), jacobian(unclipped, x))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return backwards.in_numpy(grad, grad.new_ones(()))


class DoubledBothWays(Doubled):
    @staticmethod
    def jvp(ctx, tangent):
        return 2 * tangent


def test_forced_forward_on_a_large_opaque_backward_needs_its_jvp(device):
    ramp = torch.linspace(0, 1, 10_000, dtype=torch.float64, device=device)
    x = ramp.new_ones(2)

    def forced(function):
        return fg.pixel_jacobian(lambda x: function.apply(ramp * x[0] + x[1]), mode="forward")

    refused = pytest.raises(RuntimeError, match=r"`Doubled`.*too large.*`jvp`")
    with pytest.warns(UserWarning, match="may differ"), refused:
        forced(Doubled)(x)
    with pytest.warns(UserWarning, match="may differ"):
        assert_matches(forced(DoubledBothWays)(x), 2 * torch.stack([ramp, ramp**0], 1))


def test_a_jvp_that_disagrees_with_its_backward_is_not_used(device):
    class Reversed(DoubledBothWays):
        @staticmethod
        def backward(ctx, grad):
            return -grad

    fn, x = with_inputs(Reversed.apply, 1, device)
    assert_matches(fg.pixel_jacobian(fn)(x), jacobian(fn, x))


def test_a_backward_with_no_derivative_steps_down(device):
    from torchvision.ops import roi_align

    image = torch.randn(1, 1, 6, 6, dtype=torch.float64, device=device)
    boxes = image.new_tensor([[0, 0.5, 0.5, 4, 4]])

    def fn(x):
        return roi_align((image * x[0] + x[1]).sin(), boxes, 3)

    x = image.new_ones(2)
    with pytest.warns(UserWarning, match="roi_align"):
        assert_matches(fg.pixel_jacobian(fn)(x), jacobian(fn, x))


def test_a_nan_that_reverse_mode_masks_steps_down(device):
    hidden = torch.tensor([[False, True], [True, True]], device=device)

    def fn(x):
        return torch.outer(x, x).masked_fill(hidden, -torch.inf).softmax(1)

    x = torch.rand(2, dtype=torch.float64, device=device)
    with pytest.warns(UserWarning, match="NaN"):
        assert_matches(fg.pixel_jacobian(fn)(x), jacobian(fn, x))


def test_sum_takes_one_pass_only_if_the_backward_is_linear(device):
    for fn, route in ((backwards.LINEAR["masked"], True), (backwards.NOT_LINEAR["clip"][0], False)):
        fn, x = with_inputs(fn, 3, device)
        weights = torch.randn(9, dtype=x.dtype, device=device)
        transform = fg.pixel_jacobian(fn, reduce=fg.reduce.sum(weights))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_matches(transform(x), weights @ jacobian(fn, x))
            assert (fg.explain(transform)(x).route == "summed") == route
