"""Stepping down from route to route."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

from ..errors import Unsupported, warn, why_not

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


class Fallback(Generic[R]):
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
            if (reason := why_not(error)) is None:
                raise
            following = next(self._rest, None)
            if following is None:
                if isinstance(error, Unsupported):
                    raise RuntimeError(
                        f"{self.owner}: {error}, which cannot be done here."
                    ) from None
                raise
            self.steps.append((self.route.name, reason))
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
