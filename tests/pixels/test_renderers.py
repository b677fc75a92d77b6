"""Renderers and warps, written with no thought of forward mode."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage import data

import functional_grads as fg
from benchmarks.pixel_workloads import renderer, simulator
from functional_grads.engine.memory import Meter
from tests.pixels.common import jacobian, method_of
from tests.pixels.silhouette import Silhouette
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian")


@pytest.mark.parametrize("options", [{}, {"custom": True}, {"hook": True}])
def test_discs(options, device):
    render, alpha = renderer(device, 16, dtype=torch.float64, **options)
    assert_matches(fg.pixel_jacobian(render)(alpha), jacobian(render, alpha))
    assert method_of(fg.pixel_jacobian(render), alpha) == (
        "transposed" if "hook" in options else "dual"
    )


@pytest.mark.parametrize("chunk_size", ["auto", 1, 5, None])
def test_silhouette_is_evaluated_once_for_pose_and_shape(chunk_size, device):
    render = Silhouette(device)
    pose = render.vertices.new_tensor([0.3, -0.2, 0.1, 0.05, -0.1, 0.2])
    shape = torch.randn(50).to(pose)
    transform = fg.pixel_jacobian(render, (0, 1), chunk_size=chunk_size)
    transform(pose, shape)  # a first call also learns what the function needs
    render.calls = 0
    found = transform(pose, shape)
    assert render.calls == 1
    assert_matches(found, jacobian(render, (pose, shape)))
    assert method_of(transform, pose, shape) == "transposed"


def test_silhouette_along_one_angle(device):
    render = Silhouette(device)
    axis, shape = render.vertices.new_tensor([1, 0.5, 0.2, 0, 0, 0]), torch.randn(50).double()

    def turn(angle):
        return render(angle * axis, shape.to(device))

    angle = axis.new_tensor(0.4)
    assert_matches(fg.pixel_jacobian(turn)(angle), jacobian(turn, angle))
    assert method_of(fg.pixel_jacobian(turn), angle) == "dual"


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_warps_of_a_photograph(mode, device):
    photo = torch.tensor(data.astronaut() / 255, device=device).permute(2, 0, 1)[None, :, ::8, ::8]

    def warp(theta):
        grid = F.affine_grid(theta[None], [1, 3, 9, 9], align_corners=False)
        return F.grid_sample(photo, grid, mode, align_corners=False)

    theta = photo.new_tensor([[0.9, 0.31, 0.1], [-0.27, 1.1, 0.03]])
    assert_matches(fg.pixel_jacobian(warp)(theta), jacobian(warp, theta))
    assert method_of(fg.pixel_jacobian(warp), theta) == "transposed"

    def zoom(scale):
        return warp(scale * theta)

    one = theta.new_ones(())
    assert_matches(fg.pixel_jacobian(zoom)(one), jacobian(zoom, one))
    assert method_of(fg.pixel_jacobian(zoom), one) == "dual"


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("inputs", "chunk_size"), [(1, 1), (4, 1), (4, 2), (4, "auto")])
def test_columns_and_aux_belong_to_one_evaluation(inputs, chunk_size, threads, device, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: threads)
    own, calls = np.random.default_rng(), []

    def fn(x):
        calls.append(None)
        noise = torch.tensor(own.random((20, inputs)) + random.random() + len(calls), device=device)
        matrix = F.dropout(noise, 0.5)
        return matrix @ x, matrix

    x = torch.ones(inputs, dtype=torch.float64, device=device)
    transform = fg.pixel_jacobian(fn, has_aux=True, chunk_size=chunk_size)
    assert_matches(*transform(x))
    calls.clear()
    assert_matches(*transform(x))
    assert len(calls) == 1 or threads > 1  # beside other threads, a first draw starts `fn` again


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("inputs", [1, 2])
def test_errors_surface_and_leave_nothing_behind(error, inputs):
    def fn(x):
        x.sin()
        raise error("from the renderer")

    x = torch.ones(inputs)
    with pytest.raises(error, match="from the renderer"):
        fg.pixel_jacobian(fn)(x)
    assert not x.requires_grad
    assert not torch.overrides.has_torch_function((x,))
    with torch.autograd.forward_ad.dual_level():  # refused if a level had been left open
        pass


def test_a_function_that_changes_its_input(device):
    def fn(x):
        return x.mul_(3).sin() * torch.arange(4, device=device)

    x = torch.ones(1, dtype=torch.float64, device=device)
    assert_matches(fg.pixel_jacobian(fn)(x), jacobian(lambda x: fn(x.clone()), x))
    assert x.item() == 1


@pytest.mark.parametrize("inputs", [1, 3])
def test_a_simulation_keeps_nothing_of_its_steps(inputs):
    def peak(steps):
        simulate, rates = simulator(steps=steps, size=24)
        transform = fg.pixel_jacobian(lambda x: simulate(rates * x) ** 3)
        transform(x := torch.ones(inputs))
        with Meter() as meter:
            transform(x)
        return meter.main.peak

    assert peak(12) < 1.2 * peak(3)
