"""Which errors mean "this route cannot", and how a running function signals to its route."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Hashable, Sequence
from types import FrameType

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = ("torch", "einops", "optree", "contextlib")
_RAISED_BY_TORCH: dict[str, tuple[type[Exception], ...]] = {
    # The function's own calls of torch pass through here, with whatever they raise.
    "interpreter": (RuntimeError, TypeError, ValueError, IndexError, AssertionError),
    # These run kernels in other forms than the function did, and torch may have no such form.
    "ops": (RuntimeError,),
    "locality": (RuntimeError,),
    "routes": (RuntimeError,),
    "engine.passes": (RuntimeError,),
}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")


class Signal(BaseException):
    """Not an `Exception`, so that an `except` in the user's code lets it through."""


class Retry(Signal):
    """The context has learnt something about the function, and runs it once more."""


class Unsupported(Signal):
    """This route cannot run the function; the message says why."""


class Disagreement(Signal):
    """The samples of a chunk want different things from Python. Equal keys can run together."""

    def __init__(self, operation: str, keys: Sequence[Hashable]) -> None:
        super().__init__(operation)
        self.operation, self.keys = operation, keys


class NeedsStatistics(Signal):
    """A BatchNorm asks for the whole batch's statistics, which have not been recorded yet."""


def why_not(error: BaseException) -> str | None:
    """Why a route cannot go on, if that is what `error` means. Any other error must surface.

    A route cannot go on if it says so, or if the user's function or torch refuses the tensors that
    it was given. Where that is the user's own slip, the loop raises the same error again. An error
    from our own code is a bug, or a message for the user, and a slower route must not hide it.
    """
    raise_any_interrupt(error)
    if isinstance(error, Unsupported):
        return str(error)
    if not isinstance(error, Exception) or isinstance(error, Warning) or is_out_of_memory(error):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [_module(f) for f in frames if f.f_code.co_name != "__torch_dispatch__"]  # a meter's
    modules = [module for module in modules if module[:2] != [_PACKAGE, "replay"]]  # a recorder's
    package, *path = next((m for m in reversed(modules) if m[0] not in _LIBRARIES), [""])
    if package == _PACKAGE:
        kinds = _RAISED_BY_TORCH.get(path[0]) or _RAISED_BY_TORCH.get(".".join(path[:2]), ())
        if not isinstance(error, kinds):
            return None
    if [_PACKAGE, "reduce"] in (module[:2] for module in modules):  # as in `reduce.map(fn)`
        return None
    if "escaped from inside a function being vmapped" in str(error):
        return "`fn` keeps a tensor for later, such as for a hook, where `vmap` cannot follow it"
    text = (str(error).strip().splitlines() or [""])[0][:200].rstrip(".")
    operation = vars(error).get("operation")
    return f"{f'`{operation}`' if operation else 'it'} raised {type(error).__name__}: {text}"


def raise_any_interrupt(error: BaseException | None) -> None:
    """Ctrl-C halfway into a transform makes its exit fail, and that error hides the interrupt."""
    unwound: set[FrameType] = set()  # one that our caller is handling came through none of these
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, KeyboardInterrupt | SystemExit) and unwound.intersection(frames):
            raise error from None
        unwound.update(frames)
        error = error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error) if isinstance(error, RuntimeError) else ""
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or any(words in text for words in _OUT_OF_MEMORY)


def warn(message: str) -> None:
    """A warning that points at the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and _module(frame)[0] in (_PACKAGE, *_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _module(frame: FrameType) -> list[str]:
    return [*str(frame.f_globals.get("__name__")).split("."), ""]
