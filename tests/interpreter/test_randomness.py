"""Random layers: whose draws differ, and which passes must share them."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import functional_grads as fg
from tests.support import assert_matches

WIDTH = 16


def _stochastic_depth(h):
    return h * h.new_empty(h.shape).bernoulli_(0.5)


def _attention(h):
    h = h.view(-1, 1, 4, 4)
    eye = torch.eye(4, device=h.device).expand_as(h)
    return (h * F.scaled_dot_product_attention(0 * eye, eye, eye, dropout_p=0.5)).flatten(1)


# Each multiplies its input by noise that does not depend on it.
NOISE = {
    "dropout": F.dropout,
    "in place": lambda h: F.dropout(h.clone(), inplace=True),
    "channels": lambda h: F.dropout1d(h[..., None])[..., 0],
    "bernoulli_": _stochastic_depth,
    "rand": lambda h: h * torch.rand(h.shape, device=h.device),
    "randn_like": lambda h: h * torch.randn_like(h),
    "empty normal_": lambda h: h * torch.empty(h.shape, device=h.device).normal_(),
    "randperm": lambda h: h * torch.randperm(WIDTH, device=h.device),
    "rsample": lambda h: h * torch.distributions.Normal(torch.zeros_like(h), 1).rsample(),
    "attention": _attention,
    "checkpointed": lambda h: checkpoint(F.dropout, h, use_reentrant=False),
    "rrelu": lambda h: h * F.rrelu(-torch.ones_like(h), training=True),
}
OUTSIDE_TORCH = {
    "python": lambda h: h * random.random(),
    "numpy": lambda h: h * torch.from_numpy(np.random.rand(WIDTH)).to(h),
}


def noisy(noise, device, **options):
    """A transform whose aux is the noise, which is also the weight's gradient for that sample."""

    def loss(params, x):
        h = noise(x * params["w"])
        return h.sum(), h.detach()

    transform = fg.per_sample_grad(loss, has_aux=True, **options)
    params = {"w": torch.ones(WIDTH, device=device)}
    return transform, (params, torch.ones(5, WIDTH, device=device))


def distinct(rows):
    return len({tuple(row.flatten().tolist()) for row in rows})


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(("randomness", "count"), [("different", 5), ("same", 1)])
@pytest.mark.parametrize("name", NOISE)
def test_each_row_belongs_to_the_draw_that_its_sample_saw(
    name, randomness, count, chunk_size, device
):
    torch.manual_seed(1)
    transform, args = noisy(NOISE[name], device, randomness=randomness, chunk_size=chunk_size)
    rows, seen = transform(*args)
    assert_matches(rows["w"], seen)
    assert distinct(seen) == count or (name == "attention" and count > 1 and distinct(seen) > 2)
    assert fg.explain(transform)(*args).route != "loop"


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize(("randomness", "count"), [("different", 5), ("same", 1)])
@pytest.mark.parametrize("name", OUTSIDE_TORCH)
def test_draws_outside_torch(name, randomness, count, device):
    transform, args = noisy(OUTSIDE_TORCH[name], device, randomness=randomness, chunk_size=2)
    rows, seen = transform(*args)
    assert_matches(rows["w"], seen)
    assert distinct(seen) == count


@pytest.mark.parametrize("name", [*NOISE, *OUTSIDE_TORCH])
def test_error(name, device):
    transform, args = noisy({**NOISE, **OUTSIDE_TORCH}[name], device, randomness="error")
    with pytest.raises(RuntimeError, match="randomness"):
        transform(*args)


def test_a_seed_repeats_and_the_next_call_does_not(device):
    transform, args = noisy(F.dropout, device)
    torch.manual_seed(0)
    first, second = transform(*args)[1], transform(*args)[1]
    torch.manual_seed(0)
    assert torch.equal(transform(*args)[1], first)
    assert not torch.equal(second, first)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4, 2, dropout=0.5, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.layer(self.rnn(x)[0])


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_clipped_sum_clips_the_gradient_that_it_measured(chunk_size, device):
    f, params = fg.make_pure(Recurrent().to(device))
    x = torch.randn(1, 3, 4, device=device).expand(5, 3, 4)

    def call(reduce):
        torch.manual_seed(0)
        transform = fg.per_sample_grad(
            lambda p, x: f(p, x).sin().sum(), reduce=reduce, chunk_size=chunk_size
        )
        assert fg.explain(transform)(params, x).route != "loop"
        return transform(params, x)

    rows, norms = call(None), call(fg.reduce.norm())
    assert distinct(norms) == 5
    scales = (0.1 / norms).clamp(max=1)
    expected = {name: torch.einsum("i,i...", scales, g) for name, g in rows.items()}
    assert_matches(call(fg.reduce.clipped_sum(0.1)), expected)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", [*NOISE, *OUTSIDE_TORCH])
def test_all_chunks_of_a_jacobian_belong_to_one_function(name, mode, device):
    def fn(x):
        y = {**NOISE, **OUTSIDE_TORCH}[name](x.sum().expand(1, WIDTH))[0]
        return y, y.detach()

    x = torch.full((4,), 0.25, device=device)
    jacobian, noise = fg.pixel_jacobian(fn, mode=mode, chunk_size=3, has_aux=True)(x)
    assert_matches(jacobian, noise[:, None].expand(WIDTH, 4))


@pytest.mark.filterwarnings("ignore:.*one row at a time")
def test_a_mask_that_the_function_replays(device):
    def loss(x):
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            first = F.dropout(x)
        return (first - F.dropout(x)).square().sum() + x.sum()

    x = torch.randn(3, WIDTH, device=device)
    assert_matches(fg.per_sample_grad(loss)(x), torch.ones_like(x))


DISTRIBUTIONS = {
    "dropout": lambda h: F.dropout(h, 0.3),
    "kernel": lambda h: torch.dropout(h, 0.3, True),
    "channels": lambda h: F.dropout1d(h.view(1, -1, 2), 0.3).flatten(1),
    "alpha": lambda h: F.alpha_dropout(h, 0.3, training=True),
    "bernoulli_": lambda h: torch.empty_like(h).bernoulli_(0.2),
    "rand": lambda h: torch.rand(h.shape, dtype=h.dtype, device=h.device),
    "uniform_": lambda h: torch.empty_like(h).uniform_(-3, to=1),
    "randn_like": torch.randn_like,
    "normal_": lambda h: torch.empty_like(h).normal_(1, std=2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_from_the_counter_have_torchs_distribution(name, dtype, device):
    draw, x = DISTRIBUTIONS[name], torch.ones(4, 20_002, dtype=dtype, device=device)

    def loss(x):
        return x.sum(), torch.stack([draw(x.detach()) for _ in range(3)], 1)

    torch.manual_seed(0)
    seen = fg.per_sample_grad(loss, has_aux=True)(x)[1]
    torch.manual_seed(0)
    assert torch.equal(seen, fg.per_sample_grad(loss, has_aux=True, chunk_size=1)(x)[1])
    own = torch.cat([draw(x[:1]) for _ in range(12)])
    levels = torch.tensor([0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99], dtype=dtype, device=device)
    assert_matches(seen.quantile(levels), own.quantile(levels), 0.02)
    # Between samples, between draws, and between neighbours.
    series = torch.cat([seen[..., :-2:2], seen[..., 2::2]]).flatten(0, 1)
    assert (series.corrcoef() - torch.eye(24, device=device)).abs().max() < 0.05
