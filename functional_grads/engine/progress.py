"""Progress bars."""

from __future__ import annotations

import sys
import time
import warnings
from typing import Any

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
