"""What only a GPU can show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches
from tests.support.classifier import classifier, reductions

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize("name", ["rows", "norm", "dot", "project", "gram", "clipped", "moments"])
def test_a_repeated_call_never_waits_for_the_gpu(name):
    layers = [nn.Conv2d(3, 32, 3), nn.GroupNorm(2, 32), nn.Conv2d(32, 64, 3), nn.Flatten(2)]
    f, params = fg.make_pure(nn.Sequential(*layers, nn.Dropout(), nn.Linear(4, 3)).cuda())
    x = torch.randn(8, 3, 6, 6, device="cuda")
    reduce = reductions(params)[name]
    transform = fg.per_sample_grad(lambda p, x: f(p, x).sin().sum(), reduce=reduce, chunk_size=4)
    torch.manual_seed(0)
    expected = transform(params, x)
    torch.manual_seed(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = transform(params, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(found, expected)


def test_a_real_out_of_memory_error_halves_the_chunk():
    """Memory is taken away after the plan is made, as another process might take it."""
    hoard = []

    def loss(x):
        if hoard == [None]:
            torch.cuda.empty_cache()
            limit = (torch.cuda.memory_reserved() + 2**28) / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(limit)
        hoard.append(None)
        return x.repeat(1, 2**20).sin().mean()

    x = torch.randn(64, 2, device="cuda")
    try:
        assert_matches(fg.per_sample_grad(loss, memory="8GB")(x), x.cos() / 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(hoard) > 4


def test_padded_pooling_of_a_channels_last_input():
    def pooled(x):
        return F.avg_pool2d(x, 3, 1, 1).sin().sum()

    x = torch.randn(2, 4, 5, 6, dtype=torch.float64).to(memory_format=torch.channels_last)
    for transform in (fg.per_sample_grad(pooled), fg.pixel_jacobian(pooled)):
        assert_matches(transform(x.cuda()), torch.func.grad(pooled)(x))


def test_data_parallel_still_moves_its_inputs():
    task = classifier(4, "cuda")
    f, params = fg.make_pure(nn.DataParallel(task.model))
    rows = fg.per_sample_grad(lambda p, x, y: F.cross_entropy(f(p, x), y))(
        params, task.x.cpu(), task.y
    )
    assert_matches(list(rows.values()), list(task.rows().values()))
