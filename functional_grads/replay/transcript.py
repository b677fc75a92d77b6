"""Transcripts: what the user's functions ask of torch, one operation after another.

A function depends on Python state in ways that its code does not show. But that state can reach a
result only through the operations that it calls, their constants, and the tensors that come from
*outside* its arguments. So two runs with equal transcripts compute the same thing.
"""

from __future__ import annotations

import ctypes
import gc
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..engine.arguments import is_array
from ..interpreter import AutogradState, current, journal
from ..interpreter.mode import METADATA
from ..ops import name_of
from ..reduce.metric import Kronecker
from ..reduce.reduction import Reduction
from ..torch_private import any_autocast, saved_tensors_hooks

_EXACT = frozenset({int, str, bytes, range, type, type(None), type(...)})
_EXACT |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
PLAIN = _EXACT | {bool, float, complex, torch.Size}
"""The classes of values that never change, and hold no tensor."""

UNWATCHED = METADATA | {torch.device, torch.ops.aten.lift_fresh.default, *torch_private.BOOKKEEPING}
"""Calls that run as they are. Whatever they lead to shows in the operations that follow."""
_READS = Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__repr__, Tensor.__format__
_HEED_SETTINGS = {F.scaled_dot_product_attention, F.multi_head_attention_forward}
_HEED_SETTINGS |= {F.batch_norm, torch.batch_norm}


class Name(NamedTuple):
    """A tensor that a function was given or computed. `depth` counts the transforms around it."""

    depth: int
    number: int


class Outside(NamedTuple):
    """Any other tensor, numbered by its first use."""

    number: int


class Placeholder(Tensor):
    """What a dry run has in a tensor's place. Its slots answer sooner than a mode could."""

    __slots__ = ("device", "dtype", "label", "ndim", "shape", "varies")
    label: Name
    varies: bool
    """Whether its tensor depends on the function's arguments."""

    @staticmethod
    def of(tensor: Tensor, label: Name, varies: bool) -> Placeholder:
        shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
        own = torch_private.without_storage(Placeholder, shape, dtype, device)
        own.requires_grad = False
        own.shape, own.ndim, own.dtype, own.device = shape, len(shape), dtype, device
        own.label, own.varies = label, varies
        return own

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a placeholder of fg.compile, of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(
            "This tensor has no values: it is a placeholder, which a function kept while "
            "fg.compile checked it. Drop it, and call the transform without fg.compile or return "
            "the value with has_aux=True."
        )


def spelled(value: Any, name: Callable[[Any], Hashable]) -> Any:
    """A value as it is now, in a form for `==` that tells 1 from 1.0 and finds NaN equal to itself.

    `name` spells tensors, and objects of other classes than those known here.
    """
    kind = type(value)
    if kind in _EXACT:
        return value
    if kind is Placeholder:
        return value.label
    if isinstance(value, Tensor):
        return name(value)
    if isinstance(value, (tuple, list)):
        return kind, *[spelled(part, name) for part in value]
    if isinstance(value, (float, Number, Enum)):
        return kind, repr(value)
    if kind is slice:
        return kind, spelled((value.start, value.stop, value.step), name)
    if kind is dict or isinstance(value, Reduction):
        return kind, spelled(list((value if kind is dict else vars(value)).items()), name)
    if kind is torch.Generator:
        return kind, bytes_of(value.get_state())
    if is_array(value) and not value.dtype.hasobject:
        return kind, str(value.dtype), str(value.shape), value.tobytes()
    return name(value)


def bytes_of(tensor: Tensor) -> bytes:
    if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()):
        tensor = tensor.detach().to_dense().cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


