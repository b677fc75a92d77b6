"""Random draws in a recording. Each gets the generator's state that the eager call would give it.

That state is the call's first, or a sample's own stream, or what an earlier draw left. Dropout
masks are no draws in this sense: they are computed from `RNGState.counter`, which is an input.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..interpreter import RNGState, journal
from .recorder import Instruction, Recorder, Value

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
