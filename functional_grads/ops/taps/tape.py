"""The tape: which tensors are weights, and where their factors go in the backward pass.

The function is given leaves that require grad, so any use that we do not know reaches them through
autograd and makes dense rows. A tap only ever replaces a use that it has seen whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_private, trees
from ...rows import Rows, Window
from ..registry import Context
from .function import Function
from .small import SmallTap, SmallTaps, rows_of

Factors = Callable[..., Rows]
"""`(output gradient, *saved) -> rows` of the weight as the operation saw it. Every tensor has a
leading axis: the rows, or 1 for what they share."""


class Weight(NamedTuple):
    """An operation's weight: a tensor that all the samples share."""

    leaf: int | None
    """Which leaf it is, or is a view of; None for a tensor that is not differentiated."""
    value: Any
    """The tensor to compute with: shared by the samples, and detached if it is a leaf."""
    window: Window | None = None


class Tape:
    """One forward pass's record of which tensors are weights, and how often each is tapped."""

    def __init__(
        self,
        leaves: Sequence[tuple[int, Tensor]],
        anchor: Tensor,
        small: SmallTaps | None,
        differentiable: bool = False,
    ) -> None:
        """`leaves` are the shared leaves' numbers and detached values. `anchor` requires grad, and
        has no axes. `small` is given if the backward pass can return such taps' gradients.
        On a `differentiable` tape, the values and the factors keep their graph."""
        self.level = torch_private.transform_level()
        self.link = anchor.view(())
        """Each tap's node depends on this, so a backward pass to the anchor runs them all. One that
        a hook runs for other tensors stops short of it."""
        self.small, self.differentiable = small, differentiable
        self.values = dict(leaves)
        self.uses: dict[int, int] = {}
        self.known: dict[int, tuple[Tensor, Weight]] = {}
        self.listener: Listener | None = None

    def track(self, tensor: Tensor, weight: Weight) -> None:
        self.known[id(tensor)] = tensor, weight

    def weight(self, tensor: Any) -> Weight | None:
        known = self.known.get(id(tensor))
        return None if known is None else known[1]

    def rewind(self) -> None:
        self.uses.clear()
        if self.small:
            self.small.clear()

    def close(self) -> None:
        """Let go of the function's tensors, which refer back to us through the graph."""
        self.known.clear()
        self.small = None


def known_weight(context: Context, args: Any, kwargs: Any) -> Weight | None:
    """The weight that a method is called on, if none of its other arguments is a tensor."""
    weight = context.tape.weight(args[0]) if context.tape is not None and args else None
    if weight is None or not torch.is_grad_enabled() or not context.at_own_level():
        return None
    if len(args) == 1 and not kwargs:
        return weight
    options = trees.map_operands(lambda s: (s.start, s.stop, s.step), (args[1:], kwargs), slice)
    return None if trees.operands(options) else weight


