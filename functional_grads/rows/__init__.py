"""A chunk's gradient rows for one leaf, dense or as factors, and the algebra of reducing them.

`dense`, `outer`, `conv` and `lookup` hold the forms that one use of a weight gives. `combined`,
`grouped` and `mixed` make forms out of those. `layout` describes a whole call's rows, and
`contractions`, `sketch` and `whitening` each do one job on every form. `onednn` has
the faster kernels of some processors.
"""

from .combined import Window, assemble
from .contractions import block_products, side_moments
from .conv import Convolved, Geometry
from .dense import Dense, Rows, indices, moved, needs_graph, root, spans, widened, workspace
from .layout import Layout, Leaf, Partition, PixelLayout
from .lookup import Lookup, Scattered
from .outer import Outer
from .sketch import Sketch
from .whitening import Metric
