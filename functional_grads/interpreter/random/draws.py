"""The random draws of one pass over the function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import torch_private
from ...errors import Retry, Unsupported
from .. import journal, locks
from . import counter_bits, generators
from .rng import RNGState

T = TypeVar("T")


class PassDraws:
    """It lasts until the journal is undone, which gives the caller's states back.

    Where the samples draw separately, torch's draws are *numbered*. The CPU's generator ticks once
    for each, and only serves to tell the number: a function that rewinds it gets its draws again.
    """

    def __init__(self, rng: RNGState, sample: int | None, batched: bool) -> None:
        self.rng, self.sample, self._batched = rng, sample, batched
        self._torch = rng.torch
        self._separate = rng.randomness == "different" and (batched or sample is not None)
        self._numbered = self._separate and not rng.sets_torch
        self._level = torch_private.transform_level()
        self._numbers: dict[Any, int] = {}
        """For each state that our ticks have left, the number of the next draw."""
        self._next = self._draws = 0
        self._under_way: list[int] | None = None
        """The number of the draw that is being made, and of the last one inside it."""
        self._strayed = self._in_turn = self._untouched = False
        self._audit: set[str] = set()
        self._streams: counter_bits.Streams | None = None
        self._began_alone = threading.active_count() == 1
        if batched and self._separate and rng.sets_torch:
            raise Unsupported("`fn` seeds torch's generator")

        if rng.drawn:
            locks.claim([locks.GENERATORS])
        self._callers = rng.read()
        self._taken = set(rng.drawn)
        journal.record(self._give_back)
        for name in rng.drawn:
            if name == "torch" and self._numbered:
                generators.tick()  # so that it shows if the function sets the caller's own seed
            elif sample is not None and self._separate:
                rng.sources[name].seed(int(rng.seed) + rng.offset + sample)
            else:
                rng.sources[name].write(rng.start[name])
        self._begin = rng.read() if rng.drawn else self._callers
        self._numbers[self._begin["torch"]] = 0
        if rng.audited is not None:
            generators.audit(self._audit)

    def draw(self, operation: Callable[[], T]) -> T:
        """Run an operation that draws from torch's generators."""
        if "torch" not in self._taken:
            self._take_torch()
        self._draws += 1
        if not self._numbered:
            return operation()
        outer = self._under_way
        if outer is not None:
            outer[1] += 1
        try:
            self._under_way = outer or [self._tick(), 0]
            return operation() if self.sample is None else self._from_stream(operation)
        finally:
            self._under_way = outer

    def from_bits(
        self,
        samples: Sequence[int],
        shape: Sequence[int],
        device: torch.device,
        bits: torch.dtype,
        shaped: Callable[[Tensor], Tensor],
    ) -> Tensor | None:
        """`shaped` of each sample's random bits; None where it is to get torch's own draws."""
        if not self._numbered:
            return None

        def make() -> Tensor:
            with torch_private.unobserved():
                own = self._streams
                if own is None or (own.samples, own.device) != (samples, device):
                    own = self._streams = counter_bits.Streams(self.rng.counter, samples, device)
                return shaped(own.bits(self._key(), shape, bits))

        if self._under_way is None:
            return self.draw(make)
        self._under_way[1] += 1
        return make()

    def is_own_level(self) -> bool:
        """Whether the function has opened no transform, with a `randomness` of its own."""
        return (torch_private.transform_level() or 0) <= (self._level or 0)

    def for_each(self, samples: Sequence[int], work: Callable[[int], T]) -> list[T]:
        """`work(place)` for each sample in turn, with the draws that it would get on its own."""
        start = self._torch.read() if "torch" in self._taken else None
        outer, draws, results = (self.sample, self._in_turn), self._draws, []
        try:
            for place, sample in enumerate(samples):
                self.sample, self._in_turn = sample, True
                if self._under_way is not None:
                    results.append(self._from_stream(partial(work, place)))
                    continue
                if place and start and (self._draws != draws or not self._numbered):
                    self._torch.write(start)
                results.append(work(place))
        finally:
            self.sample, self._in_turn = outer
        return results

    def finish(self, ran_unseen_code: bool) -> None:
        """After the function has returned. It starts over if it drew from a new source."""
        rng, end = self.rng, self.rng.read()
        if end == self._callers and not (self._taken or ran_unseen_code):  # as for most functions
            self._untouched = True
            return
        moved = {name for name, state in self._begin.items() if state and state != end[name]}
        if self._numbered:
            self._strayed |= end["torch"] not in self._numbers
        unexplained = moved - self._taken | ({"torch"} if self._strayed else set())
        if ran_unseen_code:
            self._audit.add("torch")
        if found := self._own_among(unexplained):
            rng.drawn |= found
            rng.sets_torch |= "torch" in found
            earlier = rng.audited or self._callers
            self._callers = {**self._callers, **{name: earlier[name] for name in found}}
            self._taken, self._strayed = self._taken | found, False
            if self._separate or any(self._begin[name] != rng.start[name] for name in found):
                raise Retry
        moved &= self._taken
        if self._numbered:
            moved.discard("torch")
        if not moved and not self._draws:
            return
        if rng.randomness == "error":
            raise RuntimeError(
                "`fn` draws random numbers (dropout in training mode, perhaps), and "
                'randomness="error" forbids that. Call model.eval(), or pass '
                'randomness="different" or "same".'
            )
        if moved and self._separate and self._batched:
            raise Unsupported("`fn` draws random numbers outside torch")
        rng.after = {} if self._separate else {**(rng.after or {}), **{n: end[n] for n in moved}}

    def _own_among(self, moved: set[str]) -> set[str]:
        """Which of the sources that moved the function has moved, and not another thread."""
        if not moved or self._is_alone():
            return moved
        if self.rng.audited is None:
            self.rng.audited = self._callers
            raise Retry
        return moved & self._audit

    def _is_alone(self) -> bool:
        return self._began_alone and threading.active_count() == 1

    def _take_torch(self) -> None:
        """At the call's first draw. The pass goes on if it is just as a replay would have been."""
        locks.claim([locks.GENERATORS])
        self.rng.drawn.add("torch")
        self._taken.add("torch")
        state = self._torch.read()
        if self._numbered:
            as_replayed = not generators.is_freshly_seeded(state[0])
        else:
            as_replayed = state == self._begin["torch"] == self.rng.start["torch"]
        if self._in_turn or not as_replayed:
            raise Retry

    def _tick(self) -> int:
        before, after = self._torch.around_a_tick()
        self._strayed |= before not in self._numbers
        number = self._numbers.setdefault(before, self._next)
        self._next = self._numbers[after] = number + 1
        return number

    def _key(self) -> int:
        assert self._under_way is not None
        return counter_bits.mix((self._under_way[0] << 32) + self._under_way[1]) >> 1

    def _from_stream(self, operation: Callable[[], T]) -> T:
        """With torch's generators seeded for this sample and this draw."""
        assert self.sample is not None
        state = self._torch.read()
        try:
            self._torch.seed(self.rng.stream_seed(self._key(), self.sample))
            return operation()
        finally:
            self._torch.write(state)

    def _give_back(self) -> None:
        if self._untouched:
            return
        alone, self._streams = self._is_alone(), None
        for name in self.rng.sources if alone else self._taken:
            if name == "torch" and self._strayed and not alone:
                continue  # another thread has drawn, and must not get the same numbers again
            if self.rng.sources[name].read() != self._callers[name]:
                self.rng.sources[name].write(self._callers[name])
