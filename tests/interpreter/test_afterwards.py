"""Models that keep things of their own, or that another library has wrapped."""

import copy
import functools

import pytest
import torch
from torch import nn

import functional_grads as fg
from tests.support import assert_matches


def looped(model, x, weight):
    return torch.stack([torch.autograd.grad(model(one).sum(), weight)[0] for one in x.split(1)])


CONSTANTS = {
    "new_ones": lambda x: x.new_ones(4).cumsum(-1),
    "like": lambda x: torch.ones_like(x[0]) / 2,
    "arange": lambda x: torch.arange(4).to(x),
    "type_as": lambda x: torch.linspace(0, 1, 4).type_as(x).sin(),
    "new_tensor": lambda x: x.new_tensor([1, 2, 3, 4]),
}
TRANSFORMS = {
    "samples": lambda model, x: fg.per_sample_grad((pure := fg.make_pure(model))[0])(pure[1], x),
    "pixels": lambda model, x: fg.pixel_jacobian(model, mode="reverse")(x),
    "at once": lambda model, x: fg.pixel_jacobian(model, mode="reverse", chunk_size=None)(x),
    "forward": lambda model, x: fg.pixel_jacobian(model, mode="forward")(x),
    "patch": lambda model, x: fg.input_patch_grad(model, fg.at[:1])(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("constant", CONSTANTS)
def test_a_constant_cached_during_a_transform_stays_usable(constant, transform):
    cache = {}

    class Caching(nn.Linear):
        def forward(self, x):
            if not cache:
                cache["table"] = CONSTANTS[constant](x)
            return super().forward(x * cache["table"])

    model, x = Caching(4, 1).double(), torch.randn(3, 4, dtype=torch.float64)
    TRANSFORMS[transform](model, x)
    table = CONSTANTS[constant](x)
    assert_matches(copy.deepcopy(cache["table"]), table)
    assert_matches(looped(model, x, model.weight), (x * table)[:, None])


@pytest.mark.parametrize("base", [tuple, list, dict, set, object])
def test_a_foreign_containers_methods_never_run(base):
    def refuse(*_):
        raise NotImplementedError

    names = "__len__", "__iter__", "__getitem__", "__bool__", "__eq__", "__getattr__", "values"
    model, x = nn.Linear(4, 1).double(), torch.randn(3, 4, dtype=torch.float64)
    foreign = type("Foreign", (base,), dict.fromkeys(names, refuse))
    model.label, model.labels = foreign(), [foreign()]
    f, params = fg.make_pure(model)
    assert_matches(f(params, x), model(x).detach())
    assert_matches(fg.per_sample_grad(f)(params, x)["weight"], x[:, None])
    assert_matches(fg.pixel_jacobian(model, in_dims=0)(x)[0], model.weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("used", [False, True])
def test_a_model_under_opacus_gives_its_rows_and_trains_afterwards(used):
    from opacus import GradSampleModule

    model = GradSampleModule(nn.Linear(4, 1).double(), loss_reduction="sum")
    x = torch.randn(5, 4, dtype=torch.float64)
    if used:
        model(x).sum().backward()
        model.zero_grad()
    f, params = fg.make_pure(model)
    assert_matches(fg.per_sample_grad(f)(params, x)["_module.weight"][:, 0], x)
    model(x).sum().backward()
    assert_matches(model._module.weight.grad_sample[:, 0], x)


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return x @ weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad if weight.requires_grad else None


@pytest.mark.parametrize("product", [Product.apply, functools.partial(Product.apply)])
def test_a_function_called_through_an_alias(product):
    class Mixing(nn.Linear):
        def forward(self, x):
            return product(x, self.weight).sin().sum(1)

    model, x = Mixing(4, 4).double(), torch.randn(3, 4, dtype=torch.float64)
    f, params = fg.make_pure(model)
    for transform in (fg.per_sample_grad(f), fg.pixel_jacobian(f)):
        assert_matches(transform(params, x)["weight"], looped(model, x, model.weight))
