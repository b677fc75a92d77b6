"""Parameters that are shared, hidden, derived or wrapped."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.models.awkward.autograd import two_layers
from tests.models.awkward.base import awkward


def _set(name, value):
    return lambda m: setattr(m, name, value(m))


def _data_parallel(m):
    """It would move a module from the CPU to any GPU that it finds."""
    with mock.patch("torch.cuda.is_available", lambda: m.w.is_cuda):
        return nn.DataParallel(m.a)


for label, setup in {
    "tied": lambda m: setattr(m.b, "weight", m.a.weight),
    "layer_under_two_names": _set("b", lambda m: m.a),
    "frozen": lambda m: m.a.weight.requires_grad_(False),
    "weight_norm_hook": lambda m: nn.utils.weight_norm(m.a),
    "spectral_norm_hook": lambda m: nn.utils.spectral_norm(m.a),
    "weight_norm": lambda m: parametrizations.weight_norm(m.a),
    "spectral_norm": lambda m: parametrizations.spectral_norm(m.a),
    "orthogonal": lambda m: parametrizations.orthogonal(m.a),
    "parametrized": lambda m: parametrize.register_parametrization(m.a, "weight", nn.Softplus()),
    "pruned": lambda m: prune.l1_unstructured(m.a, "weight", 0.5),
    "data_parallel": _set("a", _data_parallel),
    "compiled": _set("a", lambda m: torch.compile(m.a, backend="aot_eager")),
    "compiled_in_place": lambda m: m.a.compile(backend="aot_eager"),
    "scripted": _set("a", lambda m: torch.jit.script(nn.Sequential(m.a, nn.GELU()))),
    "traced": _set("a", lambda m: torch.jit.trace(m.a, m.w.detach()[None, None])),
    "fx_traced": _set("a", lambda m: torch.fx.symbolic_trace(nn.Sequential(m.a, nn.GELU()))),
}.items():
    awkward(label, setup=setup)(two_layers)


@awkward(setup=lambda m: parametrizations.weight_norm(m.a))
def cached_parametrization(m, x):
    with parametrize.cached():
        return m.a(m.a(x).tanh())


@awkward(setup=lambda m: parametrizations.spectral_norm(m.a))
def spectral_norm_called_twice(m, x):
    return m.a(m.a(x).tanh())


@awkward(rnn=lambda: nn.GRU(4, 3, batch_first=True), setup=lambda m: m.rnn.flatten_parameters())
def flattened_recurrent_weights(m, x):
    m.rnn.flatten_parameters()
    return m.rnn(x)[0]


@awkward()
def reused(m, x):
    return m.a(m.a(x).tanh()) @ m.a.weight + m.a.bias.square()


@awkward()
def sliced_and_transposed(m, x):
    h = F.linear(x, m.a.weight[:2], m.a.bias[:2])
    return h @ m.a.weight[2:] + F.linear(x, m.b.weight.T)


@awkward()
def weight_decay_over_parameters(m, x):
    return m.a(x) + sum(p.square().sum() for p in m.parameters()) / 10


@awkward(setup=_set("kept", lambda m: [m.a.weight, {"bias": (m.b.bias,)}]))
def parameter_in_a_list(m, x):
    return m.a(x) @ m.kept[0] + m.kept[1]["bias"][0]


@awkward(setup=_set("kept", lambda m: SimpleNamespace(weight=m.w, layer=m.b)))
def parameter_in_an_object(m, x):
    return m.kept.layer(m.a(x)) * m.kept.weight


@awkward(setup=_set("kept", lambda m: [m.b]))
def layer_in_a_list(m, x):
    return m.kept[0](m.a(x))


@awkward(setup=_set("kept", lambda m: m.b.forward))
def bound_method(m, x):
    return m.kept(m.a(x))


@awkward(setup=_set("kept", lambda m: partial(F.linear, weight=m.b.weight)))
def parameter_in_a_closure(m, x):
    return m.kept(m.a(x))


@awkward(setup=_set("decoder", lambda m: m.a.weight.t()[:3]))
def view_of_a_parameter_kept_as_attribute(m, x):
    return F.linear(m.a(x).tanh(), m.decoder)


@awkward(setup=_set("shared", lambda m: nn.Parameter(m.a.weight.data.t())))
def parameters_that_share_storage(m, x):
    return m.a(x) @ m.shared


@awkward(
    listed=lambda: nn.ParameterList([torch.randn(4), torch.randn(())]),
    named=lambda: nn.ParameterDict({"scale": torch.randn(4), "empty": torch.randn(0)}),
)
def parameter_containers(m, x):
    return m.a(x) * m.listed[0] * m.listed[1] + m.named["scale"] + m.named["empty"].sum()


@awkward()
def checks_its_parameters(m, x):
    assert next(m.parameters()).device == x.device
    return m.a(x) * (2.0 if m.w.requires_grad else 1.0)


@awkward()
def checks_for_parameter_class(m, x):
    return m.a(x) * m.w if isinstance(m.w, nn.Parameter) else m.a(x)


@awkward(modes=lambda: nn.Parameter(torch.randn(4, 4, dtype=torch.cdouble)))
def complex_fourier_layer(m, x):
    return torch.fft.irfft(torch.fft.rfft(m.a(x), dim=1) @ m.modes, dim=1)


@awkward(layer=lambda: nn.Linear(4, 3, dtype=torch.cdouble))
def complex_linear(m, x):
    return m.layer(torch.complex(m.a(x), x)).abs()
