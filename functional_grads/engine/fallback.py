"""Stepping down from route to route."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

from ..errors import Unsupported, why_not
from .call import Call
from .route import Route

T = TypeVar("T")


class Fallback:
    """Routes from the fastest to the surest. One that cannot run gives way to the next, for good.

    The last route's errors surface as they are, so the user's own do too.
    """

    def __init__(self, call: Call, routes: Iterable[Route]) -> None:
        replay = call.settings.replay
        self.call, self._rest = call, chain([] if replay is None else [replay(call)], routes)
        self.route = next(self._rest)
        self.steps: list[tuple[str, str]] = []
        """Each route that could not run, and why."""

    @contextmanager
    def attempt(self) -> Iterator[Route]:
        """The current route. If it cannot run and another remains, the block ends quietly."""
        try:
            yield self.route
        except (Exception, Unsupported) as error:
            if (reason := why_not(error)) is None:
                raise
            if (following := next(self._rest, None)) is None:
                if isinstance(error, Unsupported):
                    self.call.refuse(RuntimeError, f"{reason}, which cannot be done here.")
                raise
            self.steps.append((self.route.name, reason))
            self.route = following

    def first(self, work: Callable[[Route], T]) -> T:
        """`work` of the first route that can do it."""
        while True:
            with self.attempt() as route:
                return work(route)

    def reasons(self) -> list[str]:
        return [f"not {name}: {reason}" for name, reason in dict(self.steps).items()]

    def warn(self) -> None:
        """Say once that a step down costs much. Call it when the lower route has worked."""
        owner, cost, memo = self.call.settings.owner, self.route.warning, self.call.memo
        steps = self.steps[self.call.settings.replay is not None :]  # it has its own warning
        if cost and steps and (key := ("warned", owner, steps[-1][1])) not in memo:
            memo[key] = True
            self.call.settings.warn(f"{owner} {cost}, because {steps[-1][1]}.")
