"""Moved."""

from .diagonal import DiagonalEstimate, Probes  # noqa: F401
