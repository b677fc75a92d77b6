"""The `reduce=` option: one reduction, None, or a dict of them."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from .base import Reduction
from .whole import Whole

Reduce = Reduction | Mapping[Any, Any] | None

replacements: ContextVar[Mapping[int, Reduction]] = ContextVar("replacements")
"""During a call on sharded weights: what runs in some reductions' places, by their ids."""


def unpack(reduce: Any, owner: str) -> list[Reduction]:
    """The reductions in a `reduce=` option."""
    if isinstance(reduce, Reduction):
        return [replacements.get({}).get(id(reduce), reduce)]
    if isinstance(reduce, Mapping) and reduce:
        return [one for part in reduce.values() for one in unpack(part, owner)]
    if reduce is None:
        return [Whole()]
    uncalled = callable(reduce) and getattr(reduce, "__module__", "").startswith(__package__ or "")
    remedy = (
        f"Call it: fg.reduce.{reduce.__name__}()."
        if uncalled
        else "Pass fg.reduce.norm() or another reduction, a dict of them, or fg.reduce.map(fn)."
    )
    raise TypeError(f"{owner}: `reduce` is {reduce!r}, which is not a reduction. {remedy}")


def repack(reduce: Any, results: list[Any]) -> Any:
    """The results of `unpack`'s reductions, in the option's own form. It empties `results`."""
    if isinstance(reduce, Mapping):
        return {key: repack(part, results) for key, part in reduce.items()}
    return results.pop(0)
