"""Arguments, results and errors of `make_pure` and `per_sample_grad`."""

from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows
from tests.support.classifier import classifier, reductions


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def test_the_comparison_can_fail():
    for wrong in ({"a": torch.ones(2) * 1.01}, {"a": torch.ones(1, 2)}, {"b": torch.ones(2)}):
        with pytest.raises(AssertionError):
            assert_matches(wrong, {"a": torch.ones(2)})


def test_params_share_storage_and_list_a_tied_weight_once():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    _, params = fg.make_pure(model)
    assert type(params) is dict and list(params) == ["0.weight", "1.bias"]
    assert params["1.bias"].data_ptr() == model[1].bias.data_ptr()
    assert not params["1.bias"].requires_grad
    assert fg.make_pure(model, detach=False)[1]["1.bias"] is model[1].bias
    assert list(fg.make_pure(model, select="1.weight")[1]) == ["0.weight"]


@pytest.mark.parametrize("select", ["*.bias", ["0.bias", "[14].bias"], lambda n: "bias" in n])
def test_select(select):
    task = classifier(3)
    f, params = fg.make_pure(task.model, select=select)
    rows = fg.per_sample_grad(lambda p, x, y: F.cross_entropy(f(p, x), y))(params, task.x, task.y)
    assert_matches(rows, {name: own for name, own in task.rows().items() if "bias" in name})


@pytest.mark.parametrize("chunk_size", [1, 2, 100, None, "auto"])
def test_the_chunk_size_does_not_matter(chunk_size, device):
    task = classifier(5, device)
    transform = fg.per_sample_grad(task.loss, chunk_size=chunk_size)
    assert_matches(transform(*task.args), task.rows())


def test_several_arguments_and_a_batched_one(device):
    task = classifier(5, device)
    x = task.x.clone().requires_grad_()
    F.cross_entropy(task.model(x), task.y, reduction="sum").backward()
    assert_matches(fg.per_sample_grad(task.loss, (1, 0))(*task.args), (x.grad, task.rows()))
    assert_matches(fg.per_sample_grad(task.loss, -2)(*task.args), x.grad)


def test_in_dims_and_keywords():
    w, x, scale = randn(3), randn(3, 7, 4), randn(4)

    def loss(x, w, *, scale, power):
        assert x.shape == (3, 7, 1) and scale.shape == (1,)
        return scale * (w @ x.sum(1)) ** power

    rows = fg.per_sample_grad(loss, (0, 1), in_dims=(-1, None))(x, w, scale=scale, power=1)
    assert_matches(rows, ((scale[:, None] * w)[..., None].expand(4, 3, 7), (x.sum(1) * scale).T))


Pair = namedtuple("Pair", "b a")


@dataclass(frozen=True)
class Weights:
    b: torch.Tensor
    a: torch.Tensor
    spare: None = None


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, Pair, Weights])
def test_pytrees_keep_their_class_and_order(kind):
    def get(tree, key):
        return getattr(tree, key) if kind in (Pair, Weights) else tree[key]

    def loss(w, batch):
        return get(batch, "b") @ get(w, "b") + get(batch, "a") @ get(w, "a")

    w, batch = kind(b=randn(2), a=randn(3)), kind(b=randn(5, 2), a=randn(5, 3))
    reduce = {"rows": None, "flat": fg.reduce.flat(), "dot": fg.reduce.dot(w)}
    found = fg.per_sample_grad(loss, reduce=reduce)(w, batch)
    assert type(found["rows"]) is kind
    assert_matches(get(found["rows"], "a"), get(batch, "a"))
    assert_matches(found["flat"], torch.cat([get(batch, "b"), get(batch, "a")], 1))
    assert_matches(found["dot"], loss(w, batch))


def test_items_and_nested_in_dims():
    w, parts, shift = randn(3), [randn(n, 3) for n in (2, 5, 1, 4)], randn(4)

    def loss(w, batch):
        (part,) = batch["parts"]
        return (part @ w).sum() * batch["shift"] * batch["gain"]

    in_dims = (None, {"gain": None, "shift": 0, "parts": "items"})
    transform = fg.per_sample_grad(loss, in_dims=in_dims)
    batch = {"parts": parts, "shift": shift, "gain": torch.tensor(2.0)}
    assert_matches(transform(w, batch), torch.stack([p.sum(0) for p in parts]) * 2 * shift[:, None])
    assert "items" in fg.explain(transform)(w, batch).why


