"""Weights that a function reaches around `f`, so that their gradients may not be what it means."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .. import torch_private, trees
from .graph import survey
from .retry_flags import RetryFlags


class _Replacement(NamedTuple):
    name: str
    given: Tensor
    warned: set[str]


class Cautions:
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
        """`used` are the Parameters that operations got as they are."""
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
