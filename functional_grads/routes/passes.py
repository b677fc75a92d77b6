"""One forward pass of a problem, and backward passes from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.job import Fold
from ..errors import NeedsStatistics, Unsupported
from ..interpreter import Batch
from ..ops import Listener, Tape, Weight, mend_distances
from ..rows import Rows, Window, assemble
from .call import Problem, detached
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
        call: Problem,
        samples: Sequence[int],
        *,
        batch: bool = False,
        taps: bool = False,
        vmap_safe: bool = False,
        create_graph: bool = False,
        differentiates: bool = True,
    ) -> None:
        self.differentiates = differentiates
        self._aux: list[Any] = []
        self._aux_spec: trees.Spec
        self._distances: list[Any] = []
        self.call, self.samples, self.batched, self.create_graph = (
            call,
            samples,
            batch,
            create_graph,
        )
        self.taps, self.vmap_safe = taps, vmap_safe or batch
        # Under another transform only `torch.func` may differentiate.
        self.functional = (
            torch_private.transform_level() is not None or torch_private.forward_ad_active()
        )
        try:
            self._forward()
        except NeedsStatistics:
            record_statistics(call)
            self._forward()

    def _forward(self) -> None:
        call = self.call
        sample = None if self.batched or not call.split else self.samples[0]
        self.context = call.context(
            sample=sample, vmap_safe=self.vmap_safe, create_graph=self.create_graph
        )
        values = own_values(call, self.samples, self.batched, self.create_graph)
        primals = [self._primal(values, place) for place in call.arguments.wrt]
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
        if call.has_aux:
            places = [place for place, leaf in enumerate(self._aux) if isinstance(leaf, Tensor)]
            pairs = zip(places, aux, strict=True)
            call.aux.differentiable |= {place for place, tensor in pairs if tensor.requires_grad}
            own = iter(aux if self.create_graph else map(Tensor.detach, aux))
            leaves = [next(own) if isinstance(leaf, Tensor) else leaf for leaf in self._aux]
            call.aux.record(self.samples, leaves, self._aux_spec)
            self._aux = []

    def _primal(self, values: list[Any], place: int) -> Tensor:
        """The tensor whose gradient is the rows of one leaf."""
        value, axis = values[place], self.call.arguments.axes[place]
        if isinstance(axis, int):
            return value.squeeze(axis + self.batched)
        return value.expand(len(self.samples), *value.shape) if self.batched else value

    def _run(
        self, values: list[Any], leaves: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        call, context, arguments = self.call, self.context, self.call.arguments
        given, batched = list(values), [axis is not None for axis in arguments.axes]
        for place, leaf in zip(arguments.wrt, leaves, strict=True):
            axis, batched[place] = arguments.axes[place], True
            given[place] = leaf.unsqueeze(axis + self.batched) if isinstance(axis, int) else leaf

        def evaluate(*mapped: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            if self.batched:
                context.batch = Batch(self.samples, call.rng)
            for place, value in zip(places, mapped, strict=True):
                given[place] = value
            self.tape = context.tape = self._tape(values, given) if self.taps else None
            try:
                result, aux = call.evaluate(context, given)
            finally:
                if self.tape is not None:
                    self.tape.close()
            outputs = call.outputs(result)
            self._aux, self._aux_spec = trees.flatten(aux)
            aux = [leaf for leaf in self._aux if isinstance(leaf, Tensor)]
            if self.batched and any(_is_opaque(leaf) for leaf in self._aux):
                raise Unsupported("the aux values hold an object that is not a pytree")
            return outputs, aux

        places = [place for place, own in enumerate(batched) if own and self.batched]
        with context:
            if self.batched:
                mapped = torch.func.vmap(evaluate, randomness=call.rng.under_vmap)
                outputs, aux = mapped(*(given[place] for place in places))
            else:
                outputs, aux = evaluate()
                aux = [tensor.unsqueeze(0) for tensor in aux] if call.split else aux
        if self.functional and any(output.requires_grad for output in outputs):
            call.reached = True
            if self.vmap_safe and not self.batched:  # only these batch their backward pass
                self._distances = context.survey(outputs, leaves).distances
        return outputs, aux

    def _tape(self, values: list[Any], given: list[Any]) -> Tape:
        arguments = self.call.arguments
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
        found = self.context.survey(self.outputs, own)
        self.dense = {
            leaf for leaf, tensor in enumerate(self.leaves) if id(tensor) in found.reached
        }
        self.targets = [tensor for tensor in own if id(tensor) in found.reached]
        self.functions, self._distances = found.functions, found.distances
        self.call.reached = self.call.reached or bool(found.reached)
        if self.create_graph and self.differentiates:
            found.require_twice_differentiable()
        elif not self.create_graph:
            closed = found.closed + (self.context.survey(aux, own).closed if aux else [])
            self.call.closed.update({id(tensor): tensor for tensor in closed})

    def gradients(self, output: int, seed: Tensor, keep: bool = True) -> list[Tensor | None]:
        """Each leaf's gradient of `(outputs[output] * seed).sum()`, less what the taps took."""
        if self.functional:
            seeds = [
                seed if n == output else torch.zeros_like(o) for n, o in enumerate(self.outputs)
            ]
            with self.context:
                return list(self._pull(seeds))
        found: dict[int, Tensor | None] = {}
        if self.targets and self.outputs[output].requires_grad:
            with self.context:
                grads = torch.autograd.grad(
                    self.outputs[output],
                    self.targets,
                    seed,
                    retain_graph=keep or self.create_graph,
                    create_graph=self.create_graph,
                    allow_unused=True,
                )
            found = dict(zip(map(id, self.targets), grads, strict=True))
        return [self._with_accumulated(leaf, found.get(id(leaf))) for leaf in self.leaves]

    def _with_accumulated(self, leaf: Tensor, grad: Tensor | None) -> Tensor | None:
        """A custom backward may run a backward pass of its own, which fills `.grad`."""
        if not leaf.is_leaf or leaf.grad is None:
            return grad
        if self.vmap_safe or self.create_graph:
            raise Unsupported("a custom backward calls `backward` itself")
        accumulated, leaf.grad = leaf.grad, None
        return accumulated if grad is None else grad + accumulated

    def rows(self, output: int, seeds: Tensor, fold: Fold, keep: bool = True) -> None:
        """Give `fold` a row for each of `seeds`, `(rows, pixels)`; with lanes, each sample's."""
        specs, count = self.call.leaves, len(seeds)
        waiting = set(range(len(specs)))

        def hand_on(leaf: int, uses: list[tuple[Rows, Window | None]]) -> None:
            waiting.remove(leaf)
            whole = len(uses) == 1 and uses[0][1] is None
            fold.add(leaf, uses[0][0] if whole else assemble(uses, specs[leaf].zeros(count)))

        # One forward pass serves many rows through a `vmap` of the backward pass.
        while not self.batched and self._distances:
            mend_distances(self._distances.pop())
        listener = None
        if self.tape is not None:
            listener = self.tape.listener = Listener(self.tape, self.dense, hand_on)

        def pull(seed: Tensor) -> dict[int, Tensor]:
            if listener is not None:
                listener.physical = Batch(range(count), self.call.rng).unwrap
            found = enumerate(self.gradients(output, seed, keep))
            return {leaf: grad for leaf, grad in found if grad is not None}

        try:
            if self.batched:
                grads = self.gradients(output, seeds, keep)
            else:
                found = torch.func.vmap(pull, randomness=self.call.rng.under_vmap)(seeds)
                grads = [found.pop(leaf, None) for leaf in range(len(specs))]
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


def own_values(call: Problem, samples: Sequence[int], batch: bool, create_graph: bool) -> list[Any]:
    """The arguments' leaves for these samples. With `lanes`, a batched one is `(samples, ...)`,
    and keeps a batch axis of length one."""
    arguments, values = call.arguments, []
    for place, (value, axis) in enumerate(zip(arguments.values, arguments.axes, strict=True)):
        if axis is not None:
            value = arguments.take(place, samples)
            if batch:
                assert isinstance(axis, int)
                value = (value.movedim(axis, 0) if axis else value).unsqueeze(axis + 1)
        values.append(value if create_graph else detached(value))
    return values


def _is_opaque(leaf: Any) -> bool:
    """An object may hold the wrappers of `vmap`, which must not outlive it."""
    return not isinstance(leaf, (Tensor, bool, int, float, complex, str, torch.Size, type(None)))
