"""One chunk's gradient rows for one leaf, dense or as factors, and the algebra of reducing them."""

from .assemble import Window, assemble
from .base import Dense, Rows
from .conv import Convolved, Geometry
from .layout import Layout, Leaf
from .lookup import Lookup
from .outer import Outer
from .pieces import is_traced, widened, workspace
from .sketch import Sketch

__all__ = [
    "Convolved",
    "Dense",
    "Geometry",
    "Layout",
    "Leaf",
    "Lookup",
    "Outer",
    "Rows",
    "Sketch",
    "Window",
    "assemble",
    "is_traced",
    "widened",
    "workspace",
]
