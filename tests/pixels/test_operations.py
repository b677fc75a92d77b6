"""Each means of forward mode equals reverse mode on each operation, at its kinks too."""

import random

import pytest
import torch

import functional_grads as fg
from tests.pixels import operations
from tests.pixels.common import jacobian, method_of
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error:pixel_jacobian")


@pytest.mark.parametrize("name", operations.ALL)
def test_every_column(name, device):
    fn, x = operations.ALL[name], operations.kinked(device)
    transform = fg.pixel_jacobian(fn, mode="forward", chunk_size=7)
    assert_matches(transform(x), jacobian(fn, x))
    assert method_of(transform, x) == ("jacfwd" if name in operations.BY_JACFWD else "transposed")


@pytest.mark.parametrize("name", sorted(operations.BY_JACFWD))
def test_every_column_behind_a_hook(name, device):
    def fn(x):
        x = x.clone()
        x.register_hook(lambda grad: 2 * grad)
        return operations.ALL[name](x)

    x, transform = operations.kinked(device), fg.pixel_jacobian(fn, mode="forward")
    assert_matches(transform(x), jacobian(fn, x))
    assert method_of(transform, x) == "transposed"


@pytest.mark.parametrize("name", operations.ALL)
def test_one_direction(name, device):
    fn, x = operations.ALL[name], operations.kinked(device)
    along = torch.randn_like(x)
    transform = fg.pixel_jacobian(fn, reduce=fg.reduce.dot(along))
    assert_matches(transform(x), (jacobian(fn, x) * along).sum((-2, -1)))
    assert method_of(transform, x) == (
        "transposed" if name in operations.NEED_THE_GRAPH else "dual"
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_compositions(seed, device):
    names = random.Random(seed).choices(sorted(operations.ALL.keys() - {"normals"}), k=4)

    def fn(alpha):
        x = operations.kinked(device) + alpha * operations.fixed(alpha, 4, 4)
        for name in names:
            y = operations.ALL[name](x).flatten()
            x = x + 0.3 * y.repeat(16)[:16].view(4, 4).tanh()
            x = x.tanh()
        return x

    alpha = torch.tensor(0.1, dtype=torch.float64, device=device)
    assert_matches(fg.pixel_jacobian(fn)(alpha), jacobian(fn, alpha))
    pair = alpha.repeat(2)
    product = lambda pair: fn(pair.prod())  # noqa: E731
    assert_matches(fg.pixel_jacobian(product)(pair), jacobian(product, pair))


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "TransformerEncoderLayer", "EmbeddingBag"])
def test_layers_with_fused_kernels(layer, device):
    sizes = (4, 2, 6, 0.0) if layer.startswith("Transformer") else (4, 4)
    model = getattr(torch.nn, layer)(*sizes).double().to(device)
    x = torch.randn(3, 2, 4, dtype=torch.float64, device=device)
    x = torch.tensor([[0, 1], [3, 3]], device=device) if layer == "EmbeddingBag" else x
    f, params = fg.make_pure(model)
    along = {name: torch.randn_like(p) for name, p in params.items()}

    def first(out):
        return out[0] if isinstance(out, tuple) else out

    def along_the_line(t):
        moved = {name: p + t * along[name] for name, p in params.items()}
        return first(torch.func.functional_call(model, moved, (x,)))

    expected = jacobian(along_the_line, x.new_zeros((), dtype=torch.float64))
    dot = fg.reduce.dot(along)
    for reduce in ({"a": dot}, {"a": dot, "b": dot}):
        transform = fg.pixel_jacobian(lambda p: first(f(p, x)), reduce=reduce)
        assert_matches(transform(params)["a"], expected)
        assert method_of(transform, params)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("inputs", [1, 2])
def test_scripted_code_with_no_grad(inputs, device):
    def shade(x):
        with torch.no_grad():
            scale = x.sum()
        return (x * scale).sin()

    scripted, ramp = torch.jit.script(shade), torch.linspace(0, 1, 9, device=device).double()
    x = torch.rand(inputs, dtype=torch.float64, device=device)
    transform = fg.pixel_jacobian(lambda x: scripted(x.sum() * ramp))
    for _ in range(4):  # a script is optimised once it is warm
        assert_matches(transform(x), jacobian(lambda x: shade(x.sum() * ramp), x))
    assert method_of(transform, x) == "transposed"
