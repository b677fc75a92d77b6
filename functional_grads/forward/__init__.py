"""Forward mode: all pixels' derivatives along a few directions, equal to reverse mode's."""

from .columns import Dual
from .jacobian import require_linear
from .route import Forward
from .tangent_basis import columns_needed

__all__ = ["Dual", "Forward", "columns_needed", "require_linear"]
