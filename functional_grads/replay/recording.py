"""One recording: how it is made, which calls it serves, and its replay.

The work runs twice. The first run fills its caches, and the second is recorded. The replay must
then give what the first run gave, or it is not used.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha, mkldnn, opt_einsum

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.check import relative_error
from ..engine.recompute import verifies
from ..interpreter import AutogradState, DefaultAutogradMode, RNGState, journal
from .dry_run import Constant, DryRun
from .program import Program, Replay
from .recorder import (
    AsCompiled,
    Draws,
    HiddenReads,
    Recorder,
    TrialRNG,
    Unrecordable,
    Value,
    precision_switches,
)
from .transcript import PLAIN, Invocation, Transcript, Watch, attention_switches

# Work that may be recorded: what picks its recordings, and runs of it that leave no trace.

Work = Callable[[Any, Any, Any, Callable[[Call], Call]], Any]
"""`work(transform, args, kwargs, prepared)` gives a tree of tensors, from `prepared(its call)`."""
_SAMPLED = 4096


class Request(Invocation):
    """`work` on an invocation, under the caller's switches and from a random state.

    Args:
        name: With the invocation, it says all that `work` computes.
        call: The invocation's call, if it has been bound.
    """

    def __init__(
        self,
        name: Hashable,
        work: Work,
        transform: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        call: Call | None = None,
    ) -> None:
        super().__init__(transform, args, kwargs)
        self.name, self.work = name, work
        self.state = AutogradState() if call is None else call.autograd_state
        self.keeps_rows = call is not None and name != "result" and call.findings.outputs is None
        """Whether its recording is to keep what the call notes of its rows."""
        if call is not None:
            self.rng = call.rng
        self.outline += name, self.state.grad, *self.state.autocast.items(), switches()

    @cached_property
    def key(self) -> Hashable:
        """Equal for requests that the same kernels serve, if the functions do the same."""
        return self.outline, *described(self.tensors)

    @cached_property
    def rng(self) -> RNGState:
        return RNGState({tensor.device for tensor in self.tensors})


class Trial:
    """A run of a request that moves no generator and shows no progress.

    Attributes:
        call: The call that it ran.
        keeps_graph: That setting of the call.
        slow: The warnings of a slow route, which it holds back.
    """

    def __init__(self, request: Request, earlier: Trial | None = None) -> None:
        self.slow: list[str] = []
        self._request, self.rng = request, TrialRNG(request.rng)
        self.keeps_graph: bool | None = False
        self._learnt: dict[str, Any] = {}
        if earlier is not None:  # so that it need not start over, or measure again
            self._learnt = {"flags": earlier.call.flags, "measured": earlier.call.measured}
            self.rng.drawn |= earlier.rng.drawn
            self.keeps_graph = earlier.keeps_graph

    def run(self, tensors: Sequence[Tensor] = (), functions: Sequence[Any] = ()) -> Any:
        """The work's result, with these in place of the request's own if they are given."""
        request, token = self._request, verifies.set(False)
        try:
            given = request.rebuilt(tensors or request.tensors, functions or request.functions)
            with DefaultAutogradMode(request.state.grad), request.state.restored():
                return request.work(*given, self._prepared)
        finally:
            verifies.reset(token)

    def _prepared(self, call: Call) -> Call:
        self.rng.randomness = call.rng.randomness
        settings = replace(
            call.settings, progress=False, keeps_graph=self.keeps_graph, warn=self.slow.append
        )
        self.call = replace(call, rng=self.rng, settings=settings, **self._learnt)
        return self.call


def alias(tensor: Tensor) -> Tensor:
    """An argument may be another one too, or be closed over, and at the next call not be."""
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor.detach()


# What kernels are chosen by


def described(tensors: Iterable[Tensor]) -> list[Hashable]:
    return [
        (
            type(t),
            t.dtype,
            t.device,
            t.requires_grad,
            (t.shape, t.stride(), t.is_conj(), t.is_neg())
            if trees.is_dense(t)
            else (t.layout, t.is_nested or t.shape),
        )
        for t in tensors
    ]


class Like:
    """A test of whether tensors are `described` as some others were. It soon takes one C call."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._described = described(tensors)
        self._quick: Callable[..., bool] | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if self._quick is not None and self._quick(*tensors):
            return True
        if described(tensors) != self._described:
            return False
        if all(map(trees.is_dense, tensors)):
            self._quick = torch_private.alike(list(tensors))
        return True


def switches() -> Hashable:
    """Those of torch's that decide which kernels a call runs, or how their results are laid out."""
    modes, cudnn = torch_private.function_modes(), torch.backends.cudnn
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch_private.saved_tensors_packer(),
        (torch.get_default_device(), *map(type, modes)) if modes else None,
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        (mkldnn.enabled, cudnn.enabled, cudnn.deterministic, cudnn.benchmark),  # type: ignore[attr-defined]
        (mha.get_fastpath_enabled(), opt_einsum.enabled, opt_einsum.strategy),
        (attention_switches(), *torch_private.attention_order()),
        precision_switches(),
    )


