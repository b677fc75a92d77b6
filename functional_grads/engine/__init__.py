"""Chunks, the memory budget, progress, and what is done with a job's rows."""

from .budget import Cost, Settings, refuse_if_too_large, spelled
from .chunks import chunks
from .fallback import Fallback, memo_for
from .meter import Meter
from .recompute import nested, recomputed

__all__ = [
    "Cost",
    "Fallback",
    "Meter",
    "Settings",
    "chunks",
    "memo_for",
    "nested",
    "recomputed",
    "refuse_if_too_large",
    "spelled",
]
