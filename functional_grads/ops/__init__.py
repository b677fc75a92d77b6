"""What we know of single torch operations. Importing a module here registers its rules."""

from . import taps  # isort: skip  (factors are tried before any other rule)
from . import attention, autograd, batch_norm, dropout, embedding, losses, norms, recurrent
from .registry import RULES, name_of, writes

__all__ = [
    "RULES",
    "attention",
    "autograd",
    "batch_norm",
    "dropout",
    "embedding",
    "losses",
    "name_of",
    "norms",
    "recurrent",
    "taps",
    "writes",
]
