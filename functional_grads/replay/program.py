"""Recorded kernels as a Python function, and the passes that make it shorter.

The function has a line for each kernel, and returns None as soon as a guard fails. Each pass keeps
the order of the kernels, and so the peak of memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import torch_private, trees
from .recorder import NO_GUARD, Instruction, Recorder, Storage, Unrecordable, Value, aten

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
