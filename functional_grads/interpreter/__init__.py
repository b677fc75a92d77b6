"""Running the user's function so that it changes nothing, and so that we see its operations.

Start at `context`, which runs the function, and `mode`, which sees each of its operations.
"""

from . import autograd, storage  # noqa: F401 (they register their rules)
from .autograd_state import AutogradState, DefaultAutogradMode
from .batch import Batch
from .context import Context, current, innermost
from .graph import GraphDependencies
from .journal import restoring
from .locks import forward_ad_lock
from .module_state import ModuleState
from .random.rng import RNGState
from .retry_flags import RetryFlags
from .stand_ins import substituted, substitutes_of

__all__ = [
    "AutogradState",
    "Batch",
    "Context",
    "DefaultAutogradMode",
    "GraphDependencies",
    "ModuleState",
    "RNGState",
    "RetryFlags",
    "current",
    "forward_ad_lock",
    "innermost",
    "restoring",
    "substituted",
    "substitutes_of",
]
