"""`memory=` holds by a measure that is not the package's meter: the allocator's own events."""

from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import functional_grads as fg
from tests.support import assert_matches


def peak_bytes(call):
    """The most that the CPU allocator held during the call, above what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)), result


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()]
    return nn.Sequential(*layers, nn.Conv2d(16, 2, 1)).double()


def images(count, side):
    return torch.randn(count, 3, side, side, dtype=torch.float64)


def sample_norms(**options):
    f, params = fg.make_pure(convolutions())
    norms = fg.per_sample_grad(lambda p, x: f(p, x).sin().sum(), reduce=fg.reduce.norm(), **options)
    return norms, (params, images(64, 24))


def pixel_norms(**options):
    f, params = fg.make_pure(nn.Sequential(convolutions(), nn.GroupNorm(1, 2).double()))
    return fg.pixel_jacobian(f, reduce=fg.reduce.norm(), **options), (params, images(1, 12))


def patches(**options):
    boxes = [
        fg.at[:, :, i : i + 16, j : j + 16] for i in range(8, 450, 64) for j in (8, 99, 222, 400)
    ]
    return fg.input_patch_grad(convolutions(), boxes, **options), (images(1, 512),)


def test_the_measure_sees_a_temporary_and_its_release():
    peak, _ = peak_bytes(lambda: [torch.ones(250_000).sum() for _ in range(3)])
    assert 1_000_000 <= peak < 1_010_000


@pytest.mark.parametrize(
    ("build", "budget"),
    [(sample_norms, 16_000_000), (pixel_norms, 3_000_000), (patches, 4_000_000)],
)
def test_a_first_call_stays_in_a_budget_that_it_would_exceed(build, budget):
    def measure(**options):
        torch.manual_seed(0)
        transform, args = build(**options)
        peak, result = peak_bytes(lambda: transform(*args))
        parts = result if isinstance(result, list) else [result]
        return peak - sum(part.nbytes for part in parts), result

    unbounded, expected = measure()
    bounded, found = measure(memory=budget)
    assert bounded <= budget < unbounded
    assert_matches(found, expected)
