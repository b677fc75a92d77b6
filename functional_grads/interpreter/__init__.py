"""Running the user's function so that it changes nothing, and so that we see its operations.

Start at `context`, which runs the function, and `mode`, which sees each of its operations.
"""

from . import autograd, storage  # noqa: F401 (they register their rules)
from .autograd_state import AutogradState, Neutral
from .batch import Batch
from .claims import forward_ad_lock
from .context import Context, current, innermost
from .graph import Survey
from .journal import restoring
from .module_state import ModuleState
from .retry_flags import RetryFlags
from .rng import RNGState
from .stand_ins import substituted, substitutes_of

__all__ = [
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
