"""What a call's Python does that no kernel shows: the code that runs, and values that it reads."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..interpreter import journal, monkeypatches
from .recorder import Recorder

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "einops", "optree", "psutil", "tqdm"}
_LIBRARIES |= {__name__.partition(".")[0]}
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"})
_EXPORTS = {
    "numpy": "it hands a tensor to NumPy",
    "data_ptr": "it takes a tensor's address",
}
# Their C++ reads integers straight from memory, before any kernel runs.
_READ_INTEGERS = frozenset(
    "tensor_split tensordot _pad_packed_sequence lstm gru rnn_tanh rnn_relu".split()  # noqa: SIM905
)
_READ_LISTS = frozenset("tensor as_tensor asarray new_tensor new __getitem__ __setitem__".split())  # noqa: SIM905
_SET_DATA, _GET_GRAD = Tensor.data.__set__, Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]


@cache
def is_library(module: str | None) -> bool:
    """Whether the globals and classes of a module, given by name, are taken never to change."""
    return str(module).partition(".")[0] in _LIBRARIES or str(module).startswith("namedtuple_")


def can_profile() -> bool:
    """A profiler that is written in C could not be put back afterwards."""
    return sys.getprofile() is None or callable(sys.getprofile())


class Profile:
    """The Python that runs inside `with profile.watching():`, backward passes included.

    Attributes:
        code: Each function's code, with its globals unless it is a library's.
        opened: The classes of the arguments of code that reads attributes by computed names.
        obstacle: Why a replay could not stand for this Python, if it could not.
    """

    def __init__(self) -> None:
        self.code: dict[int, tuple[CodeType, dict[str, Any] | None]] = {}
        self.opened: set[type] = set()
        self.obstacle: str | None = None
        self.recorder: Recorder | None = None
        self._importing: FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, scripts = sys.getprofile(), torch_private.scripts_run()
        try:
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(before)
        if torch_private.scripts_run() != scripts:
            self.obstacle = "it runs TorchScript, which hides what it reads"

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if self._importing is not None:
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            self._on_call(frame, frame.f_code)
        elif event == "c_call" and called.__name__ in _WATCHED:
            self._on_c_call(frame, called.__name__, called.__self__)

    def _on_call(self, frame: FrameType, code: CodeType) -> None:
        if (entry := self.code.get(id(code))) is None:
            if code.co_name == "_find_and_load":
                self._importing = frame
                return
            own = None if is_library(frame.f_globals.get("__name__")) else frame.f_globals
            entry = self.code[id(code)] = code, own
            if code.co_name in ("manual_seed", "seed") and frame.f_globals is vars(torch.random):
                self.obstacle = "it seeds torch's generator"
        if entry[1] is not None and reads_by_any_name(code):
            self.opened.update(map(type, frame.f_locals.values()))

    def _on_c_call(self, frame: FrameType, name: str, owner: Any) -> None:
        if not isinstance(owner, Tensor):
            if name == "urandom" or isinstance(owner, random.Random):
                self.obstacle = "it draws random numbers outside torch"
        elif name == "tolist":
            if self.recorder is not None:
                guard_values(self.recorder, owner)
        elif name in _EXPORTS and not _asks_for_itself(frame):
            self.obstacle = _EXPORTS[name]


_WATCHED = frozenset({"tolist", "urandom", "random", "getrandbits", *_EXPORTS})


def reads_by_any_name(code: CodeType) -> bool:
    return not _BY_ANY_NAME.isdisjoint(code.co_names)


def _asks_for_itself(frame: FrameType) -> bool:
    """We take the address of a generator's state, and modes pass on calls that we have seen."""
    return str(frame.f_globals.get("__name__")).startswith(__name__.partition(".")[0])


def guard_values(recorder: Recorder, tensor: Tensor) -> None:
    with torch_private.unobserved():
        plain = torch_private.innermost(tensor)
        if not recorder.paused and type(plain).__torch_dispatch__ is Tensor.__torch_dispatch__:
            recorder.guard(_listed, plain)


def _listed(tensor: Tensor) -> Any:
    return tensor.tolist()


class HiddenReads(TorchFunctionMode):
    """Tells the recorder of calls that read or replace a tensor's values with no kernel."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self.recorder, kwargs or {}, getattr(func, "__name__", "")
        read: list[Tensor] = []
        if name in _READ_INTEGERS:
            read = [t for t in trees.operands((args[1:], kwargs)) if not t.is_floating_point()]
        elif name in _READ_LISTS:
            read = _in_sequences(args[1] if name.startswith("__") else (*args, *kwargs.values()))
        elif name == "__repr__":
            read = [args[0]]
        elif name in ("__dlpack__", "__reduce_ex__"):
            recorder.refuse("it hands a tensor to another library")
        elif func == _GET_GRAD and recorder.is_input(args[0]):
            recorder.refuse("it reads the `.grad` of a tensor that it closes over")
        for tensor in read:
            guard_values(recorder, tensor)
        if func != _SET_DATA or args[0] is args[1] or max(map(torch_private.level_of, args)) >= 0:
            return func(*args, **kwargs)
        if recorder.is_input(args[0]):
            recorder.refuse("it writes to a tensor that it closes over")
        value = recorder.value_of(args[1].detach())
        func(*args)
        return recorder.rebind(args[0], value)


def _in_sequences(arguments: Any) -> list[Tensor]:
    """The tensors in those arguments, or indices, that torch makes into a tensor entry by entry."""
    parts = arguments if isinstance(arguments, tuple) else (arguments,)
    return trees.operands([part for part in parts if isinstance(part, (list, tuple))])


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracing: list[Tracing] = []


_thread = _Thread()


class Tracing:
    """While a call is recorded, the model's own code hears that it is being compiled.

    Libraries ask `torch.compiler.is_compiling()` before a shortcut that depends on values, such as
    dropping an attention mask that hides nothing. With the shortcut, a recording would serve only
    batches whose samples are padded alike.
    """

    was_asked = False

    def start(self) -> None:
        """In this thread, until the journal is undone."""
        journal.append(_thread.tracing, self)
        _PATCH.use()


def _install(undos: monkeypatches.Undos) -> None:
    original = torch.compiler.is_compiling

    def is_compiling() -> bool:
        if not _thread.tracing or is_library(sys._getframe(1).f_globals.get("__name__")):
            return original()
        _thread.tracing[-1].was_asked = True
        return True

    undos.append(partial(setattr, torch.compiler, "is_compiling", original))
    torch.compiler.is_compiling = is_compiling


_PATCH = monkeypatches.Shared(_install)
