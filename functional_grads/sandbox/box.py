"""The sandbox: one forward pass of the user's function, and the backward passes after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .. import private, trees
from ..ops import batch_norm
from ..signals import Again, Unsupported
from . import intercept
from .ambient import Ambient, Neutral
from .draws import Draws
from .guard import Habits
from .lender import Lender
from .mode import Mode, run
from .snapshot import Snapshot

if TYPE_CHECKING:
    from ..ops.taps import Tape

_substitutes: dict[int, Tensor] = {}


@contextmanager
def substituted(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """In every sandbox opened meanwhile, the second tensor of a pair stands for the first."""
    global _substitutes
    with intercept.LOCK:
        outer, _substitutes = _substitutes, {id(old): new for old, new in pairs}
        try:
            yield
        finally:
            _substitutes = outer


def substitutes_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [_substitutes.get(id(tensor), tensor) for tensor in tensors]


class Sandbox(Lender):
    """`with Sandbox(...) as box: box.call(fn, args, kwargs)`, and then the backward passes.

    The function's modules and arguments are left as they were. A sandbox may be entered again,
    for more backward passes over the same graph.

    Args:
        ambient: The caller's switches. Without it, the current ones are left alone.
        draws: The call's random state. Without it, draws come from the global generators.
        sample: The one sample that this pass runs, if it is not under `lanes`.
        rewrite: Use forms of operations that work under `vmap` and in forward mode.
        twice: Use forms that can be differentiated twice.
        statistics: Given when a batch is split into samples; see `ops.batch_norm`.
    """

    def __init__(
        self,
        ambient: Ambient | None = None,
        draws: Draws | None = None,
        *,
        habits: Habits | None = None,
        sample: int | None = None,
        rewrite: bool = False,
        twice: bool = False,
        statistics: batch_norm.Statistics | None = None,
    ) -> None:
        super().__init__(habits or Habits(), ambient, statistics)
        self.draws, self.sample, self.rewrite, self._twice = draws, sample, rewrite, twice
        self.tape: Tape | None = None
        self.around_function: Callable[..., Any] | None = None
        """If set, called as `(function, apply, args, kwargs)` in place of each of those."""
        self.reads_strides = False
        self.under_jvp = twice and private.forward_ad_active()
        self.looped: set[str] = set()
        self.failed_at: str | None = None
        self.calls: dict[int, int] = {}

    @property
    def twice(self) -> bool:
        return self._twice or self.habits.differentiates

    def __enter__(self) -> Sandbox:
        self._switches = intercept.Switches().__enter__()
        self._neutral = None if self.ambient is None else Neutral()
        if self._neutral is not None:
            self._neutral.__enter__()
        intercept.OPEN.boxes.append(self)
        self._brought = Snapshot()
        self._brought.bring(self.left)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._return_loans()
            self._brought.restore()
        finally:
            intercept.OPEN.boxes.pop()
            if self._neutral is not None:
                self._neutral.__exit__()
            self._switches.__exit__()

    def call(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`fn(*args, **kwargs)`. It starts over if `fn` turns out to need copies of its tensors."""
        draws, ambient = self.draws, self.ambient
        self._watch = ambient is not None and ambient.grad and intercept.current() is None
        idle = self.lanes is not None and self.lanes.separate_draws
        with (
            draws.replay(self.sample, idle) if draws else nullcontext(),
            ambient.restored() if ambient and ambient.autocast else nullcontext(),
        ):
            while True:
                try:
                    result = self._attempt(fn, args, kwargs or {})
                    break
                except Again:
                    if draws is not None:
                        draws.rewind()
                    if self.lanes is not None:
                        self.lanes.streams.clear()
                    if self.tape is not None:
                        self.tape.rewind()
            if self.lanes is not None:
                if self.failed_at is not None:
                    raise Unsupported(f"`fn` caught an error from `{self.failed_at}`")
                if self.lanes.separate_draws and self.lanes.draws.shared_draw_made():
                    raise Unsupported("`fn` draws random numbers outside torch")
        return result

    def _attempt(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer = intercept.current()
        self._forget(outer.aliases if outer else _substitutes)
        self.failed_at, self.calls, self._turns, self.left = None, {}, {}, []
        leaves, spec = trees.flatten((args, kwargs))
        own = [self.protect(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if any(new is not old for new, old in zip(own, leaves, strict=True)):
            args, kwargs = spec.unflatten(own)
        self.running = True
        try:
            with Mode(self):
                owner = getattr(fn, "__self__", fn)
                if isinstance(owner, nn.Module):
                    self.meet(owner)
                result = fn(*args, **kwargs)
            self._note_what_is_left()
        finally:
            self.running, self.returned = False, []
            written = self._undo_unseen_writes()
            self._return_loans()
            self._forget({})
        if written:
            raise Again
        self._brought.bring(self.left)
        return result

    def run(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For rules: one operation, with the rules that apply to it."""
        return run(self, func, args, kwargs)

    def watching(self) -> Mode:
        """For rules: a context in which operations are seen again."""
        return Mode(self)
