"""One forward pass of a problem, and backward passes from it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import private, trees
from ..execution.job import Fold
from ..ops.batching import mend_distances
from ..ops.taps.tape import Listener, Tape, Weight
from ..rows import Rows, Window, assemble
from ..sandbox import Lanes
from ..signals import NeedsStatistics, Unsupported
from .problem import Problem, detached
from .statistics import record_statistics


class Pass:
    """`fn` on some samples side by side (`lanes`), on one sample, or on the unsplit arguments.

    Args:
        taps: Make factors of the weights' uses.
        rewrite: Use forms of operations that a `vmap` of either pass can run.
        traced: Keep the graph of the gradients, so that they can be differentiated.
        differentiates: False where only the outputs or the aux values are wanted.

    Attributes:
        outputs: For each output, `(pixels,)`; with lanes, `(samples, pixels)`.
    """

    def __init__(
        self,
        problem: Problem,
        samples: Sequence[int],
        *,
        lanes: bool = False,
        taps: bool = False,
        rewrite: bool = False,
        traced: bool = False,
        differentiates: bool = True,
    ) -> None:
        self.differentiates = differentiates
        self._aux: list[Any] = []
        self._aux_spec: trees.Spec
        self._distances: list[Any] = []
        self.problem, self.samples, self.in_lanes, self.traced = problem, samples, lanes, traced
        self.taps, self.rewrite = taps, rewrite or lanes
        # Under another transform only `torch.func` may differentiate.
        self.functional = private.transform_level() is not None or private.forward_ad_active()
        try:
            self._forward()
        except NeedsStatistics:
            record_statistics(problem)
            self._forward()

    def _forward(self) -> None:
        problem = self.problem
        sample = None if self.in_lanes or not problem.split else self.samples[0]
        self.box = problem.sandbox(sample=sample, rewrite=self.rewrite, twice=self.traced)
        values = own_values(problem, self.samples, self.in_lanes, self.traced)
        primals = [self._primal(values, place) for place in problem.arguments.wrt]
        if self.functional:
            self.outputs, self._pull, aux = torch.func.vjp(  # type: ignore[misc]
                lambda *leaves: self._run(values, leaves), *primals, has_aux=True
            )
        else:
            self.leaves = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in primals
            ]
            self.outputs, aux = self._run(values, self.leaves)
            self._survey(aux)
        if problem.has_aux:
            places = [place for place, leaf in enumerate(self._aux) if isinstance(leaf, Tensor)]
            pairs = zip(places, aux, strict=True)
            problem.aux.differentiable |= {place for place, tensor in pairs if tensor.requires_grad}
            own = iter(aux if self.traced else map(Tensor.detach, aux))
            leaves = [next(own) if isinstance(leaf, Tensor) else leaf for leaf in self._aux]
            problem.aux.record(self.samples, leaves, self._aux_spec)
            self._aux = []

    def _primal(self, values: list[Any], place: int) -> Tensor:
        """The tensor whose gradient is the rows of one leaf."""
        value, axis = values[place], self.problem.arguments.axes[place]
        if isinstance(axis, int):
            return value.squeeze(axis + self.in_lanes)
        return value.expand(len(self.samples), *value.shape) if self.in_lanes else value

    def _run(
        self, values: list[Any], leaves: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        problem, box, arguments = self.problem, self.box, self.problem.arguments
        given, batched = list(values), [axis is not None for axis in arguments.axes]
        for place, leaf in zip(arguments.wrt, leaves, strict=True):
            axis, batched[place] = arguments.axes[place], True
            given[place] = leaf.unsqueeze(axis + self.in_lanes) if isinstance(axis, int) else leaf
        lanes = box.lanes = Lanes(self.samples, problem.draws) if self.in_lanes else None
        with box, lanes or nullcontext():
            if lanes is not None:
                given = [lanes.wrap(v) if b else v for v, b in zip(given, batched, strict=True)]
            self.tape = box.tape = self._tape(values, given) if self.taps else None
            try:
                result, aux = problem.evaluate(box, given)
            finally:
                if self.tape is not None:
                    self.tape.close()
            outputs = problem.outputs(result)
            self._aux, self._aux_spec = trees.flatten(aux)
            aux = [leaf for leaf in self._aux if isinstance(leaf, Tensor)]
            if lanes is not None:
                if any(_is_opaque(leaf) for leaf in self._aux):
                    raise Unsupported("the aux values hold an object that is not a pytree")
                outputs, aux = list(map(lanes.unwrap, outputs)), list(map(lanes.unwrap, aux))
            elif problem.split:
                aux = [tensor.unsqueeze(0) for tensor in aux]
        if self.functional and any(output.requires_grad for output in outputs):
            problem.reached = True
            if self.rewrite and not self.in_lanes:  # only these batch their backward pass
                self._distances = box.survey(outputs, leaves).distances
        return outputs, aux

    def _tape(self, values: list[Any], given: list[Any]) -> Tape:
        arguments = self.problem.arguments
        shared = [
            (leaf, place)
            for leaf, place in enumerate(arguments.wrt)
            if arguments.axes[place] is None and not values[place].is_complex()
        ]
        tape = Tape([(leaf, values[place]) for leaf, place in shared])
        for leaf, place in shared:
            tape.track(given[place], Weight(leaf, values[place]))
        return tape

    def _survey(self, aux: list[Tensor]) -> None:
        own = self.leaves if self.tape is None else [*self.leaves, self.tape.anchor]
        found = self.box.survey(self.outputs, own)
        self.dense = {
            leaf for leaf, tensor in enumerate(self.leaves) if id(tensor) in found.reached
        }
        self.targets = [tensor for tensor in own if id(tensor) in found.reached]
        self.functions, self._distances = found.functions, found.distances
        self.problem.reached = self.problem.reached or bool(found.reached)
        if self.traced and self.differentiates:
            found.require_twice_differentiable()
        elif not self.traced:
            closed = found.closed + (self.box.survey(aux, own).closed if aux else [])
            self.problem.closed.update({id(tensor): tensor for tensor in closed})

    def gradients(self, output: int, seed: Tensor, keep: bool = True) -> list[Tensor | None]:
        """Each leaf's gradient of `(outputs[output] * seed).sum()`, less what the taps took."""
        if self.functional:
            seeds = [
                seed if n == output else torch.zeros_like(o) for n, o in enumerate(self.outputs)
            ]
            with self.box:
                return list(self._pull(seeds))
        found: dict[int, Tensor | None] = {}
        if self.targets and self.outputs[output].requires_grad:
            with self.box:
                grads = torch.autograd.grad(
                    self.outputs[output],
                    self.targets,
                    seed,
                    retain_graph=keep or self.traced,
                    create_graph=self.traced,
                    allow_unused=True,
                )
            found = dict(zip(map(id, self.targets), grads, strict=True))
        return [self._with_accumulated(leaf, found.get(id(leaf))) for leaf in self.leaves]

    def _with_accumulated(self, leaf: Tensor, grad: Tensor | None) -> Tensor | None:
        """A custom backward may run a backward pass of its own, which fills `.grad`."""
        if not leaf.is_leaf or leaf.grad is None:
            return grad
        if self.rewrite or self.traced:
            raise Unsupported("a custom backward calls `backward` itself")
        accumulated, leaf.grad = leaf.grad, None
        return accumulated if grad is None else grad + accumulated

    def rows(self, output: int, seeds: Tensor, fold: Fold, keep: bool = True) -> None:
        """Give `fold` a row for each of `seeds`, `(rows, pixels)`; with lanes, each sample's."""
        specs, count = self.problem.leaves, len(seeds)
        waiting = set(range(len(specs)))

        def hand_on(leaf: int, uses: list[tuple[Rows, Window | None]]) -> None:
            waiting.remove(leaf)
            whole = len(uses) == 1 and uses[0][1] is None
            fold.add(leaf, uses[0][0] if whole else assemble(uses, specs[leaf].zeros(count)))

        # One forward pass serves many rows through a `vmap` of the backward pass.
        lanes = None if self.in_lanes else Lanes(range(count), self.problem.draws)
        while lanes is not None and self._distances:
            mend_distances(self._distances.pop())
        listener = None
        if self.tape is not None:
            listener = Listener(self.tape, self.dense, hand_on, lanes.unwrap if lanes else None)
            self.tape.listener = listener
        try:
            if lanes is None:
                grads = self.gradients(output, seeds, keep)
            else:
                with lanes:
                    grads = self.gradients(output, lanes.wrap(seeds), keep)
                    grads = [None if grad is None else lanes.unwrap(grad) for grad in grads]
        finally:
            if self.tape is not None:
                self.tape.listener = None
        for leaf in sorted(waiting):
            uses = listener.terms.pop(leaf, []) if listener else []
            grad, grads[leaf] = grads[leaf], None
            if grad is not None:
                uses.append((specs[leaf].rows(grad), None))
            hand_on(leaf, uses)
        fold.close()


def own_values(problem: Problem, samples: Sequence[int], lanes: bool, traced: bool) -> list[Any]:
    """The arguments' leaves for these samples. With `lanes`, a batched one is `(samples, ...)`,
    and keeps a batch axis of length one."""
    arguments, values = problem.arguments, []
    for place, (value, axis) in enumerate(zip(arguments.values, arguments.axes, strict=True)):
        if axis is not None:
            value = arguments.take(place, samples)
            if lanes:
                assert isinstance(axis, int)
                value = (value.movedim(axis, 0) if axis else value).unsqueeze(axis + 1)
        values.append(value if traced else detached(value))
    return values


def _is_opaque(leaf: Any) -> bool:
    """An object may hold the wrappers of `vmap`, which must not outlive it."""
    return not isinstance(leaf, (Tensor, bool, int, float, complex, str, torch.Size, type(None)))
