"""The budget where samples differ in size, and refusals that come before the work."""

import re

import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads.datasets.ranks import wire_for
from functional_grads.engine.memory import Meter
from tests.support import assert_matches


def ragged():
    model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 1)).double()
    x, lengths = torch.randn(48, 256, 4, dtype=torch.float64), torch.full((48,), 256)
    lengths[:2], lengths[20:24] = 2, 100
    grads = [
        torch.autograd.grad(model(a[:n]).sum(), model.parameters())
        for a, n in zip(x, lengths, strict=True)
    ]
    norms = torch.stack([torch.cat([g.flatten() for g in row]).norm() for row in grads])
    return *fg.make_pure(model), x, lengths, norms


@pytest.mark.parametrize(
    "cut", [lambda x, n: x[:, : n.max()], lambda x, n: x[torch.arange(256) < n[:, None]]]
)
def test_later_samples_that_are_larger_stay_inside_the_budget(cut):
    f, params, x, lengths, expected = ragged()
    memory = 3 * 10**6
    transform = fg.per_sample_grad(
        lambda p, x, n: f(p, cut(x, n)).sum(), reduce=fg.reduce.norm(), memory=memory
    )
    with Meter() as meter:
        assert_matches(transform(params, x, lengths), expected)
    assert meter.main.peak <= memory
    assert fg.explain(transform)(params, x, lengths).route == "factored"


def test_later_images_that_are_larger_get_smaller_chunks_of_pixels():
    f, params = fg.make_pure(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 64)).double())
    items, memory = [torch.randn(n, 4, dtype=torch.float64) for n in (2, 300)], 4 * 10**6

    def norms(**options):
        fn = lambda p, x: f(p, x[0]).sin().sum(0, keepdim=True)  # noqa: E731
        return fg.pixel_jacobian(fn, in_dims=(None, "items"), reduce=fg.reduce.norm(), **options)

    with Meter() as meter:
        found = norms(memory=memory)(params, items)
    assert meter.main.peak <= memory
    assert_matches(found, norms(chunk_size=1)(params, items))


@pytest.mark.parametrize("in_dims", [0, "items"])
@pytest.mark.parametrize("first", [2, 4000])
def test_a_row_that_cannot_fit_is_stopped_near_the_budget(first, in_dims):
    def loss(w, n):
        h = w.expand(int(n[0]), -1)
        for _ in range(40):
            h = h.sin()
        return h.sum()

    sizes, memory = torch.tensor([first, 4000]), 10**6
    transform = fg.per_sample_grad(loss, in_dims=(None, in_dims), memory=memory)
    with Meter() as meter, pytest.raises(MemoryError, match="one row"):
        transform(torch.ones(16), sizes if in_dims == 0 else list(sizes))
    assert meter.main.peak < 1.5 * memory


def test_a_gram_matrix_that_cannot_fit_is_refused_after_one_evaluation():
    f, params = fg.make_pure(nn.Conv2d(1, 2, 3))
    calls = []
    gram = fg.pixel_jacobian(lambda *a: calls.append(0) or f(*a), reduce=fg.reduce.gram())
    with pytest.raises(MemoryError, match=r"TB.*`pixels=`.*cross_gram") as error:
        gram(params, torch.randn(1, 1, 700, 700))
    assert len(calls) == 1 and "stream" not in str(error.value)


def test_fields_that_cannot_fit_get_advice_that_they_can_follow():
    fields = fg.receptive_field_grad(nn.Conv2d(1, 1, 41))
    with pytest.raises(MemoryError, match="stream") as error:
        fields(torch.zeros(()).expand(1, 1, 20_000, 20_000))
    assert "reduce" not in str(error.value)


@pytest.mark.parametrize("words", ["not enough memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_other_words_for_running_out_of_memory(words):
    failures = []

    def largest(row):
        if not failures:
            failures.append(words)
            raise RuntimeError(words)
        return row.max()

    x = torch.randn(4, 3, dtype=torch.float64)
    transform = fg.per_sample_grad(lambda x: x.square().sum(), reduce=fg.reduce.map(largest))
    assert_matches(transform(x), 2 * x.amax(1))
    assert failures


@pytest.mark.parametrize(
    ("backends", "device", "wire"),
    [
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cuda:nccl", "cpu", "cuda:3"),
    ],
)
def test_tensors_travel_on_a_device_that_the_group_has_a_backend_for(
    backends, device, wire, monkeypatch
):
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    assert wire_for(backends, torch.device(device)) == torch.device(wire)


def test_the_memory_that_an_error_names_is_enough():
    blocks = (nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 8)) for _ in range(16))
    (f, params), x = fg.make_pure(nn.Sequential(*blocks)), torch.randn(1, 512, 8)

    def total(memory):
        clipped = fg.reduce.clipped_sum(1.0)
        return fg.per_sample_grad(lambda *a: f(*a).sum(), reduce=clipped, memory=memory)(params, x)

    with pytest.raises(MemoryError) as error:
        total("2MB")
    assert_matches(total(re.search(r"about ([\d.]+ MB),", str(error.value))[1]), total(None))


def test_a_new_length_near_a_known_one_is_not_measured():
    (f, params), runs = fg.make_pure(nn.Linear(3, 3)), []
    norms = fg.per_sample_grad(lambda *a: runs.append(0) or f(*a).sum(), reduce=fg.reduce.norm())
    norms(params, torch.randn(4, 16, 3))
    for count, length, evaluations in [(4, 20, 1), (7, 9, 1), (4, 200, 2)]:
        runs.clear()
        norms(params, torch.randn(count, length, 3))
        assert len(runs) == evaluations
