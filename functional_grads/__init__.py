"""Per-sample, per-pixel and per-patch gradients of any PyTorch module.

Public is what `functional_grads`, `functional_grads.reduce` and `functional_grads.plot` list in
`__all__`. Everything else may change.
"""

from . import (
    plot,
    reduce,
    saved,  # noqa: F401
)
from .cones.geometry import ReceptiveField
from .engine.check import Check, Plan
from .indexing import at
from .operators.operator import Operator
from .reduce.estimate import Estimate
from .reduce.metric import Kronecker
from .reduce.totals import Moments
from .transforms.compile import compile
from .transforms.cross_gram import cross_gram
from .transforms.input_patch_grad import input_patch_grad
from .transforms.load import load
from .transforms.make_pure import make_pure
from .transforms.operators import gauss_newton_operator, hessian_operator, jacobian_operator
from .transforms.over_batches import over_batches
from .transforms.per_sample_grad import per_sample_grad
from .transforms.pixel_jacobian import pixel_jacobian
from .transforms.receptive_field import receptive_field
from .transforms.receptive_field_grad import FieldGradients, receptive_field_grad
from .transforms.tools import check, explain, stream
from .transforms.transform import Transform

__all__ = [
    "Check",
    "Estimate",
    "FieldGradients",
    "Kronecker",
    "Moments",
    "Operator",
    "Plan",
    "ReceptiveField",
    "Transform",
    "at",
    "check",
    "compile",
    "cross_gram",
    "explain",
    "gauss_newton_operator",
    "hessian_operator",
    "input_patch_grad",
    "jacobian_operator",
    "load",
    "make_pure",
    "over_batches",
    "per_sample_grad",
    "pixel_jacobian",
    "plot",
    "receptive_field",
    "receptive_field_grad",
    "reduce",
    "stream",
]
