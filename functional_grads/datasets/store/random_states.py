"""The states of the random generators as JSON, so that a resumed run draws what it would have."""

from __future__ import annotations

import json
import pickle
from base64 import b64decode, b64encode
from typing import Any

import numpy as np
import torch

from ...interpreter import RNGState


def saved(rng: RNGState) -> dict[str, Any]:
    """Where a call's draws began, and where they left the generators."""
    start = {name: rng.start[name] for name in sorted({"torch", *rng.drawn})}
    after = None if rng.after is None else _encoded(rng.after)
    return {"randomness": rng.randomness, "start": _encoded(start), "after": after}


def restored(states: dict[str, Any] | None, device: torch.device | None) -> RNGState:
    """The `RNGState` of that call, as it was at its end. None is of a call that drew nothing."""
    rng = RNGState([device] if device else [], states["randomness"] if states else "same")
    if states is None:
        return rng
    if states["after"] is not None:
        rng.after = _decoded(states["after"], rng)
    rng.start = {**rng.start, **_decoded(states["start"], rng)}
    return rng


def _encoded(states: dict[str, Any]) -> dict[str, Any]:
    own = {**states}
    if "torch" in own:
        own["torch"] = [b64encode(state).decode() for state in own["torch"]]
    if "numpy" in own:  # this process has pickled it, so that states can be compared
        own["numpy"] = pickle.loads(own["numpy"])
    return json.loads(json.dumps(own, default=np.ndarray.tolist))


def _decoded(states: dict[str, Any], rng: RNGState) -> dict[str, Any]:
    own, present = {**states}, rng.start["torch"]
    if "torch" in own:  # one for each device, of which there may now be more or fewer
        given = tuple(map(b64decode, own["torch"]))
        own["torch"] = given[: len(present)] + present[len(given) :]
    if "python" in own:
        version, words, gauss = own["python"]
        own["python"] = version, tuple(words), gauss
    if "numpy" in own:
        own["numpy"] = pickle.dumps(own["numpy"])
    return own
