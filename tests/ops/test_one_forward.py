"""The factored route's own backward passes, which many pixels share a forward pass for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_grads as fg
from functional_grads.ops import taps as one_forward
from tests.pixels.common import norms_of
from tests.support import assert_matches, loop_jacobian


class Attends(nn.Module):
    """Cross-attention with unequal lengths and widths, then layers that keep tokens apart."""

    def __init__(self, activation, **options):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(4, 4)
        self.head, self.activation, self.options = nn.Linear(4, 4), activation, options

    def forward(self, x):
        q, k, v = (
            layer(x[:, :length]).unflatten(-1, (2, -1)).transpose(1, 2)
            for layer, length in ((self.q, 3), (self.k, 5), (self.v, 5))
        )
        mixed = F.scaled_dot_product_attention(q, k, v, **self.options).transpose(1, 2).flatten(2)
        tokens = self.head(self.activation(self.head(mixed)).mul_(2))
        return torch.cat([tokens, tokens.mean(1, keepdim=True)], 1)


@pytest.mark.parametrize("chunk_size", [1, 5, None])
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (nn.GELU("tanh"), {}),
        (nn.SiLU(), {"scale": 0.3}),
        (nn.Softplus(2), {"is_causal": True}),
        (nn.Mish(), {}),
    ],
)
def test_rows_and_norms(activation, options, chunk_size, device):
    model = Attends(activation, **options).double().to(device)
    x = torch.randn(2, 5, 4, dtype=torch.float64, device=device)
    rows = loop_jacobian(model(x), dict(model.named_parameters()))
    f, params = fg.make_pure(model)
    reduce = {"rows": None, "norms": fg.reduce.norm()}
    transform = fg.pixel_jacobian(f, reduce=reduce, chunk_size=chunk_size)
    assert_matches(transform(params, x), {"rows": rows, "norms": norms_of(rows, 3)})
    assert fg.explain(transform)(params, x).route == "factored"


def test_the_activations_slope_is_shared(monkeypatch):
    pulls, backward = set(), one_forward.WithBackward.backward

    def noting(ctx, grad):
        pulls.add(ctx.pull.__qualname__.partition(".")[0])
        return backward(ctx, grad)

    monkeypatch.setattr(one_forward.WithBackward, "backward", staticmethod(noting))
    f, params = fg.make_pure(Attends(nn.GELU()))
    fg.pixel_jacobian(f)(params, torch.randn(2, 5, 4))
    assert pulls == {"activation"}
