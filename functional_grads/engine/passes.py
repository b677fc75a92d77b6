"""One forward pass of a call's function, and backward passes from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from .. import torch_private, trees
from ..errors import Disagreement, NeedsStatistics, Signal, Unsupported, refusable, why_not
from ..interpreter import Batch, Context, DefaultAutogradMode
from ..interpreter.graph import GraphDependencies, nodes_behind, survey
from ..ops import Tape, Weight, name_of
from ..ops.taps import SmallTap, SmallTaps
from ..torch_private import innermost, level_of
from .arguments import Aux
from .call import Call, nested, under_transform
from .memory import SURELY_FREE

T = TypeVar("T")
SEEN = "_seen_by_a_guard"
Result = tuple[list[Tensor], list[Tensor]]
"""The outputs, and the tensors among the aux values."""


class Evaluation:
    """`fn` on one sample, or on the unsplit arguments, as a function of the differentiated leaves:

        outputs, aux = evaluation(*evaluation.primals)

    Args:
        taps: Make factors of the weights' uses. The last primal is then the tape's anchor.
        vmap_safe: Use forms of operations that a `vmap` of either pass can run.
        create_graph: The gradients will be differentiated.
    """

    def __init__(
        self,
        call: Call,
        samples: Sequence[int],
        *,
        taps: bool = False,
        vmap_safe: bool = False,
        create_graph: bool = False,
    ) -> None:
        self.call, self.samples, self.taps = call, samples, taps
        self.vmap_safe, self.create_graph = vmap_safe, create_graph
        self.notes_closed = not create_graph or bool(call.settings.keeps_graph)
        self.tape: Tape | None = None
        self.small: list[SmallTap] = []
        self.ordinary: list[Tensor] = []
        self._ungraphed = False
        self.values = call.arguments.of_samples(samples, not create_graph, self._unseen())
        self.primals = [self.primal(place) for place in call.arguments.wrt]
        if taps:
            self.primals.append(torch.empty((), device="cpu"))

    def _unseen(self) -> Sequence[int]:
        """The arguments that the function only ever gets stand-ins for."""
        return ()

    def primal(self, place: int) -> Tensor:
        """The tensor whose gradient is the rows of one leaf."""
        axis = self.call.arguments.axes[place]
        return self.values[place].squeeze(axis) if isinstance(axis, int) else self.values[place]

    def leaves_for_autograd(self) -> list[Tensor]:
        return [
            t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in self.primals
        ]

    def under_func(self, transformed: Callable[..., T]) -> T:
        """`transformed(*primals)`, for `vjp` or `jacrev` where they stand in for plain autograd.

        Autograd beneath them would keep every activation twice, so it is on only where needed.
        """
        torch_private.require_watchers()
        self._ungraphed = not (self.create_graph or under_transform())
        if self._ungraphed:
            self.primals = [primal.detach() for primal in self.primals]
        self.ordinary = self.primals if under_transform() else self.leaves_for_autograd()
        with torch.no_grad() if self._ungraphed else nullcontext():
            return transformed(*self.ordinary)

    def __call__(self, *leaves: Tensor) -> Result:
        sample = self.samples[0] if self.call.split else None
        with self.open_context(sample):
            outputs, aux = self.run(self.values, leaves)
        return outputs, [tensor.unsqueeze(0) for tensor in aux] if self.call.split else aux

    def open_context(self, sample: int | None) -> Any:
        options = {"vmap_safe": self.vmap_safe, "create_graph": self.create_graph}
        self.context = self.call.context(sample=sample, **options)
        return self.context

    def run(self, values: Sequence[Any], leaves: Sequence[Tensor]) -> Result:
        """One sample's evaluation, on `values` with `leaves` for the differentiated ones."""
        arguments, given = self.call.arguments, list(values)
        for place, leaf in zip(arguments.wrt, leaves, strict=False):
            axis = arguments.axes[place]
            given[place] = leaf.unsqueeze(axis) if isinstance(axis, int) else leaf
        self.tape = self.context.tape = self._tape(given, leaves[-1]) if self.taps else None
        try:
            result, aux = self.evaluate(given)
        finally:
            if self.tape is not None:
                self.tape.close()
        self.aux, self._aux_spec = trees.flatten(aux)
        return self.outputs_of(result), [leaf for leaf in self.aux if isinstance(leaf, Tensor)]

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        if not self.ordinary:
            return self.call.evaluate(self.context, given)
        try:
            return self.evaluate_under(partial(VjpGuard, self.context, self._ungraphed), given)
        except UsesAutograd as use:
            if use.context is not self.context:
                raise
            raise Unsupported(f"`fn` uses `{use.operation}`") from None

    def evaluate_under(self, mode: Callable[[], Any], given: list[Any]) -> tuple[Any, Any]:
        """`evaluate`, with a new `mode()` around each attempt at `fn`."""
        fn = self.call.fn

        def watched(*args: Any, **kwargs: Any) -> Any:
            if isinstance(owner := getattr(fn, "__self__", fn), torch.nn.Module):
                self.context.meet(owner)  # the context sees only this wrapper
            with mode():
                return fn(*args, **kwargs)

        return replace(self.call, fn=watched).evaluate(self.context, given)

    def outputs_of(self, result: Any) -> list[Tensor]:
        return self.call.outputs(result)

    def _tape(self, given: list[Any], anchor: Tensor) -> Tape:
        arguments = self.call.arguments
        shared = [
            (leaf, self.values[place])
            for leaf, place in enumerate(arguments.wrt)
            if arguments.axes[place] is None and not self.values[place].is_complex()
        ]
        # One sample stands for a chunk when memory is measured, and small taps do not grow so.
        batch, small = self.context.batch, None
        if batch is not None and batch.level == 1 and batch.count > 1 and not self.create_graph:
            budget = self.call.budget
            self.small = small = SmallTaps(
                max(budget.workspace, 0 if budget.memory else SURELY_FREE)
            )
        tape = Tape(shared, anchor, small, self.create_graph)
        for leaf, value in shared:
            tape.track(given[arguments.wrt[leaf]], Weight(leaf, value))
        return tape

    def survey(self, outputs: list[Tensor], leaves: Sequence[Tensor]) -> GraphDependencies:
        """Which of `leaves` the outputs reach, and through what."""
        found = self.context.survey(outputs, leaves)
        context = self.context
        foreign = any(not getattr(function, "is_ours", False) for function in found.functions)
        unseen = foreign or context.functions or context.hooks or context.scripted
        if self.ordinary and (unseen or context.failed_at or context.missed_nodes):
            raise Unsupported("`fn` has hooks, custom Functions or scripts, or catches errors")
        if self.ordinary:
            self.note_constants([*outputs, *trees.tensors(self.aux)])
        self.small, found.nodes = [t for t in self.small if t.node in found.nodes], set()
        self.call.findings.reached |= bool(found.reached or self.small)
        return found

    def note_constants(self, results: Iterable[Tensor]) -> None:
        """After a run under a guard: what its constants close over. A transform belongs to its
        thread, so another thread's work would pass for a constant, and is refused."""
        note_ungraphed(self.context, results)
        constants, own = self.context.ungraphed.values(), {t.grad_fn for t in self.ordinary}
        for node in nodes_behind(tensor.grad_fn for tensor in constants):
            leaf = getattr(node, "variable", None)
            if node in own or hasattr(leaf, SEEN) or any(leaf is t for t in self.ordinary):
                raise Unsupported("`fn` does part of its work in another thread")
        if self.notes_closed:
            self.call.findings.close_over(self.context.survey(constants, []).closed)

    def note(self, outputs: list[Tensor], aux: list[Tensor], own: Sequence[Tensor] = ()) -> None:
        """Keep the aux values, and the tensors besides `own` that the result depends on."""
        findings = self.call.findings
        if self.notes_closed and (outputs or aux) and not self._ungraphed:
            found = self.context.survey([*outputs, *aux], [*own, *self.ordinary])
            findings.close_over(found.closed)
        if self.call.has_aux:
            given = iter(aux)
            leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.aux]
            findings.aux.record(self.samples, leaves, self._aux_spec, self.create_graph)
        self.aux = []


