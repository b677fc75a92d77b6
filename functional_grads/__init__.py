"""Per-sample, per-pixel and per-patch gradients of any PyTorch module.

Public is what `functional_grads`, `functional_grads.reduce` and `functional_grads.plot` list in
`__all__`. Everything else may change.
"""

from . import reduce
from .indexing import at
from .pure import make_pure
from .transforms.per_sample_grad import per_sample_grad
from .transforms.pixel_jacobian import pixel_jacobian
from .transforms.tools import check, explain, stream

__all__ = [
    "at",
    "check",
    "explain",
    "make_pure",
    "per_sample_grad",
    "pixel_jacobian",
    "reduce",
    "stream",
]
