"""Recorded kernels as a Python function, and the passes that make it shorter.

The function has a line for each kernel, and returns None as soon as a guard fails. Each pass keeps
the order of the kernels, and so the peak of memory.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..errors import warn
from ..interpreter import DefaultAutogradMode
from .recorder import (
    NO_GUARD,
    Instruction,
    Recorder,
    Storage,
    Unrecordable,
    Value,
    aten,
    lent_generators,
)

Function = Callable[..., Any]


class Program:
    """Those of a recorder's `steps` that `outputs` need, and the values to be `saved` after them.

    Attributes:
        inputs: Those of the given values that it reads, in the order of its functions' arguments.
    """

    def __init__(
        self,
        recorder: Recorder,
        steps: Sequence[Instruction],
        given: Sequence[Value],
        outputs: Sequence[Value],
        saved: Sequence[Value] = (),
    ) -> None:
        self.irregular, self.constants = recorder.irregular, dict[Value, Any]()
        every = [*outputs, *saved]
        if not self.irregular:
            with torch_private.below_autograd():
                steps, self.constants = with_constants(without_dead_steps(steps, every))
        self.steps, self.outputs = list(steps), list[Value]()
        kept = {value.memory for value in saved}
        for place, output in enumerate(every):
            is_shared = output.memory.given or output.memory in kept
            if output in self.constants or (is_shared and place < len(outputs)):
                source, output = output, Value(dtype=output.dtype, device=output.device)
                # The caller may write to a result.
                self.steps.append(Instruction(aten.clone.default, [source], results=output))
            self.outputs.append(output)
        read = {value for step in self.steps for value in step.reads()}
        self.constants = {value: own for value, own in self.constants.items() if value in read}
        self.inputs = [value for value in given if value in read]
        made = {value for step in self.steps for value in step.made()}
        if missing := read.union(self.outputs) - made.union(given, self.constants):
            raise Unrecordable(
                "it sets the state of torch's generator"
                if missing.isdisjoint(recorder.loose)
                else "it uses a tensor that another thread made, or no kernel did"
            )
        self.dtypes = {value.dtype for value in made | read}
        self.allocated = sum(memory.nbytes for memory in {value.memory for value in made})
        """The bytes of all the tensors that it makes."""

    @property
    def breaks(self) -> int:
        """How many of its steps need Python."""
        return sum(step.host or step.expected is not NO_GUARD for step in self.steps)

    def quick(self) -> Function:
        """With as few calls as can be. It must run `below_autograd`."""
        steps, outputs = self.steps, self.outputs
        if not self.irregular:
            steps, outputs = with_direct_views(steps, outputs)
            steps = without_dead_steps(steps, outputs)
        return _Source(self, lambda step: step.quick or step.op).function(steps, outputs)

    def traceable(self) -> Function:
        """For `torch.compile`, which leaves the draws to torch's own generators."""

        def op_of(step: Instruction) -> Function:
            return torch.compiler.disable(step.op) if step.host else step.op

        return _Source(self, op_of).function(self.steps, self.outputs)


class _Source:
    def __init__(self, program: Program, op_of: Callable[[Instruction], Function]) -> None:
        self._program, self._op_of = program, op_of
        self._locals: dict[Value, str] = {}
        self._globals: dict[int, tuple[str, Any]] = {}

    def function(self, steps: Sequence[Instruction], outputs: list[Value]) -> Function:
        last_use = {v: step for step in steps for v in (*step.reads(), *step.made())}
        for value in (*outputs, *self._program.inputs, *self._program.constants):
            last_use.pop(value, None)
        lines = [f"def replay({', '.join(map(self._spelled, self._program.inputs))}):"]
        for step in steps:
            lines.append(self._line(step))
            own = dict.fromkeys((*step.reads(), *step.made()))
            if done := [self._spelled(value) for value in own if last_use.get(value) is step]:
                lines.append(f"del {', '.join(done)}")
        lines.append(f"return {self._spelled(outputs)}")
        scope = {"__name__": __name__ + ".generated", **dict(self._globals.values())}
        exec(compile("\n    ".join(lines), "<fg.compile>", "exec"), scope)
        return scope.pop("replay")

    def _line(self, step: Instruction) -> str:
        named = (f"{name}={self._spelled(value)}" for name, value in step.kwargs.items())
        arguments = ", ".join([*map(self._spelled, step.args), *named])
        call = f"{self._spelled(self._op_of(step))}({arguments})"
        if step.expected is not NO_GUARD:
            return f"if {call} != {self._spelled(step.expected)}: return None"
        return f"{self._target(step.results)} = {call}" if step.made() else call

    def _target(self, results: Any) -> str:
        if isinstance(results, Value):
            return self._spelled(results)
        return f"[{', '.join(map(self._target, results))}]" if results else "_"

    def _spelled(self, thing: Any) -> str:
        if isinstance(thing, Value):
            if thing not in self._program.constants:
                return self._locals.setdefault(thing, f"v{len(self._locals)}")
            thing = self._program.constants[thing]
        kind = type(thing)
        if kind in (bool, int, str, type(None)) or (kind is float and math.isfinite(thing)):
            return repr(thing)
        if kind is list:
            return f"[{', '.join(map(self._spelled, thing))}]"
        if kind is tuple:
            return f"({''.join(self._spelled(part) + ', ' for part in thing)})"
        return self._globals.setdefault(id(thing), (f"c{len(self._globals)}", thing))[0]


