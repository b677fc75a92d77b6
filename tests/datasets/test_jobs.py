"""A store never mixes two jobs, and the same job does little finished work again."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functional_grads as fg
from tests.support.classifier import classifier

from .common import assert_identical, batches_of, contents, interrupt


@pytest.fixture(params=["unfinished", "finished"])
def begin(request, tmp_path):
    """`begin(transform, batches, *args)` stores a job, and gives a check of refusals."""

    def start(transform, batches, *args):
        if request.param == "finished":
            fg.over_batches(transform, batches, store=tmp_path)(*args)
        else:
            interrupt(transform, list(batches), 2, tmp_path, *args)
        before = contents(tmp_path)

        def refused(message, transform=transform, batches=batches, args=args):
            with pytest.raises(ValueError, match=message):
                fg.over_batches(transform, batches, store=tmp_path)(*args)
            assert contents(tmp_path) == before

        return refused

    return start


def test_other_options_and_arguments(begin):
    task = classifier(9)
    params = task.params

    def transform(seed=0, scale=1.0, damping=0.1, query=params, **options):
        reduce = {
            "p": fg.reduce.project(4, seed, metric=dict.fromkeys(params, scale)),
            "d": fg.reduce.dot(query, metric=curvature.inverse(damping)),
        }
        return fg.per_sample_grad(task.loss, **{"reduce": reduce, **options})

    curvature = fg.per_sample_grad(task.loss, reduce=fg.reduce.kronecker())(*task.args)
    refused = begin(transform(), batches_of(task), params)
    other = {**params, "4.bias": params["4.bias"] + 1e-12}
    refused(r"other weights.*`args\[0\]\['4.bias'\]` differs", args=[other])
    refused("another leaf order", args=[dict(reversed(params.items()))])
    refused(r"'0.weight'\]` was float64.* is now not given", args=[dict([*params.items()][1:])])
    refused(r"`reduce\['p'\].seed` was 0 and is now 1", transform(seed=1))
    refused(r"`reduce\['p'\].metric\['0.weight'\]` was 1.0 and is now 2.0", transform(scale=2.0))
    refused(r"`reduce\['d'\].metric` differs", transform(damping=0.2))
    refused(r"`reduce\['d'\].tree\['4.bias'\]` differs", transform(query=other))
    refused("another reduction.*was project", transform(reduce={"p": fg.reduce.norm()}))
    refused("`randomness` was 'different'", transform(randomness="same"))
    refused("`transform` was 'per_sample_grad'", fg.pixel_jacobian(task.loss))
    with torch.autocast("cpu"):
        refused("autocast")


def test_other_batches(begin):
    task = classifier(9)
    data = TensorDataset(task.x, task.y)
    refused = begin(fg.per_sample_grad(task.loss), DataLoader(data, 3), task.params)
    refused("batch 0 differs.*shuffle", batches=DataLoader(data, 3, shuffle=True))
    refused("batch 0 differs", batches=DataLoader(data, 4))
    refused("only 1 batches", batches=batches_of(task)[:1])
    task.y[4] = (task.y[4] + 1) % 3
    refused("batch 1 differs")


def test_a_finished_store_takes_no_more_batches(tmp_path):
    x, transform = torch.randn(4, 2), fg.per_sample_grad(torch.sum)
    fg.over_batches(transform, x.split(2), store=tmp_path)()
    with pytest.raises(ValueError, match="more batches than the 2"):
        fg.over_batches(transform, x.split(2) * 2, store=tmp_path)()


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ["a", str(n)],
        lambda n: np.array([1, n]),
        lambda n: np.array(["a", n], dtype=object),
        lambda n: SimpleNamespace(nodes=torch.tensor([1, n])),
        lambda n: torch.tensor([[0.0, n]]).to_sparse(),
        lambda n: torch.nested.nested_tensor([torch.ones(1), torch.ones(n)], layout=torch.jagged),
    ],
)
def test_batches_are_compared_by_value_whatever_they_hold(tmp_path, make):
    def run(n):
        transform = fg.pixel_jacobian(lambda w, x, extra: w * x)
        return fg.over_batches(transform, [(torch.ones(2), make(n))], store=tmp_path)(torch.ones(2))

    assert_identical(run(2), run(2))
    with pytest.raises(ValueError, match="batch 0 differs"):
        run(3)


def test_what_the_model_holds_beside_params(begin):
    task = classifier(9)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)).double().eval()
    f, params = fg.make_pure(model, select="2.weight")
    weights = torch.ones(3).double()

    def loss(p, x, y):
        return F.cross_entropy(f(p, x), y, weights, reduction="sum")

    refused = begin(fg.per_sample_grad(loss), batches_of(task), params)
    named = {"2.bias": model[2].bias, "0.running_var": model[0].running_var, "weights": weights}
    for name, tensor in named.items():
        old = tensor.detach().clone()
        tensor.detach()[0] += 1e-12
        refused("another function.*cross_entropy" if tensor is weights else f"{name}` differs")
        tensor.detach().copy_(old)
    model[1].train()
    refused("another function.*dropout")
    model.eval()
    model[0].eps *= 1 + 1e-9
    refused("another function.*batch_norm")
    model[0].eps = 1e-5
    model[2].register_forward_hook(lambda module, inputs, out: out * 2)
    refused(r"another function.*now calls mul\(_, 2\)")


@pytest.mark.parametrize("reduce", [fg.reduce.norm(), fg.reduce.sum(), fg.reduce.gram()], ids=repr)
def test_another_loss(begin, reduce):
    task, config = classifier(9), SimpleNamespace(temperature=1)

    def loss(p, x, y, smoothing=0.0):
        return F.cross_entropy(task.f(p, x) / config.temperature, y, label_smoothing=smoothing)

    refused = begin(fg.per_sample_grad(loss, reduce=reduce), batches_of(task), task.params)
    for other in (functools.partial(loss, smoothing=0.1), lambda *args: 2 * loss(*args)):
        refused("another function", fg.per_sample_grad(other, reduce=reduce))
    config.temperature = 2
    refused(r"another function.*div\(_, 1\).*div\(_, 2\)")


def test_settings_behind_attributes_and_properties(begin):
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Loss:
        settings = Settings(scale=2)

        @functools.cached_property
        def unused(self):
            return None

        @property
        def scale(self):
            return self.settings.scale or self.unused

        def __call__(self, x):
            return self.scale * x.sum()

    refused = begin(fg.per_sample_grad(Loss()), torch.randn(6, 3).split(2))
    Loss.settings["scale"] = 3
    refused("another function")


def test_one_entry_of_a_large_weight(begin):
    w = torch.zeros(2**20 + 5)
    transform = fg.per_sample_grad(lambda w, x: w[0] * x.sum(), reduce=fg.reduce.norm())
    refused = begin(transform, torch.ones(3, 1).split(1), w)
    w[-1] = 1
    refused("other weights")


def test_another_function_of_the_rows(begin):
    def transform(fn):
        return fg.per_sample_grad(lambda x: x.sin().sum(), reduce=fg.reduce.map(fn))

    refused = begin(transform(torch.max), torch.randn(6, 3).split(2))
    refused("another function", transform(torch.min))


def test_a_module_that_no_name_leads_to(begin):
    hidden = SimpleNamespace(layer=nn.Linear(3, 1))
    transform = fg.per_sample_grad(lambda x: next(iter(vars(hidden).values()))(x).sum())
    refused = begin(transform, torch.randn(6, 3).split(2))
    hidden.layer.weight.data += 1
    refused("other weights.*`Linear.weight` differs")


def test_a_change_that_alters_no_value_resumes(tmp_path, capsys):
    task = classifier(9)
    batches = batches_of(task)
    interrupt(fg.per_sample_grad(task.loss), batches, 2, tmp_path, task.params)
    f, _ = fg.make_pure(classifier(1).model)  # `params` takes the place of its own weights

    def renamed(params, x, y):
        loss = F.cross_entropy(logits := f(params, x), y)
        print("running", x.shape, logits.float().mean().item(), loss)
        return loss

    found = fg.over_batches(fg.per_sample_grad(renamed, chunk_size=1), batches, store=tmp_path)
    torch.testing.assert_close(found(task.params), task.rows())


class Scaled(torch.autograd.Function):
    gain = 1.0
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: Scaled.gain * grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_another_backward(begin, monkeypatch, dtype):
    transform = fg.per_sample_grad(lambda x: Scaled.apply(x).sin().sum())
    refused = begin(transform, torch.randn(6, 3, dtype=dtype).split(2))
    monkeypatch.setattr(Scaled, "gain", 1.001)
    refused("other values for batch 0")


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_change_that_spares_the_first_batch(begin, compiled):
    classes, weights, late = torch.arange(6) // 2, [1.0, 1.0, 1.0], [1.0]

    def loss(w, y):
        return w * torch.tensor(weights)[y] * (late[0] if y > 0 else 1)

    transform = fg.per_sample_grad(loss, reduce=fg.reduce.sum())
    transform = fg.compile(transform) if compiled else transform
    refused = begin(transform, classes.split(2), torch.ones(()))
    weights[2] = 5.0
    refused("another function")
    weights[2], late[0] = 1.0, 2.0
    refused("another function")


def test_a_function_that_fills_a_cache_is_the_same_job(tmp_path):
    table, x = functools.cache(lambda: torch.arange(3.0).exp()), torch.randn(4, 3)
    transform = fg.per_sample_grad(lambda x: (x * table()).sum(), chunk_size=None)
    for clear in (False, True, False):
        found = fg.over_batches(transform, x.split(2), store=tmp_path)()
        assert_identical(found, table().expand(4, 3))
        table.cache_clear() if clear else None


def test_every_route_and_chunk_size_is_the_same_job(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Flatten()), torch.randn(4, 2, 40)
    ways = [{}, {"chunk_size": None}, {"chunk_size": 1, "mode": "reverse"}, {"mode": "forward"}]
    for options in ways:
        transform = fg.pixel_jacobian(model, in_dims=0, reduce=fg.reduce.norm(), **options)
        found = fg.over_batches(transform, x.split(2), store=tmp_path)()
        torch.testing.assert_close(found, transform(x).detach())


@pytest.mark.parametrize("make", [fg.per_sample_grad, fg.pixel_jacobian])
def test_few_finished_batches_are_evaluated_again(tmp_path, make):
    batches, seen = [torch.ones(2, length) for length in range(1, 21)], set()

    def loss(w, x):
        seen.add(x.shape[1])
        return (w * x).sum()

    transform, w = make(loss, reduce=fg.reduce.sum()), torch.ones(())
    interrupt(transform, batches, 15, tmp_path, w)
    for last, new in ((15, set(range(16, 21))), (20, set())):
        seen.clear()
        assert fg.over_batches(transform, batches, store=tmp_path)(w) == 420
        assert {1, last} | new <= seen and len(seen - new) <= 4


def test_a_first_batch_that_fails_binds_the_store_to_nothing(tmp_path):
    x = torch.randn(4, 2)
    with pytest.raises(ValueError, match="one element"):
        fg.over_batches(fg.per_sample_grad(torch.sin), x.split(2), store=tmp_path)()
    found = fg.over_batches(fg.per_sample_grad(torch.sum), x.split(3), store=tmp_path)()
    assert torch.equal(found, torch.ones(4, 2))
