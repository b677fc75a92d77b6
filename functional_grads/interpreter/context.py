"""The context: one forward pass of the user's function, and the backward passes after it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Retry, Signal, Unsupported, is_out_of_memory, raise_any_interrupt, warn
from . import batch_norm, graph, journal, monkeypatches, wrappers
from .batch import Batch
from .cautions import Cautions, KeyWatch
from .checkpoints import Checkpoints
from .draws import PassDraws, RNGState
from .mode import Mode, run
from .modules import Modules, Scope, TrainingModes, members_of
from .snapshot import bring_back
from .stand_ins import StandIns

_MOST_WRAPPERS = 64
"""A function that builds a new wrapper at every run would never stop starting over."""


class Context:
    """`with Context(...) as context: context.call(fn, args, kwargs)`, and then the backward passes.

    The function's modules and arguments are left as they were. A context may be entered again,
    for more backward passes over the same graph.

    Args:
        autograd_state: The caller's switches. Without it, the current ones are left alone, and
            so are the modules that the function calls directly.
        rng: The call's random state. Without it, draws come from the global generators.
        sample: The one sample that this pass runs, if there is no `batch`.
        vmap_safe: Use forms of operations that work under `vmap` and in forward mode.
        create_graph: Use forms that can be differentiated twice.
        statistics: Given when a batch is split into samples; see `batch_norm`.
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
        self.autograd_state, self.rng, self.statistics = autograd_state, rng, statistics
        self.sample, self.vmap_safe, self._create_graph = sample, vmap_safe, create_graph
        self._under_jvp = create_graph and torch_private.forward_ad_active()
        self.flags = flags or RetryFlags()

        # Its parts.
        self.stand_ins = StandIns(self.flags)
        training = None if autograd_state is None else autograd_state.training
        self.modules = Modules(self.stand_ins, training, split=statistics is not None)
        self.cautions = Cautions(self.flags)
        self.draws: PassDraws | None = None
        self.checkpoints: Checkpoints | None = None
        self._mode: Mode | None = None
        self._signal: Signal | None = None

        # What a route may set.
        self.batch: Batch | None = None
        self.tape: Any = None
        """The `Tape` that takes the weights' factors, or None."""
        self.trace: Deferred | None = None
        self.around_function: Callable[..., Any] | None = None
        """Called as `(function, apply, args, kwargs)` in place of each custom Function."""
        self.around_pure_call: Callable[..., Any] | None = None
        """Called as `(f, params, run)` in place of each pure call. `run()` calls its module."""

        # What the function turned out to do.
        self.functions: list[type[torch.autograd.Function]] = []
        """The custom Functions that were seen to be called; `survey` finds any others."""
        self.hooks: list[str] = []
        """The kinds of backward hook that were attached."""
        self.scripted = False
        """Whether a TorchScript module, whose operations no mode sees, was met."""
        self.looped: set[str] = set()
        """The operations that ran for each sample in turn."""
        self.missed_nodes = False
        """Whether autograd nodes were made unseen, as by a Function that has an alias."""
        self.new_leaves: dict[int, Tensor] = {}
        """The tensors that it made require grad; once it has returned, those that it alone had."""
        self.ungraphed: dict[int, Tensor] = {}
        """The constants that require grad, and that went into operations with no graph."""
        self.reads_strides = False
        self.failed_at: str | None = None
        """An operation that raised an error, which the function caught."""

        self._entries: list[tuple[int, AbstractContextManager[Any]]] = []

    def __enter__(self) -> Context:
        mark = journal.mark()
        try:
            if not _open.contexts:
                _set_switches()
            journal.append(_open.contexts, self)
            self._bring_what_is_left()
            neutral = nullcontext() if self.autograd_state is None else DefaultAutogradMode()
            self._entries.append((mark, neutral))
            neutral.__enter__()
        except BaseException:
            journal.undo_to(mark)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        mark, neutral = self._entries.pop()
        try:
            journal.undo_to(mark)
        finally:
            neutral.__exit__(None, None, None)

    def call(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`fn(*args, **kwargs)`. It starts over whenever `fn` earns a retry flag."""
        state, outer = self.autograd_state, current()
        if self.vmap_safe or self.tape is not None or self.around_function is not None:
            torch_private.require_watchers()
        self.flags.patches |= bool(torch_private.MISSING_WATCHERS)
        self.stand_ins.finds_older = state is not None and state.grad and outer is None
        wanted: set[Hashable] = set()
        while True:
            try:
                with (
                    state.restored() if state and state.autocast else nullcontext(),
                    journal.Block(),
                ):
                    if outer is None:
                        journal.may_start_over()
                    if wanted:
                        journal.claim(wanted)
                    result = self._attempt(fn, args, kwargs or {}, outer)
                break
            except journal.Contended as contended:
                if outer is not None:
                    raise
                wanted |= contended.wanted
            except Retry:
                pass
            if self.tape is not None:
                self.tape.rewind()
        if self.new_leaves:
            self.new_leaves = graph.private_leaves(self.new_leaves, trees.tensors((args, kwargs)))
        self._bring_what_is_left()
        return result

    def _attempt(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, outer: Context | None
    ) -> Any:
        flags, mode = self.flags, self._begin(outer)
        before, patched = torch_private.scripts_run(), flags.patches
        if self.tape is not None and (patched or flags.hooks_tensors):
            self.tape.small = None  # the user's backward code must see each gradient first
        monkeypatches.listen(self, modules=self.autograd_state is not None, patched=patched)
        leaves, spec = trees.flatten((args, kwargs))
        own = [
            self.stand_ins.protect(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves
        ]
        if any(new is not old for new, old in zip(own, leaves, strict=True)):
            args, kwargs = spec.unflatten(own)
        try:
            with mode, flags.key_watch.watching(flags) if flags.key_watch else nullcontext():
                for module in (getattr(fn, "__self__", fn), *flags.wrappers):
                    if isinstance(module, nn.Module):
                        self.meet(module)
                try:
                    result = fn(*args, **kwargs)
                except Exception:
                    if self._signal is None:
                        raise
            if self._signal is not None:  # a bare `except` has swallowed it
                raise self._signal
            mode.look_for_unseen_calls()
        except Exception as error:  # under a transform, torch refuses most of what needs a patch
            raise_any_interrupt(error)
            if self.checkpoints is not None and "saved tensor hooks" in str(error):
                flags.require("inline")
            if patched or is_out_of_memory(error) or isinstance(error, Warning):
                raise
            flags.patches = True
            raise Retry from None
        except Unsupported:
            if mode.nodes != torch_private.visible_nodes():
                flags.require("patches")
            raise
        finally:
            if self.stand_ins.undo_unseen_writes():
                raise Retry
        if ran_scripts := torch_private.scripts_run() != before:
            flags.require("patches")
        self.failed_at, self.missed_nodes = mode.failed_at, mode.missed_nodes
        if self.batch is not None and mode.failed_at is not None:
            raise Unsupported(f"`fn` caught an error from `{mode.failed_at}`")
        self.modules.finish(self.has_backward_code())
        if self.draws is not None:
            self.draws.finish(ran_scripts or mode.missed_nodes)
        self.cautions.after_the_function((result, self.ungraphed), self.stand_ins.parameters)
        return result

    def _begin(self, outer: Context | None) -> Mode:
        journal.record(self._end)
        self._mode = Mode(self, self._under_jvp)
        self.stand_ins.reset(outer.stand_ins.aliases if outer else None, self.batch)
        self.modules.begin()
        self.new_leaves = {}
        if self.rng is not None:
            self.draws = PassDraws(self.rng, self.sample, self.batch is not None)
        if self.batch is not None:
            self.batch.draws = self.draws
        return self._mode

    def _end(self) -> None:
        self.modules.end()
        self.stand_ins.undo_unseen_writes()
        self.stand_ins.reset({}, None)
        self.cautions.reset()
        self.checkpoints = None
        mode, self._mode, self.draws, self._signal = self._mode, None, None, None
        if self.batch is not None:
            self.batch.draws = None
        if mode is not None and mode.constants is not None:
            mode.constants.make_plain()

    def _bring_what_is_left(self) -> None:
        if self.modules.left:
            bring_back(self.modules.met, self.modules.left)

    # Module calls

    def open(self, scope: Scope, fills_parameters: bool = True) -> None:
        """Start a module's call."""
        self.modules.open(scope, fills_parameters)
        given = map(torch_private.innermost, scope.own.values())
        if self.vmap_safe and any(type(t).__name__ == "DTensor" for t in given):
            raise Unsupported("its weights are DTensors, whose layers cannot run under `vmap`")
        for script in scope.scripts:
            self.scripted = self.flags.patches = True
            self.flags.require("writes_anywhere")  # its writes cannot be seen
            if self.statistics and "BatchNorm" in script.original_name:
                batch_norm.use_running_statistics(script, self.modules)
            if self.flags.independent and "BatchNorm" in script.original_name and script.training:
                raise batch_norm.unbounded(script, self.modules)
            wrappers.check_calls(self, script, script.original_name)

    def meet(self, module: nn.Module) -> Scope | None:
        """Take charge of a module that the function closes over, unless it is being called."""
        modules = self.modules
        modules.last = module
        if id(module) in modules.inside:
            return None
        self.open(
            scope := Scope(module, members_of(module), None, modules.batch_norm, self.stand_ins)
        )
        return scope

    def before_direct_call(self, module: nn.Module, inputs: list[Any]) -> None:
        """Take charge of a module for the length of a call that does not go through `f`."""
        if not self.modules.scopes:
            self.stand_ins.protect_inputs(inputs)
        if wrappers.has_forward_replaced(module, self.statistics is not None):
            known = self.flags.wrappers
            if len(known) < _MOST_WRAPPERS and module not in known:
                known.append(module)
                raise Retry  # torch has already looked its `forward` up
        scope = self.meet(module)
        assert scope is not None

        def after(called: nn.Module, *_: Any) -> None:
            if called is module:  # and not a copy of it
                handle.remove()
                self.modules.close(scope, self.has_backward_code())

        # A global hook would run before the module's own. A script's class refuses hooks.
        handle = nn.Module.register_forward_hook(module, after, always_call=True)

    # For routes

    def resolve(self, values: Any) -> Any:
        """An operation's arguments, with stand-ins for the tensors that have them."""
        return self.stand_ins.resolve(values)

    def passing(self, signal: BaseException | None) -> None:
        """Remember a `Signal` that is about to unwind the user's code, which may swallow it."""
        if isinstance(signal, Signal) and self._signal is None and self._mode is not None:
            self._signal = signal

    def has_backward_code(self) -> bool:
        """Whether code of the user's may run in the backward pass."""
        missed = self.missed_nodes if self._mode is None else self._mode.missed_nodes
        return bool(self.hooks or self.functions or missed)

    def survey(self, outputs: Iterable[Tensor], own: Iterable[Tensor]) -> graph.GraphDependencies:
        """What `outputs` depend on: which of the route's `own` leaves, and what else."""
        own, older = list(own), self.stand_ins.older
        if older and graph.survey(older.values(), own, {}).reached:
            older.clear()  # `fn` ran part of its work in a thread, which numbers nodes anew
        found = graph.survey(outputs, own, older)
        found.closed = [tensor for tensor in found.closed if id(tensor) not in self.new_leaves]
        if self.hooks or not all(getattr(f, "is_ours", False) for f in found.functions):
            found.closed += self.modules.trainable.values()  # backward code may read any of them
        return found

    # For rules

    @property
    def create_graph(self) -> bool:
        return self._create_graph or self.flags.differentiates

    @property
    def one_sample(self) -> bool:
        """Whether the function sees one-sample batches."""
        return self.statistics is not None and (self.batch is not None or self.sample is not None)

    def own_batch(self) -> Batch | None:
        """`batch`, unless the function has opened a transform of its own above it."""
        batch = self.batch
        return batch if batch is not None and batch.is_innermost() else None

    def at_own_level(self) -> bool:
        """Whether the innermost transform is ours. One that the function has opened above it would
        use a weight again, unseen."""
        ours = self.tape if self.batch is None else self.batch
        return torch_private.transform_level() == (None if ours is None else ours.level)

    def run(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One operation, with the rules that apply to it."""
        return run(self, func, args, kwargs)

    def watching(self) -> AbstractContextManager[Any]:
        """While a rule runs, operations go unseen. In this block they are seen again."""
        assert self._mode is not None
        return self._mode

    def before_write(self, target: Tensor) -> None:
        self.stand_ins.before_write(target)
        if self.checkpoints is not None:
            self.checkpoints.before_write(target)
        if self.trace is not None:
            self.trace.before_write(target)

    def freeze(self, tensors: Iterable[Tensor], what: str) -> None:
        self.stand_ins.freeze(tensors, what)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        self.stand_ins.redirect(old, new)

    def random(
        self,
        like: Tensor,
        shape: Sequence[int],
        bits: torch.dtype,
        shaped: Callable[[Tensor], Tensor],
    ) -> Tensor | None:
        """The pointwise function `shaped` of uniform int32 or int64 `bits`, from each sample's own
        stream, on the device of `like`. None where the function is to get torch's own draws."""
        draws, batch = self.draws, self.own_batch()
        if draws is None or not draws.is_own_level() or 0 in shape:
            return None
        if batch is not None:
            drawn = draws.from_bits(batch.samples, shape, like.device, bits, shaped)
            return None if drawn is None else batch.wrap(drawn)
        if (sample := draws.sample) is None:
            return None
        drawn = draws.from_bits(range(sample, sample + 1), shape, like.device, bits, shaped)
        return None if drawn is None else drawn[0]

    def batch_statistics(
        self, input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, affine: bool
    ) -> tuple[Tensor, Tensor] | None:
        """For a `batch_norm` in training mode, the constant mean and variance to use in place of
        its input's. None leaves it as it is. `affine` says that it has Parameters of its own."""
        if self.statistics is None and not (self.flags.independent and len(input) > 1):
            return None
        running = running_mean, running_var
        return batch_norm.constant_statistics(
            self.statistics, self.modules, self.own_batch(), input, running, affine
        )

    def require_plain_double_backward(self, operation: str) -> None:
        """Only plain autograd differentiates this operation's gradient rightly."""
        self.flags.only_plainly = True
        if self.create_graph and self.vmap_safe and self.batch is None:
            raise Unsupported(f"only plain autograd differentiates the gradient of `{operation}`")


class Deferred(Protocol):
    """The hook for an accelerator that runs the function's operations later, or never."""

    def before_write(self, target: Tensor) -> None: ...

    def give_up(self, reason: str) -> NoReturn: ...


@dataclass
class RetryFlags:
    """What a function has shown that it needs. It is run again with each flag that it earns.

    The passes of one call share these, so they learn each need only once.
    """

    written: set[int] = field(default_factory=set)
    """The user's tensors that it writes to and gets copies of, numbered as they are met."""
    retries_for_writes: int = 0
    writes_anywhere: bool = False
    writes_inputs: bool = False
    """Whether a module writes to its input, which may be a tensor that the function closes over."""
    spread: set[torch.dtype] = field(default_factory=set)
    """The dtypes of new tensors that it fills with each sample's values."""
    differentiates: bool = False
    """Whether it takes gradients itself, whose use of a weight no tap would see."""
    hooks_tensors: bool = False
    """Whether it registers hooks on tensors. A small tap would miss their effect."""
    only_plainly: bool = False
    """Whether it has a kernel whose gradient only plain double backward differentiates rightly."""
    inference: bool = False
    """Whether it uses tensors made in inference mode, which autograd may save only as copies."""
    patches: bool = False
    """Whether it makes calls that only `monkeypatches` can see."""
    inline: bool = False
    """Whether its checkpoints must run straight through, since it uses `torch.func` inside one."""
    plain_autograd: bool = False
    """Whether it cannot run under `torch.func.vjp`."""
    independent: bool = False
    """Whether a reduction needs each row to depend on one sample alone. The engine sets it."""
    wrappers: list[nn.Module] = field(default_factory=list)
    """Modules that it calls directly, and whose `forward` must be replaced before the call."""
    key_watch: KeyWatch | None = None
    """What is to look, in its next run, for dicts that are keyed by weights."""
    cautions: list[str] = field(default_factory=list)
    """The ways in which its gradients may not be what the user means."""

    def require(self, flag: str) -> None:
        """Start over with a flag set, unless it already is."""
        if not getattr(self, flag):
            setattr(self, flag, True)
            raise Retry from None

    def caution(self, message: str, warned: set[str]) -> None:
        """Record a message for `check`, and warn of it unless it is among the `warned`."""
        if message in self.cautions:
            return
        self.cautions.append(message)
        if message not in warned:
            warn(message)
            warned.add(message)


class AutogradState:
    """Autocast, grad mode and the modules' train/eval modes, as they were when a call began."""

    def __init__(self) -> None:
        self.grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        self.autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in torch_private.autocasting()
        }
        # Filled as modules are met. A pass that comes later, for a stream or for the backward
        # pass of a result, then runs the same function whatever has been switched since.
        self.training: TrainingModes = {}

    def modules(self) -> list[nn.Module]:
        """The modules that the call has met."""
        return list({id(module): module for module, _ in self.training.values()}.values())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A block under the caller's autocast, less its cache, which would keep weights alive."""
        with ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield


class DefaultAutogradMode:
    """A block for our own arithmetic: no autocast or inference mode, and grad mode as given."""

    def __init__(self, grad: bool = True) -> None:
        self.grad = grad

    def __enter__(self) -> None:
        self.stack = None
        inference, autocast = torch.is_inference_mode_enabled(), torch_private.autocasting()
        if inference or autocast or torch.is_grad_enabled() != self.grad:
            self.stack = ExitStack()
            if inference:
                self.stack.enter_context(torch.inference_mode(False))
            self.stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind in autocast:
                self.stack.enter_context(torch.autocast(kind, enabled=False))

    def __exit__(self, *_: object) -> None:
        if self.stack is not None:
            self.stack.close()


class _Open(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Context] = []


_open = _Open()


def current() -> Context | None:
    """The context whose function this thread is running."""
    for context in reversed(_open.contexts):
        if context.modules.running:
            return context
    return None


def innermost() -> Context | None:
    """The context that this thread opened last."""
    return _open.contexts[-1] if _open.contexts else None


def _set_switches() -> None:
    """Set torch's switches for a transform: in this thread alone, until the journal is undone."""
    monkeypatches.run_compiled_code_eagerly()
    # An optimised script keeps the derivative that it was first profiled with.
    journal.record(torch_private.optimise_scripts, torch_private.is_optimising_scripts())
    torch_private.optimise_scripts(False)
    # Backward passes stay in this thread, which has the claims and the journal.
    threads = torch.autograd.set_multithreading_enabled
    journal.record(threads, torch.autograd.is_multithreading_enabled())
    threads(False)