def test_a_numpy_array_can_be_batched_by_in_dims():
    w, x = randn(3), np.arange(12.0).reshape(4, 3)
    rows = fg.per_sample_grad(lambda w, x: torch.from_numpy(x) @ w, in_dims=(None, 0))(w, x)
    assert_matches(rows, torch.from_numpy(x))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_aux(chunk_size, device):
    task = classifier(5, device)

    def loss(params, x, y):
        out = task.f(params, x)
        value = F.cross_entropy(out, y)
        return value, {"out": out, "loss": value, "first": out[0], "label": y.item(), "no": None}

    rows, aux = fg.per_sample_grad(loss, has_aux=True, chunk_size=chunk_size)(*task.args)
    out = task.model(task.x)
    losses = F.cross_entropy(out, task.y, reduction="none")
    assert_matches(rows, task.rows())
    assert_matches(aux, {"out": out, "loss": losses, "first": out, "label": task.y, "no": None})


@pytest.mark.parametrize("chunk_size", ["auto", 2, None])
def test_an_empty_batch_gives_zero_rows(chunk_size, device):
    task = classifier(0, device)

    def loss(params, x, y):
        return task.loss(params, x, y), task.f(params, x)

    reduce = reductions(task.params, 0)
    found, aux = fg.per_sample_grad(loss, reduce=reduce, has_aux=True, chunk_size=chunk_size)(
        *task.args
    )
    assert found["rows"]["0.weight"].shape == (0, 6, 4) and aux.shape == (0, 3)
    assert found["norm"].shape == found["map"]["top"].shape == (0,)
    assert found["gram"].shape == (0, 0) and found["project"].shape == (0, 8)
    assert_matches(found["clipped"], {k: torch.zeros_like(p) for k, p in task.params.items()})


def test_a_nan_stays_in_its_row(device):
    task = classifier(5, device)
    expected = flat_rows(task.rows())
    task.x[2, 0] = torch.nan
    reduce = {"flat": fg.reduce.flat(), "norm": fg.reduce.norm(), "project": fg.reduce.project(4)}
    found = fg.per_sample_grad(task.loss, reduce=reduce)(*task.args)
    others = [0, 1, 3, 4]
    assert_matches(found["flat"][others], expected[others])
    for value in found.values():
        assert value[2].isnan().any() and value[others].isfinite().all()


def test_parameters_as_long_as_the_batch_are_shared():
    f, params = fg.make_pure(nn.Linear(3, 4).double())
    x = randn(4, 3)
    stepped = {name: p - 1 for name, p in params.items()}
    rows = fg.per_sample_grad(lambda p, x: f(p, x).sum())(stepped, x)
    assert_matches(rows["weight"], x[:, None].expand(4, 4, 3))


def product(a, b):
    return (torch.as_tensor(b, dtype=a.dtype) * a.sum()).sum()


@pytest.mark.parametrize(
    ("options", "args", "error", "words"),
    [
        ({}, (randn(4, 3), randn(4)), ValueError, "in_dims=0"),
        ({}, (randn(3), randn(4), np.ones(4)), ValueError, "NumPy array"),
        ({}, (randn(3), randn(4), [1, 2, 3, 4]), ValueError, "list"),
        ({}, (randn(3), randn(4), randn(5)), ValueError, "argument 1 has 4.*argument 2 has 5"),
        ({}, (randn(3), {"a": randn(4), "b": randn(())}), ValueError, r"\['b'\].*no batch axis"),
        ({}, (randn(3), 2.0), ValueError, "no argument is batched"),
        ({}, (nn.Linear(2, 2), randn(4)), TypeError, "make_pure"),
        ({}, ({}, randn(4)), ValueError, "no tensor"),
        ({"argnums": 1}, (randn(3), torch.arange(4)), TypeError, "int64"),
        ({"argnums": 2}, (randn(3), randn(4)), ValueError, "argnums"),
        ({"argnums": (0, -2)}, (randn(3), randn(4)), ValueError, "twice"),
        ({"argnums": "0"}, (), TypeError, "argnums"),
        ({"in_dims": (0,)}, (randn(3), randn(4)), ValueError, "in_dims"),
        ({"in_dims": (None, 1)}, (randn(3), randn(4)), ValueError, "no batch axis 1"),
        ({"in_dims": (None, "items")}, (randn(3), randn(4)), ValueError, "items"),
        ({"in_dims": "items"}, ([randn(2), randn(3)],), ValueError, "Pad it"),
        ({"in_dims": (None, 0.0)}, (randn(3), randn(4)), TypeError, "in_dims"),
        ({"has_aux": True}, (randn(3), randn(4)), TypeError, "pair"),
        ({"chunk_size": 0}, (), ValueError, "chunk_size"),
        ({"chunk_size": 2.5}, (), TypeError, "chunk_size"),
        ({"memory": "lots"}, (), ValueError, "memory"),
        ({"randomness": "other"}, (), ValueError, "randomness"),
        ({"progress": "yes"}, (), TypeError, "progress"),
    ],
)
def test_bad_input(options, args, error, words):
    with pytest.raises(error, match=words):
        fg.per_sample_grad(product, **options)(*args)


