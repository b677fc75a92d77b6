"""The recorder: it notes every kernel that a call runs, beneath autograd and `vmap`."""

from __future__ import annotations

import random
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Signal
from ..interpreter import RNGState, journal, monkeypatches

MOST_STEPS = 100_000
NO_GUARD: Any = object()

aten = torch.ops.aten
_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout)
_LITERALS += (torch.memory_format,)  # type: ignore[assignment]
_OUT_OF_PLACE = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.as_strided_.default: aten.as_strided.default,
    aten.detach_.default: aten.detach.default,
}


class Unrecordable(Signal):
    """The call does something that a replay could not repeat; the message says what."""


class Strides(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Any


@dataclass(eq=False)
class Storage:
    """A storage. `given` says that it is there before the call."""

    nbytes: int = 0
    given: bool = False
    written: bool = False


@dataclass(eq=False)
class Value:
    """A tensor, or some other object that one step hands to another."""

    memory: Storage = field(default_factory=Storage)
    strides: Strides | None = None
    """Where they say all that there is to say of a view."""
    dtype: torch.dtype | None = None
    device: torch.device | None = None


@dataclass(eq=False)
class Instruction:
    """`results = op(*args, **kwargs)`, or for a guard, `op(*args, **kwargs) == expected`."""

    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    """A `Value`, or lists of them with None for what is of no use."""
    expected: Any = NO_GUARD
    writes: Sequence[Storage] = ()
    host: bool = False
    """Whether it must run in Python at every replay, as a random draw must."""
    quick: Callable[..., Any] | None = None
    """Another way to call `op`."""

    def reads(self) -> list[Value]:
        return trees.operands((self.args, self.kwargs), Value)

    def made(self) -> list[Value]:
        return trees.operands(self.results, Value)


class Recorder(torch_private.DispatchMode):
    """`with Recorder(inputs) as recorder:` records. It keeps no tensor alive, so a budget holds.

    Attributes:
        inputs: A value for each of the given tensors.
        loose: Tensors that were used, and that neither were given nor came from a step.
        foreign: An operator from outside torch, if one ran.
        irregular: Whether some step defeats the reasoning about views and writes.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[Instruction] = []
        self.loose: dict[Value, weakref.ref[Tensor]] = {}
        self.foreign: Any = None
        self.irregular = self.paused = False
        self.refusal: str | None = None
        self.around_draw: Callable[[Instruction, Callable[[], Any]], Any] = lambda _, run: run()
        """Runs each operation that may draw, and may rewrite its step."""
        self._known: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}
        self._precision = precision_switches()
        self.inputs = list(map(self._given, inputs))

    def refuse(self, reason: str) -> NoReturn:
        """The reason is kept, since TorchScript or the function may swallow the signal."""
        self.refusal = self.refusal or reason
        raise Unrecordable(self.refusal)

    def value_of(self, tensor: Tensor) -> Value:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_nested:
            self.refuse(f"it computes with a {type(tensor).__name__} that has kernels of its own")
        reference, value, storage = self._known.get(id(tensor), (None, None, 0))
        if reference is None or value is None or reference() is not tensor:
            value = self._given(tensor)
            self.loose[value] = weakref.ref(tensor)
        elif storage != torch_private.storage_id(tensor):
            self.refuse("it gives a tensor another storage")
        return value

    @contextmanager
    def pause(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def rebind(self, tensor: Tensor, value: Value) -> None:
        """From now on, `tensor` is that value."""
        self._known[id(tensor)] = weakref.ref(tensor), value, torch_private.storage_id(tensor)

    def guard(self, read: Callable[[Tensor], Any], tensor: Tensor) -> None:
        """A replay goes on from here only if `read(tensor)` is what it is now."""
        self.steps.append(Instruction(read, [self.value_of(tensor)], expected=read(tensor)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or getattr(op, "namespace", None) == "profiler":
            return op(*args, **kwargs)
        profile = sys.getprofile()  # it would slow this down, and a replay runs the kernel anyway
        try:
            sys.setprofile(None)
            with torch_private.without_function_modes():
                return self._record(op, args, kwargs)
        finally:
            sys.setprofile(profile)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hasattr(op, "tags") or "c10d" in op.namespace:
            self.refuse(f"it calls `{op}`")
        if len(self.steps) > MOST_STEPS:
            self.refuse(f"it runs more than {MOST_STEPS:,} operations")
        if op is aten.lift_fresh.default:  # a tensor made of Python's data
            made = self._new(args[0], Storage(args[0].nbytes))
            self.steps.append(Instruction(aten.clone.default, [args[0].clone()], results=made))
            return args[0]
        operands = trees.operands((args, kwargs))
        memories = {torch_private.storage_id(t): self.value_of(t).memory for t in operands}
        named = {name: self._argument(op, own) for name, own in kwargs.items()}
        step = Instruction(_OUT_OF_PLACE.get(op, op), self._argument(op, args), named)
        if step.op is op:
            step.writes = [self._written(t) for t in _targets(op, args, kwargs)]
            step.quick = quickest(op, args, kwargs)
        if step.op is aten.as_strided.default and len(args) > 3 and step.args[0].memory.given:
            self.guard(Tensor.storage_offset, args[0])
        foreign = op.namespace not in ("aten", "prims", __name__.partition(".")[0])
        if foreign:  # it may read anything
            step.host, self.foreign = True, op
        if _multiplies(op) and precision_switches() != self._precision:
            self.refuse("it changes torch's switches of precision")
        if foreign or torch.Tag.nondeterministic_seeded in op.tags:
            result = self.around_draw(step, lambda: op(*args, **kwargs))
        else:
            result = op(*args, **kwargs)
        self.steps.append(step)

        tensors = trees.operands(result)
        if not tensors and result is not None and not step.writes:
            step.expected, step.quick = result, None
            if not (operands or foreign):  # it reads no tensor, as `promote_types`
                self.steps.pop()
            return result
        made = self._results(result, [] if op in _OUT_OF_PLACE else operands, memories)
        step.results = made if step.results is None else [made, step.results]
        sparse = any(t.layout != torch.strided for t in (*operands, *tensors))
        self.irregular |= sparse or (torch.Tag.inplace_view in op.tags and op not in _OUT_OF_PLACE)
        if sparse or foreign or _is_dynamic(op, operands):
            for tensor in tensors:
                self.guard(extent, tensor)
        return result

    def _argument(self, op: Any, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.value_of(argument)
        if isinstance(argument, (list, tuple)):
            return [self._argument(op, part) for part in argument]
        if not isinstance(argument, (*_LITERALS, torch.Generator)):
            self.refuse(f"it gives `{op}` a {type(argument).__name__}")
        return argument

    def _written(self, tensor: Tensor) -> Storage:
        memory = self.value_of(tensor).memory
        if memory.given:
            self.refuse("it writes to a tensor that it closes over, or that no kernel has made")
        memory.written = True
        return memory

    def _results(self, result: Any, operands: list[Tensor], memories: dict[int, Storage]) -> Any:
        if isinstance(result, (list, tuple)):
            return [self._results(part, operands, memories) for part in result]
        if not isinstance(result, Tensor):
            return None
        if any(result is operand for operand in operands):  # changed in place
            self.rebind(result, self._known[id(result)][1])
            return None
        if (storage := torch_private.storage_id(result)) not in memories or not storage:
            memories[storage] = Storage(result.untyped_storage().nbytes() if storage else 0)
        return self._new(result, memories[storage])

    def _given(self, tensor: Tensor) -> Value:
        return self._new(tensor, Storage(tensor.numel() * tensor.element_size(), given=True))

    def _new(self, tensor: Tensor, memory: Storage) -> Value:
        value = Value(memory, None, tensor.dtype, tensor.device)
        if trees.is_dense(tensor) and not (
            tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
        ):
            value.strides = Strides(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        self.rebind(tensor, value)
        return value


def precision_switches() -> Hashable:
    """Those that products and convolutions read as they run, and that our routes heed."""
    cuda, cudnn, mkldnn = torch.backends.cuda.matmul, torch.backends.cudnn, torch.backends.mkldnn
    kernels = cuda, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn  # type: ignore[attr-defined]
    return (
        *[kernel.fp32_precision for kernel in kernels],
        cuda.allow_fp16_accumulation,
        cuda.allow_fp16_reduced_precision_reduction,
        cuda.allow_bf16_reduced_precision_reduction,
    )


@cache
def _multiplies(op: Any) -> bool:
    return op.__name__.partition(".")[0].endswith(("mm", "convolution", "rnn"))


def extent(tensor: Tensor) -> Any:
    return tuple(tensor.shape), tensor.stride() if tensor.layout == torch.strided else None


def _targets(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    places = torch_private.written_arguments(op)
    if "batch_norm" in op.__name__ and "backward" not in op.__name__:  # it does not say so
        named = torch_private.named_arguments(op, args, kwargs)
        if named.get("training"):
            return trees.operands([named.get("running_mean"), named.get("running_var")])
    return trees.operands([args[n] if n < len(args) else kwargs.get(name) for n, name in places])


def _is_dynamic(op: Any, operands: list[Tensor]) -> bool:
    """Whether the shape of its result depends on values."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
    return torch.Tag.dynamic_output_shape in op.tags or "pack_padded" in op.__name__


_found: dict[Any, Callable[..., Any]] = {}


def quickest(op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`torch.<name>` if these arguments take it to this very overload; else the operator."""
    key = op, *map(_kind, args), *kwargs, *map(_kind, kwargs.values())
    if key not in _found:
        name = op.__name__.partition(".")[0]
        bindings = torch_private.bindings_of(name) if op.namespace == "aten" else []
        same = (binding for binding in bindings if _reaches(binding, op, args, kwargs))
        _found[key] = next(same, torch_private.kernel_of(op))
    return _found[key]


def _kind(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return len(argument) > 1, frozenset(map(type, argument))
    return type(argument)


def _reaches(binding: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    def by_identity(own: Any) -> Any:
        if isinstance(own, (list, tuple, dict)):
            return list(map(by_identity, own.items() if isinstance(own, dict) else own))
        return id(own) if hasattr(own, "shape") else (type(own), own)

    def stop(*call: Any) -> NoReturn:  # at the first kernel, before it runs
        first.append(by_identity(call))
        raise Signal

    first: list[Any] = []
    with suppress(Signal, TypeError, RuntimeError), torch_private.OnKernels(stop):
        binding(*args, **kwargs)
    return first == [by_identity((op, args, kwargs))]


# What a call's Python takes from tensors with no kernel, so that the recorder would miss it.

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


# Random draws in a recording. Each gets the generator's state that the eager call would give it.
# That state is the call's first, or a sample's own stream, or what an earlier draw left. Dropout
# masks are no draws in this sense: they are computed from `RNGState.counter`, which is an input.

_FIRST = "first"


class TrialRNG(RNGState):
    """The state of `rng`, for a run that leaves the caller's generators where they are."""

    def __init__(self, rng: RNGState) -> None:
        super().__init__(rng.generators)
        self.follow(rng.origin(), rng.offset)
        # A replay must not freeze the seed. The recorder refuses a kernel that reads this copy.
        self.seed, self.counter = rng.seed.clone(), rng.counter
        self.recorder: Recorder | None = None
        self.streams: dict[int, tuple[int, int]] = {}
        """What each seed that it has given was made from."""

    def stream_seed(self, key: int, sample: int) -> int:
        if self.recorder is None:
            return super().stream_seed(key, sample)
        with self.recorder.pause():
            seed = super().stream_seed(key, sample)
        self.streams[seed] = key, sample
        return seed

    def commit(self) -> None:
        pass


class Left:
    """The state that a draw left. It is opaque, so that no compiler takes it for a constant."""

    def __init__(self, state: Any) -> None:
        self.state = state


class Draws:
    """Rewrites the kernels that draw, so that they depend on `self.rng`, a call's `RNGState`."""

    def __init__(self, trial: TrialRNG) -> None:
        self.rng, self._trial, self._source = Value(), trial, trial.sources["torch"]
        self._origins: dict[Any, Any] = {trial.start["torch"]: _FIRST}

    def __call__(self, step: Instruction, run: Callable[[], Any]) -> Any:
        given = [g for g in (*step.args, *step.kwargs.values()) if isinstance(g, torch.Generator)]
        states, before = [g.get_state() for g in given], self._source.read()
        origin = self.origin(before)
        result, op = run(), step.quick or step.op
        if (after := self._source.read()) != before:
            step.op, step.args, step.results = draw, [self.rng, origin, op, *step.args], Value()
            self._origins.setdefault(after, step.results)
        elif given:  # the call made it, or puts its state back
            step.op, step.args = draw_again, [given[0].clone_state(), states[0], op, *step.args]
        else:
            return result
        step.quick, step.host = None, True
        return result

    def origin(self, state: Any) -> Any:
        """Where a state comes from. A value that no step makes stands for nowhere that we know."""
        if state in self._origins:
            return self._origins[state]
        if (stream := self._trial.streams.pop(torch.initial_seed(), None)) is not None:
            return stream
        return Value()

    def end(self, state: Any) -> Value:
        """The value for the state that the call leaves behind."""
        return origin if isinstance(origin := self._origins.get(state), Value) else Value()


def draw(rng: RNGState, origin: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    source = rng.sources["torch"]
    if isinstance(origin, Left):
        source.write(origin.state)
    elif origin == _FIRST:
        source.write(rng.start["torch"])
    else:
        source.seed(rng.stream_seed(*origin))
    return op(*args, **kwargs), Left(source.read())


def draw_again(like: torch.Generator, state: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    own = like.clone_state().set_state(state)

    def swapped(argument: Any) -> Any:
        return own if isinstance(argument, torch.Generator) else argument

    return op(*map(swapped, args), **{name: swapped(value) for name, value in kwargs.items()})


class lent_generators(journal.Block):
    """A block in which torch's generators are this thread's, and after which they are as before."""

    def __init__(self, rng: RNGState) -> None:
        self._source = rng.sources["torch"]

    def start(self) -> None:
        journal.claim([journal.GENERATORS])
        journal.record(self._source.write, self._source.read())
