"""What we know of single torch operations. Importing a module here registers its rules."""

from . import (
    arithmetic,
    attention,
    batch_norm,
    batching,
    dropout,
    embedding,
    in_place,
    losses,
    norms,
    pooling,
    recurrent,
    spellings,
    taps,
)
from .batching import mend_distances
from .footprints import FOOTPRINTS, OUT_OF_PLACE, Cut, Step
from .footprints.convolution import Convolution
from .footprints.layout import Join
from .footprints.pointwise import identity
from .footprints.step import functions
from .registry import RULES, name_of, writes
from .taps.tape import Listener, Tape, Weight

__all__ = [
    "FOOTPRINTS",
    "OUT_OF_PLACE",
    "RULES",
    "Convolution",
    "Cut",
    "Join",
    "Listener",
    "Step",
    "Tape",
    "Weight",
    "arithmetic",
    "attention",
    "batch_norm",
    "batching",
    "dropout",
    "embedding",
    "functions",
    "identity",
    "in_place",
    "losses",
    "mend_distances",
    "name_of",
    "norms",
    "pooling",
    "recurrent",
    "spellings",
    "taps",
    "writes",
]