_LARGEST_CONSTANT, _ALL_CONSTANTS = 2**16, 2**22
"""In bytes. Constants stay in memory between calls."""


def substituted(tree: Any, values: Mapping[Value, Any]) -> Any:
    return trees.map_operands(lambda value: values.get(value, value), tree, Value)


def without_dead_steps(steps: Sequence[Instruction], outputs: Sequence[Value]) -> list[Instruction]:
    """The steps that the outputs or a guard depend on, and those that only check their input."""
    needed, memories, kept = set(outputs), {value.memory for value in outputs}, []
    for step in reversed(steps):
        made = step.made()
        checks = step.expected is not NO_GUARD or not (made or step.writes)
        if checks or not needed.isdisjoint(made) or not memories.isdisjoint(step.writes):
            kept.append(step)
            needed.update(reads := step.reads())
            memories.update(value.memory for value in reads)
    return kept[::-1]


def with_direct_views(
    steps: Sequence[Instruction], outputs: Sequence[Value]
) -> tuple[list[Instruction], list[Value]]:
    """A chain of views becomes one `as_strided` of the tensor that it began with, or nothing."""
    same: dict[Value, Value] = {}
    bases: dict[Value, Value] = {}
    views: dict[Any, Value] = {}
    kept: list[Instruction] = []
    for step in steps:
        args, kwargs = substituted((step.args, step.kwargs), same)
        step = replace(step, args=args, kwargs=kwargs)
        made, source = step.made(), step.args[0] if step.args else None
        base = bases.get(source, source) if isinstance(source, Value) else None
        if base is None or step.host or not made or not all(_shows(v, base) for v in made):
            kept.append(step)
            continue
        for view in made:
            assert view.strides is not None and base.strides is not None
            if view.strides == base.strides:
                same[view] = base
            elif (known := views.setdefault((base, view.strides), view)) is not view:
                same[view] = known
            else:
                shape, strides, offset = view.strides
                where = [shape, strides] + [offset] * (offset != base.strides.offset)
                op = aten.as_strided.default
                kept.append(Instruction(op, [base, *where], results=view, quick=torch.as_strided))
                bases[view] = base
    return kept, substituted(outputs, same)


def _shows(view: Value, base: Value) -> bool:
    if view.memory is not base.memory or view.dtype != base.dtype:
        return False
    if view.strides is None or base.strides is None:
        return False
    # Another call's input may start elsewhere in its storage.
    return not base.memory.given or view.strides.offset == base.strides.offset


def with_constants(steps: Sequence[Instruction]) -> tuple[list[Instruction], dict[Value, Any]]:
    """Steps that depend on no input run now, and once."""
    constants: dict[Value, Any] = {}
    held: set[Storage] = set()
    kept, room = [], _ALL_CONSTANTS
    for step in steps:
        if not step.host and not step.writes and all(v in constants for v in step.reads()):
            if step.expected is not NO_GUARD:
                continue
            memories = {value.memory for value in step.made()} - held
            nbytes = sum(memory.nbytes for memory in memories)
            if nbytes <= min(room, _LARGEST_CONSTANT) and not any(m.written for m in memories):
                args, kwargs = substituted((step.args, step.kwargs), constants)
                _assign(constants, step.results, step.op(*args, **kwargs))
                held |= memories
                room -= nbytes
                continue
        kept.append(step)
    return kept, constants


def _assign(constants: dict[Value, Any], results: Any, found: Any) -> None:
    if isinstance(results, Value):
        constants[results] = found
    elif results is not None:
        for pair in zip(results, found, strict=True):
            _assign(constants, *pair)


# What runs a program: plain Python, or a backend of `torch.compile`.

_COUNTER, _RNG = -2, -1
_MOST_BREAKS = 64
"""Each guard or draw splits a compiled graph, and each part is compiled on its own."""


