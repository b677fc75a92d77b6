"""Running the user's function so that it changes nothing, and so that we see its operations."""

from . import autograd, storage  # noqa: F401 (they register their rules)
from .autograd_state import AutogradState, Neutral
from .batch import Batch
from .context import Context, substituted, substitutes_of
from .earlier import Earlier
from .graph import Survey
from .guard import RetryFlags
from .intercept import LOCK, Switches, current
from .interrupts import Deferred
from .rng import RNGState

__all__ = [
    "LOCK",
    "AutogradState",
    "Batch",
    "Context",
    "Deferred",
    "Earlier",
    "Neutral",
    "RNGState",
    "RetryFlags",
    "Survey",
    "Switches",
    "current",
    "substituted",
    "substitutes_of",
]