class Pass(Evaluation):
    """An evaluation that has run, and `pull`, its vector-Jacobian product.

    Args:
        vjp: `torch.func.vjp`, to differentiate with that. Plain autograd does it otherwise, and
            for a function that `torch.func` cannot follow.

    Attributes:
        dense: The leaves that the outputs reach other than through a tap.
    """

    def __init__(
        self,
        call: Call,
        samples: Sequence[int],
        *,
        vjp: Callable[..., Any] | None = None,
        **options: bool,
    ) -> None:
        super().__init__(call, samples, **options)
        self.pullback: Callable[..., Any] | None = None
        self._watches = True
        try:
            self._forward(vjp)
        except NeedsStatistics:
            record_statistics(call)
            self._forward(vjp)
        self.values = []

    def _unseen(self) -> Sequence[int]:
        return self.call.arguments.wrt

    def _forward(self, vjp: Callable[..., Any] | None) -> None:
        if under_transform():  # there, only `torch.func` may differentiate
            return self._by(torch.func.vjp, *self.primals)
        plain = self.call.flags.plain_autograd or torch_private.saved_tensors_packer() is not None
        if vjp is not None and not plain:
            try:
                return self.under_func(partial(self._by, vjp))
            except (Exception, Unsupported) as error:
                if why_not(error) is None:
                    raise
            self.ordinary, self._ungraphed, self.call.flags.plain_autograd = [], False, True
        self.leaves = self.leaves_for_autograd()
        self.outputs, aux = self._surveyed(*self.leaves)
        if self.notes_closed:
            self.call.findings.close_over(self.found.closed)
        self.note([], aux, self.leaves)

    def _by(self, vjp: Callable[..., Any], *primals: Tensor) -> None:
        self.outputs, self.pullback, aux = vjp(self._surveyed, *primals, has_aux=True)
        self.note(self.outputs, aux)

    def _surveyed(self, *leaves: Tensor) -> Result:
        outputs, aux = self(*leaves)
        self.found = self.survey(outputs, leaves)
        self.reached = [n for n, leaf in enumerate(leaves) if id(leaf) in self.found.reached]
        self.dense = set(self.reached) - {len(self.call.arguments.wrt)}
        tensors = [n for n, leaf in enumerate(self.aux) if isinstance(leaf, Tensor)]
        pairs = zip(tensors, aux, strict=True)
        self.call.findings.aux.differentiable |= {n for n, t in pairs if t.requires_grad}
        return outputs, aux

    def pull(
        self, seeds: Mapping[int, Tensor], keep: bool = True, only: Sequence[int] | None = None
    ) -> dict[int, Tensor]:
        """The leaves' gradients of `Σ (outputs[n] * seeds[n]).sum()`, less what the taps took.

        A leaf whose gradient is zero may be left out. `keep` leaves the graph for further passes.
        """
        wanted = self.reached if only is None else [n for n in self.reached if n in only]
        keep = keep or self.create_graph
        if self.create_graph and self.pullback is None:
            self.found.require_twice_differentiable()
        if not wanted and not self.small:
            return {}
        with self.context, refusable():
            if self.pullback is None:
                watch, self._watches = self._watches and self.context.has_backward_code(), False
                with self._watching_backward_code() if watch else nullcontext():
                    grads = self._by_autograd(seeds, wanted, keep)
            else:
                pairs = enumerate(self.outputs)
                every = [seeds[n] if n in seeds else torch.zeros_like(out) for n, out in pairs]
                graph = self.create_graph and torch.is_grad_enabled()
                grads = dict(enumerate(self.pullback(every, retain_graph=keep, create_graph=graph)))
                grads = {n: grads[n] for n in wanted}
        grads.pop(len(self.call.arguments.wrt), None)  # the anchor's
        return {n: plain_gradient(grad) for n, grad in grads.items()}

    @contextmanager
    def _watching_backward_code(self) -> Iterator[None]:
        """Note the tensors that require grad, and that only a hook or a custom `backward` uses."""
        if self.create_graph or not self.call.autograd_state.grad:
            yield
            return
        graph, used = set(nodes_behind(output.grad_fn for output in self.outputs)), list[Tensor]()

        def note(op: Any, args: Any, kwargs: Any) -> Any:
            operands = trees.operands((args, kwargs))
            used.extend(t for t in operands if t.requires_grad and t.grad_fn not in graph)
            return op(*args, **kwargs)

        with torch_private.OnKernels(note):
            yield
        self.call.findings.close_over(survey(used, self.leaves).closed)

    def _by_autograd(
        self, seeds: Mapping[int, Tensor], wanted: list[int], keep: bool
    ) -> dict[int, Tensor]:
        live = [n for n in seeds if self.outputs[n].requires_grad]
        if not live:
            return {}
        found = torch.autograd.grad(
            [self.outputs[n] for n in live],
            [*(self.leaves[n] for n in wanted), *(GradientEdge(tap.node, 0) for tap in self.small)],  # type: ignore[arg-type]
            [seeds[n] for n in live],
            retain_graph=keep,
            create_graph=self.create_graph,
            allow_unused=True,
        )
        grads = {n: grad for n, grad in zip(wanted, found, strict=False) if grad is not None}
        if self.small and self.tape is not None and self.tape.listener is not None:
            of_taps, found = list[Tensor | None](found[len(wanted) :]), ()
            self.tape.listener.hear_small(self.small, of_taps)
        # A custom backward may run a backward pass of its own, which fills `.grad`.
        for n, leaf in enumerate(self.leaves if self.context.has_backward_code() else ()):
            if leaf.is_leaf and leaf.grad is not None:
                if self.vmap_safe or self.create_graph:
                    raise Unsupported("a custom backward calls `backward` itself")
                grads[n], leaf.grad = grads[n] + leaf.grad if n in grads else leaf.grad, None
        return grads


