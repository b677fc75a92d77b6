"""Every kind of result comes back from a store as it would have come without one."""

import dataclasses
import itertools
import random
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import functional_grads as fg
from functional_grads.datasets import storing
from functional_grads.datasets.store import files
from tests.support import assert_matches, flat_rows
from tests.support.classifier import classifier, reductions

from .common import Interrupted, assert_identical, batches_of, interrupt


@pytest.fixture
def resumed(tmp_path):
    """Checks a store that was interrupted, a second call of it and `load`; gives the result."""
    names = itertools.count()

    def check(transform, batches, *args, after=1):
        path = tmp_path / str(next(names))
        torch.manual_seed(5)
        expected = fg.over_batches(transform, batches)(*args)
        state = torch.get_rng_state()
        torch.manual_seed(5)
        interrupt(transform, batches, after, path, *args)
        torch.manual_seed(5)
        assert_identical(fg.over_batches(transform, batches, store=path)(*args), expected)
        assert torch.equal(torch.get_rng_state(), state)
        assert_identical(fg.over_batches(transform, batches, store=path)(*args), expected)
        assert_identical(fg.load(path), expected)
        return expected

    return check


@pytest.mark.parametrize("after", [0, 2, 4])
def test_every_reduction(resumed, after, device):
    task = classifier(11, device)
    reduce = reductions(task.params, 11)
    reduce["more"] = {1: fg.reduce.kronecker(), (2, "b"): fg.reduce.norm_estimate()}
    reduce["sparse"] = fg.reduce.sparse()
    found = resumed(
        fg.per_sample_grad(task.loss, reduce=reduce), batches_of(task), task.params, after=after
    )
    flat = flat_rows(task.rows())
    assert_matches(found["rows"], task.rows())
    assert_matches([found["gram"], found["sparse"].to_dense()], [flat @ flat.T, flat])


@pytest.mark.parametrize("options", [{}, {"block": 0}, {"trace": 1}], ids=str)
def test_a_gram_matrix_resumes_strip_by_strip(tmp_path, monkeypatch, options):
    task, made = classifier(7), []
    transform = fg.pixel_jacobian(task.f, in_dims=(None, 0), reduce=fg.reduce.gram(**options))
    over = fg.over_batches(transform, task.x.split(1), store=tmp_path)

    def counted(gram, left, right, owner, products=storing.products):
        made.append(left[0].offset)
        if len(made) == 5:
            raise Interrupted
        return products(gram, left, right, owner)

    monkeypatch.setattr(storing, "_ROWS", 6)
    monkeypatch.setattr(storing, "products", counted)
    with pytest.raises(Interrupted):
        over(task.params)
    assert_matches(over(task.params), transform(task.params, task.x))
    assert made == [0, 0, 6, 6, 12, 12, 12, 18]
    assert len(list(tmp_path.glob("*.npy"))) == 1


def test_a_stored_curvature_is_a_metric(tmp_path):
    task = classifier(9)
    curvature = fg.per_sample_grad(task.loss, reduce=fg.reduce.kronecker())
    fg.over_batches(curvature, batches_of(task), store=tmp_path)(task.params)
    norms = [
        fg.per_sample_grad(task.loss, reduce=fg.reduce.norm(metric=own.inverse(0.1)))(*task.args)
        for own in (fg.load(tmp_path), curvature(*task.args))
    ]
    assert_matches(*norms)


