"""One chunk's gradient rows for one leaf, dense or as factors, and the algebra of reducing them."""

from .arithmetic import needs_graph, root, spans, widened, workspace
from .combined import Window, assemble
from .contractions import block_products, dots, side_moments
from .conv import Convolved, Geometry
from .dense import Dense, Rows
from .layout import Layout, Leaf, Partition
from .lookup import Lookup
from .outer import Outer
from .sketch import Sketch
from .whitening import Metric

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
