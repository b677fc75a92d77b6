"""Making a replay's outputs differentiable.

The first backward pass runs the work again, eagerly, and differentiates it. It then records the two
passes together. From then on a replay saves what its backward pass reads, as autograd would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.recompute import ending_at
from ..interpreter import DefaultAutogradMode, ModuleState, restoring
from .program import Program, Replay, without_dead_steps
from .recorder import Unrecordable, Value, can_profile
from .recording import Recording, Request, Take, Trial, alias, difference, digest, tolerance

Grads = list[Tensor | None]


@dataclass
class Passes:
    """A forward replay that gives saved values after its outputs, and its backward replay."""

    forward: Replay
    backward: Replay
    cached: list[Tensor]
    """Further inputs of both, which the forward pass alone had not read."""
    reads: list[int]
    """The places of the inputs that the backward pass reads."""
    reached: list[bool]
    """For each of the request's tensors and the closed-over ones, whether it has a gradient."""


def differentiable(
    outputs: list[Any], request: Request, recording: Recording, inputs: list[Tensor], passes: Any
) -> list[Tensor]:
    """The outputs with a graph. If `passes` made them, they are followed by its saved values."""
    outputs, saved = outputs[: recording.count], outputs[recording.count :]
    places, closed = recording.differentiable, [inputs[place] for place in recording.closed]
    with DefaultAutogradMode():
        values = [outputs[n] for n in places]
        backward = _Backward(request, recording, inputs, passes, digest(values))
        attached = _Replayed.apply((backward, values, saved), *request.tensors, *closed)
    by_place = dict(zip(places, attached, strict=True))
    return [by_place.get(place, output) for place, output in enumerate(outputs)]


