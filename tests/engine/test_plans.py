"""A plan's peak is an upper estimate, by a measure that is not the package's own meter."""

import threading

import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads import trees
from tests.engine.test_resident_memory import peak_bytes
from tests.support.classifier import classifier, reductions


def convnet(device):
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 1)]
    return nn.Sequential(*layers).to(device)


def assert_estimated(route, transform, *args):
    plan = fg.explain(transform)(*args)
    with torch.no_grad():
        peak, result = peak_bytes(lambda: transform(*args))
    peak -= sum(tensor.nbytes for tensor in trees.tensors(result))
    assert plan.route == route
    assert 0.9 < plan.peak_bytes / peak < 4


@pytest.mark.parametrize("name", ["rows", "norm", "project", "gram", "clipped", "moments"])
def test_the_peak_across_samples(name, device="cpu"):
    f, params = fg.make_pure(convnet(device))
    transform = fg.per_sample_grad(
        lambda p, x: f(p, x).square().sum(), reduce=reductions(params)[name], chunk_size=8
    )
    assert_estimated("factored", transform, params, torch.randn(40, 3, 16, 16, device=device))


def test_the_peak_across_pixels(device="cpu"):
    f, params = fg.make_pure(convnet(device))
    x = torch.randn(1, 3, 24, 24, device=device)
    norms = fg.pixel_jacobian(lambda p, x: f(p, x).softmax(-1), reduce=fg.reduce.norm())
    assert_estimated("factored", norms, params, x)
    columns = fg.pixel_jacobian(lambda t: f(params, x * t.prod()), chunk_size=2)
    assert_estimated("forward", columns, torch.rand(6, device=device))


def test_the_peak_of_patches_and_fields(device="cpu"):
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


def test_the_thread_that_trims_the_heap_ends_with_an_error_and_between_streamed_chunks():
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        fg.per_sample_grad(lambda x: 1 / 0, memory="1GB")(torch.ones(2))
    assert threading.active_count() == threads
    rows = fg.stream(fg.per_sample_grad(torch.sum, memory="1GB", chunk_size=1))
    assert [threading.active_count() for _ in rows(torch.ones(2, 3))] == [threads] * 2
