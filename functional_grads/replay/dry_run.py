"""The dry run: the user's functions on placeholders, compared with their transcripts.

No kernel runs. Each operation that is as it was gets the placeholder that it gave then. If all are,
a recording still computes what the functions do, from the outside tensors that they use now.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Signal, Unsupported
from ..interpreter import (
    AutogradState,
    Context,
    DefaultAutogradMode,
    RetryFlags,
    RNGState,
    current,
    journal,
)
from ..interpreter.batch_norm import Statistics
from ..interpreter.snapshot import Snapshot
from .transcript import (
    UNWATCHED,
    Invocation,
    Observer,
    Operation,
    Outside,
    Placeholder,
    Transcript,
    bytes_of,
    identity_of,
    lasts,
    spelled,
)


class Changed(Signal):
    """A function no longer does what its transcript says."""


class Constant(NamedTuple):
    """An outside tensor that a function makes anew at each run, as from a NumPy array."""

    kind: Hashable
    data: bytes

    @staticmethod
    def of(tensor: Tensor) -> Constant:
        return Constant((tensor.shape, tensor.dtype, tensor.device), bytes_of(tensor))


class ModulesAtRest:
    """The containers that hold some modules' state, and a quick test that all is as it was.

    A context takes as long to put stand-ins into a model as the model's own code takes to run. For
    a model that keeps no state from its calls, this test before and after does as well.
    """

    def __init__(self, modules: Sequence[nn.Module], used: Iterable[Tensor]) -> None:
        self.ids, self.snapshot = set(map(id, modules)), Snapshot()
        tensors: list[Tensor] = []
        for module in modules:
            self.snapshot.walk(vars(module), tensors.append, depth=5)
        containers = [container for container, _ in self.snapshot.present()]
        self._empty, self._full = [c for c in containers if not c], [c for c in containers if c]
        states = {id(vars(module)) for module in modules}
        self._views = [c.values() for c in self._full if isinstance(c, dict)]
        self._views += [c for c in self._full if id(c) not in states]
        self._weights = [
            t for t in tensors if type(t) is nn.Parameter and t.layout == torch.strided
        ]
        self.weight_ids = set(map(id, [*self._weights, *used]))
        self._entries, self._numbers = list(chain(*self._views)), self._sizes_and_addresses()
        self.is_complete = not self.snapshot.changes()
        """False if they hold state outside containers, such as a generator's."""
        self._named: dict[int, dict[str, int]] = {}

    def _sizes_and_addresses(self) -> list[int]:
        return [*map(len, self._full), *map(Tensor.data_ptr, self._weights)]

    def is_unchanged(self) -> bool:
        return (
            not any(self._empty)
            and self._sizes_and_addresses() == self._numbers
            and all(map(is_, chain(*self._views), self._entries))
        )

    def ids_by_name(self, module: nn.Module) -> dict[str, int]:
        if id(module) not in self._named:
            named = module.named_parameters(remove_duplicate=False)
            self._named[id(module)] = {name: id(tensor) for name, tensor in named}
        return self._named[id(module)]


class DryRun:
    """One check of an invocation's functions.

    Attributes:
        bound: The outside tensors that they use now, by the notes that their transcripts have.
        weights: The modules' Parameters that stand-ins took the places of.
    """

    def __init__(self) -> None:
        self.bound: dict[Any, Tensor] = {}
        self.weights: list[Tensor] = []

    def passes(self, transcripts: Sequence[Transcript], invocation: Invocation) -> bool:
        for transcript in transcripts:
            if self._passes_at_rest(transcript, invocation):
                transcript.restless = 0
                continue
            state = AutogradState()
            if not self._agrees(transcript, invocation, state):
                return False
            transcript.restless, transcript.at_rest = transcript.restless + 1, None
            if transcript.restless.bit_count() == 1 and not transcript.patched:  # ever more seldom
                transcript.at_rest = ModulesAtRest(state.modules(), self.bound.values())
        return True

    def _passes_at_rest(self, transcript: Transcript, invocation: Invocation) -> bool:
        if (at_rest := transcript.at_rest) is None or not at_rest.is_complete or current():
            return False
        with journal.Block():
            journal.claim(at_rest.ids)
            if not at_rest.is_unchanged():
                return False
            try:
                agrees = self._agrees(transcript, invocation, None)
            finally:
                if changed := not at_rest.is_unchanged():
                    at_rest.snapshot.restore()
        return agrees and not changed

    def _agrees(
        self, transcript: Transcript, invocation: Invocation, state: AutogradState | None
    ) -> bool:
        """With no `state`, the context leaves the modules alone, which must be at rest."""
        fn, objects = invocation.functions[transcript.function], [*invocation.objects.values()]
        # Equal structures may differ in what else their containers hold.
        spec = invocation.spec if invocation.spec == transcript.spec else transcript.spec
        switches, rng = state or AutogradState(), RNGState()
        switches.grad, switches.autocast = transcript.switches

        def compared() -> None:
            reader = _Reader(self, transcript, None if state else transcript.at_rest)
            if state and isinstance(owner := getattr(fn, "__self__", fn), nn.Module):
                context.meet(owner)
            leaves = [objects[x.number] if type(x) is Outside else x for x in transcript.inputs]
            with DefaultAutogradMode(switches.grad), switches.restored():
                reader.finish(reader.run(fn, *spec.unflatten(leaves)))
            if state:
                self.weights += [t for t in context.stand_ins.kept if type(t) is nn.Parameter]

        def references() -> int:
            return sum(map(sys.getrefcount, transcript.placeholders))

        transcript.references = min(transcript.references, references())
        statistics = Statistics() if transcript.splits else None
        context = Context(
            state, rng, flags=RetryFlags(patches=transcript.patched), statistics=statistics
        )
        try:
            with context:
                context.call(compared)
        except (Exception, Unsupported, Changed):  # if the error is real, an eager call raises it
            return False
        finally:
            context.around_pure_call = None
        if context.has_backward_code() or rng.drawn:
            return False
        # It may have kept a placeholder, where it means to keep values.
        return not lasts(lambda: references() > transcript.references)


