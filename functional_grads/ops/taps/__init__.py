"""Factors: a known use of a weight runs with the weight detached, and its output is tapped."""

from . import conv, linear, lookup, one_forward, scales, views
from .tape import Tape

__all__ = ["Tape", "conv", "linear", "lookup", "one_forward", "scales", "views"]
