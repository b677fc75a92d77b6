"""Clipping rules and patterns, and the bound that they promise."""

from contextlib import nullcontext
from fnmatch import fnmatchcase

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.reduce.test_reductions import leaves_from_autograd
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows
from tests.support.classifier import classifier
from tests.support.kernels import Kernels

RULES = {
    "clip": ("clip", lambda norms, bound: (bound / norms).clamp(max=1)),
    "normalize": ("normalize", lambda norms, bound: bound / (norms + 0.01)),
    "callable": (lambda norms, bound: (bound / norms).tanh(),) * 2,
}
BOUNDS = {
    "flat": 1.5,
    "layers": {"0.*": 0.6, "1.*": 0.3, "4.*": 1.7},
    "across layers": {"*.weight": 1.4, "*.bias": torch.tensor(0.5)},
}


def patterns(max_norm):
    return max_norm if isinstance(max_norm, dict) else {"*": max_norm}


def clipped(rows, max_norm, scales):
    total = {}
    for pattern, bound in patterns(max_norm).items():
        own = {name: row for name, row in rows.items() if fnmatchcase(name, pattern)}
        weights = scales(flat_rows(own).norm(dim=1), float(bound))
        total |= {name: torch.tensordot(weights, row, 1) for name, row in own.items()}
    return {name: total[name] for name in rows}


@pytest.mark.parametrize("bounds", BOUNDS)
@pytest.mark.parametrize("rule", RULES)
def test_rules_come_from_one_pass_over_factors(rule, bounds, device):
    task, calls = classifier(7, device), []
    reduce = fg.reduce.clipped_sum(BOUNDS[bounds], rule=RULES[rule][0])
    expected = clipped(task.rows(), BOUNDS[bounds], RULES[rule][1])

    def loss(*args):
        calls.append(None)
        return task.loss(*args)

    for _ in range(2):  # a function's first call also looks for state and for coupled samples
        calls.clear()
        assert_matches(fg.per_sample_grad(loss, reduce=reduce, chunk_size=4)(*task.args), expected)
    assert len(calls) == 2
    transform = fg.per_sample_grad(loss, reduce=reduce)
    assert_matches(transform(*task.args), expected)
    assert leaves_from_autograd(transform, *task.args) == 0


def test_pixels_are_clipped_by_pattern():
    task = classifier(2)
    rows = loop_jacobian(task.model(task.x).flatten(), dict(task.model.named_parameters()))
    reduce = fg.reduce.clipped_sum(BOUNDS["layers"], rule="normalize")
    found = fg.pixel_jacobian(task.f, reduce=reduce)(task.params, task.x)
    assert_matches(found, clipped(rows, BOUNDS["layers"], RULES["normalize"][1]))


def test_nested_leaves_are_named_with_dots():
    params, x = {"a": [torch.zeros(2), None], "b": {"c": torch.zeros(2)}}, torch.tensor([[3.0, 4]])
    reduce = fg.reduce.clipped_sum({"a.0": 1.0, "b.c": 2.0})
    found = fg.per_sample_grad(lambda p, x: x @ (p["a"][0] + p["b"]["c"]), reduce=reduce)(params, x)
    assert_matches(found, {"a": [x[0] / 5, None], "b": {"c": x[0] * 2 / 5}})


def test_a_clipped_sum_by_pattern_is_differentiable():
    task = classifier(4, detach=False)
    sizes = [p.numel() for p in task.params.values()]
    rows = dict(zip(task.params, task.rows_with_graph().split(sizes, 1), strict=True))
    reduce = fg.reduce.clipped_sum(BOUNDS["layers"], rule="normalize")
    totals = (
        fg.per_sample_grad(task.loss, reduce=reduce)(*task.args),
        clipped(rows, BOUNDS["layers"], RULES["normalize"][1]),
    )
    scores = [sum(leaf.sin().sum() for leaf in total.values()) for total in totals]
    assert_matches(*(torch.autograd.grad(score, list(task.params.values())) for score in scores))


