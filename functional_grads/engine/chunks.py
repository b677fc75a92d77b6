"""The one chunk loop, and its progress bar."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..errors import is_out_of_memory
from ..interpreter import current
from .budget import return_freed_pages
from .options import Settings

T = TypeVar("T")


def chunks(
    rows: range, size: int, work: Callable[[slice], T], settings: Settings, unit: str = "row"
) -> Iterator[tuple[slice, T]]:
    """`for span in spans of rows: yield span, work(span)`, with a progress bar.

    An automatic size is halved after an out-of-memory error and the span is tried again, so
    `work` must leave nothing half done.
    """
    start = rows.start
    wanted = settings.progress if current() is None else bool(settings.progress)
    with Progress(settings.owner, rows.stop, wanted, start, unit) as progress:
        while start < rows.stop:
            span = slice(start, min(start + size, rows.stop))
            if settings.memory is not None:
                return_freed_pages()
            try:
                done = [work(span)]
            except (RuntimeError, MemoryError) as error:
                if not (settings.automatic and is_out_of_memory(error) and span.stop - start > 1):
                    raise
                size = (span.stop - start) // 2
                continue
            progress.advance(span.stop - start)
            start = span.stop
            yield span, done.pop()  # no name holds it while the next chunk is made


_PATIENCE = 2.0
"""Seconds of work before a bar appears unasked."""


class Progress:
    """A tqdm bar. With `wanted=None` it appears once the work runs long, if someone can see it."""

    def __init__(
        self, label: str, total: int | None, wanted: bool | None, done: int = 0, unit: str = "row"
    ) -> None:
        self.label, self.total, self.wanted, self.done, self.unit = label, total, wanted, done, unit
        self.bar: Any = None

    def __enter__(self) -> Progress:
        self.began = time.monotonic()
        if self.wanted:
            self._show()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def advance(self, amount: int) -> None:
        self.done += amount
        if self.bar is not None:
            self.bar.update(amount)
        elif self.wanted is None and self.done != self.total:  # noqa: SIM102
            if time.monotonic() - self.began > _PATIENCE and _is_watched():
                self._show()

    def _show(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # a text bar serves as well
            from tqdm.auto import tqdm  # its import takes longer than many calls do

        class Bar(tqdm):
            monitor_interval = 0  # its thread would outlive the call

        self.bar = Bar(
            desc=self.label,
            total=self.total,
            initial=self.done,
            unit=self.unit,
            miniters=1,
            leave=bool(self.wanted),
        )


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
