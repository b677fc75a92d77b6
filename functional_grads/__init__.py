"""Per-sample, per-pixel and per-patch gradients of any PyTorch module.

Public is what `functional_grads`, `functional_grads.reduce` and `functional_grads.plot` list in
`__all__`. Everything else may change.
"""

from . import plot, reduce
from .api import saved  # noqa: F401
from .api.compile import compile
from .api.cross_gram import cross_gram
from .api.input_patch_grad import input_patch_grad
from .api.load import load
from .api.make_pure import make_pure
from .api.over_batches import over_batches
from .api.per_sample_grad import per_sample_grad
from .api.pixel_jacobian import pixel_jacobian
from .api.receptive_field import receptive_field
from .api.receptive_field_grad import FieldGradients, receptive_field_grad
from .api.tools import check, explain, stream
from .api.transform import Transform
from .engine.reports import Check, Plan
from .indexing import at
from .locality.geometry import ReceptiveField
from .reduce.estimate import Estimate
from .reduce.kronecker_metric import Kronecker
from .reduce.totals import Moments

__all__ = [
    "Check",
    "Estimate",
    "FieldGradients",
    "Kronecker",
    "Moments",
    "Plan",
    "ReceptiveField",
    "Transform",
    "at",
    "check",
    "compile",
    "cross_gram",
    "explain",
    "input_patch_grad",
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
