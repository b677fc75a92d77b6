"""Random draws that repeat in every pass of one call."""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from .intercept import LOCK

_TWISTER_BYTES = 4 * (624 + 1)  # a Mersenne Twister's words and its place among them
_IDLE_SEED = 0x5EED_0F_1D1E_2B7C


class _State(NamedTuple):
    torch: list[bytes]
    python: Any
    numpy: bytes


class RNGState:
    """The random state of one call.

    Every pass starts from the state that the call began with, and leaves the caller's alone
    until `commit`. Under `randomness="different"` each sample has a stream of its own, so its
    masks do not depend on the chunk or the route that it falls in.
    """

    def __init__(self, devices: Iterable[torch.device] = (), randomness: str = "same") -> None:
        self.randomness = randomness
        self.offset = 0
        """Samples that came before this call's, in earlier batches of the same job."""
        self.generators = {torch.device("cpu"): torch.default_generator}
        if torch.cuda.is_initialized():
            for device in (torch.device("cuda", torch.cuda.current_device()), *devices):
                if device.type == "cuda":
                    self.generators[device] = torch.cuda.default_generators[device.index]
        with LOCK:  # another thread's pass may have the generators in a state of its own
            self._start = self._pass_start = self._capture()
        self._after: _State | None = None
        self._committed = False
        self._seed: tuple[int, _State] | None = None

    @property
    def under_vmap(self) -> str:
        """With separate draws, `vmap` refuses a random operation, and `Batch.each` runs it."""
        return "error" if self.randomness == "different" else "same"

    @property
    def used(self) -> bool:
        return self._after is not None

    @contextmanager
    def replay(self, sample: int | None = None, idle: bool = False) -> Iterator[None]:
        """One pass over the function, or over one sample of it.

        Where the samples draw from streams of their own, the global generator is `idle`: it has a
        seed that nobody picks, so that it shows if the function seeds it.
        """
        caller = self._capture()
        separate = sample is not None and self.randomness == "different"
        try:
            if sample is not None and separate:
                self._seed_all(self._base()[0] + self.offset + sample)
                start = self._capture()
            else:
                start = self._start
                if idle:
                    start = start._replace(torch=[_idle_state(), *start.torch[1:]])
                self._restore(start, caller)
            self._pass_start = start
            yield
        finally:
            end = self._capture()
            self._restore(caller, end)
        if _differ(start, end):
            self._after = self._base()[1] if separate else end
            if self.randomness == "error":
                raise RuntimeError(
                    "`fn` draws random numbers (dropout in training mode, perhaps), and "
                    'randomness="error" forbids that. Call model.eval(), or pass '
                    'randomness="different" or "same".'
                )

    def shared_draw_made(self) -> bool:
        """Inside `replay()`: whether anything has drawn from the global generators."""
        return _differ(self._pass_start, self._capture())

    def is_idle(self) -> bool:
        return torch.default_generator.initial_seed() == _IDLE_SEED

    def rewind(self) -> None:
        """Inside `replay()`: go back to the start of the pass."""
        self._restore(self._pass_start, self._capture())

    def reseeded(self, sample: int) -> bool:
        """Inside `replay(sample)`: whether the function has set a seed of its own."""
        return torch.initial_seed() != self._base()[0] + self.offset + sample

    def peek(self, sample: int, device: torch.device) -> torch.Generator:
        """A new generator in the state that `replay(sample)` starts from."""
        return torch.Generator(device).manual_seed(self._base()[0] + self.offset + sample)

    def stream(self, sample: int, device: torch.device) -> torch.Generator:
        """The same, to draw from."""
        self._after = self._base()[1]
        return self.peek(sample, device)

    def origin(self) -> bytes:
        """The state that the call began with, in a form that can be sent to another process."""
        return pickle.dumps(self._start)

    def follow(self, origin: bytes, offset: int) -> None:
        """Draw as another call does for its samples from `offset` on."""
        given, own = pickle.loads(origin), self._start.torch
        self._start = given._replace(torch=given.torch[: len(own)] + own[len(given.torch) :])
        self.offset, self._seed = offset, None

    def commit(self) -> None:
        """Move the caller's generators on, if the function drew from them."""
        if self._after is not None and not self._committed:
            with LOCK:
                self._write(self._after, self._start, self._after)
        self._committed = self.used

    def _base(self) -> tuple[int, _State]:
        """The first sample's seed, and the state after drawing it."""
        if self._seed is None:
            with torch_private.outside_transforms(), torch_private.without_function_modes():
                source = torch.Generator("cpu").set_state(_tensor_of(self._start.torch[0]))
                seed = int(torch.randint(2**62, (), generator=source, device="cpu"))
                after = [_bytes_of(source.get_state()), *self._start.torch[1:]]
            self._seed = seed, self._start._replace(torch=after)
        return self._seed

    def _seed_all(self, seed: int) -> None:
        for generator in self.generators.values():
            generator.manual_seed(seed)
        random.seed(seed)
        if self._start.numpy:
            sys.modules["numpy.random"].seed(seed % 2**32)

    def _capture(self) -> _State:
        with torch_private.outside_transforms(), torch_private.without_function_modes():
            states = [_bytes_of(generator.get_state()) for generator in self.generators.values()]
        return _State(states, random.getstate(), _numpy_state())

    def _restore(self, state: _State, now: _State) -> None:
        self._write(state, now, state)

    def _write(self, state: _State, a: _State, b: _State) -> None:
        """Set the generators on which `a` and `b` differ."""
        if a == b:
            return
        for generator, own, x, y in zip(
            self.generators.values(), state.torch, a.torch, b.torch, strict=True
        ):
            if x != y:
                generator.set_state(_tensor_of(own))
        if a.python != b.python:
            random.setstate(state.python)
        if a.numpy and b.numpy and a.numpy != b.numpy:
            sys.modules["numpy.random"].set_state(pickle.loads(state.numpy))


def _differ(a: _State, b: _State) -> bool:
    """NumPy may have been imported in between."""
    return a[:2] != b[:2] or bool(a.numpy and b.numpy and a.numpy != b.numpy)


@lru_cache(maxsize=1)
def _idle_state() -> bytes:
    with torch_private.outside_transforms(), torch_private.without_function_modes():
        return _bytes_of(torch.Generator("cpu").manual_seed(_IDLE_SEED).get_state())


def _bytes_of(state: Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _tensor_of(state: bytes) -> Tensor:
    with torch_private.outside_transforms(), torch_private.without_function_modes():
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _numpy_state() -> bytes:
    """NumPy's global state, pickled. Asking for it is slow, so we ask only when it has moved."""
    numpy = sys.modules.get("numpy.random")
    if numpy is None or not hasattr(numpy, "get_bit_generator"):
        return b""
    source = numpy.get_bit_generator()
    if type(source) is not numpy.MT19937:
        return _pickled_numpy_state.__wrapped__(b"")
    return _pickled_numpy_state(ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES))


@lru_cache(maxsize=2)
def _pickled_numpy_state(_key: bytes) -> bytes:
    return pickle.dumps(sys.modules["numpy.random"].get_state(legacy=False))
