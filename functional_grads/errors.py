"""How a route says that it cannot run, and how a running function signals to its route."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Literal

_LIBRARIES = (__name__.partition(".")[0], "torch", "einops", "optree", "contextlib")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")


class Signal(BaseException):
    """Not an `Exception`, so that an `except` in the user's code lets it through."""


class Retry(Signal):
    """The context has learnt something about the function, and runs it once more."""


class Unsupported(Signal):
    """This route cannot run the function; the message says why."""


class Disagreement(Signal):
    """The samples of a chunk want different things from Python. Equal keys can run together."""

    def __init__(self, operation: str, keys: Sequence[Hashable]) -> None:
        super().__init__(operation)
        self.operation, self.keys = operation, keys

    def groups(self, samples: Sequence[int]) -> list[list[int]]:
        """The chunk's samples, sorted into those that agree."""
        agreeing: dict[Hashable, list[int]] = {}
        for sample, key in zip(samples, self.keys, strict=True):
            agreeing.setdefault(key, []).append(sample)
        return list(agreeing.values())


class NeedsStatistics(Signal):
    """A BatchNorm asks for the whole batch's statistics, which have not been recorded yet."""


class FaultWarning(RuntimeWarning):
    """A route failed where it should have run, and a slower one gave the result."""


Meaning = Literal["refusal", "fault", "final"]
"""What an error means to a route. After a `refusal`, by torch or by the user's function, the next
route takes over. So it does after a `fault` of ours, with a `FaultWarning` if that route works.
A `final` error is the caller's to see: no other route would avoid it."""


def mark(error: BaseException, meaning: Meaning) -> BaseException:
    """Say what an error means, unless code nearer to its cause has."""
    vars(error).setdefault("_meaning", meaning)
    return error


def meaning_of(error: BaseException) -> Meaning:
    """Unmarked, a kernel's kind of error is a fault, and any other is final."""
    if isinstance(error, Unsupported):
        return "refusal"
    if not isinstance(error, Exception) or isinstance(error, Warning) or is_out_of_memory(error):
        return "final"
    return vars(error).get("_meaning", "fault" if isinstance(error, RuntimeError) else "final")


@contextmanager
def refusable() -> Iterator[None]:
    """A block that asks torch for a form of some work that it may not have."""
    try:
        yield
    except RuntimeError as error:
        mark(error, "refusal")
        raise


def why_not(error: BaseException) -> str | None:
    """Why a route cannot go on, if that is what `error` means. A final error must surface."""
    raise_any_interrupt(error)
    if meaning_of(error) == "final":
        return None
    if isinstance(error, Unsupported):
        return str(error)
    if "escaped from inside a function being vmapped" in str(error):
        return "`fn` keeps a tensor for later, such as for a hook, where `vmap` cannot follow it"
    text = (str(error).strip().splitlines() or [""])[0][:200].rstrip(".")
    operation = vars(error).get("operation")
    return f"{f'`{operation}`' if operation else 'it'} raised {type(error).__name__}: {text}"


def raise_any_interrupt(error: BaseException | None) -> None:
    """Ctrl-C halfway into a transform makes its exit fail, and that error hides the interrupt."""
    unwound: set[FrameType] = set()  # one that our caller is handling came through none of these
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, KeyboardInterrupt | SystemExit) and unwound.intersection(frames):
            raise error from None
        unwound.update(frames)
        error = error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error) if isinstance(error, RuntimeError) else ""
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or any(words in text for words in _OUT_OF_MEMORY)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and _package(frame) in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
