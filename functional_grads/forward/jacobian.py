"""The Jacobian of one evaluation, known by its products. Its rows run through all the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import torch_private
from ..engine.call import Call
from ..engine.passes import Pass, Result
from ..interpreter import forward_ad_lock
from ..rows import Leaf
from .adjoints import Tangent
from .costs import Work
from .dual import Duals, tangent_of
from .pushforward import Pushforward


class Products(Protocol):
    """A matrix `J`, of `count` rows."""

    count: int

    def push(self, tangents: Sequence[Tangent]) -> Tensor:
        """`(k, count)` from a `(k, *leaf.shape)` tangent or None for each leaf."""


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([p.to(parts[0].device) for p in parts], -1)


def pulled(forward: Pass, cotangent: Tensor, only: Sequence[int] | None = None) -> list[Tangent]:
    """`Jᵀ cotangent` for all leaves or `only` some, by a backward pass for each output."""
    totals: list[Tangent] = [None] * len(forward.call.leaves)
    seeds = cotangent.split([len(output) for output in forward.outputs])
    for number, (output, seed) in enumerate(zip(forward.outputs, seeds, strict=True)):
        for leaf, grad in forward.pull({number: seed.to(output)}, only=only).items():
            totals[leaf] = grad if (before := totals[leaf]) is None else before + grad
    return totals


class Transposed:
    """Products from the checked transpose of a pass. Without `pulls`, its graph is let go."""

    def __init__(self, forward: Pass, lenient: bool, pulls: bool) -> None:
        self.leaves: Sequence[Leaf] = forward.call.leaves
        self.count = sum(len(output) for output in forward.outputs)
        with forward.context:
            self._push = Pushforward(forward.outputs, forward.leaves, lenient=lenient)
        # A backward that runs `backward` itself hands gradients to the leaves behind our back.
        if any(leaf.is_leaf and leaf.grad is not None for leaf in forward.leaves):
            for leaf in forward.leaves:
                leaf.grad = None
            raise NotImplementedError("a custom backward calls `backward` itself")
        self.forward = forward if pulls else None
        self.on_failure: Callable[[Exception], None] = lambda error: None

    def push(self, tangents: Sequence[Tangent]) -> Tensor:
        try:
            return joined(self._push(tangents))
        except RuntimeError as error:
            self.on_failure(error)
            raise

    def pull(self, cotangent: Tensor, leaves: Sequence[int]) -> list[Tangent]:
        assert self.forward is not None
        return pulled(self.forward, cotangent, leaves)

    def work(self) -> list[Work]:
        return self._push.work()


def require_linear(forward: Pass) -> None:
    """Step down unless a pass's backward is shown to be linear in its cotangent."""
    Transposed(forward, lenient=False, pulls=False)


class DoubleBackward:
    """Products that keep their graph: the derivative of a VJP, which is taken to be linear."""

    def __init__(self, forward: Pass) -> None:
        self.forward, self.leaves = forward, forward.call.leaves
        zeros = joined([torch.zeros_like(output) for output in forward.outputs]).detach()
        self.count, self._live = len(zeros), list[int]()

        def pull(cotangent: Tensor) -> list[Tensor]:
            found = pulled(forward, cotangent)
            self._live = [leaf for leaf, grad in enumerate(found) if grad is not None]
            return [grad for grad in found if grad is not None]

        if forward.pullback is not None:
            self._grads, self._transpose = torch.func.vjp(pull, zeros)[:2]
        else:
            self._grads = pull(zeros.requires_grad_())
        self._zeros = zeros

    def push(self, tangents: Sequence[Tangent]) -> Tensor:
        count = next(len(tangent) for tangent in tangents if tangent is not None)
        given = [tangents[leaf] for leaf in self._live]
        if self.forward.pullback is not None:
            pairs = zip(self._grads, given, strict=True)
            full = [g.new_zeros(()).expand(count, *g.shape) if t is None else t for g, t in pairs]
            return torch.func.vmap(self._transpose)(full)[0]
        pairs = zip(self._grads, given, strict=True)
        live = [(grad, t) for grad, t in pairs if t is not None and grad.requires_grad]

        def one(k: int) -> Tensor:
            if not live:
                return self._zeros.detach()
            grads, seeds = [grad for grad, _ in live], [t[k] for _, t in live]
            options: Any = {"create_graph": True, "materialize_grads": True}
            return torch.autograd.grad(grads, self._zeros, seeds, **options)[0]

        with torch_private.without_function_modes():
            return torch.stack([one(k) for k in range(count)])


class ByEvaluation:
    """Products from dual numbers, which can use a custom Function's own `jvp`."""

    def __init__(self, forward: Pass) -> None:
        self.call, self.sample = forward.call, forward.samples[0]
        self.count = sum(len(output) for output in forward.outputs)

    def push(self, tangents: Sequence[Tangent]) -> Tensor:
        count = next(len(tangent) for tangent in tangents if tangent is not None)
        columns = ([None if t is None else t[k : k + 1] for t in tangents] for k in range(count))
        return torch.cat([DualPass(self.call, self.sample, c, True).pushed for c in columns])


class DualPass(Pass):
    """An evaluation on dual numbers. `pushed` is `(1, count)`, for `(1, *leaf.shape)` tangents."""

    def __init__(self, call: Call, sample: int, tangents: Sequence[Tangent], lenient: bool) -> None:
        self.tangents, self.lenient = tangents, lenient
        super().__init__(call, [sample], vmap_safe=True)

    def evaluate(self, given: list[Any]) -> tuple[Any, Any]:
        try:
            return self.evaluate_under(Duals(self.context, self.lenient).watching, given)
        finally:
            self.context.around_function = None

    def __call__(self, *leaves: Tensor) -> Result:
        with forward_ad_lock(), forward_ad.dual_level():  # torch has one level for all threads
            pairs = zip(leaves, self.tangents, strict=True)
            duals = [x if t is None else torch_private.make_dual(x, t[0].clone()) for x, t in pairs]
            outputs, aux = super().__call__(*duals)
            found = [(output, tangent_of(output)) for output in outputs]
            parts = [torch.zeros_like(o) if t is None else t.detach() for o, t in found]
        self.pushed = joined(parts).detach().unsqueeze(0)
        return outputs, aux
