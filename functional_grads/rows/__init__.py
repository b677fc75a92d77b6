"""One chunk's gradient rows for one leaf, dense or as factors, and the algebra of reducing them."""

from .assemble import Window, assemble
from .base import Dense, Rows
from .blocks import block_products
from .conv import Convolved, Geometry
from .layout import Layout, Leaf
from .lookup import Lookup
from .metric import Metric
from .moments import side_moments
from .outer import Outer
from .partition import Partition
from .pieces import needs_graph, spans, widened, workspace
from .queries import dots
from .roots import root
from .sketch import Sketch

__all__ = [
    "Convolved",
    "Dense",
    "Geometry",
    "Layout",
    "Leaf",
    "Lookup",
    "Metric",
    "Outer",
    "Partition",
    "Rows",
    "Sketch",
    "Window",
    "assemble",
    "block_products",
    "dots",
    "needs_graph",
    "root",
    "side_moments",
    "spans",
    "widened",
    "workspace",
]
