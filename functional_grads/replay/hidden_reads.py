"""What a call's Python takes from tensors with no kernel, so that the recorder would miss it."""

from __future__ import annotations

import random
import sys
import threading
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..interpreter import journal, monkeypatches
from .recorder import Recorder

_PACKAGE = __name__.partition(".")[0]
_EXPORTS = {"numpy": "it hands a tensor to NumPy", "data_ptr": "it takes a tensor's address"}
_DRAWS = frozenset({"urandom", "random", "getrandbits"})
_PROFILED = frozenset({"tolist", "manual_seed", *_DRAWS, *_EXPORTS})
# Their C++ reads integers straight from memory, before any kernel runs.
_READ_INTEGERS = frozenset(
    "tensor_split tensordot _pad_packed_sequence lstm gru rnn_tanh rnn_relu".split()  # noqa: SIM905
)
_READ_LISTS = frozenset("tensor as_tensor asarray new_tensor new __getitem__ __setitem__".split())  # noqa: SIM905
# `torch.Tensor([t])` calls these with the recorder switched off.
_CONVERSIONS = frozenset({"__float__", "__int__", "__index__", "__complex__", "__bool__"})
_SET_DATA, _GET_GRAD = Tensor.data.__set__, Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]


def can_profile() -> bool:
    """A profiler that is written in C could not be put back afterwards."""
    return sys.getprofile() is None or callable(sys.getprofile())


class HiddenReads(TorchFunctionMode):
    """Gives the recorder a guard for each such read, or a refusal.

    A profile function finds the calls that no mode sees, as in a backward pass.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def start_profile(self) -> None:
        """Until the journal is undone."""

        def on_event(frame: FrameType, event: str, called: Any) -> None:
            if event == "c_call" and called.__name__ in _PROFILED:
                self._on_c_call(frame, called.__name__, called.__self__)

        journal.record(sys.setprofile, sys.getprofile())
        sys.setprofile(on_event)

    def _on_c_call(self, frame: FrameType, name: str, owner: Any) -> None:
        recorder = self.recorder
        if not isinstance(owner, Tensor):
            if name == "manual_seed" and frame.f_globals is vars(torch.random):
                recorder.refusal = recorder.refusal or "it seeds torch's generator"
            elif name == "urandom" or isinstance(owner, random.Random):
                recorder.refusal = recorder.refusal or "it draws random numbers outside torch"
        elif name == "tolist":
            self._guard(owner)
        # We take the address of a generator's state, and modes pass on calls that we have seen.
        elif name in _EXPORTS and _package_of(frame) != _PACKAGE:
            recorder.refusal = recorder.refusal or _EXPORTS[name]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self.recorder, kwargs or {}, getattr(func, "__name__", "")
        read: list[Tensor] = []
        if name in _READ_INTEGERS:
            read = [t for t in trees.operands((args[1:], kwargs)) if not t.is_floating_point()]
        elif name in _READ_LISTS:
            read = _in_sequences(args[1] if name.startswith("__") else (*args, *kwargs.values()))
        elif name == "__repr__":
            read = [args[0]]
        elif name in _CONVERSIONS:
            steps, result = len(recorder.steps), func(*args)
            if len(recorder.steps) == steps:
                self._guard(args[0])
            return result
        elif name in ("__dlpack__", "__reduce_ex__"):
            recorder.refuse("it hands a tensor to another library")
        elif func == _GET_GRAD and _is_given(recorder, args[0]) and func(*args) is not None:
            recorder.refuse("it reads the `.grad` of a tensor that it closes over")
        for tensor in read:
            self._guard(tensor)
        if func != _SET_DATA or args[0] is args[1] or max(map(torch_private.level_of, args)) >= 0:
            return func(*args, **kwargs)
        if _is_given(recorder, args[0]):
            recorder.refuse("it writes to a tensor that it closes over")
        value = recorder.value_of(args[1].detach())
        func(*args)
        return recorder.rebind(args[0], value)

    def _guard(self, tensor: Tensor) -> None:
        with torch_private.unobserved():
            plain = torch_private.innermost(tensor)
            is_ordinary = type(plain).__torch_dispatch__ is Tensor.__torch_dispatch__
            if is_ordinary and not self.recorder.paused:
                self.recorder.guard(_listed, plain)


def _is_given(recorder: Recorder, tensor: Tensor) -> bool:
    with torch_private.unobserved():
        return torch_private.level_of(tensor) < 0 and recorder.value_of(tensor) in recorder.loose


def _listed(tensor: Tensor) -> Any:
    return tensor.tolist()


def _in_sequences(arguments: Any) -> list[Tensor]:
    """The tensors in those arguments, or indices, that torch makes into a tensor entry by entry."""
    parts = arguments if isinstance(arguments, tuple) else (arguments,)
    return trees.operands([part for part in parts if isinstance(part, (list, tuple))])


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


class AsCompiled(journal.Block):
    """A block in which `torch.compiler.is_compiling()` is true for the model's code, if `active`.

    Libraries ask that before a shortcut that depends on values, such as dropping an attention mask
    that hides nothing. With the shortcut, a recording would serve only batches padded alike.
    """

    active, was_asked = True, False

    def start(self) -> None:
        if self.active:
            journal.append(_thread.blocks, self)
            _PATCH.use()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[AsCompiled] = []


def _install(undos: monkeypatches.Undos) -> None:
    original = torch.compiler.is_compiling

    def is_compiling() -> bool:
        if not _thread.blocks or _package_of(sys._getframe(1)) in ("torch", _PACKAGE):
            return original()
        _thread.blocks[-1].was_asked = True
        return True

    undos.append(partial(setattr, torch.compiler, "is_compiling", original))
    torch.compiler.is_compiling = is_compiling


_thread = _Thread()
_PATCH = monkeypatches.Shared(_install)