def test_bad_functions():
    task = classifier(4)
    with pytest.raises(ValueError, match=r"shape \(1, 3\)"):
        fg.per_sample_grad(task.f)(task.params, task.x)
    with pytest.raises(TypeError, match="has_aux"):
        fg.per_sample_grad(lambda x: (x.sum(), x))(task.x)
    with pytest.raises(ValueError, match=r"f\(params, x\)"):
        fg.per_sample_grad(lambda p, x: task.model(x).sum())(task.params, task.x)
    with pytest.raises(ValueError, match="select"):
        fg.make_pure(task.model, select="head.*")
    with pytest.raises(TypeError, match="dict of parameters"):
        task.f(task.x)


def test_the_users_error_surfaces_as_itself():
    class Mine(Exception):
        pass

    def loss(x):
        raise Mine("mine")

    with pytest.raises(Mine) as caught:
        fg.per_sample_grad(loss)(randn(3, 2))
    assert caught.value.__context__ is None


def test_only_a_late_sample_reaches_the_argument():
    def loss(w, x):
        return x @ w if x.sum() > 0 else x.sum()

    x = torch.tensor([[-1.0, -1], [-2, -1], [3, 1]])
    rows = fg.per_sample_grad(loss, chunk_size=1)(torch.ones(2), x)
    assert_matches(rows, x * (x.sum(1, keepdim=True) > 0))


def test_a_class_weighted_mean_warns():
    task, weight = classifier(3), randn(3).abs()
    with pytest.warns(UserWarning, match="cancels"):
        fg.per_sample_grad(lambda p, x, y: F.cross_entropy(task.f(p, x), y, weight))(*task.args)


def test_check_reports_wrong_rows_and_coupled_samples(monkeypatch):
    task = classifier(8)
    report = fg.check(fg.per_sample_grad(task.loss, reduce=reductions(task.params, 8)))(*task.args)
    assert report.ok and report.adds_up and report.max_error < 1e-12

    coupled = fg.per_sample_grad(lambda p, x: task.f(p, x).sum(0).sin().sum())
    with pytest.warns(UserWarning, match="couples"):
        report = fg.check(coupled)(task.params, task.x)
    assert not report.ok and report.adds_up is False and "couples" in repr(report)

    from functional_grads.rows import Outer

    monkeypatch.setattr(Outer, "squares", lambda self: self.left.sum((1, 2)).abs())
    assert not fg.check(fg.per_sample_grad(task.loss, reduce=fg.reduce.norm()))(*task.args).ok


def test_reprs():
    task = classifier(3)
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm(), chunk_size=2)
    assert repr(transform) == "per_sample_grad(loss, reduce=norm(), chunk_size=2)"
    patch = fg.explain(fg.input_patch_grad(task.model, fg.at[:, 1:3]))
    assert repr(patch) == "explain(input_patch_grad(Sequential, patch=at[:, 1:3]))"
    for report in (fg.explain(transform)(*task.args), fg.check(transform)(*task.args)):
        assert "factored" in repr(report) and "<table>" in report._repr_html_()


def test_a_batch_in_a_plain_object_is_not_shared_in_silence():
    rows = fg.per_sample_grad(lambda w, x, targets: (x @ w - targets.y).square().mean())
    with pytest.raises(ValueError, match=r"SimpleNamespace.* as long as the batch"):
        rows(torch.ones(3), torch.ones(5, 3), SimpleNamespace(y=torch.ones(5)))
