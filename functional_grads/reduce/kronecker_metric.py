"""Moved."""

from .metric import Kronecker  # noqa: F401
