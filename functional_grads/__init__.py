"""Per-sample, per-pixel and per-patch gradients of any PyTorch module.

Public is what `functional_grads`, `functional_grads.reduce` and `functional_grads.plot` list in
`__all__`. Everything else may change.
"""

from . import plot, reduce
from .api.cross_gram import cross_gram
from .api.input_patch_grad import input_patch_grad
from .api.make_pure import make_pure
from .api.over_batches import over_batches
from .api.per_sample_grad import per_sample_grad
from .api.pixel_jacobian import pixel_jacobian
from .api.receptive_field import receptive_field
from .api.receptive_field_grad import receptive_field_grad
from .api.tools import check, explain, stream
from .indexing import at

__all__ = [
    "at",
    "check",
    "cross_gram",
    "explain",
    "input_patch_grad",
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
