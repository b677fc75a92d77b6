"""Moved."""

from .dense import spans  # noqa: F401
