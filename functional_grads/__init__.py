"""Per-sample, per-pixel and per-patch gradients of any PyTorch module.

Public is what `functional_grads`, `functional_grads.reduce` and `functional_grads.plot` list in
`__all__`. Everything else may change.
"""

from . import plot, reduce
from .indexing import at
from .pure import make_pure
from .transforms.cross_gram import cross_gram
from .transforms.input_patch_grad import input_patch_grad
from .transforms.over_batches import over_batches
from .transforms.per_sample_grad import per_sample_grad
from .transforms.pixel_jacobian import pixel_jacobian
from .transforms.receptive_field import receptive_field
from .transforms.receptive_field_grad import receptive_field_grad
from .transforms.tools import check, explain, stream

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
