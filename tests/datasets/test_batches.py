"""Whole data sets, streams, inner products between sets, and process groups."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functional_grads as fg
from functional_grads import gram_run
from tests.support import assert_matches, flat_rows, loop_jacobian, loop_rows
from tests.support.classifier import classifier, reductions


def test_a_loader_gives_the_result_of_one_call(device):
    task = classifier(11, device)
    transform = fg.per_sample_grad(task.loss, reduce=reductions(task.params, 11), has_aux=False)
    loader = DataLoader(TensorDataset(task.x.cpu(), task.y.cpu()), batch_size=4)
    found = fg.over_batches(transform, loader)(task.params)
    assert_matches(found, transform(*task.args))
    assert_matches(found["gram"], flat_rows(task.rows()) @ flat_rows(task.rows()).T)
    assert found["norm"].device.type == device.type


def test_dicts_of_ragged_batches_from_a_generator(device):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)).to(device, torch.float64)
    f, params = fg.make_pure(model)
    batches = [{"ids": torch.randint(9, shape)} for shape in [(3, 5), (0, 2), (2, 7), (1, 1)]]

    def loss(p, batch):
        out = f(p, batch["ids"])
        return out.sin().sum(), {"mean": out.mean(), "ids": batch["ids"]}

    reduce = {"flat": fg.reduce.flat(), "gram": fg.reduce.gram()}
    transform = fg.per_sample_grad(loss, reduce=reduce, has_aux=True)
    found, aux = fg.over_batches(transform, iter(batches))(params)
    samples = [ids[None].to(device) for batch in batches for ids in batch["ids"]]
    flat = torch.cat([flat_rows(loop_rows(model, lambda m, x: m(x).sin(), x)) for x in samples])
    assert_matches(found, {"flat": flat, "gram": flat @ flat.T})
    assert_matches(aux["mean"], torch.stack([model(x).mean() for x in samples]))
    assert [len(ids) for ids in aux["ids"]] == [5, 5, 5, 7, 7, 1]


@pytest.mark.parametrize("size", [2, 3])
def test_aux_values_that_do_not_stack_have_an_entry_for_each_sample(size):
    x = torch.tensor([[1.0, -1], [1, 1], [1, 1], [2, 2], [-1, -1], [1, -1]])

    def loss(x):
        return x.sum(), {"sign": "+" if x.sum() > 0 else "-", "positive": x[x > 0]}

    _, aux = fg.over_batches(fg.per_sample_grad(loss, has_aux=True), x.split(size))()
    assert aux["sign"] == list("-+++--")
    assert [own.tolist() for own in aux["positive"]] == [row[row > 0].tolist() for row in x]


def test_shared_arguments_stay_shared_whatever_their_length():
    w, scale, x = torch.randn(3).double(), torch.randn(3).double(), torch.randn(7, 3).double()
    transform = fg.per_sample_grad(lambda w, scale, x: (x * scale) @ w)
    assert_matches(fg.over_batches(transform, x.split(4))(w, scale), x * scale)


def test_samples_draw_as_they_would_in_one_call(device):
    task = classifier(6, device, dropout=0.5)
    transform = fg.per_sample_grad(task.loss, reduce={"f": fg.reduce.flat(), "g": fg.reduce.gram()})
    over = fg.over_batches(transform, list(zip(task.x.split(4), task.y.split(4), strict=True)))
    torch.manual_seed(1)
    whole = transform(*task.args)
    torch.manual_seed(1)
    assert_matches(over(task.params), whole)
    assert not torch.allclose(over(task.params)["f"], whole["f"])


def test_pixels_over_batches_keep_their_tree_and_order():
    f, params = fg.make_pure(nn.Linear(3, 4).double())
    x = torch.randn(5, 3).double()
    reduce = {"norm": fg.reduce.norm(), "gram": fg.reduce.gram(), "sum": fg.reduce.sum()}
    transform = fg.pixel_jacobian(
        lambda p, x: {"a": f(p, x).sin(), "b": f(p, x)[:, :2]}, in_dims=(None, 0), reduce=reduce
    )
    assert_matches(fg.over_batches(transform, x.split(2))(params), transform(params, x))


def test_patches_and_fields_over_batches():
    model, x = nn.Conv1d(2, 3, 3).double(), torch.randn(5, 2, 8).double()
    for transform in (fg.input_patch_grad(model, fg.at[..., 2:4]), fg.receptive_field_grad(model)):
        assert_matches(fg.over_batches(transform, x.split(2))(), transform(x))


def test_a_result_over_batches_is_differentiable():
    task = classifier(5, detach=False)
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.moments())
    batches = list(zip(task.x.split(2), task.y.split(2), strict=True))
    grads = [
        torch.autograd.grad(moments.variance["0.weight"].sum(), list(task.params.values()))
        for moments in (fg.over_batches(transform, batches)(task.params), transform(*task.args))
    ]
    assert_matches(*grads)


def test_bad_batches():
    task = classifier(4)
    norms = fg.per_sample_grad(task.loss, reduce=fg.reduce.norm())
    with pytest.raises(ValueError, match="empty"):
        fg.over_batches(norms, [])(task.params)
    with pytest.raises(TypeError, match="iterable of batches"):
        fg.over_batches(norms, task.x)
    with pytest.raises(RuntimeError, match="init_process_group"):
        fg.over_batches(norms, [], group="world")(task.params)
    with pytest.raises(ValueError, match="different shapes"):
        fg.over_batches(fg.per_sample_grad(torch.sum), [torch.ones(2, 3), torch.ones(2, 4)])()
    weighted = fg.per_sample_grad(task.loss, reduce=fg.reduce.sum(torch.ones(5)))
    with pytest.raises(ValueError, match="one weight for each row"):
        fg.over_batches(weighted, [(task.x, task.y)])(task.params)


def test_stream_fills_a_memmap(tmp_path, device):
    task = classifier(7, device)
    expected = flat_rows(task.rows())
    stored = np.memmap(tmp_path / "rows", np.float64, "w+", shape=tuple(expected.shape))
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.flat(), chunk_size=3)
    spans = []
    for rows, part in fg.stream(transform)(*task.args):
        assert torch.is_grad_enabled() and not part.requires_grad
        stored[rows] = part.cpu().numpy()
        spans.append(rows)
    assert spans == [slice(0, 3), slice(3, 6), slice(6, 7)]
    assert_matches(torch.from_numpy(stored), expected)


def test_stream_of_pixels_and_of_batches():
    task = classifier(5)
    expected = loop_jacobian(task.model(task.x), dict(task.model.named_parameters()))
    transform = fg.pixel_jacobian(task.f, in_dims=(None, 0), reduce=fg.reduce.flat(), chunk_size=4)
    for stream in (
        fg.stream(transform)(task.params, task.x),
        fg.stream(fg.over_batches(transform, task.x.split(2)))(task.params),
    ):
        found = torch.zeros_like(flat_rows(expected, 2))
        for rows, part in stream:
            found[rows] = part
        assert_matches(found, flat_rows(expected, 2))


def test_a_stream_is_of_the_model_as_it_was_when_called():
    task = classifier(4, dropout=0.5)
    task.model.eval()
    expected, parts = flat_rows(task.rows()), []
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.flat(), chunk_size=2)
    for _, part in fg.stream(transform)(*task.args):
        parts.append(part)
        task.model.train()
    assert_matches(torch.cat(parts), expected)


@pytest.mark.parametrize("room", [2**28, 1])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_gram_and_cross_gram_with_little_room(chunk_size, room, device, monkeypatch):
    monkeypatch.setattr(gram_run, "_HELD_BESIDE_A_FIXED_CHUNK", room)
    task = classifier(8, device)
    flat = flat_rows(task.rows())
    transform = fg.per_sample_grad(task.loss, reduce=fg.reduce.gram(), chunk_size=chunk_size)
    a, b = ((task.params, task.x[s], task.y[s]) for s in (slice(5), slice(5, 8)))
    assert_matches(transform(*task.args), flat @ flat.T)
    assert_matches(fg.cross_gram(transform)(a, b), flat[:5] @ flat[5:].T)


def test_cross_gram_of_sequences_of_different_lengths(device):
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 24)).to(device, torch.float64)
    f, params = fg.make_pure(model)
    a, b = torch.randint(9, (3, 2), device=device), torch.randint(9, (2, 3), device=device)
    rows_a, rows_b = (flat_rows(loop_rows(model, lambda m, x: m(x).sin(), x)) for x in (a, b))
    cross = fg.cross_gram(fg.per_sample_grad(lambda p, x: f(p, x).sin().sum()))
    assert_matches(cross((params, a), (params, b)), rows_a @ rows_b.T)
    with pytest.raises(TypeError, match="two tuples"):
        cross(params, a)
    with pytest.raises(ValueError, match="no inner product"):
        fg.cross_gram(fg.per_sample_grad(F.mse_loss, in_dims=0))([a.float()] * 2, [b.float()] * 2)


def test_ranks_give_the_result_of_one(device, tmp_path):
    """NCCL takes one rank for each GPU; gloo takes two processes anywhere."""
    script = Path(__file__).parents[1] / "support" / "ranks.py"
    runs = [("gloo", 2)] + [("nccl", min(2, torch.cuda.device_count()))] * (device.type == "cuda")
    for backend, count in runs:
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
        launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        done = subprocess.run(
            [*launch, "-m", "tests.support.ranks", backend, device.type, tmp_path / backend],
            cwd=script.parents[2],
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        assert done.stdout.count("all checks passed") == count


def test_a_plan_or_a_check_leaves_a_generator_whole():
    task = classifier(8)
    batches = zip(task.x.split(2), task.y.split(2), strict=True)
    transform = fg.over_batches(fg.per_sample_grad(task.loss), batches)
    assert (
        fg.explain(transform)(task.params).chunk_size == 2 and fg.check(transform)(task.params).ok
    )
    assert_matches(transform(task.params), task.rows())


def test_a_loader_that_fills_the_same_tensors_again():
    task = classifier(8)

    def batches():
        x, y = task.x[:2].clone(), task.y[:2].clone()
        for own_x, own_y in zip(task.x.split(2), task.y.split(2), strict=True):
            yield x.copy_(own_x), y.copy_(own_y)

    def run(reduce):
        transform = fg.per_sample_grad(
            lambda *a: (task.loss(*a), a[1]), reduce=reduce, has_aux=True
        )
        return fg.over_batches(transform, batches())(task.params)

    rows = flat_rows(task.rows())
    with pytest.raises(ValueError, match="overwritten an earlier batch"):
        run(fg.reduce.gram())
    assert_matches(run(fg.reduce.norm()), (rows.norm(dim=1), task.x))


def test_leaves_in_another_order_are_not_paired_by_position():
    f, params = fg.make_pure(nn.Sequential(nn.Linear(3, 3, False), nn.Linear(3, 3, False)))
    inner, x = fg.cross_gram(fg.per_sample_grad(lambda p, x: f(p, x).sum())), torch.ones(2, 3)
    with pytest.raises(ValueError, match="same keys in different orders"):
        inner((params, x), (dict(reversed(params.items())), x))


def test_a_check_of_a_gram_matrix_over_samples_and_pixels():
    f, params = fg.make_pure(nn.Linear(2, 3))
    transform = fg.pixel_jacobian(f, in_dims=(None, 0), reduce=fg.reduce.gram())
    assert fg.check(transform)(params, torch.randn(4, 2)).ok


def test_a_check_of_a_weighted_sum_and_products_with_no_rows():
    task = classifier(5)
    total = fg.per_sample_grad(task.loss, reduce=fg.reduce.sum(torch.ones(5)))
    assert fg.check(fg.over_batches(total, [(task.x[:2], task.y[:2])]))(task.params).ok
    inner = fg.cross_gram(fg.per_sample_grad(task.loss))
    assert inner(task.args, (task.params, task.x[:0], task.y[:0])).shape == (5, 0)


def test_a_gram_matrix_from_a_loader_that_fills_one_array_again():
    task, array = classifier(6), np.empty((2, 4))

    def batches():
        for x, y in zip(task.x.split(2), task.y.split(2), strict=True):
            array[:] = x.numpy()
            yield torch.from_numpy(array), y

    rows, gram = flat_rows(task.rows()), fg.per_sample_grad(task.loss, reduce=fg.reduce.gram())
    assert_matches(fg.over_batches(gram, batches())(task.params), rows @ rows.T)
