"""A plan's peak memory: the first chunks of the real work, run under a meter and thrown away."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from .. import trees
from ..errors import Signal
from .meter import Meter

_UNSEEN = {"cpu": 1.2, "cuda": 1.05}
"""The usual peak over the tensors' bytes. A budget allows for much more; see `budget`."""


class _Enough(Signal):
    pass


@dataclass
class Rehearsal:
    left: float
    """The chunks that are still to run."""

    def admit(self, share: float) -> None:
        """Before a chunk, which is this share of a full one."""
        if self.left <= 0:
            raise _Enough
        self.left -= share


under_way: ContextVar[Rehearsal | None] = ContextVar("under_way", default=None)


def rehearsed(
    work: Callable[[], Any],
    device: torch.device,
    chunks: int = 1,
    result_bytes: int = 0,
    later: int = 0,
) -> int:
    """The peak of `work`, above its result.

    Args:
        chunks: After so many, no further chunk raises the peak...
        later: ...except by these bytes, which pile up beside them.
        result_bytes: How much of the result exists by then.
    """
    token = under_way.set(Rehearsal(chunks))
    try:
        with Meter() as meter:
            result_bytes, later = sum(tensor.nbytes for tensor in trees.tensors(work())), 0
    except _Enough:
        pass
    finally:
        under_way.reset(token)
    return int(max(meter.main.peak - result_bytes + later, 0) * _UNSEEN.get(device.type, 1.2))
