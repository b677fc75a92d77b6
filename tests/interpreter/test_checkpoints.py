"""Checkpoints give the gradients of the same model without them, and hold far less."""

import ctypes
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import functional_grads as fg
from tests.models.awkward import AWKWARD, build
from tests.support import assert_matches, loop_rows
from tests.support.tasks import sample_rows

KINDS = pytest.mark.parametrize("reentrant", [False, True])


class Stack(nn.Module):
    """`reentrant=None` has no checkpoints."""

    def __init__(self, reentrant, inside=nn.GELU, depth=3, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.reentrant = nn.Linear(4, 4), reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(4), nn.Linear(4, width), inside(), nn.Linear(width, 4))
            for _ in range(depth)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            kind = self.reentrant
            x = x + (block(x) if kind is None else checkpoint(block, x, use_reentrant=kind))
        return x


def results(model, x, autocast=False, **options):
    f, params = fg.make_pure(model)
    reduce = {"norm": fg.reduce.norm(), "clipped": fg.reduce.clipped_sum(0.1)}
    calls = [
        partial(fg.per_sample_grad(lambda p, x: f(p, x).sin().sum(), reduce=r, **options), params)
        for r in (None, reduce)
    ]
    calls.append(fg.pixel_jacobian(lambda x: f(params, x)[0], chunk_size=8))
    calls.append(partial(fg.pixel_jacobian(f, pixels=fg.at[0], reduce=fg.reduce.norm()), params))
    torch.manual_seed(1)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        return [call(x) for call in calls], torch.rand(1)


@KINDS
@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("inside", [nn.GELU, nn.Dropout, nn.RReLU, partial(nn.ReLU, True)])
def test_every_route_gives_what_it_gives_without_them(reentrant, randomness, inside, device):
    x = torch.randn(3, 5, 4, dtype=torch.float64, device=device)
    found, expected = (
        results(Stack(kind, inside).to(x), x, randomness=randomness) for kind in (reentrant, None)
    )
    assert_matches(found, expected)


@KINDS
def test_under_autocast(reentrant, device):
    x = torch.randn(3, 5, 4, device=device)
    found, expected = (results(Stack(k, nn.Dropout).to(x), x, True) for k in (reentrant, None))
    assert_matches(found, expected, 3e-2)


@KINDS
@pytest.mark.parametrize("inside", [nn.GELU, nn.Dropout])
@pytest.mark.parametrize("reduce", [fg.reduce.norm(), fg.reduce.clipped_sum(1.0)])
def test_a_long_sample_fits_a_budget_that_it_would_not_without_them(reentrant, inside, reduce):
    x = torch.randn(1, 512, 4)

    def transform(kind):
        f, params = fg.make_pure(Stack(kind, inside, depth=16, width=256))
        return fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=reduce, memory="8MB"), params

    with pytest.raises(MemoryError):
        (own := transform(None))[0](own[1], x)
    fitting, params = transform(reentrant)
    assert fg.explain(fitting)(params, x).route == "factored"
    fitting(params, x)


@KINDS
def test_a_pure_call_on_its_own_and_its_second_derivative(reentrant):
    x, found = torch.randn(2, 4, dtype=torch.float64), []
    for kind in (reentrant, None):
        f, params = fg.make_pure(Stack(kind, nn.Dropout).double(), detach=False)
        grads = torch.autograd.grad(f(params, x).sin().sum(), params.values(), create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads)
        found.append((grads, torch.autograd.grad(penalty, params.values()), torch.rand(1)))
    assert_matches(*found)


@KINDS
def test_hugging_face(reentrant):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=20, num_hidden_layers=2, use_cache=False, **sizes)
    model, ids = hf.LlamaForCausalLM(config).double().train(), torch.randint(20, (3, 6))
    expected = loop_rows(model, lambda m, ids: m(ids).logits.sin().sum(), ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    f, params = fg.make_pure(model)
    rows = fg.per_sample_grad(lambda p, ids: f(p, ids).logits.sin().sum())
    assert_matches(rows(params, ids), expected, 1e-6)  # its norms round to float32
    assert fg.explain(rows)(params, ids).route == "factored"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_model_inside_one(name):
    task = build(name, torch.device("cpu"))
    f, params = fg.make_pure(task.model, batch_norm=task.batch_norm)

    def loss(params, *batch):
        return checkpoint(partial(task.loss, partial(f, params), *batch), use_reentrant=False)

    options = {} if task.in_dims is None else {"in_dims": task.in_dims}
    rows = fg.per_sample_grad(loss, **options)(params, *task.batch)
    assert_matches(rows, sample_rows(partial(build, name, torch.device("cpu"))))


def through_numpy(h):
    gate = h.detach() * 2
    gate.numpy()[...] += 1
    return h * gate


def filled_by_an_extension(h):
    gate = torch.zeros(4, dtype=h.dtype)
    (ctypes.c_double * 4).from_address(gate.data_ptr())[:] = [1, 2, 3, 4]
    return h.sin() * gate


def input_written_afterwards(h):
    h = h * 1
    h += checkpoint(lambda h: (h + 1).sin(), h, use_reentrant=False)
    return h


def output_written_afterwards(h):
    return checkpoint(lambda h: (2 * h).tanh(), h, use_reentrant=False).mul_(3)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize(
    ("fn", "plain"),
    [
        (partial(checkpoint, through_numpy, use_reentrant=False), through_numpy),
        (partial(checkpoint, filled_by_an_extension, use_reentrant=False), filled_by_an_extension),
        (input_written_afterwards, lambda h: h + (h + 1).sin()),
        (output_written_afterwards, lambda h: 3 * (2 * h).tanh()),
    ],
)
def test_writes_that_running_again_would_miss(fn, plain):
    x = torch.randn(3, 4, dtype=torch.float64)
    expected = torch.autograd.functional.jacobian(lambda x: plain(x).square().sum(), x)
    assert_matches(fg.per_sample_grad(lambda x: fn(x).square().sum())(x), expected)


def test_a_write_to_a_saved_tensor_inside_is_autograds_error():
    def loss(x):
        return checkpoint(lambda x: F.relu(x.exp().add_(1)), x, use_reentrant=False).sum()

    with pytest.raises(RuntimeError, match="inplace"):
        fg.per_sample_grad(loss)(torch.ones(2, 3))
