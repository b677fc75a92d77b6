"""Stepping down from route to route."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ..signals import Unsupported, is_final, is_out_of_memory

_PACKAGE = str(Path(__file__).parents[1])
_memos: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def memo_for(fn: Any) -> dict[Any, Any]:
    """Notes on a function that outlive a transform of it: costs measured and warnings given.

    Nothing in it may decide a value.
    """
    try:
        return _memos.setdefault(fn, {})
    except TypeError:  # not hashable, or no weak references
        return {}


class Named(Protocol):
    @property
    def name(self) -> str: ...


R = TypeVar("R", bound=Named)
T = TypeVar("T")


class Ladder(Generic[R]):
    """Routes from the fastest to the surest. A failure moves to the next, for good.

    The last route's errors surface as they are, so the user's own do too.
    """

    def __init__(self, routes: Iterable[R], owner: str, memo: dict[Any, Any]) -> None:
        self._rest, self.owner, self.memo = iter(routes), owner, memo
        self.route = next(self._rest)
        self.steps: list[tuple[str, str]] = []
        """Each route that failed, and why."""

    @contextmanager
    def rung(self) -> Iterator[R]:
        """The current route. If the block fails and another route remains, it ends quietly."""
        try:
            yield self.route
        except (Exception, Unsupported) as error:
            following = (
                None if is_final(error) or is_out_of_memory(error) else next(self._rest, None)
            )
            if following is None:
                if isinstance(error, Unsupported):
                    raise RuntimeError(
                        f"{self.owner}: {error}, which cannot be done here."
                    ) from None
                raise
            self.steps.append((self.route.name, _reason(error)))
            self.route = following

    def climb(self, work: Callable[[R], T]) -> T:
        """`work` of the first route on which it succeeds."""
        while True:
            with self.rung() as route:
                return work(route)

    def reasons(self) -> list[str]:
        return [f"not {name}: {reason}" for name, reason in dict(self.steps).items()]

    def warn(self, cost: str) -> None:
        """Say once that a step down costs much. Call it when the lower route has worked."""
        if self.steps and (key := ("warned", self.owner, self.steps[-1][1])) not in self.memo:
            self.memo[key] = True
            warn(f"{self.owner} {cost}, because {self.steps[-1][1]}.")


def warn(message: str) -> None:
    """A warning that points at the user's line."""
    import inspect

    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _reason(error: BaseException) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    if "escaped from inside a function being vmapped" in str(error):
        return "`fn` keeps a tensor for later, such as for a hook, where `vmap` cannot follow it"
    text = (str(error).strip().splitlines() or [""])[0][:200].rstrip(".")
    operation = error.__dict__.get("operation")
    return f"{f'`{operation}`' if operation else 'it'} raised {type(error).__name__}: {text}"
