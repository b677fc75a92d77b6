"""The one comparison, and references in plain autograd that share no code with the package."""

from .compare import assert_matches
from .loops import flat_rows, loop_jacobian, loop_rows

__all__ = ["assert_matches", "flat_rows", "loop_jacobian", "loop_rows"]
