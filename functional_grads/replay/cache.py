"""A transform's recordings, and when another is worth making."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import torch_private
from ..engine.call import nested
from ..errors import Unsupported, warn
from ..interpreter import restoring
from .backward import differentiable
from .reads import can_profile
from .recording import Recording
from .request import Request

_MOST_RECORDINGS = 32
_MOST_MISSES = 8
"""A recording whose guards fail this often in a row is no longer tried."""
# A recording is a debt until it is first replayed. With too much debt, calls run eagerly.
_CREDIT, _CALLS_FOR_MORE_CREDIT, _DEBT_FOR_A_VALUE = 12, 128, 4


@dataclass(eq=False)
class _Entry:
    recording: Recording
    debt: int
    last_call: int
    misses: int = 0


class Replays:
    """`root` is the transform, from which all that its calls close over can be reached."""

    def __init__(self, root: Any, backend: Any) -> None:
        self.root, self.backend = root, backend
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._calls = self._debt = 0
        self._warned = False
        self._last: Recording | None = None
        self._shortcut: Callable[[Any], Any] | None = None

    def __reduce__(self) -> Any:
        return Replays, (self.root, self.backend)

    def knows(self, request: Request) -> bool:
        return request.key in self._entries

    def expect(self, recording: Recording, request: Request) -> None:
        """A recording that serves two calls in a row is likely to serve the next."""
        self._shortcut = recording.shortcut(request) if recording is self._last else None
        self._last = recording

    def again(self, arguments: Any) -> Any:
        """The result, if that recording serves; else None, and `run` must look into it."""
        if (shortcut := self._shortcut) is None or nested():
            return None
        try:
            result = shortcut(arguments)
        except (RuntimeError, IndexError, TypeError):
            result = None
        if result is None:
            self._shortcut = self._last = None
        self._calls += 1
        return result

    def run(self, request: Request) -> tuple[Recording, Any, list[Tensor]]:
        """The recording that served, its result, and the closed-over tensors in its graph.

        Raises:
            Unsupported: If the work must run eagerly.
        """
        if nested():
            raise Unsupported("it is called inside another transform")
        recording, inputs, outputs = self._replayed(request)
        if not recording.differentiable:
            return recording, recording.result(outputs), []
        closed = [inputs[place] for place in recording.closed]
        if not all(t.is_leaf and not torch_private.has_hooks(t) for t in closed):
            raise self.refused(
                "it is differentiable for a closed-over tensor that has hooks or a graph"
            )
        outputs = differentiable(outputs, request, recording, closed, self.run)
        return recording, recording.result(outputs), closed

    def _replayed(self, request: Request) -> tuple[Recording, list[Any], list[Tensor]]:
        self._calls += 1
        entries = self._entries.get(request.key, [])
        for entry in list(entries):
            if entry.misses >= _MOST_MISSES or (inputs := entry.recording.inputs(request)) is None:
                continue
            if (outputs := self._outputs(entry, request, inputs)) is not None:
                self._debt -= entry.debt
                entry.debt, entry.misses, entry.last_call = 0, 0, self._calls
                if entry is not entries[0]:
                    entries.sort(key=lambda own: -own.last_call)
                return entry.recording, inputs, outputs
        entry = self._recorded(request, missed=any(entry.misses for entry in entries))
        inputs = entry.recording.inputs(request)
        if inputs is None or (outputs := self._outputs(entry, request, inputs)) is None:
            raise Unsupported("a value that it reads changed while it was recorded")
        entry.misses = 0
        return entry.recording, inputs, outputs

    def _outputs(self, entry: _Entry, request: Request, inputs: list[Any]) -> list[Tensor] | None:
        if entry.recording.refusal is not None:
            raise self.refused(entry.recording.refusal)
        entry.misses += 1
        try:
            return entry.recording.outputs(request, inputs)
        except (RuntimeError, IndexError) as error:  # the eager call will explain it, or cope
            raise Unsupported(f"its replay raised {error!r:.200}") from None

    def _recorded(self, request: Request, missed: bool) -> _Entry:
        if self._debt >= _CREDIT + self._calls // _CALLS_FOR_MORE_CREDIT:
            raise self.refused(
                "it reads values from tensors, and they differ from call to call"
                if missed
                else "shapes, arguments or attributes differ from call to call"
            )
        if not can_profile():
            raise Unsupported("it cannot be recorded while a profiler runs")
        with restoring():
            recording = Recording(request, self.root, self.backend)
        if recording.refusal is not None:
            self.refused(recording.refusal, recording.slow)
        elif recording.slow:
            warn(" ".join(recording.slow))
        entry = _Entry(recording, _DEBT_FOR_A_VALUE if missed else 1, self._calls)
        self._debt += entry.debt
        every = [(own, key) for key, entries in self._entries.items() for own in entries]
        if len(every) >= _MOST_RECORDINGS:
            oldest, key = min(every, key=lambda pair: pair[0].last_call)
            self._entries[key].remove(oldest)
        self._entries = {key: entries for key, entries in self._entries.items() if entries}
        self._entries.setdefault(request.key, []).insert(0, entry)
        return entry

    def refused(self, reason: str, more: Sequence[str] = ()) -> Unsupported:
        if not self._warned:
            self._warned = True
            warn(
                " ".join([f"compile: {self.root.__name__} runs eagerly, because {reason}.", *more])
            )
        return Unsupported(reason)
