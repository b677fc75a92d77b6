"""Running the user's function so that it changes nothing, and so that we see its operations."""

from .ambient import Ambient, Neutral
from .box import Sandbox, substituted, substitutes_of
from .draws import Draws
from .earlier import Earlier
from .graph import Survey
from .guard import Habits
from .intercept import LOCK, Switches, current
from .interrupts import Deferred
from .lanes import Lanes

__all__ = [
    "LOCK",
    "Ambient",
    "Deferred",
    "Draws",
    "Earlier",
    "Habits",
    "Lanes",
    "Neutral",
    "Sandbox",
    "Survey",
    "Switches",
    "current",
    "substituted",
    "substitutes_of",
]