def test_every_transform(resumed):
    model, x = nn.Conv1d(2, 3, 3).double(), torch.randn(5, 2, 8).double()
    f, params = fg.make_pure(model)
    resumed(fg.receptive_field_grad(model), x.split(2))
    resumed(fg.input_patch_grad(model, fg.at[..., 2:4]), x.split(2))
    resumed(fg.input_patch_grad(model, [fg.at[..., 2:4], fg.at[..., :1]]), x.split(2))
    reduce = {"norm": fg.reduce.norm(), "gram": fg.reduce.gram(), "moments": fg.reduce.moments()}
    for in_dims in (None, (None, 0)):
        pixels = fg.pixel_jacobian(
            lambda p, x: {"a": f(p, x).sin(), "b": f(p, x)[:, 0]}, in_dims=in_dims, reduce=reduce
        )
        resumed(pixels, x.split(2), params, after=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_dtypes_and_leaves_with_no_axis_or_no_entry(resumed, dtype):
    params = {"w": torch.randn(3).to(dtype), "s": torch.ones((), dtype=dtype)}
    params["none"] = torch.zeros(0, 2, dtype=dtype)
    x = torch.randn(5, 3).to(dtype)

    def loss(p, x):
        return (x * p["w"] * p["s"]).abs().sum(), x.abs() > 1

    reduce = {"rows": None, "moments": fg.reduce.moments()}
    transform = fg.per_sample_grad(loss, reduce=reduce, has_aux=True)
    found, _ = resumed(transform, [x[:0], x[:2], x[:0], x[2:]], params)
    assert found["rows"]["w"].dtype == dtype


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Report:
    loss: Any
    note: Any = None


def test_aux_of_any_shape(resumed):
    def loss(w, x):
        value = (w * x).sum()
        aux = OrderedDict(
            report=Report(value),
            pair=Pair(x, x[x > 0]),
            plain=["+" if value > 0 else "-", int(value), float("inf")],
        )
        return value, aux

    batches = [torch.randn(3, 4), torch.randn(2, 6), torch.randn(1, 4)]
    _, aux = resumed(fg.per_sample_grad(loss, has_aux=True), batches, torch.ones(()))
    assert [len(x) for x in aux["pair"].first] == [4, 4, 4, 6, 6, 4]
    unsplit = fg.pixel_jacobian(lambda w, x: (w * x.sum(), (x.sum(), "note")), has_aux=True)
    _, aux = resumed(unsplit, batches, torch.ones(2))
    assert aux[0].shape == (3,) and aux[1] == ["note"] * 3


def test_a_class_that_cannot_be_found_gives_way_to_a_plain_container(tmp_path):
    class Local(NamedTuple):
        x: Any

    local = dataclasses.make_dataclass("Unknown", ["x"])
    transform = fg.per_sample_grad(lambda x: (x.sum(), [Local(x), local(x)]), has_aux=True)
    x = torch.randn(3, 2)
    _, (named, keyed) = fg.over_batches(transform, x.split(2), store=tmp_path)()
    assert torch.equal(named.x, x) and torch.equal(keyed["x"], x)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
def test_what_cannot_be_stored_is_refused_by_name(tmp_path):
    x = torch.ones(3, 2)
    with pytest.raises(TypeError, match="cannot hold a range"):
        transform = fg.per_sample_grad(lambda x: (x.sum(), range(2)), has_aux=True)
        fg.over_batches(transform, x.split(2), store=tmp_path)()
    with pytest.raises(TypeError, match="cannot hold a frozenset"):
        transform = fg.per_sample_grad(pytest.fail, reduce={frozenset(): None})
        fg.over_batches(transform, x.split(2), store=tmp_path)()
    over = fg.over_batches(fg.per_sample_grad(torch.dot, in_dims=None), [x[0]], store=tmp_path)
    with pytest.raises(RuntimeError, match="inside another transform"):
        torch.func.grad(lambda w: over(w).sum())(x[0])
    with pytest.raises(ValueError, match="has a `store`"):
        fg.stream(over)(x[0])
    ragged = iter([x, torch.ones(2, 3), x])
    with pytest.raises(ValueError, match="different shapes"):
        fg.over_batches(fg.per_sample_grad(torch.sum), ragged, store=tmp_path)()
    assert next(ragged) is x


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_dropout(resumed, randomness):
    task = classifier(8, dropout=0.5)
    for reduce in ({"flat": fg.reduce.flat(), "sum": fg.reduce.sum()}, fg.reduce.gram()):
        transform = fg.per_sample_grad(task.loss, reduce=reduce, randomness=randomness)
        resumed(transform, batches_of(task), task.params)


def test_dropout_in_calls_that_are_not_split(resumed):
    task = classifier(6, dropout=0.5)
    for reduce in (fg.reduce.norm(), fg.reduce.gram()):
        resumed(fg.pixel_jacobian(task.f, reduce=reduce), task.x.split(2), task.params, after=2)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize("make", [fg.per_sample_grad, fg.pixel_jacobian])
def test_a_resumed_run_draws_as_it_began_whatever_the_seed_is_now(tmp_path, make):
    def seed(number):
        torch.manual_seed(number), random.seed(number), np.random.seed(number)

    def loss(w, x):
        return (w * x.sum(0) * torch.rand(()) * random.random() * np.random.rand()).sum(0, True)

    transform, batches, w = make(loss), torch.randn(6, 2).split(2), torch.ones(2)
    seed(1)
    expected = fg.over_batches(transform, batches)(w)
    seed(1)
    interrupt(transform, batches, 1, tmp_path, w)
    seed(2)
    assert_identical(fg.over_batches(transform, batches, store=tmp_path)(w), expected)


def test_groups_whose_ids_do_not_ascend(resumed, tmp_path):
    task, ids = classifier(8), torch.tensor([7, 2, 7, 9, 0, 0, 4, 4])
    reduce = {"rows": None, "gram": fg.reduce.gram(), "sparse": fg.reduce.sparse()}

    def loss(p, x, y, ids):
        return task.loss(p, x, y), ids

    transform = fg.per_sample_grad(loss, reduce=reduce, groups=lambda *a: a[3], has_aux=True)
    batches = list(zip(*(own.split([3, 3, 2]) for own in (task.x, task.y, ids)), strict=True))
    found, aux = resumed(transform, batches, task.params)
    flat = torch.stack([flat_rows(task.rows())[ids == own].sum(0) for own in ids.unique()])
    assert_matches([flat_rows(found["rows"]), found["sparse"].to_dense()], [flat, flat])
    assert_matches([found["gram"], aux], [flat @ flat.T, ids])

    interrupt(transform, batches, 2, tmp_path / "again", task.params)
    with pytest.raises(ValueError, match="the id 2 comes again"):
        fg.over_batches(transform, batches[:2] * 2, store=tmp_path / "again")(task.params)


def test_the_result_has_no_graph_and_writing_to_it_leaves_the_store(tmp_path, monkeypatch):
    task = classifier(5, detach=False)
    transform = fg.per_sample_grad(task.loss, reduce={"a": fg.reduce.flat(), "b": fg.reduce.sum()})
    found = fg.over_batches(transform, batches_of(task), store=tmp_path)(task.params)
    assert not found["a"].requires_grad and not found["b"]["0.bias"].requires_grad
    for large in (2**30, 0):
        monkeypatch.setattr(files, "_LARGE", large)
        fg.load(tmp_path)["a"].zero_()
        assert_matches(fg.load(tmp_path)["a"], flat_rows(task.rows()))