class Replay:
    """A program, as a function of the tensors that stand for the `given` values.

    `random` are the values for `RNGState.counter` and for the `RNGState` itself.
    """

    def __init__(self, program: Program, given: Sequence[Value], random: Sequence[Value]) -> None:
        places = {value: place for place, value in enumerate(given)}
        places.update(zip(random, (_COUNTER, _RNG), strict=True))
        self._places = [places[value] for value in program.inputs]
        self._counts, self._draws = _COUNTER in self._places, _RNG in self._places
        self._function = partial(_plainly, program.quick())
        self.dtypes, self.operations = program.dtypes, len(program.steps)
        self.note = "called one by one"

    def __call__(self, inputs: Sequence[Any], rng: Any) -> Any:
        """The outputs, or None if a guard fails."""
        inputs = [*inputs, rng.counter if self._counts else None, rng]
        # Without grad mode, the CPU's recurrent kernel keeps nothing for its backward pass.
        with DefaultAutogradMode(), lent_generators(rng) if self._draws else nullcontext():
            return self._function(*map(inputs.__getitem__, self._places))

    def accelerated(
        self, program: Program, backend: Any, memory: int | None, is_right: Callable[[Replay], bool]
    ) -> Replay:
        """The same through a backend of `torch.compile`, if that `is_right`."""
        if backend is None:
            return self
        if program.breaks > _MOST_BREAKS:
            self.note += f", since {program.breaks} guards and draws would split a compiled graph"
        elif memory is not None and program.allocated > memory:
            self.note += ", since a compiler could reorder them beyond `memory`"
        else:
            twin: Any = copy.copy(self)
            twin._function = _Compiled(program, backend)
            if (failure := _failure(twin, is_right)) is None:
                twin._function = twin._function.direct or twin._function
                twin.note = f"compiled by {getattr(backend, '__name__', backend)}"
                return twin
            self.note += f", since the backend {failure}"
            warn(f"compile: the backend {failure}. The recording is replayed without it.")
        return self


def _plainly(function: Function, *inputs: Any) -> Any:
    with torch_private.without_function_modes(), torch_private.below_autograd():
        return function(*inputs)


def _failure(replay: Replay, is_right: Callable[[Replay], bool]) -> str | None:
    try:
        return None if is_right(replay) else "gave other values than the eager call"
    except RuntimeError as error:  # which the compiler's errors are
        return f"raised {type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"


class _Compiled:
    """`torch.compile` of a program. We have checked all that it would check at each call, so where
    it makes one graph, the first call leaves a `direct` way to that."""

    def __init__(self, program: Program, backend: Any) -> None:
        self._backend, self._is_whole = torch_private.backend_named(backend), not program.breaks
        if backend == "inductor":  # it would check the strides again, around each kernel
            self._backend = partial(self._backend, config_patches={"size_asserts": False})
        self._function = torch.compile(program.traceable(), backend=self._noting, dynamic=False)
        self.direct: Function | None = None
        self._runs: list[tuple[Function, Any, Any]] | None = []
        """The graphs that the first call runs, with their arguments and results."""

    def __call__(self, *inputs: Any) -> Any:
        # Its graphs must not rely on two inputs being one tensor.
        inputs = tuple(t.detach() if isinstance(t, Tensor) else t for t in inputs)
        with DefaultAutogradMode(grad=False):
            outputs = self._function(*inputs)
        runs, self._runs = self._runs, None
        if runs and len(runs) == 1 and self._is_whole:
            self.direct = _direct(*runs[0], inputs, outputs)
        return outputs

    def _noting(self, graph: torch.fx.GraphModule, examples: list[Tensor]) -> Function:
        compiled = self._backend(graph, examples)

        def run(*arguments: Any) -> Any:
            results = compiled(*arguments)
            if self._runs is not None:
                self._runs.append((compiled, arguments, results))
            return results

        return run


def _direct(graph: Function, arguments: Any, results: Any, inputs: Any, outputs: Any) -> Function:
    """`graph`, as a function from a program's inputs to its outputs, as one call has shown them."""
    given = set(map(id, inputs))
    constants = tuple(argument for argument in arguments if id(argument) not in given)
    places = {id(tensor): n for n, tensor in enumerate((*inputs, *constants))}
    made = {id(tensor): n for n, tensor in enumerate(results)}
    if not made.keys() >= set(map(id, outputs)):
        raise RuntimeError("Its graph does not give all the outputs.")
    taken, kept = [places[id(t)] for t in arguments], [made[id(t)] for t in outputs]

    def run(*inputs: Tensor) -> list[Tensor]:
        with torch_private.below_autograd():
            found = graph(*map((inputs + constants).__getitem__, taken))
        return [found[n] for n in kept]

    return run