class _Replayed(torch.autograd.Function):
    is_ours = True

    @staticmethod
    def forward(ctx: Any, note: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        backward, values, saved = note
        read = [backward.inputs[place] for place in backward.passes.reads] if saved else []
        ctx.backward_pass, ctx.saved = (
            backward,
            [Tensor if torch.is_tensor(x) else x for x in saved],
        )
        # The inputs are saved only so that autograd refuses one that has been changed in place.
        watched = [tensor for tensor in (*tensors, *read) if not tensor.is_inference()]
        ctx.save_for_backward(*filter(torch.is_tensor, saved), *watched)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        saved = [next(tensors) if x is Tensor else x for x in ctx.saved]
        return None, *ctx.backward_pass.gradients(cotangents, saved)


class _Backward:
    """The backward pass of one replay."""

    def __init__(
        self,
        request: Request,
        recording: Recording,
        inputs: list[Tensor],
        passes: Passes | None,
        values: list[Tensor],
    ) -> None:
        self.request, self.recording, self.inputs = request, recording, inputs
        self.passes, self.values = passes, values
        self.modules = ModuleState({id(own): own for own, _ in recording.modes.values()}.values())

    def gradients(self, cotangents: Sequence[Tensor], saved: list[Any]) -> Grads:
        request, recording, passes = self.request, self.recording, self.passes
        create_graph = torch.is_grad_enabled()
        is_plain = not create_graph and all(map(is_ordinary, cotangents))
        if is_plain:
            cotangents = [c.resolve_conj().resolve_neg().contiguous() for c in cotangents]
        if is_plain and passes is not None:
            inputs = [*self.inputs, *cotangents, *passes.cached, *saved]
            if (
                found := passes.backward(inputs, request.rng if recording.draws else None)
            ) is not None:
                return [found.pop(0) if reached else None for reached in passes.reached]
        with restoring(), DefaultAutogradMode():
            with self.modules.restored():
                if recording.inputs(request) is None:
                    raise _changed()
                own = [t.view_as(t) if create_graph else alias(t) for t in request.tensors]
                grads = self._through(Trial(request), own, cotangents, create_graph, self._same)
            if is_plain and recording.passes is None and can_profile() and self._is_current():
                recording.passes = False
                with suppress(Unrecordable):
                    recording.passes = self._recorded(list(map(alias, cotangents)))
        return grads

    def _through(
        self,
        trial: Trial,
        own: list[Tensor],
        cotangents: Sequence[Tensor],
        create_graph: bool,
        between: Callable[[Any], None],
    ) -> Grads:
        """Both passes, eagerly, on `own` for the request's tensors. `between` gets the result."""
        between(result := trial.run(own))
        found = trees.tensors(result)
        outputs = [found[n] for n in self.recording.differentiable]
        tensors = [*own, *(self.inputs[place] for place in self.recording.closed)]
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        with ending_at(own):  # which may come from a closed-over tensor, in the caller's graph
            options = {"create_graph": create_graph, "allow_unused": True}
            grads = iter(torch.autograd.grad(outputs, wanted, cotangents, **options))  # type: ignore[arg-type]
        return [next(grads) if tensor.requires_grad else None for tensor in tensors]

    def _same(self, result: Any) -> None:
        found = trees.tensors(result)
        again = digest([found[n] for n in self.recording.differentiable])
        same_kernels = self.passes is None and self.recording.backend is None
        slack = tolerance(self.recording.replay.dtypes) / (30 if same_kernels else 1)
        if not difference(again, self.values) <= slack:
            raise _changed()

    def _is_current(self) -> bool:
        """Whether a run now, on the modules as they are, would read this replay's very inputs."""
        now, others = self.recording.inputs(self.request), self.inputs[len(self.request.tensors) :]
        same = now is not None and list(map(id, now)) == list(map(id, self.inputs))
        return same and len(set(map(id, others))) == len(others)

    def _recorded(self, cotangents: Sequence[Tensor]) -> Passes:
        request, recording, results = self.request, self.recording, list[Tensor]()
        first, own = Trial(request), list(map(alias, request.tensors))
        first.keeps_graph = None  # the pass that has just run has shown whether the graph fits
        expected = digest(
            self._through(first, own, cotangents, False, lambda own: results.extend(digest(own)))
        )
        take = Take(request, first, [*self.inputs[len(request.tensors) :], *cotangents])
        recorder, steps, outputs, ends = take.recorder, take.recorder.steps, list[Value](), []

        def between(result: Any) -> None:
            outputs.extend(take.outputs(result))
            ends.append(len(steps))

        with take.recording(), recording.as_compiled():
            grads = self._through(take.trial, take.aliases, cotangents, False, between)
        wanted = list(map(recorder.value_of, trees.tensors(grads)))
        reached = [grad is not None for grad in grads]
        del grads
        cached = take.survivors()
        earlier, later = steps[: ends[0]], without_dead_steps(steps[ends[0] :], wanted)
        read = {*wanted, *(value for step in later for value in step.reads())}
        saved = [value for step in earlier for value in step.made() if value in read]
        if {value.memory for value in saved} & {memory for step in later for memory in step.writes}:
            raise Unrecordable("its backward pass writes to what the forward pass saved")

        known, count = take.given[: len(self.inputs)], len(outputs)
        inputs, given = [*self.inputs, *cached.values()], [*known, *cached]
        program = Program(recorder, earlier, [*given, *take.random], outputs, saved)

        forward = take.verified(program, given, inputs, results, recording.backend)
        for value in saved:  # a backend lays them out as it likes
            value.memory.given = True
        given = [*take.given, *cached, *saved]
        program = Program(recorder, later, [*given, *take.random], wanted)
        inputs = [
            *self.inputs,
            *cotangents,
            *cached.values(),
            *forward(inputs, request.rng)[count:],
        ]
        backward = take.verified(program, given, inputs, expected, recording.backend)
        memories = {value.memory for value in read}
        places = [n for n, value in enumerate(known) if value.memory in memories]
        return Passes(forward, backward, list(cached.values()), places, reached)


def is_ordinary(tensor: Tensor) -> bool:
    """A cotangent may be sparse, or batched by `vmap` or `is_grads_batched`."""
    return (
        tensor.layout == torch.strided
        and torch_private.level_of(tensor) < 0
        and bool(torch_private.storage_id(tensor))
    )


def _changed() -> RuntimeError:
    return RuntimeError(
        "The backward pass of a compiled transform's result runs `fn` again, and `fn` no longer "
        "gives what it gave: a value that it closes over has changed. Call backward before "
        "changing it, or pass it to `fn` as an argument."
    )
