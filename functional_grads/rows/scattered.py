"""Moved."""

from .lookup import Scattered  # noqa: F401
