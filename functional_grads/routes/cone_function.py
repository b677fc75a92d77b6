"""A function of an image, and its plain full-size pass: what the cones stand in for."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine import Meter, Settings, spelled
from ..engine.budget import SURELY_FREE
from ..interpreter import AutogradState, Context, RetryFlags, RNGState
from ..locality.trace import Trace
from .arguments import Arguments
from .call import detached


class LocalFunction:
    """`fn`, its arguments, and the state that all passes of one call share."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        settings: Settings,
        memo: dict[Hashable, Any],
        has_aux: bool = False,
    ) -> None:
        self.fn, self.settings, self.memo, self.has_aux = fn, settings, memo, has_aux
        self.autograd_state, self.flags = AutogradState(), RetryFlags()
        self.arguments = arguments.saveable()
        self.rng = RNGState({tensor.device for tensor in arguments.tensors()})
        self.closed: dict[int, Tensor] = {}
        """Tensors that require grad and that `fn` closes over, found as it runs."""

    @property
    def images(self) -> list[Tensor]:
        """The differentiated tensors."""
        return [self.arguments.values[place] for place in self.arguments.wrt]

    def with_inputs(self, inputs: Sequence[Tensor]) -> LocalFunction:
        """The same call, random draws included, on stand-ins for the arguments' tensors."""
        twin = copy.copy(self)
        twin.arguments, twin.closed = self.arguments.with_tensors(inputs), {}
        return twin

    def context(self, create_graph: bool = False) -> Context:
        return Context(self.autograd_state, self.rng, flags=self.flags, create_graph=create_graph)

    def evaluate(
        self, context: Context, images: Sequence[Tensor], create_graph: bool = False
    ) -> tuple[Any, Any]:
        """`fn`'s result and its aux, with `images` as the differentiated tensors."""
        values = [value if create_graph else detached(value) for value in self.arguments.values]
        for place, image in zip(self.arguments.wrt, images, strict=True):
            values[place] = image
        result = context.call(self.fn, *self.arguments.unflatten(values))
        if not self.has_aux:
            return result, None
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            problem = f"with has_aux=True, `fn` must return (result, aux), not a {kind_of(result)}."
            raise self.refusal(TypeError, problem)
        return result[0], result[1]

    def note_closed(self, context: Context, used: Sequence[Tensor], own: Sequence[Tensor]) -> None:
        if self.autograd_state.grad:
            self.closed.update({id(tensor): tensor for tensor in context.survey(used, own).closed})

    def refusal(self, kind: type[Exception], problem: str) -> Exception:
        return kind(f"{self.settings.owner}: {problem}")

    def unreached(self) -> Exception:
        return self.refusal(
            ValueError,
            "the result of `fn` does not depend on the argument that `argnums` picks. Check "
            "`argnums`, and look for a detach() or no_grad on the way.",
        )

    def require_unchanged(self, trace: Trace) -> None:
        if not trace.constants.unchanged():
            problem = "the input or the weights changed while the stream was being read."
            raise self.refusal(RuntimeError, f"{problem} Finish it first, or start again.")

    # Memory

    def without_budget(self) -> LocalFunction:
        twin = copy.copy(self)
        twin.settings = dataclasses.replace(self.settings, memory=None)
        return twin

    def room_for(self, nbytes: int) -> int:
        """The budget. Asking the system what is free takes time, so small work does not."""
        if self.settings.memory is None and nbytes <= SURELY_FREE:
            return SURELY_FREE
        return self.settings.budget(self.images[0].device)

    def require(self, nbytes: int, what: str) -> None:
        if self.settings.memory is not None and nbytes > 1.1 * self.settings.memory:
            needs = (
                f"{what} needs {spelled(nbytes)}, but `memory` is {spelled(self.settings.memory)}"
            )
            raise self.refusal(MemoryError, f"{needs}. Raise `memory`, or use a smaller input.")

    def limited(self) -> AbstractContextManager[Any]:
        """For whole-size work, whose cost is not known beforehand: stop it at the budget."""
        return nullcontext() if self.settings.memory is None else _Limit(self)


class _Limit(Meter):
    def __init__(self, function: LocalFunction) -> None:
        super().__init__()
        self.function = function

    def __torch_dispatch__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__torch_dispatch__(*args, **kwargs)
        needed = int(1.1 * self.main.live)  # kernels have buffers of their own
        self.function.require(needed, "this much of the pass over the whole input")
        return result


class WholePass:
    """One ordinary forward pass at full size, and backward passes from it.

    Args:
        pick: From `fn`'s result, the tensors to differentiate.
        traced: Keep the graph of the gradients, so that they can be differentiated.
    """

    def __init__(
        self,
        function: LocalFunction,
        pick: Callable[[Any], list[Tensor]],
        create_graph: bool = False,
    ) -> None:
        self.function, self.pick, self.create_graph = function, pick, create_graph
        self.context = function.context(create_graph)
        self.aux: Any = None
        # Under another transform only `torch.func` may differentiate.
        self.functional = (
            torch_private.transform_level() is not None or torch_private.forward_ad_active()
        )
        if self.functional:
            self.outputs, self._pull, aux = torch.func.vjp(  # type: ignore[misc]
                self._run, *function.images, has_aux=True
            )
        else:
            self.leaves = [
                x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
                for x in function.images
            ]
            self.outputs, aux = self._run(*self.leaves)
            self.survey = self.context.survey(self.outputs, self.leaves)
            if not self.survey.reached:
                raise function.unreached()
            function.note_closed(self.context, [*self.outputs, *aux], self.leaves)
        own = iter(aux)
        self.aux = trees.map_tensors(lambda _: next(own), self.aux)

    def _run(self, *leaves: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        with self.context:
            result, self.aux = self.function.evaluate(self.context, leaves, self.create_graph)
        return self.pick(result), trees.tensors(self.aux)

    def gradients(self, seeds: Sequence[Tensor], keep: bool = False) -> list[Tensor]:
        """Each image's gradient of `Σ (output * seed).sum()`."""
        if self.functional:
            with self.context:
                return list(self._pull(list(seeds)))
        if self.create_graph:
            self.survey.require_twice_differentiable()
        pairs = [
            (out, seed) for out, seed in zip(self.outputs, seeds, strict=True) if out.requires_grad
        ]
        with self.context:
            grads = torch.autograd.grad(
                [out for out, _ in pairs],
                self.leaves,
                [seed for _, seed in pairs],
                retain_graph=keep or self.create_graph,
                create_graph=self.create_graph,
                materialize_grads=True,
            )
        return [grad.to_dense() if grad.is_sparse else grad for grad in grads]


def kind_of(value: Any) -> str:
    return type(value).__name__
