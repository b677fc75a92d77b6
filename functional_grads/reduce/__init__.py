"""Reductions: what to keep of a transform's rows, so that the rows need not exist.

`R` is the rows' shape, `(B,)` or that of the chosen pixels, and `N` is their number. Pass one
reduction as `reduce=`, or a dict of them for a dict of results from one pass.
"""

from .clipping import clipped_sum
from .diagonal import diagonal, diagonal_estimate
from .estimate import gram_estimate, norm_estimate
from .measures import dot, norm, project
from .pairs import gram
from .sparse import sparse
from .totals import kronecker, moments, outer_sum, sum
from .whole import flat, map

__all__ = [
    "clipped_sum",
    "diagonal",
    "diagonal_estimate",
    "dot",
    "flat",
    "gram",
    "gram_estimate",
    "kronecker",
    "map",
    "moments",
    "norm",
    "norm_estimate",
    "outer_sum",
    "project",
    "sparse",
    "sum",
]