class Invocation:
    """A transform and the arguments of one call, flattened.

    Attributes:
        tensors: Those among the arguments, and then those among the options.
        objects: The arguments that only the function can make sense of, such as a config.
        functions: `fn`, and then any among the options.
        outline: All the rest.
    """

    def __init__(self, transform: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.transform = transform
        self._arguments, self.spec = trees.flatten((tuple(args), dict(kwargs)))
        self._options, self._options_spec = trees.flatten(
            (transform._fn, transform._options), _is_leaf
        )
        self.tensors: list[Tensor] = []
        self.objects: dict[int, Any] = {}
        self.functions: list[Any] = []
        rest: list[Any] = [self.spec, self._options_spec]
        for leaf in self._arguments:
            if isinstance(leaf, Tensor):
                self.tensors.append(leaf)
            elif type(leaf) in PLAIN or isinstance(leaf, (Number, Enum)):
                rest += len(self.tensors), spelled(leaf, id)
            else:
                self.objects[id(leaf)] = leaf
                rest += len(self.tensors), (type(leaf), list(self.objects).index(id(leaf)))
        for leaf in self._options:
            if isinstance(leaf, Tensor):
                self.tensors.append(leaf)
            elif callable(leaf):
                self.functions.append(leaf)
                rest += len(self.tensors), callable
            elif type(leaf) is Kronecker:  # its eigenvectors are remembered for these very tensors
                leaves, spec = trees.flatten(leaf)
                rest += len(self.tensors), spec, spelled(leaves, _identity)
            else:  # what cannot be spelled equals nothing
                rest += len(self.tensors), spelled(leaf, lambda _: object())
        self.outline = tuple(rest)

    def rebuilt(
        self, tensors: Iterable[Tensor], functions: Iterable[Any]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The transform, `args` and `kwargs`, with other tensors and functions in their places."""
        tensors, functions = iter(tensors), iter(functions)
        arguments = [next(tensors) if isinstance(x, Tensor) else x for x in self._arguments]
        options: list[Any] = [
            next(tensors) if isinstance(x, Tensor) else next(functions) if callable(x) else x
            for x in self._options
        ]
        fn, named = self._options_spec.unflatten(options)
        transform = self.transform._with(**named)
        transform._fn = fn
        return transform, *self.spec.unflatten(arguments)


def _is_leaf(option: Any) -> bool:
    return callable(option) or type(option) is Kronecker


def _identity(tensor: Tensor) -> Hashable:
    return id(tensor), tensor.is_inference() or torch_private.version_of(tensor)


@dataclass(slots=True)
class Operation:
    """One call of torch, or of a transform. The fields that are compared are `spelled`."""

    func: Any
    keywords: tuple[str, ...]
    operands: tuple[Hashable, ...]
    """The arguments, and then the keywords' values."""
    switches: Hashable
    gives: Hashable = None
    inner: list[Transcript] = field(default_factory=list)
    """For a transform: the runs of its functions."""
    usual: tuple[Any, ...] = field(default=(), compare=False)
    """For each operand, an object that is sure to spell the same, if there is one."""
    result: Any = field(default=None, compare=False)
    """With placeholders for its tensors; or an `Outside`, for one that it gave back."""


@dataclass
class Transcript:
    """One run of one of an invocation's functions."""

    function: int
    switches: tuple[bool, dict[str, torch.dtype]]
    """Grad mode and autocast, as it began."""
    splits: bool
    """Whether it ran on one sample of a batch."""
    spec: trees.Spec
    given: Hashable = None
    operations: list[Operation] = field(default_factory=list)
    gives: Hashable = None
    outside: list[Any] = field(default_factory=list)
    """What the watch has noted of each outside tensor."""
    inputs: list[Any] = field(default_factory=list, compare=False)
    """The leaves of its arguments: placeholders, constants, and an `Outside` for each object."""
    patched: bool = field(default=False, compare=False)
    """Whether it needs the interpreter's patches, as for a checkpoint."""
    placeholders: list[Placeholder] = field(default_factory=list, compare=False)
    references: float = field(default=math.inf, compare=False)
    """How many there are to the placeholders while no function holds one."""
    at_rest: Any = field(default=None, compare=False)
    """Its modules as the last dry run found and left them (`dry_run.ModulesAtRest`)."""
    restless: int = field(default=0, compare=False)
    """For how many dry runs in a row that has been of no use."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.observers: list[Observer] = []


_thread = _Thread()


def observer() -> Observer | None:
    """What follows the function that this thread is running, if anything does."""
    return top if _thread.observers and not (top := _thread.observers[-1]).paused else None


class Observer(TorchFunctionMode):
    """Follows one run of a function. It is the innermost mode, and so sees the user's own calls."""

    def __init__(self) -> None:
        super().__init__()
        self.context, self.paused = current(), False
        self.outside: list[Tensor] = []
        self._numbers: dict[int, Outside] = {}
        self._aliases: Mapping[int, Tensor] = {}
        self._sources: dict[int, tuple[Tensor, Tensor]] = {}
        """Each copy that a context has put into a module, with the tensor that it is a copy of."""

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with journal.Block(), self:
            journal.append(_thread.observers, self)
            return fn(*args, **kwargs)

    def on_transform(self, invocation: Invocation) -> Any:
        """The result of a transform that the function calls, which counts as one operation."""
        raise NotImplementedError

    def placeholder_of(self, tensor: Tensor) -> Placeholder | None:
        return tensor if type(tensor) is Placeholder else None

    def source_of(self, tensor: Tensor) -> Tensor:
        """The tensor whose values an operation gets, through a context's stand-ins."""
        if self.context is None or self.placeholder_of(tensor) is not None:
            return tensor
        if (aliases := self.context.stand_ins.aliases) is not self._aliases:
            self._aliases = aliases
            for scope in self.context.modules.scopes:
                for old in scope.replaced:
                    if (own := scope.own[id(old)]) is not (source := scope.given.get(id(old), old)):
                        self._sources[id(own)] = own, source
        tensor = aliases.get(id(tensor), tensor)
        while id(tensor) in self._sources:
            tensor = self._sources[id(tensor)][1]
        return tensor

    def name(self, value: Any) -> Hashable:
        """For `spelled`. What is no tensor equals nothing."""
        if not isinstance(value, Tensor):
            return object()
        if (own := self.placeholder_of(value := self.source_of(value))) is not None:
            return own.label
        if (number := self._numbers.get(id(value))) is None:
            number = self._numbers[id(value)] = Outside(len(self.outside))
            self.outside.append(value)
        return number

    def switches(self, func: Any) -> Hashable:
        """What decides an operation's meaning, besides its arguments. Mostly it is grad mode."""
        if not (func in _HEED_SETTINGS or any_autocast() or saved_tensors_hooks()):
            return torch.is_grad_enabled()
        state, packs = AutogradState(), torch_private.packs_saved_tensors()
        return state.grad, *state.autocast.items(), packs, self.batch_norm(), attention_switches()

    def batch_norm(self) -> str:
        return "error" if self.context is None else self.context.modules.batch_norm

    def outcome(self, result: Any) -> Hashable:
        leaves, spec = trees.flatten(result)
        return spec, spelled(leaves, self.name)


def attention_switches() -> Hashable:
    cuda = torch.backends.cuda
    return (
        cuda.flash_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
    )


class Watch:
    """Transcribes the runs of an invocation's functions, once they are replaced by `functions`.

    Args:
        note: What to keep of an outside tensor. Runs are equal only if these notes are.
        given: The tensors that the invocation is to run on.

    Attributes:
        transcripts: One for each different run that came to its end.
        obstacle: What those runs did that a transcript does not show.
    """

    def __init__(
        self,
        invocation: Invocation,
        note: Callable[[Tensor], Any],
        given: Sequence[Tensor],
        outer: _Scribe | None = None,
    ) -> None:
        self.objects, self.note, self.outer = list(invocation.objects), note, outer
        self.functions = [_Watched(self, n, fn) for n, fn in enumerate(invocation.functions)]
        self.transcripts: list[Transcript] = []
        self.obstacle: str | None = None
        self.is_open = True
        self._given = set(map(id, given))
        self.made: list[tuple[weakref.ref[Tensor], bool]] = []

    def transcribe(self, number: int, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        scribe = _Scribe(self, number, args, kwargs)
        result = scribe.run(fn, args, kwargs)
        transcript = scribe.finish(result)
        self.obstacle = self.obstacle or scribe.obstacle
        self.made += [own for own in scribe.made if id(own[0]()) not in self._given]
        if transcript not in self.transcripts:
            self.transcripts.append(transcript)
        return result

    def keeps_tensors(self, varying: bool = True) -> bool:
        """Whether a tensor that the functions computed is still alive, as in a cache or a log.

        Without `varying`, those that depend on the arguments do not count.
        """
        references = [reference for reference, varies in self.made if varying or not varies]
        return lasts(lambda: any(reference() is not None for reference in references))


class _Watched:
    """A function under a watch. It passes for the function, so that what we know of that holds."""

    def __init__(self, watch: Watch, number: int, fn: Callable[..., Any]) -> None:
        self._watch, self._number, self.__wrapped__ = watch, number, fn
        self.__self__ = getattr(fn, "__self__", fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._watch.is_open:
            return self.__wrapped__(*args, **kwargs)
        return self._watch.transcribe(self._number, self.__wrapped__, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is _Watched else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _Scribe(Observer):
    """Writes the transcript of a run in which every operation is carried out."""

    def __init__(self, watch: Watch, function: int, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.watch, self.level = watch, torch_private.transform_level()
        self.depth: int = 0 if watch.outer is None else watch.outer.depth + 1
        self.obstacle: str | None = None
        self.made: list[tuple[weakref.ref[Tensor], bool]] = []
        self._known: dict[int, tuple[weakref.ref[Tensor], Placeholder]] = {}
        (leaves, spec), state = trees.flatten((tuple(args), dict(kwargs))), AutogradState()
        splits = self.context is not None and self.context.statistics is not None
        own = self.transcript = Transcript(function, (state.grad, state.autocast), splits, spec)
        with torch_private.unobserved():
            own.inputs = list(map(self._input, leaves))
        own.given = spelled(own.inputs, id)

    def finish(self, result: Any) -> Transcript:
        with torch_private.unobserved():
            self.transcript.gives = self.outcome(result)
        if self.context is not None:
            self.transcript.patched = self.context.flags.patches
            if self.context.hooks or self.context.functions:  # which explains any other obstacle
                self.obstacle = "it has a backward hook or an autograd.Function"
        self.outside.clear()
        self._sources.clear()
        return self.transcript

    def hinder(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def placeholder_of(self, tensor: Tensor) -> Placeholder | None:
        if (known := self._known.get(id(tensor))) is not None and known[0]() is tensor:
            return known[1]
        return None if self.watch.outer is None else self.watch.outer.placeholder_of(tensor)

    def name(self, value: Any) -> Hashable:
        name, notes = super().name(value), self.transcript.outside
        if not isinstance(value, Tensor):
            self.hinder(f"it hands a {type(value).__name__} to torch, or returns one")
        elif len(notes) < len(self.outside):
            if wrapped := torch_private.level_of(self.outside[-1]) >= 0:
                self.hinder("it uses a tensor that no operation of torch's has made")
            notes.append(None if wrapped else self.watch.note(self.outside[-1]))
        return name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or func in UNWATCHED:
            return func(*args, **kwargs)
        if current() is not self.context or torch_private.transform_level() != self.level:
            self.hinder("it calls a transform of torch.func, or one of ours in a roundabout way")
        if isinstance(func, FunctionType) and not func.__module__.startswith("torch"):
            self.hinder(f"it calls `{func.__name__}`, which passes for one operation of torch's")
        if torch_private.packs_saved_tensors():
            self.hinder("it runs under `saved_tensors_hooks`")
        operands = (*args, *kwargs.values())
        operation = self._begin(func, tuple(kwargs), operands)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.hinder(f"it catches an error from `{name_of(func)}`")
            raise
        return self._end(operation, operands, result)

    def on_transform(self, invocation: Invocation) -> Any:
        operation = self._begin(identity_of(invocation), (), invocation.tensors)
        watch, self.paused = Watch(invocation, self.watch.note, invocation.tensors, self), True
        try:
            transform, args, kwargs = invocation.rebuilt(invocation.tensors, watch.functions)
            result = transform(*args, **kwargs)
        finally:
            watch.is_open = self.paused = False
        operation.inner, self.obstacle = watch.transcripts, self.obstacle or watch.obstacle
        if not any(own.function == 0 for own in watch.transcripts):
            self.hinder(f"it calls `{transform.__name__}` in a roundabout way")
        self.made += watch.made
        self._end(operation, invocation.tensors, trees.flatten(result)[0])
        operation.result = operation.result, trees.flatten(result)[1]
        return result

    def _begin(self, func: Any, keywords: tuple[str, ...], operands: Sequence[Any]) -> Operation:
        with torch_private.unobserved():
            forms = tuple([spelled(operand, self.name) for operand in operands])
        usual = tuple(map(self._usual, operands))
        return Operation(func, keywords, forms, self.switches(func), usual=usual)

    def _end(self, operation: Operation, operands: Sequence[Any], result: Any) -> Any:
        with torch_private.unobserved():
            sources = map(self.source_of, trees.operands(operands))
            known = [own for own in map(self.placeholder_of, sources) if own is not None]
            varies = any(own.varies for own in known)
            forms = [form for x, form in zip(operands, operation.operands) if x is result]  # noqa: B905
            if forms and type(forms[0]) is Outside:
                operation.gives = operation.result = forms[0]
            else:
                operation.result = trees.map_operands(lambda t: self._made(t, varies), result)
                operation.gives = spelled(operation.result, self.name)
            if varies and known[0].dtype.is_floating_point and operation.func in _READS:
                self.hinder("it turns a tensor that it computes into a number or a text")
            first = self.placeholder_of(operands[0]) if operands else None
            if first is not None and first.shape != operands[0].shape:
                self.hinder("it changes a tensor's shape in place")
        self.transcript.operations.append(operation)
        return result

    def _usual(self, operand: Any) -> Any:
        if isinstance(operand, Tensor) and (own := self.placeholder_of(operand)) is not None:
            return own
        return operand if _is_plain(operand) else object()

    def _input(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._made(leaf, varies=True)
        if id(leaf) in self.watch.objects:
            return Outside(self.watch.objects.index(id(leaf)))
        if not (type(leaf) in PLAIN or isinstance(leaf, (Number, Enum))):
            self.hinder(f"each sample gets a {type(leaf).__name__} of its own")
        return leaf

    def _made(self, tensor: Tensor, varies: bool) -> Placeholder:
        if (own := self.placeholder_of(tensor)) is not None:
            own.varies |= varies  # it may have been written to
            return own
        if tensor.is_nested:
            self.hinder("it computes with a nested tensor")
        placeholders = self.transcript.placeholders
        like = torch.empty(0) if tensor.is_nested else tensor
        placeholders.append(
            own := Placeholder.of(like, Name(self.depth, len(placeholders)), varies)
        )
        self._known[id(tensor)] = (reference := weakref.ref(tensor)), own
        self.made.append((reference, varies))
        return own


def identity_of(invocation: Invocation) -> Hashable:
    """What stands for a transform's call where an operation has its function."""
    transform = invocation.transform
    return transform._made_by, transform._settings, invocation.outline


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN or (type(value) is tuple and all(map(_is_plain, value)))


def lasts(alive: Callable[[], bool]) -> bool:
    """Whether something is `alive` even without the garbage. A full collection is slow."""
    return alive() and all((gc.collect(generation), alive())[1] for generation in (1, 2))
