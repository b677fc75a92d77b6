"""Moved."""

from .measures import Project  # noqa: F401