class _Reader(Observer):
    """Answers a function's operations from its transcript, for as long as they agree."""

    context: Context

    def __init__(
        self, dry_run: DryRun, transcript: Transcript, at_rest: ModulesAtRest | None
    ) -> None:
        super().__init__()
        self._dry_run, self._transcript, self._at_rest = dry_run, transcript, at_rest
        self._next = partial(next, iter(transcript.operations), None)
        self._batch_norm = "error"
        if at_rest is not None:
            self.context.around_pure_call = self._pure_call

    def _pure_call(self, f: Any, params: Any, run: Callable[[], Any]) -> Any:
        """`f`'s module keeps its own weights, which are read as `params`."""
        if self._at_rest is None or id(f.module) not in self._at_rest.ids:
            self._changed()
        ids, stand_ins = self._at_rest.ids_by_name(f.module), self.context.stand_ins
        before = stand_ins.aliases, self._batch_norm
        given = {ids[name]: before[0].get(id(own), own) for name, own in params.items()}
        stand_ins.aliases, self._batch_norm = {**before[0], **given}, f.batch_norm
        try:
            return run()
        finally:
            stand_ins.aliases, self._batch_norm = before

    def batch_norm(self) -> str:
        return super().batch_norm() if self._at_rest is None else self._batch_norm

    def name(self, value: Any) -> Hashable:
        """A weight that is new here may be a new module's, which nothing protects."""
        name, at_rest = super().name(value), self._at_rest
        if at_rest and type(name) is Outside and type(value) is nn.Parameter:
            return name if id(value) in at_rest.weight_ids else None
        return name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in UNWATCHED or self.paused:
            return func(*args, **kwargs) if kwargs else func(*args)
        if kwargs:
            operation = self._expect(func, tuple(kwargs), (*args, *kwargs.values()))
        else:
            operation = self._expect(func, (), args)
        if type(result := operation.result) is Placeholder:
            return result
        if type(result) is Outside:
            return self.outside[result.number]
        return trees.map_operands(lambda own: own, result)  # the function may change a list

    def on_transform(self, invocation: Invocation) -> Any:
        with torch_private.without_function_modes():
            operation = self._expect(identity_of(invocation), (), invocation.tensors)
        self.paused = True
        if not self._dry_run.passes(operation.inner, invocation):
            self._changed()
        self.paused = False
        leaves, spec = operation.result
        return spec.unflatten(leaves)

    def _expect(self, func: Any, keywords: tuple[str, ...], operands: Sequence[Any]) -> Operation:
        operation = self._next()
        if (
            operation is None
            or func != operation.func
            or keywords != operation.keywords
            or len(operands) != len(operation.usual)
            or self.switches(func) != operation.switches
        ):
            self._changed()
        aliases = self.context.stand_ins.aliases
        for operand, usual, form in zip(operands, operation.usual, operation.operands):  # noqa: B905
            if operand is usual or aliases.get(id(operand), operand) is usual:
                continue
            if spelled(operand, self.name) != form:
                self._changed()
        return operation

    def finish(self, result: Any) -> None:
        with torch_private.without_function_modes():
            if self._next() is not None or self.outcome(result) != self._transcript.gives:
                self._changed()
            for note, tensor in zip(self._transcript.outside, self.outside, strict=True):
                if type(note) is Constant:
                    same = note == Constant.of(tensor)
                else:
                    same = self._dry_run.bound.setdefault(note, tensor) is tensor
                if not same:
                    self._changed()

    def _changed(self) -> NoReturn:
        self.context.passing(signal := Changed())
        self.context.modules.cut_short()
        raise signal
