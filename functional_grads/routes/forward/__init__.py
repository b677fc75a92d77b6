"""Forward mode: all pixels' derivatives along a few directions, equal to reverse mode's."""

from .columns import Dual
from .readings import columns_needed
from .route import Forward

__all__ = ["Dual", "Forward", "columns_needed"]
