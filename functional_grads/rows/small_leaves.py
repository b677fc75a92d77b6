"""Moved."""

from ..ops.taps.small import SmallTap, SmallTaps  # noqa: F401
