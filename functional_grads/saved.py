"""Results in `torch.save` files, which name each class by its module.

A result type is saved under its public name, so that it can move. It also answers to the path that
format version 1 wrote, and `torch.load` accepts both at its defaults.
"""

from __future__ import annotations

import sys
from types import ModuleType

import torch

from .cones.geometry import ReceptiveField
from .engine.check import Check, Plan
from .reduce.estimate import Estimate
from .reduce.metric import Kronecker
from .reduce.totals import Moments
from .transforms.receptive_field_grad import FieldGradients

_PACKAGE = __name__.partition(".")[0]
_VERSION_1: dict[type, str] = {
    Moments: "reduce.totals",
    Estimate: "reduce.estimate",
    FieldGradients: "transforms.receptive_field_grad",
    ReceptiveField: "locality.geometry",
    Plan: "transforms.reports",
    Check: "transforms.reports",
}

for kind, old in _VERSION_1.items():
    kind.__module__, path = _PACKAGE, f"{_PACKAGE}.{old}"
    for name in (path.rpartition(".")[0], path):
        module = sys.modules.setdefault(name, ModuleType(name))
    setattr(module, kind.__name__, kind)
    torch.serialization.add_safe_globals([kind, (kind, f"{path}.{kind.__name__}")])

Kronecker.__module__ = _PACKAGE
torch.serialization.add_safe_globals([Kronecker])
