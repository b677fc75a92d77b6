"""Random draws that repeat in every pass of one call.

Every pass starts from the state that the call began with, and leaves the caller's alone until
`commit`. Other threads use the same generators, so only those that the function is known to draw
from are ever set.

Under `randomness="different"` a draw depends on the call's seed, the sample and the draw's number,
and so not on the chunk or the route that the sample falls in.
"""

from __future__ import annotations

import ctypes
import math
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from hashlib import blake2b
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .. import torch_private
from ..errors import Retry, Unsupported
from . import journal

T = TypeVar("T")

_TWISTER_BYTES = 4 * (624 + 1)  # a Mersenne Twister's words and its place among them


class RNGState:
    """The random state of one call. `PassDraws` is one pass over it."""

    def __init__(self, devices: Iterable[torch.device] = (), randomness: str = "same") -> None:
        self.randomness, devices = randomness, list(devices)
        self.offset = 0
        """Samples that came before this call's, in earlier batches."""
        own = self.torch = TorchSource(devices)
        self.generators = [torch.device("cpu"), *own.devices]
        """The devices whose generators it follows."""
        self._seeding = [n for n, device in enumerate(self.generators) if n and device in devices]
        """The places among those of the arguments' accelerators, whose states give the seed."""
        self.sources: dict[str, Source] = {
            "torch": own,
            "python": PythonSource(),
            "numpy": NumPySource(),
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

    @property
    def under_vmap(self) -> str:
        """With separate draws, `vmap` refuses a random operation, and `Batch.each` runs it."""
        return "error" if self.randomness == "different" else "same"

    @property
    def used(self) -> bool:
        return self.after is not None

    @cached_property
    def seed(self) -> Tensor:
        """A digest of the states of the arguments' accelerators, where a draw would be a wait; or
        else the first number that the CPU's generator would have given."""
        if not self._seeding:
            return _draw_one(self.start["torch"][0])
        states = b"".join(self.start["torch"][place] for place in self._seeding)
        with torch_private.unobserved():
            return torch.tensor(int(blake2b(states, digest_size=7).hexdigest(), 16), device="cpu")

    @cached_property
    def counter(self) -> Tensor:
        """Where this call's first sample starts in the stream of `counter_bits`."""
        with torch_private.unobserved():
            return self.seed + stretches(self.offset)

    def stream_seed(self, key: int, sample: int) -> int:
        """The seed of torch's generators for one draw of one sample."""
        with torch_private.unobserved():
            return mix(int(self.seed) + key) + self.offset + sample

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
                journal.claim([journal.GENERATORS])
                if self.randomness == "different":
                    _draw_one()
                    for place in self._seeding:
                        with torch_private.unobserved():
                            torch.rand((), device=self.generators[place])
                for name, state in self.after.items():
                    self.sources[name].write(state)
        self._committed = self.used


class PassDraws:
    """The draws of one pass. Undoing the journal ends it, and gives the caller's states back.

    Where the samples draw separately, torch's draws are *numbered*. The CPU's generator ticks once
    for each, and only serves to tell the number: a function that rewinds it gets its draws again.
    """

    def __init__(self, rng: RNGState, sample: int | None, batched: bool) -> None:
        self.rng, self.sample, self._batched = rng, sample, batched
        self._torch = rng.torch
        self._separate = rng.randomness == "different" and (batched or sample is not None)
        self._numbered = self._separate and not rng.sets_torch
        self._level = torch_private.transform_level()
        self._numbers: dict[Any, int] = {}
        """For each state that our ticks have left, the number of the next draw."""
        self._next = self._draws = 0
        self._under_way: list[int] | None = None
        """The number of the draw that is being made, and of the last one inside it."""
        self._strayed = self._in_turn = self._untouched = False
        self._audit: set[str] = set()
        self._streams: Streams | None = None
        self._began_alone = threading.active_count() == 1
        if batched and self._separate and rng.sets_torch:
            raise Unsupported("`fn` seeds torch's generator")

        if rng.drawn:
            journal.claim([journal.GENERATORS])
        self._callers = rng.read()
        self._taken = set(rng.drawn)
        journal.record(self._give_back)
        for name in rng.drawn:
            if name == "torch" and self._numbered:
                _draw_one()  # so that it shows if the function sets the caller's own seed
            elif sample is not None and self._separate:
                rng.sources[name].seed(int(rng.seed) + rng.offset + sample)
            else:
                rng.sources[name].write(rng.start[name])
        self._begin = rng.read() if rng.drawn else self._callers
        self._numbers[self._begin["torch"]] = 0
        if rng.audited is not None:
            audit(self._audit)

    def draw(self, operation: Callable[[], T]) -> T:
        """Run an operation that draws from torch's generators."""
        if "torch" not in self._taken:
            self._take_torch()
        self._draws += 1
        if not self._numbered:
            return operation()
        outer = self._under_way
        if outer is not None:
            outer[1] += 1
        try:
            self._under_way = outer or [self._tick(), 0]
            return operation() if self.sample is None else self._from_stream(operation)
        finally:
            self._under_way = outer

    def from_bits(
        self,
        samples: Sequence[int],
        shape: Sequence[int],
        device: torch.device,
        bits: torch.dtype,
        shaped: Callable[[Tensor], Tensor],
    ) -> Tensor | None:
        """`shaped` of each sample's random bits; None where it is to get torch's own draws."""
        if not self._numbered:
            return None

        def make() -> Tensor:
            with torch_private.unobserved():
                own = self._streams
                if own is None or (own.samples, own.device) != (samples, device):
                    own = self._streams = Streams(self.rng.counter, samples, device)
                return shaped(own.bits(self._key(), shape, bits))

        if self._under_way is None:
            return self.draw(make)
        self._under_way[1] += 1
        return make()

    def is_own_level(self) -> bool:
        """Whether the function has opened no transform, with a `randomness` of its own."""
        return (torch_private.transform_level() or 0) <= (self._level or 0)

    def for_each(self, samples: Sequence[int], work: Callable[[int], T]) -> list[T]:
        """`work(place)` for each sample in turn, with the draws that it would get on its own."""
        start = self._torch.read() if "torch" in self._taken else None
        outer, draws, results = (self.sample, self._in_turn), self._draws, []
        try:
            for place, sample in enumerate(samples):
                self.sample, self._in_turn = sample, True
                if self._under_way is not None:
                    results.append(self._from_stream(partial(work, place)))
                    continue
                if place and start and (self._draws != draws or not self._numbered):
                    self._torch.write(start)
                results.append(work(place))
        finally:
            self.sample, self._in_turn = outer
        return results

    def finish(self, ran_unseen_code: bool) -> None:
        """Note what the function drew. Raises `Retry` if it drew from a new source."""
        rng, end = self.rng, self.rng.read()
        if end == self._callers and not (self._taken or ran_unseen_code):  # as for most functions
            self._untouched = True
            return
        moved = {name for name, state in self._begin.items() if state and state != end[name]}
        if self._numbered:
            self._strayed |= end["torch"] not in self._numbers
        unexplained = moved - self._taken | ({"torch"} if self._strayed else set())
        if ran_unseen_code:
            self._audit.add("torch")
        if found := self._own_among(unexplained):
            rng.drawn |= found
            rng.sets_torch |= "torch" in found
            earlier = rng.audited or self._callers
            self._callers = {**self._callers, **{name: earlier[name] for name in found}}
            self._taken, self._strayed = self._taken | found, False
            if self._separate or any(self._begin[name] != rng.start[name] for name in found):
                raise Retry
        moved &= self._taken
        if self._numbered:
            moved.discard("torch")
        if not moved and not self._draws:
            return
        if rng.randomness == "error":
            raise RuntimeError(
                "`fn` draws random numbers (dropout in training mode, perhaps), and "
                'randomness="error" forbids that. Call model.eval(), or pass '
                'randomness="different" or "same".'
            )
        if moved and self._separate and self._batched:
            raise Unsupported("`fn` draws random numbers outside torch")
        rng.after = {} if self._separate else {**(rng.after or {}), **{n: end[n] for n in moved}}

    def _own_among(self, moved: set[str]) -> set[str]:
        """Which of the sources that moved the function has moved, and not another thread."""
        if not moved or self._is_alone():
            return moved
        if self.rng.audited is None:
            self.rng.audited = self._callers
            raise Retry
        return moved & self._audit

    def _is_alone(self) -> bool:
        return self._began_alone and threading.active_count() == 1

    def _take_torch(self) -> None:
        """Take over torch's generators at the call's first draw, starting over only if need be."""
        journal.claim([journal.GENERATORS])
        self.rng.drawn.add("torch")
        self._taken.add("torch")
        state = self._torch.read()
        if self._numbered:
            as_replayed = not _is_freshly_seeded(state[0])
        else:
            as_replayed = state == self._begin["torch"] == self.rng.start["torch"]
        if self._in_turn or not as_replayed:
            raise Retry

    def _tick(self) -> int:
        before, after = self._torch.around_a_tick()
        self._strayed |= before not in self._numbers
        number = self._numbers.setdefault(before, self._next)
        self._next = self._numbers[after] = number + 1
        return number

    def _key(self) -> int:
        assert self._under_way is not None
        return mix((self._under_way[0] << 32) + self._under_way[1]) >> 1

    def _from_stream(self, operation: Callable[[], T]) -> T:
        """Run an operation with torch's generators seeded for this sample and this draw."""
        assert self.sample is not None
        state = self._torch.read()
        try:
            self._torch.seed(self.rng.stream_seed(self._key(), self.sample))
            return operation()
        finally:
            self._torch.write(state)

    def _give_back(self) -> None:
        if self._untouched:
            return
        alone, self._streams = self._is_alone(), None
        for name in self.rng.sources if alone else self._taken:
            if name == "torch" and self._strayed and not alone:
                continue  # another thread has drawn, and must not get the same numbers again
            if self.rng.sources[name].read() != self._callers[name]:
                self.rng.sources[name].write(self._callers[name])


# The process's generators


class Source(Protocol):
    """Global generators, with a state that can be compared and pickled."""

    def read(self) -> Any: ...

    def write(self, state: Any) -> None: ...

    def seed(self, seed: int) -> None: ...


class TorchSource:
    """The CPU's generator, and those of the accelerators in use."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        own = [*_current_accelerator(), *devices]
        self.devices = list(dict.fromkeys(d for d in own if d.type not in ("cpu", "meta")))

    def read(self) -> tuple[bytes, ...]:
        with torch_private.unobserved():
            return self._state()

    def around_a_tick(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The states before and after one draw from the CPU's generator."""
        with torch_private.unobserved():
            before = self._state()
            torch.randint(2**62, (), device="cpu")
            return before, (_bytes_of(torch.default_generator.get_state()), *before[1:])

    def _state(self) -> tuple[bytes, ...]:
        states = [torch.get_device_module(d).get_rng_state(d) for d in self.devices]
        return tuple(map(_bytes_of, [torch.default_generator.get_state(), *states]))

    def write(self, state: tuple[bytes, ...]) -> None:
        with torch_private.unobserved():
            torch.default_generator.set_state(_tensor_of(state[0]))
            for device, own in zip(self.devices, state[1:], strict=True):
                torch.get_device_module(device).set_rng_state(_tensor_of(own), device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        with torch_private.unobserved():
            for device in self.devices:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)


class PythonSource:
    read, write = staticmethod(random.getstate), staticmethod(random.setstate)
    seed = staticmethod(random.seed)


class NumPySource:
    """NumPy's global generator, whose state is empty until it is imported."""

    def read(self) -> bytes:
        numpy = sys.modules.get("numpy.random")
        if numpy is None or not hasattr(numpy, "get_bit_generator"):
            return b""
        source = numpy.get_bit_generator()
        if type(source) is not numpy.MT19937:
            return _pickled_numpy_state.__wrapped__(b"")
        return _pickled_numpy_state(ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES))

    def write(self, state: bytes) -> None:
        if state:
            sys.modules["numpy.random"].set_state(pickle.loads(state))

    def seed(self, seed: int) -> None:
        sys.modules["numpy.random"].seed(seed % 2**32)


