"""One result of each type, for one fixed model.

The `.pt` files here hold these results as commit 754acb8 pickled them, under the module paths that
it had. They stand for files on users' disks: never write them again with later code.
"""

from pathlib import Path

import torch
from torch import nn

import functional_grads as fg

FOLDER = Path(__file__).parent


def _fixed(*shape, phase):
    """Values that depend on no generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps**2 + phase).sin().view(shape)


def model_and_batch():
    model = nn.Sequential(nn.Conv1d(1, 2, 3, stride=2, padding=1), nn.Tanh(), nn.Conv1d(2, 1, 3))
    for phase, p in enumerate(model.parameters()):
        p.data = _fixed(*p.shape, phase=phase)
    return model, _fixed(3, 1, 12, phase=0.5)


def results():
    model, x = model_and_batch()
    f, params = fg.make_pure(model)

    def per_sample(reduce):
        return fg.per_sample_grad(lambda p, x: f(p, x).sum(), reduce=reduce, chunk_size=2)

    moments, estimate = fg.reduce.moments(), fg.reduce.norm_estimate()
    return {
        "moments": per_sample(moments)(params, x),
        "estimate": per_sample(estimate)(params, x),
        "field_gradients": fg.receptive_field_grad(model)(x),
        "receptive_field": fg.receptive_field(model)(x),
        "plan": fg.explain(per_sample(moments))(params, x),
        "check": fg.check(per_sample(None))(params, x),
        "reductions": per_sample({"moments": moments, "estimate": estimate})(params, x),
    }
