"""Moved."""

from .whole import Item, Ragged  # noqa: F401