# Comparing results


def digest(result: Any) -> list[Tensor]:
    """Some entries of each tensor, so that two results need not be held at once."""
    dense = (
        t if t.layout == torch.strided else t.to_sparse_coo().coalesce().values()
        for t in trees.tensors(result)
    )
    return [t.detach().flatten()[:: t.numel() // _SAMPLED | 1].clone() for t in dense]


def difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    same = [t.shape for t in ours] == [t.shape for t in theirs]
    return relative_error(ours, theirs) if same else float("inf")


def tolerance(dtypes: Iterable[torch.dtype | None]) -> float:
    """Between two runs in these dtypes. Some kernels add up in any order."""
    eps = max((torch.finfo(d).eps for d in dtypes if d and d.is_floating_point), default=0.0)
    return 1e-6 if eps < 1e-10 else 1e-3 if eps < 1e-4 else 0.15


STATIC = PLAIN | {trees.Spec}
"""What a result may hold besides tensors."""


class Take:
    """A run of a request under the recorder, on aliases of its tensors.

    Attributes:
        given: The values of those aliases, and then of the `others` that it was made with.
    """

    def __init__(self, request: Request, first: Trial, others: Sequence[Tensor] = ()) -> None:
        self.aliases, self.trial = list(map(alias, request.tensors)), Trial(request, first)
        recorder = self.recorder = Recorder([*self.aliases, *others, self.trial.rng.counter])
        *self.given, counter = recorder.inputs
        self.trial.rng.recorder = recorder
        self.draws = recorder.around_draw = Draws(self.trial.rng)
        self.random = counter, self.draws.rng
        self._rng, self._memory = request.rng, first.call.settings.memory

    @contextmanager
    def recording(self) -> Iterator[None]:
        recorder, reads = self.recorder, HiddenReads(self.recorder)
        scripts = torch_private.scripts_run()
        try:
            with journal.Block(), torch.autograd.set_multithreading_enabled(False), reads, recorder:
                reads.start_profile()
                yield
        except (RuntimeError, TypeError) as error:  # which the first run did not raise
            raise Unrecordable(recorder.refusal or f"recording it raised {error!r:.200}") from None
        if torch_private.scripts_run() != scripts:
            recorder.refuse("it runs TorchScript, which hides what it reads")
        if recorder.refusal is not None:
            raise Unrecordable(recorder.refusal)

    def outputs(self, result: Any) -> list[Value]:
        """The values of a result's tensors, and of the state that it leaves torch's generator."""
        values, after = map(self.recorder.value_of, trees.tensors(result)), self.trial.rng.after
        return [*values, *([self.draws.end(after["torch"])] if after and "torch" in after else [])]

    def survivors(self) -> dict[Value, Tensor]:
        """At its end: the other tensors that it read. One that has died was made unseen."""
        del self.trial.call, self.trial.rng.seed
        gc.collect(1)
        found = {value: reference() for value, reference in self.recorder.loose.items()}
        return {value: tensor for value, tensor in found.items() if tensor is not None}

    def verified(
        self,
        program: Program,
        given: Sequence[Value],
        inputs: Sequence[Any],
        expected: list[Tensor],
        backend: Any,
    ) -> Replay:
        """The program's fastest replay whose first outputs for `inputs` have this `digest`."""

        def is_right(replay: Replay) -> bool:
            if (found := replay(inputs, self._rng)) is None:
                return False
            return difference(digest(found[: len(expected)]), expected) <= tolerance(replay.dtypes)

        replay = Replay(program, given, self.random)
        try:
            if not is_right(replay):
                raise Unrecordable("it gives other values at each run, from state of its own")
        except RuntimeError as error:
            raise Unrecordable(f"its replay raised {error!r:.200}") from None
        return replay.accelerated(program, backend, self._memory, is_right)


class Recording:
    """A request's replay, or the `refusal` that says why it has none.

    A replay's *inputs* are the request's tensors, and then all the others that its kernels read.

    Attributes:
        modes: The modules that the work calls, as `AutogradState.training` has them.
        differentiable: The outputs that have a graph in an eager call.
        closed: The places of the inputs, other than the request's, that those may depend on.
        passes: Once they have been differentiated: a replay of both passes (see `backward`).
    """

    passes: Any = None
    _shared_weights: bool | None = None

    def __init__(self, request: Request, backend: Any, frozen: bool) -> None:
        self.refusal: str | None = None
        self.backend, self._as_compiled = backend, AsCompiled()
        self._checks = not frozen or bool(request.objects)
        first = Trial(request)
        expected, call = digest(first.run()), first.call
        self.modes, self.randomness = call.autograd_state.training, call.rng.randomness
        self.couples = call.statistics is not None and call.statistics.recorded is not None
        self.slow = first.slow
        self.reached, self.aux = call.findings.reached, call.findings.aux.spec
        self.rows = call.findings.outputs if request.keeps_rows else None
        try:
            if first.rng.sets_torch:
                raise Unrecordable("it seeds torch's generator")
            if first.rng.drawn - {"torch"}:
                raise Unrecordable("it draws random numbers outside torch")
            try:
                self._record(request, first, expected)
            except Unrecordable:
                if not self._as_compiled.was_asked:
                    raise
                self._as_compiled.active = False
                self._record(request, first, expected)
        except Unrecordable as refusal:
            self.refusal = str(refusal)

    # Which calls it serves

    def inputs(self, request: Request) -> list[Any] | None:
        """A replay's inputs, if the functions still do what they did."""
        if self.refusal is not None:  # it may be recordable in another mode
            return [] if all(m.training == mode for m, mode in self.modes.values()) else None
        others = self._others
        if self._checks:
            with self.as_compiled():
                if not (dry_run := DryRun()).passes(self._transcripts, request):
                    return None
            others = [dry_run.bound.get(v, t) for v, t in zip(self._values, others, strict=True)]
            if dry_run.weights and self._has_old_weights(dry_run.weights, request.tensors + others):
                return None
        return request.tensors + others if self._like(others) else None

    def _has_old_weights(self, weights: list[Tensor], inputs: list[Tensor]) -> bool:
        """Whether `params` have ceased to share their module's storage. An eager call warns."""
        shared = {*map(torch_private.storage_id, weights)} <= {
            *map(torch_private.storage_id, inputs)
        }
        self._shared_weights = shared if self._shared_weights is None else self._shared_weights
        return self._shared_weights and not shared

    def as_compiled(self) -> AsCompiled:
        """A block in which the functions are told what they were told as they were recorded."""
        block = AsCompiled()
        block.active = self._as_compiled.active and self._as_compiled.was_asked
        return block

    # Its replay

    def outputs(self, replay: Replay, inputs: list[Any], request: Request) -> list[Any] | None:
        """None if a guard fails. The request's random state is left ready for its `commit`."""
        rng: RNGState | None = request.rng if self.draws else None
        if (found := replay(inputs, rng)) is not None and rng is not None:
            rng.after = {"torch": found.pop(self.count).state} if self._leaves_state else {}
        return found

    def result(self, outputs: list[Tensor]) -> Any:
        own = iter(outputs)
        return self._spec.unflatten([next(own) if x is Tensor else x for x in self._leaves])

    # Making it

    def _record(self, request: Request, first: Trial, expected: list[Tensor]) -> None:
        take = Take(request, first)
        recorder, rng, noted = take.recorder, take.trial.rng, set[Value]()

        def note(tensor: Tensor) -> Value | Constant:
            if (value := recorder.value_of(tensor)) in recorder.loose:
                noted.add(value)
                return value
            with recorder.pause():
                return Constant.of(tensor)

        watch = Watch(request, note, take.aliases)
        with take.recording(), self._as_compiled:
            result = take.trial.run(take.aliases, watch.functions if self._checks else ())
        outputs = take.outputs(result)
        self._describe(result)
        del result
        others = take.survivors()
        self.draws, self._leaves_state = rng.used, "torch" in (rng.after or {})
        self.is_foreign, self._transcripts = recorder.foreign, list[Transcript](watch.transcripts)
        given = [*take.given, *others]
        program = Program(recorder, recorder.steps, [*given, *take.random], outputs)
        if self._checks:
            _require_plain_sight(watch, recorder, [*request.tensors, *others.values()])

        read = {value for step in recorder.steps for value in step.reads()}
        pairs = enumerate(others.items(), len(request.tensors))
        self.closed = [n for n, (value, tensor) in pairs if value in read and tensor.requires_grad]
        self._like, self._values = Like(list(others.values())), list(others)
        self._others: list[Any] = [None if v in noted else t for v, t in others.items()]
        if not noted <= others.keys() or (inputs := self.inputs(request)) is None:
            raise Unrecordable(
                "a dry run cannot follow it: it does something else at each run, as with a "
                "generator or a counter, or does it unseen, as in an autograd.Function"
            )
        self.replay = take.verified(program, given, inputs, expected, self.backend)

    def _describe(self, result: Any) -> None:
        leaves, self._spec = trees.flatten(result)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for leaf in self._leaves:
            if leaf is not Tensor and type(leaf) not in STATIC:
                raise Unrecordable(f"its result holds a {type(leaf).__name__}, which is no pytree")
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.count = len(tensors)
        self.differentiable = [n for n, tensor in enumerate(tensors) if tensor.requires_grad]


def _require_plain_sight(watch: Watch, recorder: Recorder, tensors: Sequence[Tensor]) -> None:
    """Refuse a call that runs Python which a dry run would not, or that needs real values."""
    if watch.obstacle is not None:
        raise Unrecordable(watch.obstacle)
    if recorder.foreign is not None:
        raise Unrecordable(f"it calls `{recorder.foreign}`, whose gradient a dry run cannot see")
    for kind in set(map(type, tensors)) - {Tensor, nn.Parameter}:
        raise Unrecordable(f"it computes with a {kind.__name__}, which has code of its own")
    if watch.keeps_tensors():
        raise Unrecordable("it keeps a tensor that it computes")
