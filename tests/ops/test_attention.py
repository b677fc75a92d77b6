"""Attention's forms, beside torch's own kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import functional_grads as fg
from tests.support import assert_matches
from tests.support.kernels import kernels_of

BLIND = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], dtype=torch.bool)
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "boolean": {"attn_mask": BLIND},
    "additive": {"attn_mask": torch.where(BLIND, torch.arange(5.0), -math.inf).double()},
    "grouped": {"enable_gqa": True},
}


def attend(w, x, **options):
    """Four heads of queries, and unequal lengths."""
    heads = 2 if options.get("enable_gqa") else 4
    q, k, v = x[:, :, :3] * w, (x * w.cos())[:, :heads], (x + w)[:, :heads]
    return F.scaled_dot_product_attention(q, k, v, **options)


def inputs(device):
    return (torch.randn(shape, dtype=torch.float64, device=device) for shape in (2, (3, 4, 5, 2)))


def jacobian(fn, w):
    return torch.autograd.functional.jacobian(fn, w)


@pytest.mark.parametrize("name", OPTIONS)
def test_pixels(name, device):
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in OPTIONS[name].items()}
    w, x = inputs(device)
    transform = fg.pixel_jacobian(lambda w, x: attend(w, x, **options), mode="reverse")
    assert_matches(transform(w, x), jacobian(lambda w: attend(w, x, **options), w))
    assert fg.explain(transform)(w, x).route != "loop"


def test_a_causal_bias_is_not_read_as_a_mask(device):
    from torch.nn.attention.bias import causal_lower_right

    w, x = inputs(device)
    bias = causal_lower_right(3, 5)
    mask = torch.ones(3, 5, dtype=torch.bool, device=device).tril(2)
    transform = fg.pixel_jacobian(lambda w, x: attend(w, x, attn_mask=bias), mode="reverse")
    assert_matches(transform(w, x), jacobian(lambda w: attend(w, x, attn_mask=mask), w))


@pytest.mark.filterwarnings("ignore:per_sample_grad runs one row")
@pytest.mark.parametrize("name", ["plain", "grouped"])
def test_dropout_runs_side_by_side_with_the_masks_of_the_loop(name, device):
    def loss(w, x):
        return attend(w, x, dropout_p=0.4, **OPTIONS[name]).square().sum()

    def looped(w, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            return loss(w, x)

    w, x = inputs(device)
    found = []
    for fn in (loss, looped):
        torch.manual_seed(1)
        found.append(fg.per_sample_grad(fn)(w, x))
    assert_matches(*found)
    fast, slow = (fg.explain(fg.per_sample_grad(fn))(w, x) for fn in (loss, looped))
    assert slow.route == "loop" != fast.route
    transform = fg.per_sample_grad(loss)
    few, more = (kernels_of(transform, w, own).count for own in (x, torch.cat([x, x])))
    assert few == more, "the samples ran in turn"


def test_a_batch_longer_than_a_cuda_grid(device):
    mask = torch.tensor([[True, False], [True, True]], device=device)

    def loss(w, x):
        return F.scaled_dot_product_attention(x * w, x, x, mask).square().sum()

    w = torch.randn(2, dtype=torch.float64, device=device)
    x = torch.randn(3, 30_000, 1, 2, 2, dtype=torch.float64, device=device)
    expected = torch.stack([jacobian(lambda w, own=own: loss(w, own), w) for own in x])
    transform = fg.per_sample_grad(lambda w, x: loss(w, x[0]), chunk_size=3)
    transform(w, x)  # a function's first call also looks for coupled samples
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
        assert_matches(transform(w, x), expected)
    calls = [e for e in seen.events() if e.name == "aten::scaled_dot_product_attention"]
    assert sorted(call.input_shapes[0][0] for call in calls) == [90_000 - 65_535, 65_535]
