"""What we know of single torch operations, with one file for each family.

`registry` is the table that the families fill, and `context` is what their rules see. `taps/` and
`footprints/` hold the machinery that they share. Every file here is loaded, so a new family needs
no other change.
"""

import importlib
import pkgutil

from .conv import Convolution
from .distances import mend_distances
from .footprints.step import Cut, Step
from .pointwise import OUT_OF_PLACE, identity
from .registry import FOOTPRINTS, RULES, functions, name_of, writes
from .reshapes import Join, Reshape
from .taps.tape import Listener, Tape, Weight

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)