@lru_cache(maxsize=2)
def _pickled_numpy_state(_key: bytes) -> bytes:
    """Asking for the state is slow, so we ask only when its memory has changed."""
    return pickle.dumps(sys.modules["numpy.random"].get_state(legacy=False))


def _draw_one(state: bytes | None = None) -> Tensor:
    """One draw: from the CPU's generator, or from a copy of it in some state."""
    with torch_private.unobserved():
        source = None if state is None else torch.Generator("cpu").set_state(_tensor_of(state))
        return torch.randint(2**62, (), generator=source, device="cpu")


def _is_freshly_seeded(state: bytes) -> bool:
    with torch_private.unobserved():
        fresh = torch.Generator("cpu").manual_seed(torch.initial_seed())
        return state == _bytes_of(fresh.get_state())


def _current_accelerator() -> list[torch.device]:
    """Asking for its state must not start it."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", bool)():
        return []
    return [torch.device(kind.type, torch.accelerator.current_device_index())]


def _bytes_of(state: Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _tensor_of(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


# Random bits from a counter (SplitMix64), so that all samples get theirs in a few operations.

_STEP = 0x9E3779B97F4A7C15
_STRETCH = _STEP << 32
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


@lru_cache(maxsize=4096)
def mix(number: int) -> int:
    """63 bits that tell nothing of those of a nearby number."""
    word = (number + 1) * _STEP % 2**64
    for shift, factor in _ROUNDS:
        word = (word ^ word >> shift) * factor % 2**64
    return word >> 1


def stretches(samples: int) -> int:
    """How far these many samples move the counter."""
    return _signed(samples * _STRETCH)


class Streams:
    """Some samples' own stretches of the stream that `counter` starts.

    They are made once, as far as they are read. Each draw scrambles them with a key of its own.
    """

    def __init__(self, counter: Tensor, samples: Sequence[int], device: torch.device) -> None:
        self.samples, self.device = samples, device
        if isinstance(samples, range):  # a list would be copied to the device, which is a wait
            numbers = torch.arange(samples.start, samples.stop, samples.step, device=device)
        else:
            numbers = torch.tensor(samples, device=device)
        self._starts = (numbers * _signed(_STRETCH) + counter).unsqueeze(1)
        self._words = self._starts[:, :0]

    def bits(self, key: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`(samples, *shape)`: uniform over all of int32 or int64."""
        count = math.prod(shape)
        length = -(-count * dtype.itemsize // 8)
        if length > self._words.shape[1]:
            self._words = self._made(length)
        words = self._words if length == self._words.shape[1] else self._words[:, :length]
        bits = (words ^ mix(key)).mul_(mix(~key) | 1).view(dtype)
        return (bits if bits.shape[1] == count else bits[:, :count]).view(-1, *shape)

    def _made(self, length: int) -> Tensor:
        words = self._starts + torch.arange(length, device=self.device) * _signed(_STEP)
        for shift, factor in _ROUNDS:
            words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # `>>` copies the sign
            if factor != 1:
                words *= _signed(factor)
        return words


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


# Telling this thread's draws from another's, when a generator has moved among threads.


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
        elif frame.f_globals is globals():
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
