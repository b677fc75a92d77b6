"""`f.upto` and `f.replacing`."""

import pickle

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import functional_grads as fg
from tests.support import assert_matches


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.b(self.relu(self.a(x)))
        out += x
        return self.relu(out)


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.stem, self.pool = nn.Conv2d(1, 2, 3, padding=1), nn.AvgPool2d(2)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(2, 3)
        self.unused, self.checkpoints = nn.Tanh(), checkpoints

    def forward(self, x):
        h = self.pool(self.stem(x))
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False) if self.checkpoints else block(h)
        return self.head(h.mean((2, 3)))

    def hidden(self, x):
        """The output of `blocks.0.b`."""
        block = self.blocks[0]
        return block.b(block.a(self.pool(self.stem(x))).relu())

    def rest(self, h, x):
        return self.head(self.blocks[1]((h + self.pool(self.stem(x))).relu()).mean((2, 3)))


@pytest.fixture(params=[False, True], ids=["plain", "checkpoints"])
def case(request):
    model = Net(request.param).double()
    return model, *fg.make_pure(model), torch.randn(3, 1, 12, 12, dtype=torch.float64)


def test_upto_under_every_transform(case):
    model, f, params, x = case
    hidden = f.upto("blocks.0.b")
    assert_matches(hidden(params, x), model.hidden(x))
    rows = fg.per_sample_grad(lambda p, x: hidden(p, x).sin().sum())(params, x)
    loop = [torch.autograd.grad(model.hidden(s).sin().sum(), model.stem.weight)[0] for s in x]
    assert_matches(rows["stem.weight"], torch.stack(loop))
    assert not rows["head.weight"].any()
    whole = jacobian(model.hidden, x)
    assert_matches(fg.pixel_jacobian(lambda x: hidden(params, x))(x), whole)
    patch = fg.input_patch_grad(lambda x: hidden(params, x).sum(), fg.at[:, :, 2:4, 2:4])(x)
    assert_matches(patch, whole.sum((0, 1, 2, 3))[:, :, 2:4, 2:4])
    one = x.new_ones(())
    along = fg.pixel_jacobian(lambda t: hidden(params, x * t))(one)
    assert_matches(along, jacobian(lambda t: model.hidden(x * t), one))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_replacing_under_every_transform(case):
    model, f, params, x = case
    rest, h = f.replacing("blocks.0.b"), torch.randn(3, 2, 6, 6, dtype=torch.float64)
    before = h.clone()
    assert_matches(rest(params, h, x), model.rest(h, x))
    assert_matches(rest(params, f.upto("blocks.0.b")(params, x), x), model(x))
    whole = jacobian(lambda h: model.rest(h, x), h)
    rows = fg.per_sample_grad(lambda h, x: rest(params, h, x)[:, 1], in_dims=0)(h, x)
    assert_matches(rows, whole[:, 1].sum(0))
    assert_matches(fg.pixel_jacobian(lambda h: rest(params, h, x))(h), whole)
    patch = fg.input_patch_grad(lambda h: rest(params, h, x).sum(), fg.at[:, :, :2, :2])(h)
    assert_matches(patch, whole.sum((0, 1))[:, :, :2, :2])
    assert torch.equal(h, before)


def test_they_compose_and_pickle(case):
    model, f, params, x = case
    h = torch.randn(3, 2, 6, 6, dtype=torch.float64)
    between = pickle.loads(pickle.dumps(f.replacing("pool").upto("blocks.0")))
    assert_matches(between(params, h, x), model.blocks[0](h))
    assert_matches(f.method("hidden").upto("stem")(params, x), model.stem(x))


@pytest.mark.parametrize("name", ["stem", "pool", "blocks.0", "blocks.1"])
def test_the_forward_pass_stops(name):
    model = Net()
    model.head.register_forward_pre_hook(lambda *_: 1 / 0)
    f, params = fg.make_pure(model)
    assert f.upto(name)(params, torch.randn(1, 1, 4, 4)).shape[1] == 2


@pytest.mark.parametrize("kind", ["upto", "replacing"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("block.0", "nearest name is 'blocks.0'"),
        ("blocks.0.relu", "more than once"),
        ("unused", "never ran"),
        ("blocks", "never ran"),
    ],
)
def test_a_name_with_no_single_output_is_refused(kind, name, words):
    f, params = fg.make_pure(Net())
    x, h = torch.randn(1, 1, 4, 4), [torch.zeros(1, 2, 2, 2)] * (kind == "replacing")
    for transform in (lambda fn: fn, fg.per_sample_grad):
        with pytest.raises(ValueError, match=words):
            transform(lambda p, x: getattr(f, kind)(name)(p, *h, x).sum())(params, x)


def test_a_layer_that_a_sequential_repeats_is_refused():
    shared = nn.Linear(2, 2)
    f, params = fg.make_pure(nn.Sequential(shared, nn.Tanh(), shared))
    with pytest.raises(ValueError, match="more than once"):
        f.upto("0")(params, torch.ones(2))


def test_an_unknown_key_of_params_gets_the_nearest_name():
    f, _ = fg.make_pure(Net())
    with pytest.raises(KeyError, match=r"'blocks\.1\.b\.bias'"):
        f({"model.blocks.1.b.bias": torch.ones(2)}, torch.ones(1, 1, 4, 4))
