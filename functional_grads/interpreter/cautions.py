"""Weights that a function reaches around `f`, so that their gradients may not be what it means."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .. import torch_private, trees
from . import journal
from .graph import survey
from .snapshot import Snapshot

if TYPE_CHECKING:
    from .context import RetryFlags


class _Replacement(NamedTuple):
    name: str
    given: Tensor
    warned: set[str]


class Cautions:
    """Warns of a module's own Parameters that still matter once `params` have replaced them."""

    def __init__(self, flags: RetryFlags) -> None:
        self._flags = flags
        self.reset()

    def reset(self) -> None:
        self._replaced: dict[int, _Replacement] = {}

    def in_pure_call(self, name: str, parameter: Tensor, given: Tensor, warned: set[str]) -> None:
        """`given` takes the place of a module's `parameter`. `warned` holds the messages so far."""
        if given is parameter:
            return
        self._replaced[id(parameter)] = _Replacement(name, given, warned)
        if torch_private.has_hooks(parameter) and _is_differentiated(given):
            self._flags.caution(
                f"`{name}` has a hook from `register_hook`, which is not run for "
                f"params[{name!r}], another tensor. Register it on that tensor inside `fn`, or "
                "apply it to the rows.",
                warned,
            )

    def after_the_function(self, result: Any, used: Mapping[int, Tensor]) -> None:
        """Warn if the result depends on a replaced Parameter among those that operations `used`."""
        if not (keys := used.keys() & self._replaced.keys()):
            return
        with torch_private.without_function_modes():
            suspects = [used[key] for key in keys if _is_differentiated(self._replaced[key].given)]
            given = [torch_private.innermost(own.given) for own in self._replaced.values()]
            outputs = map(torch_private.innermost, trees.tensors(result))
            reached = survey(outputs, [*suspects, *given]).reached & set(map(id, suspects))
        if found := [own for key, own in self._replaced.items() if key in reached]:
            name = found[0].name
            others = f" and {len(found) - 1} more" if len(found) > 1 else ""
            self._flags.caution(
                f"`fn` uses the module's own `{name}`{others} outside `f`, where it is a constant, "
                f"so the rows miss that part of the gradient. Use params[{name!r}], or "
                "f.method(...) to call a part of the module. If a constant is meant, detach it.",
                found[0].warned,
            )


def _is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad or torch_private.innermost(tensor).requires_grad


class KeyWatch:
    """Looks for a dict or set that is keyed by weights or their ids, and so misses the stand-ins.

    No mode sees `hash(tensor)` or `id(tensor)`, so a profiler shows the frames that ask for either.
    That is slow, so a function is watched only until one of its runs has shown no such dict.
    """

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.clean = False
        self._warned: set[str] = set()

    @staticmethod
    def of(fn: Any, weights: Iterable[Tensor]) -> KeyWatch | None:
        """The watch for a transform's function, whose code stands for all of its closures."""
        watch = _watches.setdefault(getattr(fn, "__code__", type(fn)), KeyWatch())
        if watch.clean:
            return None
        watch.ids = set(map(id, weights))
        return watch

    @contextmanager
    def watching(self, flags: RetryFlags) -> Iterator[None]:
        outer, looked_at, found = sys.getprofile(), set[Any](), list[str]()
        if self.clean or (outer is not None and getattr(outer, "__module__", "") != __name__):
            yield  # another profiler is not ours to replace
            return

        def on_event(frame: Any, event: Any, called: Any) -> None:
            if called is id or (frame.f_code is _HASH and event == "call"):
                asking = frame if called is id else frame.f_back
                if asking.f_code not in looked_at:
                    looked_at.add(asking.f_code)
                    found.extend(self._keyed_in(asking))
                if outer is not None:
                    outer(frame, event, called)

        journal.record(sys.setprofile, outer)
        try:
            sys.setprofile(on_event)
            yield
        finally:
            sys.setprofile(outer)
        self.clean = not found
        for variable in found[:1]:
            flags.caution(
                f"{variable}, which is keyed by weights. Inside a transform other tensors stand in "
                "for those, and it will not find them. Key it by the weights' names, or keep it as "
                "an attribute of the module.",
                self._warned,
            )

    def _keyed_in(self, frame: FrameType) -> Iterator[str]:
        code, scope = frame.f_code, frame.f_globals
        if str(scope.get("__name__")).partition(".")[0] in ("torch", "functional_grads", "copy"):
            return
        variables = {name: scope[name] for name in code.co_names if name in scope}
        for name, value in {**variables, **frame.f_locals}.items():
            (snapshot := Snapshot()).walk(value, lambda _: None)
            keys = (key for keyed in snapshot.keyed for key in keyed)
            if any((key if type(key) is int else id(key)) in self.ids for key in keys):
                yield f"`{code.co_name}` uses `{name}`"


_HASH = Tensor.__hash__.__code__
_watches: dict[Any, KeyWatch] = {}
