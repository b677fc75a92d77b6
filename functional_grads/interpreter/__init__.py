"""Running the user's function so that it changes nothing, and so that we see its operations."""

from . import autograd, storage  # noqa: F401 (they register their rules)
from .autograd_state import AutogradState, Neutral
from .batch import Batch
from .context import Context, substituted, substitutes_of
from .earlier import ModuleState
from .graph import Survey
from .guard import RetryFlags
from .intercept import LOCK, current, forward_ad_lock, innermost
from .interrupts import Deferred as restoring
from .rng import RNGState

__all__ = [
    "LOCK",
    "AutogradState",
    "Batch",
    "Context",
    "ModuleState",
    "Neutral",
    "RNGState",
    "RetryFlags",
    "Survey",
    "current",
    "forward_ad_lock",
    "innermost",
    "restoring",
    "substituted",
    "substitutes_of",
]
