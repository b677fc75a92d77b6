"""What we know of single torch operations. Importing a module here registers its rules."""

from . import (
    arithmetic,
    attention,
    autograd,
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
from .registry import RULES, name_of, writes

__all__ = [
    "RULES",
    "arithmetic",
    "attention",
    "autograd",
    "batch_norm",
    "batching",
    "dropout",
    "embedding",
    "in_place",
    "losses",
    "name_of",
    "norms",
    "pooling",
    "recurrent",
    "spellings",
    "taps",
    "writes",
]
