"""What runs a program: plain Python, or a backend of `torch.compile`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import warn
from ..interpreter import DefaultAutogradMode
from .program import Function, Program
from .recorder import Value
from .replayed_draws import lent_generators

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
