"""Telling this thread's draws from another's, when a generator has moved among threads."""

from __future__ import annotations

import random
import sys
from types import FrameType
from typing import Any

import torch

from .. import journal


def audit(used: set[str]) -> None:
    """Until the journal is undone, add to `used` the sources that this thread's code calls on.

    This is slow. It is for a state that moved while another thread could have moved it.
    """
    if sys.getprofile() is not None:  # not ours to replace
        used.update(("torch", "python", "numpy"))
        return

    def on_event(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            owner = getattr(called, "__self__", None)
            if owner is _PYTHON_GENERATOR and called.__name__ != "getstate":
                used.add("python")
        if event == "call" and frame.f_globals is vars(random):
            if frame.f_locals.get("self") is _PYTHON_GENERATOR and frame.f_code.co_name == "seed":
                used.add("python")
        elif frame.f_globals.get("__package__") == __package__:
            return
        elif event == "c_call":
            if isinstance(owner, torch.Generator) and called.__name__ in ("manual_seed", "seed"):
                used.add("torch")
        elif event == "call" and _may_call_numpy_random(frame):
            used.add("numpy")

    journal.record(sys.setprofile, None)
    sys.setprofile(on_event)


_PYTHON_GENERATOR = random.getstate.__self__  # type: ignore[attr-defined]


def _may_call_numpy_random(frame: FrameType) -> bool:
    """No event shows a call of Cython code, so we go by the names that a function uses."""
    code, scope = frame.f_code, frame.f_globals
    if str(scope.get("__name__")).partition(".")[0] in ("torch", "functional_grads"):
        return False
    if any("random" in name for name in (*code.co_names, *code.co_varnames, *code.co_freevars)):
        return True
    numpy = sys.modules.get("numpy.random")
    own = [] if numpy is None else [numpy, *filter(callable, vars(numpy).values())]
    return not set(map(id, own)).isdisjoint(id(scope.get(name)) for name in code.co_names)
