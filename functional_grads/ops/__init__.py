"""What we know of single torch operations, with one file for each family.

`registry` is the table that the families fill. `taps` holds what their factors share, and `windows`
and `steps` what their footprints do. Every file is loaded, so a new family needs no other change.
"""

import importlib
import pkgutil

from .convolution import Convolution
from .pointwise import OUT_OF_PLACE, identity
from .registry import FOOTPRINTS, RULES, functions, name_of, writes
from .reshapes import Join, Reshape
from .steps import Cut, Step
from .taps import Listener, Tape, Weight
from .workarounds import mend_distances

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)
