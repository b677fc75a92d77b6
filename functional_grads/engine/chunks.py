"""The one chunk loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from ..errors import is_out_of_memory
from ..interpreter import current
from .options import Settings
from .progress import Progress
from .rehearsal import under_way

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
    wanted = wanted if under_way.get() is None else False
    rehearsal = under_way.get() if current() is None else None
    with Progress(settings.owner, rows.stop, wanted, start, unit) as progress:
        while start < rows.stop:
            span = slice(start, min(start + size, rows.stop))
            if rehearsal is not None:
                rehearsal.admit((span.stop - start) / size)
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