def plain_gradient(grad: Any) -> Tensor:
    """A dense, whole tensor. Tensor-parallel ranks have the same samples, and each gets the row."""
    grad = grad.full_tensor() if trees.is_dtensor(grad) else grad
    return grad if grad.layout == torch.strided else grad.to_dense()


def record_statistics(call: Call) -> None:
    """The pass over the whole batch that `batch_norm="batch"` takes its statistics from."""
    if any(reduction.needs_independent_samples for reduction in call.reductions):
        call.refuse(
            ValueError,
            'with batch_norm="batch" one sample moves every row, so clipped_sum would not bound '
            'its influence. Pass batch_norm="running" to make_pure, call model.eval(), or use '
            "GroupNorm.",
        )
    arguments = call.arguments
    values = arguments.of_samples(call.samples, detach=True)
    whole = call.as_one_batch()
    _record(whole, whole.context(), lambda context: whole.evaluate(context, values))
    if not whole.rng.used or arguments.obstacle() is not None:
        return

    def side_by_side(context: Context) -> None:
        def one_sample(own: dict[int, Tensor]) -> tuple[()]:
            context.batch = Batch(call.samples, call.rng)
            call.evaluate(context, [own.get(place, value) for place, value in enumerate(values)])
            return ()

        torch.func.vmap(one_sample, randomness=call.rng.under_vmap)(arguments.stacked(values))

    try:  # so that the samples draw the masks that their rows will be made with
        _record(call, call.context(vmap_safe=True), side_by_side)
    except (Exception, Unsupported, Disagreement) as error:
        if not isinstance(error, Disagreement) and why_not(error) is None:
            raise


