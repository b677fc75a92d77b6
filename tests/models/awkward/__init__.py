"""Small models that are awkward for `torch.func`, one kind of awkwardness each."""

from tests.models.awkward import (
    autograd,
    control_flow,
    kernels,
    layers,
    mutation,
    parameters,
    research,
)
from tests.models.awkward.base import AWKWARD, build

__all__ = [
    "AWKWARD",
    "autograd",
    "build",
    "control_flow",
    "kernels",
    "layers",
    "mutation",
    "parameters",
    "research",
]
