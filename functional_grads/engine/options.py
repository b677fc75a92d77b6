"""The options that every transform has."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import warn
from ..reduce.reduction import Reduction
from ..reduce.whole import Whole

ChunkSize = int | Literal["auto"] | None
Memory = int | str | None


@dataclass(frozen=True)
class Settings:
    owner: str
    """The transform's name, for messages."""
    chunk_size: ChunkSize = "auto"
    memory: int | None = None
    progress: bool | None = None
    shortcut: Any = None
    """A function that gives a call one more route, to try before its own."""
    keeps_graph: bool | None = None
    """Whether a result keeps its graph. None: if the function's last one was differentiated."""
    warn: Callable[[str], None] = warn
    """Tells the user that a call is slow."""

    @staticmethod
    def checked(owner: str, chunk_size: Any, memory: Any, progress: Any) -> Settings:
        if chunk_size is not None and chunk_size != "auto":
            is_integer = hasattr(chunk_size, "__index__") and not isinstance(chunk_size, bool)
            if not is_integer or chunk_size < 1:
                raise (ValueError if is_integer or isinstance(chunk_size, str) else TypeError)(
                    f"{owner}: `chunk_size` is {chunk_size!r}. Pass an integer of at least 1, "
                    'None for all rows at once, or "auto".'
                )
            chunk_size = int(chunk_size)
        if progress not in (None, True, False):
            raise TypeError(f"{owner}: `progress` is {progress!r}. Pass True, False or None.")
        return Settings(owner, chunk_size, _parsed(memory, owner), progress)

    @property
    def automatic(self) -> bool:
        return self.chunk_size == "auto"

    def fixed_size(self, count: int) -> int:
        """The chunk size where it is not automatic."""
        return max(1, min(count, self.chunk_size) if isinstance(self.chunk_size, int) else count)


def _parsed(memory: Any, owner: str) -> int | None:
    """`"2GB"` is 2·10⁹ bytes, and `"2GiB"` is 2·2³⁰."""
    if memory is None:
        return None
    pattern = r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*"
    if isinstance(memory, str) and (match := re.fullmatch(pattern, memory.lower())):
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    elif isinstance(memory, (int, float)) and not isinstance(memory, bool):
        value = memory
    else:
        value = 0
    if not 1 <= value < float("inf"):
        raise (ValueError if isinstance(memory, (str, int, float)) else TypeError)(
            f'{owner}: `memory` is {memory!r}. Pass a number of bytes, or a size such as "2GB".'
        )
    return int(value)


Reduce = Reduction | Mapping[Any, Any] | None


def unpack(reduce: Any, owner: str) -> list[Reduction]:
    """The reductions in a `reduce=` option."""
    if isinstance(reduce, Reduction):
        return [reduce]
    if isinstance(reduce, Mapping) and reduce:
        return [one for part in reduce.values() for one in unpack(part, owner)]
    if reduce is None:
        return [Whole()]
    uncalled = callable(reduce) and getattr(reduce, "__module__", "").startswith("functional_grads")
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