def _record(call: Call, context: Context, run: Callable[[Context], Any]) -> None:
    statistics = call.statistics
    assert statistics is not None
    before, statistics.recorded, statistics.recording = statistics.recorded, {}, True
    try:
        with context, torch.no_grad():
            run(context)
    except BaseException:
        statistics.recorded = before
        raise
    finally:
        statistics.recording = False


@contextmanager
def stateless(call: Call) -> Iterator[None]:
    """Where a bound needs independent samples: in a function's first call, the first sample must
    give the same result before and after the others have run."""
    watched = nested() or torch_private.dispatch_mode_active() or call.device.type == "meta"
    if not (call.flags.independent and len(call.samples) > 1) or watched or stateless in call.memo:
        yield
        return

    def result_of(sample: int) -> list[Tensor]:
        findings = replace(call.findings, aux=Aux(call.split), closed={})
        with DefaultAutogradMode(), call.budget.limited("one row"):
            return [
                out.detach() for out in Pass(replace(call, findings=findings), [sample]).outputs
            ]

    def require_same() -> None:
        for before, now in zip(first, result_of(0), strict=True):
            slack = max(1e-6, 16 * torch.finfo(before.dtype).eps)
            if not torch.allclose(before, now, rtol=slack, atol=slack * 1e-3, equal_nan=True):
                call.refuse(
                    ValueError,
                    "`fn` gives one sample different results as others go through it, so "
                    "clipped_sum would not bound a sample's influence. If it keeps state, such as "
                    "a running mean, pass that in as a shared argument and update it between "
                    "calls. If it has a generator of its own, draw from torch's global one.",
                )

    first = result_of(0)
    result_of(1)
    require_same()  # already now: under `vmap`, such state would fill with tensors of no use
    yield
    require_same()
    call.memo[stateless] = True


