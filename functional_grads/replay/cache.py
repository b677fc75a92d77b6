"""A transform's recordings, and when another is worth making."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .. import torch_private
from ..engine.call import nested
from ..errors import Unsupported, warn
from .backward import differentiable
from .recorder import can_profile
from .recording import Like, Recording, Request

_MOST_RECORDINGS, _MOST_SHAPES = 32, 1024
_MOST_MISSES = 8
"""A recording that fails this often in a row is no longer tried."""
# A recording takes the time of some fifteen eager calls, and a replay saves most of one. So it is
# made for a shape that stands out among the recent ones, or that has come often enough to pay.
_RECENT_CALLS = _CALLS_THAT_PAY = 32
# A recording is a debt until it is first replayed. With too much debt, calls run eagerly.
_CREDIT, _CALLS_FOR_MORE_CREDIT, _DEBT_FOR_A_VALUE = 12, 128, 4


@dataclass(eq=False)
class _Entry:
    recording: Recording
    debt: int
    last_call: int
    misses: int = 0


@dataclass(eq=False)
class _Shape:
    """The requests that have one key, and their recordings, from the last that served."""

    outline: Hashable
    like: Like
    calls: int = 0
    entries: list[_Entry] = field(default_factory=list)


class Replays:
    """`name` is the transform's, for messages."""

    def __init__(self, name: str, backend: Any, frozen: bool) -> None:
        self.name, self.backend, self.frozen = name, backend, frozen
        self._shapes: dict[Hashable, _Shape] = {}
        self._recent: deque[_Shape] = deque(maxlen=_RECENT_CALLS)
        self._calls = self._debt = 0
        self._warned = False

    def __reduce__(self) -> Any:
        return Replays, (self.name, self.backend, self.frozen)

    def shape_of(self, request: Request) -> _Shape:
        last = self._recent[-1] if self._recent else None
        if last is not None and last.outline == request.outline and last.like(request.tensors):
            return last
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes = {key: shape for key, shape in self._shapes.items() if shape.entries}
        if (shape := self._shapes.get(request.key)) is None:
            shape = self._shapes[request.key] = _Shape(request.outline, Like(request.tensors))
        return shape

    def run(
        self, request: Request, shape: _Shape | None = None, insist: bool = False
    ) -> tuple[Recording, Any, list[Tensor]]:
        """The recording that served, its result, and the closed-over tensors in its graph.

        With `insist`, a recording is made even where it is unlikely to pay.

        Raises:
            Unsupported: If the work must run eagerly.
        """
        if nested():
            raise Unsupported("it is called inside another transform")
        shape = shape or self.shape_of(request)
        self._calls, shape.calls = self._calls + 1, shape.calls + 1
        earlier, kinds = self._recent.count(shape), len(set(self._recent))
        self._recent.append(shape)
        guard_failed = False
        for entry in [entry for entry in shape.entries if entry.misses < _MOST_MISSES]:
            entry.misses += 1
            if (inputs := entry.recording.inputs(request)) is None:
                continue
            if (found := self._replayed(entry, request, inputs)) is not None:
                self._debt, entry.debt = self._debt - entry.debt, 0
                if entry is not shape.entries[0]:
                    shape.entries.sort(key=lambda own: -own.last_call)
                return found
            guard_failed = True
        pays = 2 * earlier >= kinds or shape.calls >= _CALLS_THAT_PAY
        if not (pays or insist or self.frozen):
            raise Unsupported("its shapes have been too rare to record")
        entry = self._recorded(request, shape, guard_failed)
        inputs = entry.recording.inputs(request)
        if inputs is None or (found := self._replayed(entry, request, inputs)) is None:
            raise Unsupported("a value that it reads changed while it was recorded")
        return found

    def _replayed(
        self, entry: _Entry, request: Request, inputs: list[Any]
    ) -> tuple[Recording, Any, list[Tensor]] | None:
        """None if a guard fails."""
        recording, misses, entry.misses = entry.recording, entry.misses, 0
        if recording.refusal is not None:
            raise self.refused(recording.refusal)
        closed = [inputs[place] for place in recording.closed if recording.differentiable]
        if not all(t.is_leaf and not torch_private.has_hooks(t) for t in closed):
            raise self.refused(
                "it is differentiable for a closed-over tensor that has hooks or a graph"
            )
        passes = recording.passes or None
        replay, cached = (passes.forward, passes.cached) if passes else (recording.replay, [])
        try:
            outputs = recording.outputs(replay, inputs + cached, request)
        except (RuntimeError, IndexError) as error:  # the eager call will explain it, or cope
            raise Unsupported(f"its replay raised {error!r:.200}") from None
        if outputs is None:
            entry.misses = misses
            return None
        entry.last_call = self._calls
        if recording.differentiable:
            outputs = differentiable(outputs, request, recording, inputs, passes)
        return recording, recording.result(outputs), closed

    def _recorded(self, request: Request, shape: _Shape, guard_failed: bool) -> _Entry:
        if self._debt >= _CREDIT + self._calls // _CALLS_FOR_MORE_CREDIT:
            raise self.refused(
                "it reads values from tensors, and they differ from call to call"
                if guard_failed
                else "shapes, arguments or attributes differ from call to call"
            )
        if not can_profile():
            raise Unsupported("it cannot be recorded while a profiler runs")
        recording = Recording(request, self.backend, self.frozen)
        if recording.refusal is not None:
            self.refused(recording.refusal, recording.slow)
        elif recording.slow:
            warn(" ".join(recording.slow))
        entry = _Entry(recording, _DEBT_FOR_A_VALUE if guard_failed else 1, self._calls)
        self._debt += entry.debt
        every = [(own, other) for other in list(self._shapes.values()) for own in other.entries]
        if len(every) >= _MOST_RECORDINGS:
            oldest, other = min(every, key=lambda pair: pair[0].last_call)
            other.entries.remove(oldest)
        shape.entries.insert(0, entry)
        return entry

    def refused(self, reason: str, more: Sequence[str] = ()) -> Unsupported:
        """The signal for an eager call. The first comes with a warning."""
        if not self._warned:
            self._warned = True
            warn(" ".join([f"compile: {self.name} runs eagerly, because {reason}.", *more]))
        return Unsupported(reason)
