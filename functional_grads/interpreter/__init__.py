"""Running the user's function so that it changes nothing, and so that we see its operations.

Start at `context`, which runs the function, and `mode`, which sees each of its operations.
"""

from . import autograd
from .batch import Batch
from .cautions import KeyWatch
from .context import AutogradState, Context, DefaultAutogradMode, RetryFlags, current, innermost
from .draws import RNGState
from .graph import GraphDependencies
from .journal import forward_ad_lock, restoring
from .mode import without_tangents
from .snapshot import ModuleState
from .stand_ins import substituted, substitutes_of
