"""What a device would be asked to do: how many operations, and none that waits or is slow there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support.kernels import kernels_of

REDUCTIONS = {"norm": fg.reduce.norm(), "clipped_sum": fg.reduce.clipped_sum(1.0)}


class Language(nn.Module):
    """Tied, with dropout in the attention and around it."""

    def __init__(self, width=16, words=32):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.table.weight
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.layers(self.table(ids))).mT, ids)


class Attends(nn.Module):
    """Each kind of dropout that a model may call."""

    def __init__(self, drop):
        super().__init__()
        self.linear, self.drop = nn.Linear(8, 8), drop

    def forward(self, x):
        return self.drop(self.linear(x)).square().sum()


DROPOUTS = {
    "dropout": nn.Dropout(0.2),
    "in place": nn.Dropout(0.2, inplace=True),
    "kernel": lambda x: torch.dropout(x, 0.2, True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, is_causal=True),
    "channels": nn.Dropout2d(0.2),
    "alpha": nn.AlphaDropout(0.2),
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8),
    "uniform": lambda x: x * (torch.rand(x.shape) < 0.8),
    "noise": lambda x: x + torch.randn_like(x),
}


def counts(model, reduce, batch_of):
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(f, reduce=reduce, chunk_size=None)
    return [kernels_of(transform, params, batch_of(n)).count for n in (4, 128)]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_transformers_operations_do_not_grow_with_the_batch(name):
    few, many = counts(Language(), REDUCTIONS[name], lambda n: torch.randint(32, (n, 8)))
    assert many == few


@pytest.mark.parametrize("kind", DROPOUTS)
def test_draws_do_not_grow_with_the_batch(kind):
    few, many = counts(Attends(DROPOUTS[kind]), fg.reduce.norm(), lambda n: torch.randn(n, 2, 4, 8))
    assert many == few


def convolutions():
    layers = [nn.Conv2d(3, 256, 3), nn.GroupNorm(2, 256), nn.Conv2d(256, 256, 3, groups=256)]
    return nn.Sequential(*layers, nn.Conv2d(256, 512, 3), nn.Flatten(), nn.Linear(2048, 1))


@pytest.mark.parametrize("where", ["cpu", "meta"])  # on "meta", reading any value raises
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda: Language(256, 4096), lambda: torch.randint(32, (8, 4))),
        (convolutions, lambda: torch.randn(8, 3, 8, 8)),
    ],
    ids=["tied transformer", "convolutions"],
)
def test_a_warm_call_neither_waits_nor_multiplies_in_float64(build, batch, name, where):
    with torch.device(where):
        model, x = build(), batch()
    f, params = fg.make_pure(model)
    transform = fg.per_sample_grad(f, reduce=REDUCTIONS[name], chunk_size=4)
    kernels = kernels_of(transform, params, x)
    assert kernels.waits == []
    assert kernels.doubles == [] or where == "meta"  # a GPU takes small Gram matrices in float64
    assert fg.explain(transform)(params, x).route == "factored"
