"""A tape as a Python function: one line for each step, and None as soon as a guard fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import torch_private
from .passes import with_constants, with_direct_views, without_dead_steps
from .tape import NO_GUARD, Step, Unrecordable, Value, aten, values_in

Function = Callable[..., Any]


class Program:
    """The steps that `outputs` need.

    Attributes:
        inputs: Those of the given values that it reads, in the order of its functions' arguments.
    """

    def __init__(
        self, steps: Sequence[Step], given: Sequence[Value], outputs: list[Value], irregular: bool
    ) -> None:
        self.irregular, self.constants = irregular, dict[Value, Any]()
        if not irregular:
            with torch_private.below_autograd():
                steps, self.constants = with_constants(without_dead_steps(steps, outputs))
        self.steps, self.outputs = list(steps), []
        for output in outputs:  # the caller may write to a result
            if output.memory.given or output in self.constants:
                source, output = output, Value(dtype=output.dtype, device=output.device)
                self.steps.append(Step(aten.clone.default, [source], results=output))
            self.outputs.append(output)
        read = {value for step in self.steps for value in step.reads()}
        self.constants = {value: own for value, own in self.constants.items() if value in read}
        self.inputs = [value for value in given if value in read]
        made = {value for step in self.steps for value in values_in(step.results)}
        if not read.union(self.outputs) <= made.union(given, self.constants):
            raise Unrecordable("it sets the state of torch's generator")
        self.values = made | read
        self.dtypes = {value.dtype for value in self.values}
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

        def op_of(step: Step) -> Function:
            return torch.compiler.disable(step.op) if step.host else step.op

        return _Source(self, op_of).function(self.steps, self.outputs)


class _Source:
    def __init__(self, program: Program, op_of: Callable[[Step], Function]) -> None:
        self._program, self._op_of = program, op_of
        self._locals: dict[Value, str] = {}
        self._globals: dict[int, tuple[str, Any]] = {}

    def function(self, steps: Sequence[Step], outputs: list[Value]) -> Function:
        last_use = {v: step for step in steps for v in (*step.reads(), *values_in(step.results))}
        for value in (*outputs, *self._program.inputs, *self._program.constants):
            last_use.pop(value, None)
        lines = [f"def replay({', '.join(map(self._spelled, self._program.inputs))}):"]
        for step in steps:
            lines.append(self._line(step))
            own = dict.fromkeys((*step.reads(), *values_in(step.results)))
            if done := [self._spelled(value) for value in own if last_use.get(value) is step]:
                lines.append(f"del {', '.join(done)}")
        lines.append(f"return {self._spelled(outputs)}")
        scope = {"__name__": __name__ + ".generated", **dict(self._globals.values())}
        exec(compile("\n    ".join(lines), "<fg.compile>", "exec"), scope)
        return scope.pop("replay")

    def _line(self, step: Step) -> str:
        named = (f"{name}={self._spelled(value)}" for name, value in step.kwargs.items())
        arguments = ", ".join([*map(self._spelled, step.args), *named])
        call = f"{self._spelled(self._op_of(step))}({arguments})"
        if step.expected is not NO_GUARD:
            return f"if {call} != {self._spelled(step.expected)}: return None"
        return f"{self._target(step.results)} = {call}" if values_in(step.results) else call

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
