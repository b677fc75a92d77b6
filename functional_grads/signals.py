"""How the user's running function tells a route to try again, split or give up."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeVar

E = TypeVar("E", bound=BaseException)


class Signal(BaseException):
    """Not an `Exception`, so that an `except` in the user's code lets it through."""


class Again(Signal):
    """The sandbox has learnt something about the function, and runs it once more."""


class Unsupported(Signal):
    """This route cannot run the function; the message says why."""


class Disagreement(Signal):
    """The samples of a chunk want different things from Python. Equal keys can run together."""

    def __init__(self, operation: str, keys: Sequence[Hashable]) -> None:
        super().__init__(operation)
        self.operation, self.keys = operation, keys


class NeedsStatistics(Signal):
    """A BatchNorm asks for the whole batch's statistics, which have not been recorded yet."""


def final(error: E) -> E:
    """Mark an error that no other route would avoid."""
    error.__dict__["final"] = True
    return error


def is_final(error: BaseException) -> bool:
    return error.__dict__.get("final") is True


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error) if isinstance(error, RuntimeError) else ""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "out of memory" in text
        or "can't allocate memory" in text
    )
