"""One recording: how it is made, which calls it serves, and its replay.

The work runs twice. The first run shows which Python it runs, and fills its caches; the second is
recorded. The replay must then give what the first run gave, or it is not used.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..interpreter import DefaultAutogradMode, journal, locks
from .backends import accelerated, plain
from .program import Program
from .reach import Names, Reach, Steady
from .reads import HiddenReads, Profile, Tracing
from .recorder import Recorder, Unrecordable, Value
from .replayed_draws import Draws, lent_generators
from .request import PLAIN, Request, Trial, described, difference, digest, switches, tolerance

STATIC = PLAIN | {trees.Spec}
"""What a result may hold besides tensors."""
_COUNTER, _RNG = -2, -1
"""The places of the random state among a replay's inputs."""


class Recording:
    """A request's program, or the `refusal` that says why it has none.

    Args:
        root: What holds all the Python that the work runs, besides the request's objects.

    Attributes:
        modes: The modules that the work calls, as `AutogradState.training` has them.
        differentiable: The outputs that have a graph in an eager call.
        closed: The places of the inputs, other than arguments, that those may depend on.
        note: What runs the program.
    """

    _reach: Reach
    _outline: list[Any]
    _loose: list[weakref.ref[Tensor]]
    _described: list[Any]

    def __init__(self, request: Request, root: Any, backend: Any) -> None:
        self.refusal: str | None = None
        self._root = root
        first, profile = Trial(request), Profile()
        with profile.watching():
            expected = digest(first.run())
        call = first.call
        self.modes, self.randomness = call.autograd_state.training, call.rng.randomness
        self.couples = call.statistics is not None and call.statistics.recorded is not None
        self.slow = first.slow
        self.reached, self.aux = call.findings.reached, call.findings.aux.spec
        self.rows = call.findings.outputs if request.keeps_rows else None
        try:
            if profile.obstacle is not None or first.rng.sets_torch:
                raise Unrecordable(profile.obstacle or "it seeds torch's generator")
            if first.rng.drawn - {"torch"}:
                raise Unrecordable("it draws random numbers outside torch")
            tracing, settings = Tracing(), (backend, call.settings.memory)
            try:
                program = self._record(request, Trial(request, first), profile, tracing)
                self._verify(request, program, expected, *settings)
            except Unrecordable:
                if not tracing.was_asked:
                    raise
                profile.obstacle = None
                program = self._record(request, Trial(request, first), profile, None)
                self._verify(request, program, expected, *settings)
        except Unrecordable as refusal:
            self.refusal = str(refusal)

    # Which calls it serves

    def inputs(self, request: Request) -> list[Any] | None:
        """The arguments' tensors and those that the work closes over, if all else is as it was."""
        if self.refusal is not None:  # it may be recordable in another mode
            return [] if all(m.training == mode for m, mode in self.modes.values()) else None
        if not self._reach.is_current(request.objects):
            try:
                self._reach = self._walk(request)
            except Unrecordable:
                return None
            self._fits = self._reach.outline == self._outline
        if not self._fits:
            return None
        tensors = request.tensors + self._reach.tensors
        if self._loose:
            loose = [t for reference in self._loose if (t := reference()) is not None]
            if len(loose) < len(self._loose) or described(loose) != self._described:
                return None
            tensors += loose
        return tensors

    def _walk(self, request: Request) -> Reach:
        with journal.Block():  # another thread's call may have its stand-ins in the modules
            locks.claim(id(module) for module, _ in self.modes.values())
            return Reach([*request.objects, self._root], self._names, self._steady)

    # Its replay

    def outputs(self, request: Request, inputs: list[Any]) -> list[Tensor] | None:
        """None if a guard fails. The request's random state is left ready for its `commit`."""
        with DefaultAutogradMode(), self._lent(request):
            found = self._function(*self._arguments(request, inputs))
        if found is not None and self.draws:
            request.rng.after = {"torch": found.pop().state} if self._leaves_state else {}
        return found

    def shortcut(self, request: Request) -> Callable[[Any], Any] | None:
        """For a plain request that it has just served: all of the above in one function, from the
        arguments to the result or None. A small model's kernels take less time than those steps."""
        spec, reach, function = request.only_tensors, self._reach, self._function
        tensors, places, result = reach.tensors, self._places, self.result
        if (
            spec is None
            or self.draws
            or self.differentiable
            or self._loose
            or request.state.autocast
        ):
            return None
        if torch.is_inference_mode_enabled():
            return None
        if any(t.layout is not torch.strided or torch_private.level_of(t) >= 0 for t in tensors):
            return None
        alike, then = torch_private.alike(request.tensors + tensors), switches()
        grad = torch.is_grad_enabled()

        def again(arguments: Any) -> Any:
            inputs, structure = trees.flatten(arguments)
            inputs += tensors
            if structure != spec or not alike(*inputs) or not reach.holds_the_same():
                return None
            if torch.is_grad_enabled() is not grad or switches() != then:
                return None
            own = [inputs[place] for place in places]
            outputs = function(*own) if grad else _with_grad(function, own)
            return None if outputs is None else result(outputs)

        return again

    def result(self, outputs: list[Tensor]) -> Any:
        own = iter(outputs)
        return self._spec.unflatten([next(own) if x is Tensor else x for x in self._leaves])

    def _arguments(self, request: Request, inputs: list[Any]) -> list[Any]:
        if self.draws:
            inputs = [*inputs, request.rng.counter if _COUNTER in self._places else 0, request.rng]
        return [inputs[place] for place in self._places]

    def _lent(self, request: Request) -> Any:
        return lent_generators(request.rng) if _RNG in self._places else nullcontext()

    # Making it

    def _record(
        self, request: Request, trial: Trial, profile: Profile, tracing: Tracing | None
    ) -> Program:
        self._names, self._steady = Names(profile), Steady()
        before = self._walk(request)
        own = list(map(_alias, request.tensors))
        given = own + before.tensors
        recorder = profile.recorder = trial.rng.recorder = Recorder([*given, trial.rng.counter])
        draws = recorder.around_draw = Draws(trial.rng)
        try:
            with journal.Block(), HiddenReads(recorder), recorder, profile.watching():
                if tracing is not None:
                    tracing.start()
                result = trial.run(request.with_tensors(own))
        except (RuntimeError, TypeError) as error:  # which the first run did not raise
            raise Unrecordable(recorder.refusal or f"recording it raised {error!r:.200}") from None
        if reason := recorder.refusal or profile.obstacle:
            raise Unrecordable(reason)
        outputs = self._outputs_of(result, recorder)
        self.draws, self._leaves_state = trial.rng.used, "torch" in (trial.rng.after or {})
        if trial.rng.after and self._leaves_state:
            outputs.append(draws.end(trial.rng.after["torch"]))
        del result, trial.call, trial.rng.seed

        after = self._walk(request)
        self._names, self._steady = Names(profile), after.steady_since(before)
        self._reach, self._fits = self._walk(request), True
        self._outline, self._opaque = self._reach.outline, self._reach.opaque
        if before.has_changed_inside():
            raise Unrecordable("it changes a NumPy array or a generator that it closes over")

        *values, counter = recorder.inputs
        possible = [*values, *(value for _, value in recorder.loose), counter, draws.rng]
        program = Program(recorder.steps, possible, outputs, recorder.irregular)
        places = self._placed(
            own, dict(zip(values, given, strict=True)), recorder, {*program.inputs}
        )
        places.update({counter: _COUNTER, draws.rng: _RNG})
        self._places = [places[value] for value in program.inputs]
        return program

    def _outputs_of(self, result: Any, recorder: Recorder) -> list[Value]:
        leaves, self._spec = trees.flatten(result)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for leaf in self._leaves:
            if leaf is not Tensor and type(leaf) not in STATIC:
                raise Unrecordable(f"its result holds a {type(leaf).__name__}, which is no pytree")
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.differentiable = [n for n, tensor in enumerate(tensors) if tensor.requires_grad]
        return list(map(recorder.value_of, tensors))

    def _placed(
        self, own: list[Tensor], given: dict[Value, Tensor], recorder: Recorder, needed: set[Value]
    ) -> dict[Value, int]:
        """Where each tensor that was read is among the inputs, of which `own` come first.

        One that no walk finds may be in a cache, and serves while it lives. If it has died with
        the call, it was made where no mode sees.
        """
        tensors = {id(tensor): tensor for tensor in (*own, *self._reach.tensors)}
        if any(value in needed and id(t) not in tensors for value, t in given.items()):
            raise Unrecordable("it replaces a tensor that it closes over")
        if any(value in needed for _, value in recorder.loose):
            gc.collect()
        found = len(tensors)
        for reference, value in recorder.loose:
            if (tensor := reference()) is not None and (value in needed or tensor.requires_grad):
                given[value] = tensors[id(tensor)] = tensor
            elif value in needed:
                raise Unrecordable("it uses a tensor that another thread made, or no kernel did")
        inputs, numbers = list(tensors.values()), {key: n for n, key in enumerate(tensors)}
        self._loose = list(map(weakref.ref, inputs[found:]))
        self._described = described(inputs[found:])
        places = {value: numbers[id(t)] for value, t in given.items() if id(t) in numbers}
        read = {places.get(value, 0) for step in recorder.steps for value in step.reads()}
        self.closed = [n for n in sorted(read) if n >= len(own) and inputs[n].requires_grad]
        return places

    def _verify(
        self, request: Request, program: Program, expected: Any, backend: Any, memory: int | None
    ) -> None:
        self.operations, self._function = len(program.steps), plain(program)
        inputs, slack = self.inputs(request) or [], tolerance(program.dtypes)
        arguments = self._arguments(request, inputs)

        def is_right(function: Any) -> bool:
            with DefaultAutogradMode(), self._lent(request):
                found = function(*arguments)
            return found is not None and difference(digest(found), expected) <= slack

        try:
            if not is_right(self._function):
                raise Unrecordable("it gives other values at each run, from state of its own")
        except RuntimeError as error:
            raise Unrecordable(f"its replay raised {error!r:.200}") from None
        self._function, self.note = accelerated(program, self._function, is_right, backend, memory)


def _with_grad(function: Callable[..., Any], inputs: list[Tensor]) -> Any:
    """Without it, the CPU's recurrent kernel keeps nothing for its backward pass."""
    with torch.enable_grad():
        return function(*inputs)


def _alias(tensor: Tensor) -> Tensor:
    """An argument may be another one too, or be closed over, and at the next call not be."""
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor.detach()
