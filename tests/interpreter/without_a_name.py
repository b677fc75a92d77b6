"""`python -m` this with a cache folder and paths from `torch`: the outcomes without each path.

A name is hidden while the package is imported, in a forked child, and then put back for torch's own
code, as if a release had renamed it.
"""

import gc
import importlib
import json
import os
import sys
import warnings
from functools import reduce

import torch
from torch import nn

torch.set_num_threads(1)  # a child of a process that has started OpenMP would hang in it
model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Conv2d(2, 1, 3)).double()
x, scale = torch.randn(2, 1, 9, 9).double(), torch.ones(()).double()
jacobian = torch.autograd.functional.jacobian
expected = {
    "samples": torch.stack([torch.autograd.grad(model(s).sum(), model[0].weight)[0] for s in x]),
    "reverse": jacobian(lambda x: model(x)[0, 0, 0], x),
    "forward": jacobian(lambda a: model(x * a), scale),
    "patch": jacobian(lambda x: model(x).sum(), x)[:, :, 3:5, 3:5],
}


def outcomes(fg):
    f, params = fg.make_pure(model)
    calls = {
        "samples": lambda: fg.per_sample_grad(lambda p, x: f(p, x).sum())(params, x)["0.weight"],
        "reverse": lambda: fg.pixel_jacobian(lambda x: model(x)[0, 0, 0])(x),
        "forward": lambda: fg.pixel_jacobian(lambda a: model(x * a))(scale),
        "patch": lambda: fg.input_patch_grad(lambda x: model(x).sum(), fg.at[:, :, 3:5, 3:5])(x),
    }
    for name, call in calls.items():
        try:
            yield name, "right" if torch.allclose(call(), expected[name]) else "wrong"
        except BaseException as error:
            yield name, repr(error)


def without(path):
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch)
    original = getattr(owner, name)
    if path.startswith("ops.") or name not in vars(owner):
        return {"it cannot be hidden": "right"}
    delattr(owner, name)
    import functional_grads as fg

    setattr(owner, name, original)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fg.errors.FaultWarning)
    return dict(outcomes(fg))


if __name__ == "__main__":
    for slow in "einops", "optree", "torch._dynamo":  # torch imports the last at a first `vjp`
        importlib.import_module(slow)
    sys.dont_write_bytecode, sys.pycache_prefix = False, sys.argv.pop(1)
    gc.freeze()
    for path in sys.argv[1:]:
        if os.fork() == 0:
            try:
                print(json.dumps(without(path)), flush=True)
            except BaseException as error:
                print(json.dumps({"import": repr(error)}), flush=True)
            os._exit(0)
        os.wait()
