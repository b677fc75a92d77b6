"""Moved."""

from .estimate import GramEstimate  # noqa: F401
