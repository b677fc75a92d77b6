"""A plan's estimate of the peak, and the trimming that keeps the host's memory near it."""

import threading

import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads.engine import budget
from functional_grads.engine.meter import Meter
from tests.support.classifier import classifier, reductions

needs_glibc = pytest.mark.skipif(budget._trim() is None, reason="the allocator is not glibc's")


def convnet(device):
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 1)]
    return nn.Sequential(*layers).to(device)


def assert_estimated(route, transform, *args):
    plan = fg.explain(transform)(*args)
    with torch.no_grad(), Meter() as meter:
        result = transform(*args)
    assert result is not None and plan.route == route
    assert 0.9 < plan.peak_bytes / (meter.main.peak - meter.main.live) < 1.3


@pytest.mark.parametrize("name", ["rows", "norm", "project", "gram", "clipped", "moments"])
def test_the_peak_across_samples(name, device):
    f, params = fg.make_pure(convnet(device))
    transform = fg.per_sample_grad(
        lambda p, x: f(p, x).square().sum(), reduce=reductions(params)[name], chunk_size=8
    )
    assert_estimated("factored", transform, params, torch.randn(40, 3, 16, 16, device=device))


def test_the_peak_across_pixels(device):
    f, params = fg.make_pure(convnet(device))
    x = torch.randn(1, 3, 24, 24, device=device)
    norms = fg.pixel_jacobian(lambda p, x: f(p, x).softmax(-1), reduce=fg.reduce.norm())
    assert_estimated("factored", norms, params, x)
    columns = fg.pixel_jacobian(lambda t: f(params, x * t.prod()), chunk_size=2)
    assert_estimated("forward", columns, torch.rand(6, device=device))


def test_the_peak_of_patches_and_fields(device):
    model, x = convnet(device), torch.randn(1, 3, 96, 96, device=device)
    patches = [fg.at[:, :, i : i + 8, 40:48] for i in (10, 30, 50, 70)]
    assert_estimated("cone", fg.input_patch_grad(model, patches, chunk_size=2), x)
    # Small enough that the peak comes once the result exists, so that it can be subtracted.
    assert_estimated("cone", fg.receptive_field_grad(model, chunk_size=256), x[..., :32, :32])


def test_a_plan_stops_after_the_first_chunks_and_leaves_no_trace(capsys):
    task, calls, mapped = classifier(64, dropout=0.5), [], []
    task.model.register_forward_hook(lambda *_: calls.append(None))
    before = torch.get_rng_state()
    for reduce in (fg.reduce.moments(), fg.reduce.map(mapped.append)):
        transform = fg.per_sample_grad(task.loss, reduce=reduce, chunk_size=2, progress=True)
        fg.explain(transform)(*task.args)
    assert len(calls) < 12 and not mapped
    assert torch.equal(torch.get_rng_state(), before)
    assert capsys.readouterr().err == ""


@needs_glibc
def test_pages_are_handed_back_only_under_a_budget(monkeypatch):
    trimmed = threading.Event()
    monkeypatch.setattr(budget, "_trim", lambda: lambda pad: trimmed.set())
    threads, during = threading.active_count(), []

    def loss(x):
        during.append(threading.active_count() - threads)
        assert not during[-1] or trimmed.wait(60)
        return x.sum()

    x = torch.ones(2, 3)
    fg.per_sample_grad(loss)(x)
    assert set(during) == {0} and not trimmed.is_set()
    fg.per_sample_grad(loss, memory="1GB")(x)
    assert during[-1] == 1 and trimmed.is_set()


@needs_glibc
def test_the_watcher_ends_with_an_error_and_between_streamed_chunks():
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        fg.per_sample_grad(lambda x: 1 / 0, memory="1GB")(torch.ones(2))
    assert threading.active_count() == threads
    rows = fg.stream(fg.per_sample_grad(torch.sum, memory="1GB", chunk_size=1))
    assert [threading.active_count() for _ in rows(torch.ones(2, 3))] == [threads] * 2
