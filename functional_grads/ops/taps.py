"""Factors: a known use of a weight runs with the weight detached, and its output is *tapped*.

The *tape* knows which tensors are weights, and where their factors go in the backward pass. The
function is given leaves that require grad, so any use that we do not know reaches them through
autograd and makes dense rows. A tap only ever replaces a use that it has seen whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import torch_private, trees
from ..errors import Unsupported
from ..rows import Outer, Rows, Window, spans, widened
from ..rows.dense import product, unrounded
from .registry import Context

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


class Function(torch.autograd.Function):
    """The base of every `autograd.Function` that a rule puts into the user's graph.

    Its `forward(ctx, ...)` must be cheap and change nothing, since it may run more than once.
    """

    is_ours = True
    """Tells the interpreter that this one needs none of the care that the user's own get."""

    @classmethod
    def apply(cls, *args: Any) -> Any:  # type: ignore[override]
        if torch_private.transform_level() is None:
            return super().apply(*args)
        return _UnderVjp.apply(*args, cls)


class _UnderVjp(torch.autograd.Function):
    """A `Function` in the form that `torch.func` asks for, which is much slower to apply."""

    is_ours = True

    @staticmethod
    def forward(*args: Any) -> Any:
        return args[-1].forward(torch.autograd.function.FunctionCtx(), *args[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[-1]
        ctx.function.forward(ctx, *inputs[:-1])
        torch_private.function_of(ctx).is_ours = True  # type: ignore[union-attr]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *ctx.function.backward(ctx, *grads), None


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


# Taps on small operations, where Python would take longer than the arithmetic. They add no node to
# the graph: the backward pass returns their outputs' gradients. Taps that are alike, as a stack of
# layers has them, then get their factors, norms and sums from one operation.

_SMALL = 2**13
"""The most elements of weights, output and saved input together, for one sample."""
_requires_grad = attrgetter("requires_grad")


class SmallTap(NamedTuple):
    """One small operation: its output's node, and what its weights' factors are made from."""

    node: Node
    kind: int
    """Taps of one kind have the same shapes, and each one's factors serve for all."""
    shape: torch.Size
    saved: Sequence[Tensor]
    versions: list[int]
    uses: list[Any]


class SmallTaps(list[SmallTap]):
    """The small taps of one pass. They may hold `room` bytes, until its backward pass ends."""

    def __init__(self, room: int = 0) -> None:
        self.room: float = room
        self._kinds: dict[Hashable, tuple[int, float, torch.Size]] = {}

    def take(self, kind: Hashable, out: Tensor, saved: Sequence[Tensor], uses: list[Any]) -> bool:
        """Tap an operation, unless it is large or the backward pass may not come to it."""
        key = kind, out.shape, out.dtype, out.device, *[(own.shape, own.dtype) for own in saved]
        if (known := self._kinds.get(key)) is None:
            elements = sum(own.numel() for own in (out, *saved))
            each = elements // len(out) + sum(weight.value.numel() for weight, _ in uses)
            nbytes = elements * out.element_size() if each <= _SMALL else math.inf
            known = self._kinds[key] = len(self._kinds), nbytes, out.shape
        number, nbytes, shape = known
        if nbytes > self.room or not all(map(_requires_grad, saved)):
            return False
        # A write to a view takes its node out of the graph, but leaves its base's.
        if (base := torch_private.base_of(out)) is None:
            base = out
        elif not (base.numel() == out.numel() and base.is_contiguous() and out.is_contiguous()):
            return False
        if (node := base.grad_fn) is None:
            return False
        self.room -= nbytes
        versions = list(map(torch_private.version_of, saved))
        self.append(SmallTap(node, number, shape, saved, versions, uses))
        return True


def rows_of(taps: Sequence[SmallTap], grads: list[Tensor | None]) -> Iterator[tuple[Any, Any]]:
    """Each use's weight and its rows. It empties `grads`, so that they go as they are used."""
    kinds: dict[Hashable, list[tuple[SmallTap, Tensor]]] = defaultdict(list)
    for tap, grad in zip(taps, grads, strict=True):
        if grad is not None:
            if tap.versions != list(map(torch_private.version_of, tap.saved)):
                raise Unsupported("`fn` writes to a layer's input after the layer has read it")
            kinds[tap.kind, grad.shape].append((tap, grad))
    grads.clear()
    while kinds:
        alike = kinds.popitem()[1]
        tap, grad = alike[0]  # the joined tensors should stay in a CPU's cache
        for span in spans(len(alike), sum(own.numel() for own in (grad, *tap.saved))):
            yield from _together(*zip(*alike[span], strict=True))


def _together(taps: Sequence[SmallTap], grads: Sequence[Tensor]) -> Iterator[tuple[Any, Any]]:
    grad = _joined(grads).reshape(-1, *taps[0].shape[1:])
    saved = [_joined(column) for column in zip(*(tap.saved for tap in taps), strict=True)]
    for place, (weight, factors) in enumerate(taps[0].uses):
        if len(taps) == 1:
            yield weight, factors(grad, *saved)
        else:
            alike = Alike(factors(grad, *saved), len(taps))
            yield from ((tap.uses[place][0], Member(alike, n)) for n, tap in enumerate(taps))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) > 1:
        return torch.cat(tuple(parts))
    return parts[0].detach() if parts[0].requires_grad else parts[0]


class Alike:
    """The rows of several leaves of one shape, one leaf's after another's."""

    def __init__(self, rows: Rows, leaves: int) -> None:
        self.rows, self.leaves, self.count = rows.explicit(), leaves, rows.count // leaves
        self.norms: dict[Any, Tensor] = {}
        self.sums: dict[Any, Tensor] = {}
        self.weights: Tensor | None = None
        """The weights of the last sum. If a second leaf asks with the same, all sums are made."""

    def take(self, made: dict[Any, Tensor], place: int, make: Callable[[], Tensor]) -> Tensor:
        """One leaf's entry of `make()`. It is given out once, since the taker may write to it."""
        exact = unrounded.get()
        if (exact, place) not in made:
            made.update(((exact, n), value) for n, value in enumerate(make().unbind()))
        return made.pop((exact, place))

    def squares(self) -> Tensor:
        return self.rows.squares().view(self.leaves, self.count)

    @cached_property
    def terms(self) -> Sequence[Tensor | None]:
        terms = self.rows.terms()
        return [None] * self.leaves if terms is None else terms.view(self.leaves, -1).unbind()

    def weighted(self) -> Tensor:
        """`(leaves, height, width)`: every leaf's sum under `weights`."""
        rows, leaves, count = self.rows, self.leaves, self.count
        assert self.weights is not None
        if not isinstance(rows, Outer):
            values = rows.dense().reshape(leaves, count, -1)
            return product(self.weights.to(values), values).view(leaves, rows.height, rows.width)
        left = widened(rows.left).reshape(leaves, count, -1)
        left = (left * self.weights.to(left).unsqueeze(1)).view(leaves, -1, rows.height)
        return product(left.mT, rows.right.reshape(leaves, -1, rows.width))


class Member(Rows):
    """One leaf of an `Alike`. Besides `squares` and `weighted`, its `plain` rows do the work."""

    def __init__(self, alike: Alike, place: int) -> None:
        self.alike, self.place = alike, place
        self.count, self.height, self.width = alike.count, alike.rows.height, alike.rows.width

    @cached_property
    def plain(self) -> Rows:
        return self.alike.rows[self.place * self.count : (self.place + 1) * self.count]

    def squares(self) -> Tensor:
        return self.alike.take(self.alike.norms, self.place, self.alike.squares)

    def weighted(self, weights: Tensor) -> Tensor:
        alike = self.alike
        if weights is not alike.weights:
            alike.weights, alike.sums = weights, {}
            return self.plain.weighted(weights)
        return alike.take(alike.sums, self.place, alike.weighted)

    def terms(self) -> Tensor | None:
        return self.alike.terms[self.place]

    def compact(self) -> Rows:
        return self

    def explicit(self) -> Rows:
        return self.plain

    def __getitem__(self, rows: slice | Tensor) -> Rows:
        return self.plain[rows]

    def tensors(self) -> list[Tensor]:
        return self.plain.tensors()

    def dense(self) -> Tensor:
        return self.plain.dense()

    def write(self, out: Tensor) -> None:
        self.plain.write(out)


# Backward passes for many cotangents from one forward pass, as pixels need. `vmap` copies what an
# operation saved once for each cotangent, and works out its slopes again for each. A form made with
# `WithBackward` does what depends on the forward pass once.


def shares_forward(context: Context, *tensors: Tensor) -> bool:
    """Whether this is the one pass of a factored route over pixels, in full precision."""
    if context.tape is None or context.batch is not None or context.create_graph:
        return False
    if not (context.at_own_level() and torch.is_grad_enabled()):
        return False
    precise = all(t.dtype in (torch.float32, torch.float64) and t.numel() for t in tensors)
    cast = torch.is_autocast_enabled(tensors[0].device.type)
    return precise and not cast and any(t.requires_grad for t in tensors)


class WithBackward(Function):
    """`apply(out, pull, *inputs)` is `out`. `pull` takes and gives `(cotangents, ...)` tensors."""

    @staticmethod
    def forward(ctx: Any, out: list[Tensor], pull: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.pull = pull
        return out[0].detach()  # not a view, so the function may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        level = torch_private.transform_level()
        physical, axis = (
            (grad, None) if level is None else torch_private.split_batch_axis(grad, level)
        )
        if level is None or axis is None:
            return None, None, *(found[0] for found in ctx.pull(grad.unsqueeze(0)))
        with torch_private.OneLevelDown():
            pulled = ctx.pull(physical.movedim(axis, 0))
        return None, None, *(torch_private.add_batch_axis(found, 0, level) for found in pulled)
