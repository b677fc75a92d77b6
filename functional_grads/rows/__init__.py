"""A chunk's gradient rows for one leaf, dense or as factors, and the algebra of reducing them.

`dense`, `outer` and `conv` hold the forms that one use of a weight gives, and `combined` and
`mixed` make forms out of those. `layout` describes a whole call's rows. `contractions`, `sketch`
and `whitening` each do one job on every form, and `onednn` has some processors' faster kernels.
"""

from .combined import Window, assemble
from .contractions import block_products, side_moments
from .conv import Convolved, Geometry
from .dense import Dense, Rows, indices, moved, needs_graph, root, spans, widened, workspace
from .layout import Layout, Leaf, Partition, PixelLayout
from .outer import Lookup, Outer, Scattered
from .sketch import Sketch
from .whitening import Metric
