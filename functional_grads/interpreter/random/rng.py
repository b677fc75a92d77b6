"""Random draws that repeat in every pass of one call.

Every pass starts from the state that the call began with, and leaves the caller's alone until
`commit`. Other threads use the same generators, so only those that the function is known to draw
from are ever set.

Under `randomness="different"` a draw depends on the call's seed, the sample and the draw's number,
and so not on the chunk or the route that the sample falls in.
"""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from .. import journal, locks
from . import counter_bits, generators


class RNGState:
    """The random state of one call. `replay.PassDraws` is one pass over it."""

    def __init__(self, devices: Iterable[torch.device] = (), randomness: str = "same") -> None:
        self.randomness = randomness
        self.offset = 0
        """Samples that came before this call's, in earlier batches."""
        own = self.torch = generators.Torch(devices)
        self.generators = [torch.device("cpu"), *own.devices]
        """The devices whose generators it follows."""
        self.sources: dict[str, generators.Source] = {
            "torch": own,
            "python": generators.Python(),
            "numpy": generators.NumPy(),
        }
        self.start = self.read()
        self.drawn: set[str] = set()
        """The sources that the function is known to draw from."""
        self.sets_torch = False
        """Whether it seeds torch's generator, or draws from it where no mode sees."""
        self.audited: dict[str, Any] | None = None
        """Once a state has moved that another thread could have moved: the states before that."""
        self.after: dict[str, Any] | None = None
        """The states to leave behind. With a stream for each sample, it is empty."""
        self._committed = False

    def expect_draws_of(self, fn: Any) -> None:
        """Among other threads, audit code that names `random` at once, to spare it a second run."""
        names = getattr(getattr(fn, "__code__", None), "co_names", ())
        if "random" in names and threading.active_count() > 1 and sys.getprofile() is None:
            self.audited = self.start

    @property
    def under_vmap(self) -> str:
        """With separate draws, `vmap` refuses a random operation, and `Batch.each` runs it."""
        return "error" if self.randomness == "different" else "same"

    @property
    def used(self) -> bool:
        return self.after is not None

    @cached_property
    def seed(self) -> Tensor:
        """The first number that the caller's generator would have given."""
        return generators.tick(self.start["torch"][0])

    @cached_property
    def counter(self) -> Tensor:
        """Where this call's first sample starts in the stream of `masks`."""
        with torch_private.unobserved():
            return self.seed + counter_bits.stretches(self.offset)

    def stream_seed(self, key: int, sample: int) -> int:
        """For torch's generators, at one draw of one sample."""
        with torch_private.unobserved():
            return counter_bits.mix(int(self.seed) + key) + self.offset + sample

    def read(self) -> dict[str, Any]:
        return {name: source.read() for name, source in self.sources.items()}

    def origin(self) -> bytes:
        """The state that the call began with, in a form that can be sent to another process."""
        return pickle.dumps(self.start)

    def follow(self, origin: bytes, offset: int) -> None:
        """Draw as another call does for its samples from `offset` on."""
        given, own = pickle.loads(origin), self.start["torch"]
        self.start = {**given, "torch": given["torch"][: len(own)] + own[len(given["torch"]) :]}
        self.offset = offset
        for name in ("seed", "counter"):
            vars(self).pop(name, None)

    def commit(self) -> None:
        """Move the caller's generators on, if the function drew from them."""
        if self.after is not None and not self._committed:
            with journal.Block():
                locks.claim([locks.GENERATORS])
                if self.randomness == "different":
                    generators.tick()
                for name, state in self.after.items():
                    self.sources[name].write(state)
        self._committed = self.used
