"""A small classification task for tests that are not about the model."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg

from .loops import loop_rows


class Classifier(NamedTuple):
    model: nn.Module
    f: Any
    params: dict
    x: torch.Tensor
    y: torch.Tensor

    @property
    def args(self):
        return self.params, self.x, self.y

    def loss(self, params, x, y):
        return F.cross_entropy(self.f(params, x), y)

    def rows(self):
        return loop_rows(self.model, lambda m, x, y: F.cross_entropy(m(x), y), self.x, self.y)

    def rows_with_graph(self, params=None, x=None):
        """`(B, n_params)` from plain autograd, differentiable for `params` and `x`."""
        params, x = params or self.params, self.x if x is None else x
        rows = []
        for i in range(len(x)):
            out = torch.func.functional_call(self.model, params, x[i : i + 1])
            loss = F.cross_entropy(out, self.y[i : i + 1])
            grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
            rows.append(torch.cat([grad.flatten() for grad in grads]))
        return torch.stack(rows)


def classifier(count, device="cpu", dropout=0.0, detach=True):
    layers = [nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3)]
    model = nn.Sequential(*layers).to(device, torch.float64)
    x = torch.randn(count, 4, dtype=torch.float64).to(device)
    return Classifier(
        model, *fg.make_pure(model, detach=detach), x, torch.randint(3, (count,)).to(device)
    )


def reductions(params, weighted_rows=None):
    weights = None if weighted_rows is None else torch.linspace(-1, 2, weighted_rows)
    return {
        "rows": None,
        "norm": fg.reduce.norm(),
        "leaves": fg.reduce.norm(per_leaf=True),
        "dot": fg.reduce.dot({name: p.detach().cos() for name, p in params.items()}),
        "project": fg.reduce.project(8),
        "gram": fg.reduce.gram(),
        "sum": fg.reduce.sum(weights),
        "clipped": fg.reduce.clipped_sum(1.5),
        "moments": fg.reduce.moments(),
        "map": fg.reduce.map(lambda row: {"top": row["0.weight"].max()}),
    }