def test_a_layers_factors_are_freed_when_it_is_done():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12)))
    (f, params), x = fg.make_pure(model), torch.randn(32, 40, 256)

    def peak(max_norm):
        reduce = fg.reduce.clipped_sum(max_norm)
        transform = fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=reduce, chunk_size=None)
        return fg.explain(transform)(params, x).peak_bytes

    assert peak({f"{n}.*": 1.0 for n in range(12)}) < 0.75 * peak(1.0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(30, 24), nn.Conv1d(24, 24, 3, padding=1)
        self.norm, self.mix = nn.LayerNorm(24), nn.Linear(24, 24)

    def forward(self, ids):
        hidden = self.conv(F.dropout(self.embed(ids), 0.3).mT).mT
        return F.linear(self.mix(F.dropout(self.norm(hidden), 0.3)), self.embed.weight)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16", "float16"])
@pytest.mark.parametrize("seed", range(4))
def test_removing_one_sample_or_group_moves_the_sum_by_at_most_the_bound(seed, precision, device):
    """The one to go is the last, so that the others keep their dropout masks."""
    torch.manual_seed(seed)
    model = Tagger().to(device, getattr(torch, precision.replace("autocast", "float32")))
    f, params = fg.make_pure(model)
    max_norm = {"embed.*": 0.2, "conv.*": 0.1, "[nm]*": 0.05} if seed != 3 else 0.3
    reduce = fg.reduce.clipped_sum(max_norm, rule=["clip", "normalize"][seed // 2])
    x, y = torch.randint(30, (2, 12, 5), device=device)
    kept = 7 if seed % 2 else 11
    ids = torch.cat([torch.randint(3, (kept,)), torch.full((12 - kept,), 9)]) if seed % 2 else None

    def total(count, chunk_size):
        transform = fg.per_sample_grad(
            lambda p, x, y: F.cross_entropy(f(p, x).mT.float(), y),
            reduce=reduce,
            chunk_size=chunk_size,
            groups=None if ids is None else ids[:count],
        )
        torch.manual_seed(seed)
        with torch.autocast(device.type) if precision == "autocast" else nullcontext():
            return transform(params, x[:count], y[:count])

    for chunk_size in (1, 3, "auto"):
        more, fewer = total(12, chunk_size), total(kept, chunk_size)
        for pattern, bound in patterns(max_norm).items():
            names = [name for name in params if fnmatchcase(name, pattern)]
            change = torch.cat([(more[n].double() - fewer[n]).flatten() for n in names]).norm()
            assert 0.9 * bound < change <= bound * (1 + 1e-5)


class Twice(nn.Module):
    """One layer on both items of a pair, whose terms cancel where the items are the same."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return -F.logsigmoid((self.layer(x[:, 0]) - self.layer(x[:, 1])).sum())


@pytest.mark.parametrize("looks", [True, False], ids=["as on a CPU", "as in a recording"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(64, 64), (64,)), (nn.Linear(6, 6), (6,)), (nn.Conv1d(32, 32, 2), (32, 3))],
    ids=str,
)
def test_huge_terms_that_cancel_stay_within_the_bound(layer, shape, looks):
    model, x = Twice(layer), torch.randn(64, 2, *shape)
    x[-1, 0, 0] = 1.7e9
    x[-1, 1] = x[-1, 0]
    f, params = fg.make_pure(model)
    total = fg.per_sample_grad(f, reduce=fg.reduce.clipped_sum(1.0))
    with nullcontext() if looks else Kernels():
        more, fewer = (flat_rows(total(params, own), 0) for own in (x, x[:-1]))
    assert (more - fewer).norm() <= 1 + 1e-4


def test_huge_terms_of_a_lookup_or_a_group_stay_within_the_bound():
    params = {"table": torch.randn(50, 8), "weight": torch.randn(64, 64)}
    signs, x = torch.randn(33, 2), torch.randn(33, 64)
    signs[-2:], x[-1] = torch.tensor([[1e9, -1e9], [-1e9, 1e9]]), x[-2]
    groups = torch.arange(33).clamp(max=31)

    def loss(params, signs, x):
        found = F.embedding(torch.zeros(1, 2, dtype=torch.long), params["table"]).sum(2)
        return (found * signs).sum() + F.linear(x, params["weight"]).sum() * signs[0, 0]

    more, fewer = (
        fg.per_sample_grad(loss, reduce=fg.reduce.clipped_sum(1.0), groups=groups[:n])(
            params, signs[:n], x[:n]
        )
        for n in (33, 31)
    )
    assert (flat_rows(more, 0) - flat_rows(fewer, 0)).norm() <= 1 + 1e-4


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_finite_row_whose_square_overflows_is_clipped(tokens, rule):
    model, x = nn.Linear(40, 30), torch.randn(4, tokens, 40)
    x[1] *= 1e25
    f, params = fg.make_pure(model)
    reduce = fg.reduce.clipped_sum(1.0, rule=RULES[rule][0])
    total = fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=reduce)
    found = total(params, x)
    with Kernels():  # a recording cannot look, and leaves the row out
        assert_matches(total(params, x), total(params, x[[0, 2, 3]]))
    rows = loop_rows(model.double(), lambda m, x: m(x).sum(), x.double())
    assert_matches(found, clipped(rows, 1.0, RULES[rule][1]))


def test_bounds_are_read_at_each_call(device):
    task, bound = classifier(5, device), torch.tensor(2.0, device=device)
    by_pattern = {"0.*": bound, "[14].*": 1.0}
    reduce = {"flat": fg.reduce.clipped_sum(bound), "apart": fg.reduce.clipped_sum(by_pattern)}
    transform = fg.per_sample_grad(task.loss, reduce=reduce)
    for _ in range(2):
        expected = [clipped(task.rows(), own, RULES["clip"][1]) for own in (bound, by_pattern)]
        assert_matches(list(transform(*task.args).values()), expected)
        bound.data *= 0.05
        by_pattern["[14].*"] *= 0.1
    by_pattern["[14].*"] = 0
    with pytest.raises(ValueError, match="above zero"):
        transform(*task.args)


def test_a_row_that_is_not_finite_spoils_its_pattern_under_every_rule():
    f, params = fg.make_pure(nn.Linear(3, 1))
    x = torch.tensor([[1, torch.inf, 1], [1, 1, 1]])
    for rule, _ in RULES.values():
        reduce = fg.reduce.clipped_sum({"weight": 1, "bias": 1}, rule=rule)
        total = fg.per_sample_grad(f, reduce=reduce)(params, x)
        assert total["weight"].isnan().all() and total["bias"].isfinite().all()


@pytest.mark.parametrize(
    ("max_norm", "rule", "kind", "words"),
    [
        ({"*": 1, "head.*": 1}, "clip", ValueError, r"'head\.\*'.*matches no leaf"),
        ({"[01].*": 1, "4.weight": 1}, "clip", ValueError, r"no pattern.*'4\.bias'"),
        ({"*": 1, "1.b*": 1}, "clip", ValueError, r"'1\.bias' matches the patterns \['\*', '1"),
        ({"0.*": 1, "[14].*": 0}, "clip", ValueError, r"\[14\].*above zero"),
        ({"*": float("nan")}, "clip", ValueError, "above zero"),
        ({"*": "1"}, "clip", TypeError, "plain number"),
        ([1.0, 2.0], "clip", TypeError, "dict from patterns"),
        ({}, "clip", ValueError, "max_norm"),
        ({0: 1.0}, "clip", TypeError, "patterns"),
        (1.0, "normalise", ValueError, '`rule`.*"normalize"'),
        (1.0, lambda norms, bound: bound / norms.max(), ValueError, "`rule` returned"),
    ],
)
def test_bad_options_are_refused_by_name(max_norm, rule, kind, words):
    task = classifier(3)
    with pytest.raises(kind, match=words):
        fg.per_sample_grad(task.loss, reduce=fg.reduce.clipped_sum(max_norm, rule=rule))(*task.args)
