"""The process's random generators, and how to tell who draws from them."""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from ... import torch_private
from .. import journal

_TWISTER_BYTES = 4 * (624 + 1)  # a Mersenne Twister's words and its place among them


class Source(Protocol):
    """Global generators, with a state that can be compared and pickled."""

    def read(self) -> Any: ...

    def write(self, state: Any) -> None: ...

    def seed(self, seed: int) -> None: ...


class Torch:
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


class Python:
    read, write = staticmethod(random.getstate), staticmethod(random.setstate)
    seed = staticmethod(random.seed)


class NumPy:
    """Its state is empty until it is imported."""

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


def tick(state: bytes | None = None) -> Tensor:
    """One draw: from the CPU's generator, or from a copy of it in some state."""
    with torch_private.unobserved():
        source = None if state is None else torch.Generator("cpu").set_state(_tensor_of(state))
        return torch.randint(2**62, (), generator=source, device="cpu")


def is_freshly_seeded(state: bytes) -> bool:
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


# The operations that draw. Some do only where a rate is not zero and a switch is on; these are
# given by their places, where they are not passed by name.
_ALWAYS = frozenset(
    "bernoulli binomial cauchy exponential geometric log_normal multinomial normal poisson rand "  # noqa: SIM905
    "rand_like randint randint_like randn randn_like random randperm uniform gumbel_softmax "
    "standard_gamma sample_dirichlet kaiming_uniform fractional_max_pool2d fractional_max_pool3d "
    "fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices".split()
)
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
_DROPOUTS += "feature_dropout native_dropout"
_CONDITIONS: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
    **dict.fromkeys(_DROPOUTS.split(), ((1, 2), ("p", "training", "train"))),
    "rrelu": ((3,), ("training",)),
    "scaled_dot_product_attention": ((4,), ("dropout_p",)),
    "multi_head_attention_forward": ((10, 13), ("dropout_p", "training")),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@lru_cache(maxsize=4096)
def random_name(func: Callable[..., Any]) -> str | None:
    """The name of an operation that may draw."""
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    return name if name in _ALWAYS or name in _CONDITIONS or name in _RECURRENT else None


def draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of such an operation draws from a global generator."""
    if name in _ALWAYS:
        return kwargs.get("generator") in (None, torch.default_generator)
    if name in _RECURRENT:  # (..., layers, dropout, train, ...), after the lengths if packed
        first = 5 if len(args) > 3 and isinstance(args[3], (list, tuple)) else 4
        return len(args) > first + 2 and args[first] > 1 and all(args[first + 1 : first + 3])
    places, names = _CONDITIONS[name]
    given = [args[p] for p in places if p < len(args)] + [kwargs[n] for n in names if n in kwargs]
    return bool(given) and all(given)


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
