"""Moved."""

from ..recurrent import Steps  # noqa: F401
