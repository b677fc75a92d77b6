"""The old home of these names."""

from .accumulate import PerSample, join, picked

__all__ = ["PerSample", "join", "picked"]
