"""The sandbox: one forward pass of the user's function, and the backward passes after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Again, Unsupported
from . import batch_norm, intercept
from .autograd_state import AutogradState, Neutral
from .guard import RetryFlags
from .lender import Lender
from .mode import Mode, run
from .rng import RNGState
from .snapshot import Snapshot

if TYPE_CHECKING:
    from ..ops import Tape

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


class Context(Lender):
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
        autograd_state: AutogradState | None = None,
        rng: RNGState | None = None,
        *,
        flags: RetryFlags | None = None,
        sample: int | None = None,
        vmap_safe: bool = False,
        create_graph: bool = False,
        statistics: batch_norm.Statistics | None = None,
    ) -> None:
        super().__init__(flags or RetryFlags(), autograd_state, statistics)
        self.rng, self.sample, self.vmap_safe, self._create_graph = (
            rng,
            sample,
            vmap_safe,
            create_graph,
        )
        self.tape: Tape | None = None
        self.around_function: Callable[..., Any] | None = None
        """If set, called as `(function, apply, args, kwargs)` in place of each of those."""
        self.reads_strides = False
        self.under_jvp = create_graph and torch_private.forward_ad_active()
        self.looped: set[str] = set()
        self.failed_at: str | None = None
        self.calls: dict[int, int] = {}

    @property
    def create_graph(self) -> bool:
        return self._create_graph or self.flags.differentiates

    def __enter__(self) -> Context:
        self._switches = intercept.Switches().__enter__()
        self._neutral = None if self.autograd_state is None else Neutral()
        if self._neutral is not None:
            self._neutral.__enter__()
        intercept.OPEN.contexts.append(self)
        self._brought = Snapshot()
        self._brought.bring(self.left)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._return_loans()
            self._brought.restore()
        finally:
            intercept.OPEN.contexts.pop()
            if self._neutral is not None:
                self._neutral.__exit__()
            self._switches.__exit__()

    def call(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`fn(*args, **kwargs)`. It starts over if `fn` turns out to need copies of its tensors."""
        rng, autograd_state = self.rng, self.autograd_state
        self._watch = (
            autograd_state is not None and autograd_state.grad and intercept.current() is None
        )
        idle = self.batch is not None and self.batch.separate_draws
        with (
            rng.replay(self.sample, idle) if rng else nullcontext(),
            autograd_state.restored()
            if autograd_state and autograd_state.autocast
            else nullcontext(),
        ):
            while True:
                try:
                    result = self._attempt(fn, args, kwargs or {})
                    break
                except Again:
                    if rng is not None:
                        rng.rewind()
                    if self.batch is not None:
                        self.batch.streams.clear()
                    if self.tape is not None:
                        self.tape.rewind()
            if self.batch is not None:
                if self.failed_at is not None:
                    raise Unsupported(f"`fn` caught an error from `{self.failed_at}`")
                if self.batch.separate_draws and self.batch.rng.shared_draw_made():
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

    @property
    def one_sample(self) -> bool:
        return self.statistics is not None and (self.batch is not None or self.sample is not None)

    def dropout_mask(self, like: Tensor, p: float) -> Tensor | None:
        batch, rng = self.own_batch(), self.rng
        if rng is None or rng.randomness != "different":
            return None
        if batch is None:
            if self.sample is None or rng.reseeded(self.sample):  # it wants torch's very masks
                return None
            return like.new_empty(like.shape).bernoulli_(1 - p)
        with torch_private.OneLevelDown():
            masks = torch.empty(batch.count, *like.shape, dtype=like.dtype, device=like.device)
            for own, generator in zip(masks, batch.generators(like.device), strict=True):
                own.bernoulli_(1 - p, generator=generator)
        return batch.wrap(masks)

    def batch_statistics(
        self, input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, affine: bool
    ) -> tuple[Tensor, Tensor] | None:
        return batch_norm.constant_statistics(self, input, running_mean, running_var, affine)

    def require_plain_double_backward(self, operation: str) -> None:
        """Leave a pixel Jacobian that is to be differentiated to the loop."""
        self.flags.only_plainly = True
        if self.create_graph and self.vmap_safe and self.batch is None:
            raise Unsupported(f"only plain autograd differentiates the gradient of `{operation}`")
