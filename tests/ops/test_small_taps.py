"""Small layers of one shape are reduced together, whatever the function does around them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from tests.support import assert_matches, flat_rows, loop_rows
from tests.support.kernels import kernels_of


def hooked(layer, h):
    out = layer(h)
    out.register_hook(lambda grad: 3 * grad)
    return out


def written_in_part(layer, h):
    out = layer(h)
    out[..., :2] *= 2
    return out


STEPS = {
    "plain": lambda layer, h: layer(h).tanh(),
    "in place": lambda layer, h: layer(h).relu_(),
    "written in part": written_in_part,
    "hooked": hooked,
    "twice": lambda layer, h: layer(layer(h).tanh()),
    "unused": lambda layer, h: (layer(h), h.sin())[1],
    "also dense": lambda layer, h: layer(h) * layer.weight.sum(),
    "residual": lambda layer, h: h + layer(h),
}
LAYERS = {
    "linear": lambda n: nn.Linear(4, 4, bias=n != 2),
    "layer norm": lambda n: nn.LayerNorm(4, eps=1.0 if n > 2 else 0.1),
    "rms or layer norm": lambda n: (
        nn.RMSNorm(4, 0.1) if n > 2 else nn.LayerNorm(4, 0.1, bias=False)
    ),
    "group norm": lambda n: nn.GroupNorm(1 if n > 2 else 2, 4),
    "conv": lambda n: nn.Conv1d(4, 4, 3, padding="same", dilation=1 if n > 2 else 2),
    "transposed": lambda n: (nn.ConvTranspose1d if n > 2 else nn.Conv1d)(4, 4, 3, padding=1),
}


class Stack(nn.Module):
    def __init__(self, layer, step=STEPS["plain"], depth=5):
        super().__init__()
        self.layers, self.step = nn.ModuleList(map(layer, range(depth))), step
        for p in self.parameters():
            nn.init.normal_(p, std=0.5)

    def forward(self, h):
        for n, layer in enumerate(self.layers):
            h = self.step(layer, h) if n else layer(h)
        return h.sin().sum()


def assert_reductions_match(model, select=None):
    model, x = model.double(), torch.randn(3, 4, 4, dtype=torch.float64)
    f, params = fg.make_pure(model, select=select)
    rows = loop_rows(model, lambda m, x: m(x), x)
    rows = {name: rows[name] for name in params}
    flat, norms = flat_rows(rows), flat_rows(rows).norm(dim=1)
    bound = float(norms.median())
    scales = (bound / norms).clamp(max=1)
    reductions = {
        "norm": (fg.reduce.norm(), norms),
        "leaves": (fg.reduce.norm(True), {k: v.flatten(1).norm(dim=1) for k, v in rows.items()}),
        "gram": (fg.reduce.gram(), flat @ flat.T),
        "sum": (fg.reduce.sum(), {k: v.sum(0) for k, v in rows.items()}),
        "clipped": (
            fg.reduce.clipped_sum(bound),
            {k: v.movedim(0, -1) @ scales for k, v in rows.items()},
        ),
    }
    transform = fg.per_sample_grad(f, reduce={k: own[0] for k, own in reductions.items()})
    for name, found in transform(params, x).items():
        assert_matches(found, reductions[name][1])
    assert_matches(fg.per_sample_grad(f)(params, x), rows)
    assert fg.explain(transform)(params, x).route == "factored"


@pytest.mark.parametrize("step", STEPS)
def test_what_the_function_does_with_an_output(step):
    assert_reductions_match(Stack(LAYERS["linear"], STEPS[step]))


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_that_differ_only_in_an_option(layer):
    assert_reductions_match(Stack(LAYERS[layer], STEPS["written in part"]))


@pytest.mark.parametrize("select", ["layers.[34].*", ["layers.1.bias", "layers.[23].weight"]])
def test_behind_weights_that_are_not_differentiated(select):
    assert_reductions_match(Stack(LAYERS["linear"]), select)


def test_an_input_that_is_overwritten_is_refused_as_autograd_refuses_it():
    def overwrites(layer, h):
        h = h * 2
        return layer(h) + h.mul_(2)

    f, params = fg.make_pure(Stack(LAYERS["linear"], overwrites))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fg.per_sample_grad(f, chunk_size=None)(params, torch.randn(3, 4))


@pytest.mark.parametrize("reduce", [fg.reduce.norm(), fg.reduce.clipped_sum(1.0)], ids=repr)
def test_a_further_layer_costs_about_the_operations_of_its_pass(reduce):
    def counts(depth):
        model = Stack(lambda _: nn.Linear(4, 4), lambda m, h: F.relu(m(h)), depth)
        (f, params), x = fg.make_pure(model), torch.randn(3, 2, 4)
        ours = kernels_of(fg.per_sample_grad(f, reduce=reduce), params, x)
        plain = kernels_of(lambda: torch.autograd.grad(model(x), list(model.parameters())))
        return torch.tensor([ours.count, plain.count])

    ours, plain = counts(24) - counts(4)
    assert ours <= 1.2 * plain
