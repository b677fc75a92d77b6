"""Footprints: for each operation, which window of its input a window of its output needs.

An operation with no rule here counts as global. To add one, write a rule in the file of its kind.
"""

from . import channels, convolution, layout, pointwise, pooling, reductions, resample
from .pointwise import OUT_OF_PLACE
from .step import FOOTPRINTS, Cut, Step

__all__ = [
    "FOOTPRINTS",
    "OUT_OF_PLACE",
    "Cut",
    "Step",
    "channels",
    "convolution",
    "layout",
    "pointwise",
    "pooling",
    "reductions",
    "resample",
]
