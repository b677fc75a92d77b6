"""Batches as users hold them: split rightly, or refused by name."""

from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch import nn

import functional_grads as fg
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def energy(w, x):
    return (x @ w).sin().sum()


def looped(w, samples):
    w = w.clone().requires_grad_()
    return torch.stack([torch.autograd.grad(energy(w, x), w)[0] for x in samples])


@tensorclass
class Pair:
    x: torch.Tensor
    note: str


@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize(
    ("pack", "read"),
    [
        (lambda x: TensorDict(x=x, batch_size=[4]), lambda d: d["x"]),
        (lambda x: TensorDict(x=x, batch_size=x.shape[:2], device="cpu"), lambda d: d["x"]),
        (lambda x: TensorDict(a={"x": x}, note="kept", batch_size=[4]), lambda d: d["a", "x"]),
        (lambda x: lazy_stack([TensorDict(x=one) for one in x]), lambda d: d["x"]),
        (lambda x: Pair(x=x, note="kept", batch_size=[4]), lambda d: d.x),
    ],
)
def test_a_tensordict(pack, read, width):
    w, x = randn(width), randn(4, width, width)
    batch = pack(x)

    def loss(w, data):
        assert data.batch_size == (1, *batch.batch_size[1:]) and data.device == batch.device
        return energy(w, read(data))

    transform = fg.per_sample_grad(loss, in_dims=(None, 0))
    assert_matches(transform(w, batch), looped(w, x))
    assert fg.explain(transform)(w, batch).route != "loop"


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor(layout):
    w, parts = randn(4), [randn(n, 4) for n in (2, 5, 3)]
    batch = torch.nested.nested_tensor(parts, layout=layout)
    transform = fg.per_sample_grad(lambda w, x: energy(w, torch.cat(x.unbind())))
    assert_matches(transform(w, batch), looped(w, parts))
    assert fg.check(transform)(w, batch).adds_up
    with pytest.raises(ValueError, match=r"nested tensor.*Pad it"):
        fg.per_sample_grad(lambda x: x.values().sum())(batch)


def test_a_jagged_tensor_whose_ragged_axis_has_moved():
    w, parts = randn(4), [randn(n, 4) for n in (2, 5, 3)]
    batch = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    rows = fg.per_sample_grad(lambda w, x: energy(w, x.transpose(1, 2).values()))
    assert_matches(rows(w, batch), looped(w, parts))


@pytest.mark.parametrize("shape", [(4, 6), (4, 2, 6)])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_every_sparse_layout(layout, shape):
    w, x = randn(6), randn(*shape) * torch.tensor([1, 1, 0, 0, 1, 0])
    layout = getattr(torch, f"sparse_{layout}")
    blocks = (2, 2) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None

    def loss(w, x):
        assert x.layout == layout
        return energy(w, x.to_dense())

    batch = x.to_sparse(layout=layout, blocksize=blocks)
    assert_matches(fg.per_sample_grad(loss)(w, batch), looped(w, x))


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Called(SimpleNamespace):
    def __call__(self):
        return self


@pytest.mark.parametrize("in_dims", [..., 0, (None, 0, 0), (None, {"data": 0}, 0)], ids=str)
@pytest.mark.parametrize(
    "pack",
    [
        Slotted,
        lambda x: Called(x=x),
        lambda x: Slotted({"deep": SimpleNamespace(x=x)}),
        lambda x: Slotted(x.numpy()),
        lambda x: Slotted(list(x)),
        lambda x: SimpleNamespace(x=x.flatten(), offsets=torch.arange(6) * 3),
        lambda x: SimpleNamespace(x=x.flatten(), batch=torch.arange(5).repeat_interleave(3)),
    ],
)
def test_an_object_that_holds_a_batch_is_refused(pack, in_dims):
    held = pack(randn(5, 3))
    w = randn(5, 3) if in_dims == 0 else randn(3)
    words = rf"argument 1\['data'\] is a {type(held).__name__}.*None in `in_dims`"
    with pytest.raises(ValueError, match=words):
        fg.per_sample_grad(pytest.fail, in_dims=in_dims)(w, {"data": held}, randn(5))


def test_an_object_alone_is_refused_by_name():
    with pytest.raises(ValueError, match=r"Slotted.*pixel_jacobian"):
        fg.per_sample_grad(pytest.fail)(randn(3), Slotted(randn(5, 3)))


def test_an_object_with_other_tensors_is_shared_with_a_warning_or_on_purpose(recwarn):
    w, x, options = randn(3), randn(5, 3), Slotted(randn(3))

    def loss(w, x, options, *_):
        return energy(w, x * options.x)

    assert_matches(
        fg.per_sample_grad(loss, in_dims=(None, 0, None, 0, 0))(
            w, x, options, nn.Linear(5, 5), sum
        ),
        looped(w, x * options.x),
    )
    assert not recwarn
    with pytest.warns(UserWarning, match="Slotted.*every sample sees all"):
        assert_matches(fg.per_sample_grad(loss)(w, x, options), looped(w, x * options.x))


def test_a_list_in_a_dict_is_named_and_the_advice_works():
    w, batch = randn(3), {"x": randn(2, 3), "names": ["a", "b"]}
    with pytest.raises(ValueError, match=r"argument 1\['names'\] is a list.*\"items\""):
        fg.per_sample_grad(pytest.fail)(w, batch)
    in_dims = (None, {"x": 0, "names": "items"})
    rows = fg.per_sample_grad(lambda w, data: energy(w, data["x"]), in_dims=in_dims)
    assert_matches(rows(w, batch), looped(w, batch["x"]))


@pytest.mark.parametrize("weights", [{"w": torch.ones(3)}, {"w": 2.0}, [torch.ones(2)] * 2])
def test_weights_in_a_tree_that_is_not_the_outputs(weights):
    with pytest.raises(ValueError, match=r"sum: `weights`.*one weight for each row"):
        fg.per_sample_grad(energy, reduce=fg.reduce.sum(weights))(randn(3), randn(4, 3))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_list_of_as_many_fields_as_samples(count):
    w, x, scales = randn(5), randn(count, 5), [randn(count) for _ in range(count)]
    rows = fg.per_sample_grad(lambda w, x, fields: (x @ w * sum(fields)).sum())(w, x, scales)
    assert_matches(rows, x * sum(scales)[:, None])


@pytest.mark.parametrize("count", [2, 3])
def test_weights_with_as_many_outputs_as_samples_are_told_from_a_batch(count):
    weights, x = {"w": randn(count, 4), "b": randn(count)}, randn(count, 4)
    rows = fg.per_sample_grad(lambda p, x: (x @ p["w"].T + p["b"]).sum())(weights, x)
    assert_matches(rows["w"], x[:, None].expand(-1, count, -1))
    with pytest.raises(ValueError, match="in_dims=0"):
        fg.per_sample_grad(lambda batch, y: (batch["w"] * y).sum())(weights, x)