class Listener:
    """Gathers one backward pass's factors, and hands each leaf on as soon as it is whole."""

    def __init__(
        self,
        tape: Tape,
        also_dense: set[int],
        hand_on: Callable[[int, list[tuple[Rows, Window | None]]], None],
        physical: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.waiting = tape.uses.copy()
        for leaf in also_dense & self.waiting.keys():
            self.waiting[leaf] += 1
        self.terms: dict[int, list[tuple[Rows, Window | None]]] = defaultdict(list)
        self.hand_on, self.physical = hand_on, physical

    def hear(
        self, grad: Tensor, saved: Sequence[Tensor], uses: list[tuple[Weight, Factors]]
    ) -> None:
        if self.physical is None:
            self._gather(grad, saved, uses)
        else:  # a backward pass under `vmap`, from one forward pass
            grad = self.physical(grad)
            with torch_private.OneLevelDown():
                self._gather(grad, saved, uses)

    def hear_small(self, taps: Sequence[SmallTap], grads: list[Tensor | None]) -> None:
        with torch.no_grad():
            for weight, rows in rows_of(taps, grads):
                self._add(weight, rows)

    def _gather(self, grad: Tensor, saved: Any, uses: list[tuple[Weight, Factors]]) -> None:
        for weight, factors in uses:
            self._add(weight, factors(grad, *saved))

    def _add(self, weight: Weight, rows: Rows) -> None:
        leaf, _, window = weight
        assert leaf is not None
        self.waiting[leaf] -= 1
        if window is None and not self.waiting[leaf] and leaf not in self.terms:
            return self.hand_on(leaf, [(rows, None)])
        waits = self.waiting[leaf] and window is None and not torch.is_grad_enabled()
        self.terms[leaf].append((rows.plain.compact() if waits else rows.plain, window))
        if not self.waiting[leaf]:
            self.hand_on(leaf, self.terms.pop(leaf))


class Site:
    """One operation on weights, run on physical tensors. `with site:` steps outside `vmap`."""

    __slots__ = ("_down", "batch", "tape", "tapped", "values", "weights")

    def __init__(self, context: Context, weights: list[Weight], tapped: bool) -> None:
        self.tape, self.batch = context.tape, context.batch
        self.weights, self.values, self.tapped = weights, [own.value for own in weights], tapped
        self._down = None if self.batch is None else torch_private.OneLevelDown()

    @staticmethod
    def of(context: Context, *tensors: Tensor | None, twice: bool = False) -> Site | None:
        """The site for these weights, or None if one of them differs from sample to sample.

        `twice` says that the operation's factors can be differentiated."""
        batch, tape = context.batch, context.tape
        if not context.at_own_level():
            return None
        untapped = context.flags.differentiates or (context.create_graph and not twice)
        if untapped or not torch.is_grad_enabled():
            tape = None
        weights, tapped = [], False
        for tensor in tensors:
            weight = tape.weight(tensor) if tape is not None else None
            if weight is None:
                if batch is not None and batch.holds(tensor):
                    return None
                weight = Weight(None, tensor)
            tapped = tapped or weight.leaf is not None
            weights.append(weight)
        return Site(context, weights, tapped) if tapped or batch is not None else None

    def __enter__(self) -> Site:
        if self._down is not None:
            self._down.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._down is not None:
            self._down.__exit__()

    def takes(self, input: Tensor) -> bool:
        """Whether to run here. With a shared input and no tap, torch's one evaluation will do."""
        return self.tapped or (self.batch is not None and self.batch.holds(input))

    def enter(self, input: Tensor) -> Tensor:
        """`(samples, *input.shape)`, with one sample where there is no batch."""
        return input.unsqueeze(0) if self.batch is None else self.batch.unwrap(input)

    def back(self, out: Tensor) -> Tensor:
        """The inverse of `enter`."""
        return out.squeeze(0) if self.batch is None else self.batch.wrap(out)

    def leave(
        self, out: Tensor, factors: Sequence[Factors], *saved: Tensor, kind: Hashable = None
    ) -> Tensor:
        """The operation's result, from `(samples, ...)`; `factors` has an entry for each weight.

        Operations of one `kind` and of the same shapes must be able to share their `factors`.
        """
        if self.batch is None:
            out = out.squeeze(0)
        if self.tapped:
            tape, uses, small = self.tape, [], self.tape.small
            for use in zip(self.weights, factors, strict=True):
                if (leaf := use[0].leaf) is not None:
                    uses.append(use)
                    tape.uses[leaf] = tape.uses.get(leaf, 0) + 1
            taken = kind is not None and small is not None
            if not (
                taken
                and small.take((kind, len(uses), self.weights[0].leaf is None), out, saved, uses)
            ):
                out = _Tap.apply(out, tape.link, (tape, uses, saved))
        return out if self.batch is None else self.batch.wrap(out)


class _Tap(Function):
    """The identity. Its backward pass tells the tape's listener the output's gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor, note: Any) -> Tensor:
        ctx.tape, ctx.uses, saved = note
        if not ctx.tape.differentiable:
            saved = [t.detach() if t.requires_grad else t for t in saved]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return out.detach()  # not a view, so the function may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:  # type: ignore[override]
        tape = ctx.tape
        if (
            grad is not None
            and tape.listener is not None
            and torch_private.will_run(tape.link.grad_fn)
        ):
            saved = list(map(torch_private.innermost, ctx.saved_tensors))
            tape.listener.hear(grad, saved, ctx.uses)
        return grad if ctx.needs_input_grad[0] else None, None, None
