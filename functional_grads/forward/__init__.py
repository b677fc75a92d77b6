"""Forward mode: all pixels' derivatives along a few directions, equal to reverse mode's."""

from .transposed import require_linear
