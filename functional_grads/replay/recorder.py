"""The recorder: it notes every kernel that a call runs, beneath autograd and `vmap`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import torch_private, trees
from ..errors import Signal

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