# Keeping a function under `torch.func.vjp` or `jacrev` to what it does in plain autograd.

_OF_AUTOGRAD = frozenset(
    [f"Tensor.{name}" for name in ("data", "grad", "grad_fn", "is_leaf")]
    + ["grad", "backward", "detach_", "requires_grad_", "register_hook", "retain_grad"]
)


class UsesAutograd(Signal):
    """Not `Unsupported`, which a transform inside the function would take for its own."""

    def __init__(self, context: Context, operation: str) -> None:
        self.context, self.operation = context, operation


def mark(varying: list[Tensor]) -> list[Tensor]:
    """Note tensors as made in a guard's sight, as those of TorchScript or an extension are not.

    Another thread drops a transform's wrapper. So the value beneath requires grad, and what such a
    thread makes of it has a graph that leads there.
    """
    for tensor in varying:
        value = innermost(tensor)
        vars(tensor)[SEEN] = vars(value)[SEEN] = value.requires_grad = True
    return varying


def note_ungraphed(context: Context, tensors: Iterable[Tensor]) -> None:
    context.ungraphed.update({id(t): t for t in tensors if level_of(t) == -1 and t.requires_grad})


class VjpGuard(TorchFunctionMode):
    """Refuses a function that uses autograd itself, and keeps constants out of the transform.

    The transform would wrap every result, and a wrapper that a cache or a hook keeps can be
    neither saved nor copied. `ungraphed` says that autograd is off beneath the transform.
    """

    def __init__(self, context: Context, ungraphed: bool) -> None:
        super().__init__()
        self.context, self._ungraphed = context, ungraphed
        self._used: str | None = None

    def __exit__(self, kind: Any, *details: Any) -> None:  # type: ignore[override]
        super().__exit__(kind, *details)
        if self._used and kind is None:  # a bare `except` in the function has swallowed it
            raise UsesAutograd(self.context, self._used)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) in _OF_AUTOGRAD:
            self._used = name
            raise UsesAutograd(self.context, name)
        kwargs, alone = kwargs or {}, torch_private.transform_level() == 1
        with torch_private.without_function_modes():
            operands = self.context.resolve(trees.operands((args, kwargs)))
        if alone and all(level_of(tensor) == -1 for tensor in operands):
            with torch_private.OneLevelDown():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with torch_private.without_function_modes():
            made = [t for t in trees.operands(result) if t.is_floating_point() or t.is_complex()]
            if torch.is_grad_enabled() and name != "detach" and (made or name == "__setitem__"):
                note_ungraphed(self.context, operands)
            if self._ungraphed:
                mark([t for t in made if t.requires_grad and level_of(t) != -1])
            new = type(result) is Tensor and all(result is not tensor for tensor in operands)
            return innermost(result) if alone and new and not result.requires_grad else result
