"""Norms from factors keep the dense row's digits where the tokens' terms cancel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_rows
from tests.support.kernels import Kernels


def twins(gap, tokens=6, width=1024):
    """Pairs of nearly equal tokens, of many sizes. Only the odd samples' pairs are near."""
    a = torch.randn(4, tokens, width) * torch.logspace(-1, 1, tokens)[:, None]
    gaps = torch.tensor([1, gap, 1, gap]).view(-1, 1, 1)
    return torch.stack([a, a + gaps * a * torch.randn_like(a)], 1)


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4])
def test_pairs_that_cancel(gap, as_on_a_gpu, monkeypatch, device):
    f, params = fg.make_pure(nn.Linear(1024, 1024, bias=False).to(device))
    x, v = twins(gap).to(device), torch.randn(6, 1024, device=device)
    norm = fg.per_sample_grad(lambda p, x: (f(p, x).diff(dim=1) * v).sum(), reduce=fg.reduce.norm())
    if as_on_a_gpu:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with Kernels() as kernels:
        found = norm(params, x)
    exact = (v.double().T @ x.double().diff(dim=1)[:, 0]).norm(dim=(1, 2))
    assert (found / exact - 1).abs().max() < 1e-3
    assert not kernels.waits
    assert as_on_a_gpu or device.type != "cpu" or not kernels.doubles


class Tied(nn.Module):
    """The head's share of each entry is all but the lookup's negative."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(300, 64))

    def forward(self, ids, a):
        picked = F.linear(a, self.table).gather(2, ids.unsqueeze(2))
        return (F.embedding(ids, self.table) * a * 1.0001).sum() - picked.sum()


def test_a_tied_head_that_cancels_its_lookup(device):
    model = Tied().to(device)
    f, params = fg.make_pure(model)
    ids, a = torch.randint(5, (4, 7), device=device), torch.randn(4, 7, 64, device=device)
    norm = fg.per_sample_grad(f, reduce=fg.reduce.norm())
    assert fg.explain(norm)(params, ids, a).route == "factored"
    found = norm(params, ids, a)
    rows = loop_rows(model.double(), lambda m, *sample: m(*sample), ids, a.double())
    assert_matches(found, flat_rows(rows).norm(dim=1), 2e-3)
