"""Forward mode for a graph that autograd has built: the transpose of its backward pass.

The function is evaluated once, by plain autograd, however many directions follow. So the result
is the Jacobian of that one evaluation, and `no_grad`, `detach`, hooks and custom `backward`
methods mean just what they mean in reverse mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .. import torch_private, trees
from ..errors import is_out_of_memory, refusable
from ..interpreter.graph import nodes_behind
from .adjoints import Tangent
from .linearity import CotangentTracker, Escapes, NotLinear

Work = dict[int, float]
"""The steps of a push, by number, with their costs."""

_PERIOD = 4099  # a prime, so that a repeated pattern lines up with no axis
_LARGEST_TABLE = 2**26
# Torch's formulas for these are linear as a whole, but not step by step.
_LINEAR_IN_DISGUISE = ("LinalgMatrixExpBackward0", "LogcumsumexpBackward0")


class Pushforward:
    """`J @ tangent` for the Jacobian `J` of `outputs` for `inputs`, as reverse mode has it.

    Args:
        outputs: The ends of the graph. Those that do not require grad have a zero tangent.
        inputs: Tensors, or edges of the graph, to push tangents from.
        lenient: Go on where the backward pass is not linear, with its slope at a zero gradient.
        keep_graph: Leave the graph fit for further backward passes.

    Raises:
        NotLinear: The backward pass is not shown to be linear in its cotangent.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor | GradientEdge],
        *,
        lenient: bool = False,
        keep_graph: bool = True,
    ) -> None:
        self._seeds = [_cotangent(output, lenient) for output in outputs]
        self._shadows: list[Tangent] = [None] * len(inputs)
        self._careful, self._vectorised = False, True
        tracker, ends, cotangents = CotangentTracker(lenient), [], []
        with torch.enable_grad():
            for output, seed in zip(outputs, self._seeds, strict=True):
                if output.requires_grad:
                    shadow = seed.clone()  # a hook may change its gradient in place
                    ends.append(get_gradient_edge(output))
                    cotangents.append(shadow.detach())
                    tracker.follow(cotangents[-1], shadow)
            # Edges, not tensors: given a tensor, `autograd.grad` would leave the function mode.
            starts = [get_gradient_edge(x) if isinstance(x, Tensor) else x for x in inputs]
        if not ends or not starts:
            return
        with ExitStack() as stack, refusable():
            for node in nodes_behind((end.node for end in ends), (s.node for s in starts)):
                if isinstance(node, BackwardCFunction):
                    _watch(node, tracker, stack)
                elif node.name() == "CatBackward0":
                    stack.enter_context(node.register_hook(_split_at_once))
                elif node.name() in _LINEAR_IN_DISGUISE:
                    stack.enter_context(node.register_hook(partial(_tabulated, node, tracker)))
            with Escapes(tracker), tracker:
                gradients = torch.autograd.grad(
                    ends, starts, cotangents, retain_graph=keep_graph, allow_unused=True
                )
            self._shadows = [None if g is None else tracker.shadow(g) for g in gradients]

    def __call__(self, tangents: Sequence[Tangent]) -> list[Tensor]:
        """Push `(k, *input.shape)` tangents, `None` for zero, to `(k, *output.shape)`."""
        with torch_private.without_function_modes(), refusable():
            pushed = self._batch(tangents)
            if not self._careful and _any_nan(pushed):
                self._keep_zeros()
                pushed = self._batch(tangents)
            # The shadows hold the gradients of one cotangent, which no row's NaN would escape.
            if self._careful and _any_nan(pushed) and _all_finite([*self._shadows, *tangents]):
                raise NotLinear("a tangent meets a NaN that reverse mode masks")
        return pushed

    def work(self) -> list[Work]:
        """For each input, the steps that a tangent from it alone passes through."""
        numbers: dict[tuple[Any, int], tuple[int, float, Any]] = {}
        found = []
        for shadow in self._shadows:
            work: Work = {}
            stack: list[Any] = [] if shadow is None else [(shadow.grad_fn, shadow.output_nr)]
            while stack:
                node, place = edge = stack.pop()
                if node is None:
                    continue
                if edge not in numbers:
                    numbers[edge] = len(numbers), node.metadata.get(place, 0.0), node.next_functions
                number, cost, following = numbers[edge]
                if number not in work:
                    work[number] = cost
                    stack.extend(following)
            found.append(work)
        return found

    def _batch(self, tangents: Sequence[Tangent]) -> list[Tensor]:
        count = next(len(t) for t in tangents if t is not None)
        pairs = zip(self._shadows, tangents, strict=True)
        live = [(s, t) for s, t in pairs if s is not None and t is not None]
        if not live:
            return [seed.new_zeros(count, *seed.shape) for seed in self._seeds]
        push = partial(self._one, [shadow for shadow, _ in live])
        batches = [tangent for _, tangent in live]
        if count > 1 and self._vectorised:
            try:
                return list(torch.func.vmap(push)(*batches))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._vectorised = False
        each = [push(*(batch[k] for batch in batches)) for k in range(count)]
        return [torch.stack(ts) if count > 1 else ts[0][None] for ts in zip(*each, strict=True)]

    def _one(self, shadows: list[Tensor], *tangents: Tensor) -> tuple[Tensor, ...]:
        pushed = torch.autograd.grad(
            shadows, self._seeds, tangents, retain_graph=True, allow_unused=True
        )
        pairs = zip(pushed, self._seeds, strict=True)
        return tuple(torch.zeros_like(seed) if t is None else t for t, seed in pairs)

    def _keep_zeros(self) -> None:
        """Let a zero tangent stay zero where a slope is infinite, as in `relu(x).sqrt()`.

        Reverse mode meets the infinity first and the mask last, so it gives zero there.
        """
        self._careful = True
        for node in nodes_behind(s.grad_fn for s in self._shadows if s is not None):
            if node.name().startswith(("MulBackward", "DivBackward")):
                node.register_hook(_zero_where_zero)


def _any_nan(tensors: Sequence[Tensor]) -> bool:
    return any(t.sum().isnan() and t.isnan().any() for t in tensors)


def _all_finite(tensors: Sequence[Tangent]) -> bool:
    return all(t is None or t.detach().to_dense().isfinite().all() for t in tensors)


def _zero_where_zero(pushed: Any, arriving: Any) -> Any:
    (tangent,) = arriving
    if tangent is None:
        return None
    return tuple(
        t.masked_fill(tangent == 0, 0) if t is not None and t.shape == tangent.shape else t
        for t in pushed
    )


def _split_at_once(pieces: Any, cotangents: Any) -> Any:
    """The transpose of one split is a `cat`; that of separate slices, a sum of padded copies."""
    (whole,) = cotangents
    if whole is None or any(p is None or p.dtype != whole.dtype or not p.numel() for p in pieces):
        return None
    for axis, size in enumerate(whole.shape):
        if size != pieces[0].shape[axis]:
            return whole.split([piece.shape[axis] for piece in pieces], axis)
    return None


def _cotangent(output: Tensor, tiny: bool) -> Tensor:
    """A cotangent with no zeros, so that a gradient which the tracker missed shows."""
    pattern = torch.arange(1, _PERIOD + 1, device=output.device).square().remainder(_PERIOD)
    pattern = (pattern / _PERIOD - 0.5).to(output.dtype)
    if tiny:
        pattern = pattern * torch.finfo(output.dtype).eps
    flat = pattern.repeat(output.numel() // _PERIOD + 1)[: output.numel()]
    return flat.view(output.shape).detach().requires_grad_()


def _watch(node: Any, tracker: CotangentTracker, stack: ExitStack) -> None:
    """Name a custom Function in what the tracker finds, and check the gradients that leave it."""

    def enter(cotangents: Any) -> None:
        name = node.name().removesuffix("Backward")
        hooked = name == "BackwardHookFunction"
        tracker.place = "a module's backward hook" if hooked else f"the backward of `{name}`"

    def leave(gradients: Any, cotangents: Any) -> Any:
        tracker.busy = True
        try:
            if tracker.escaped:
                return _tabulated(node, tracker, gradients, cotangents)
            for gradient, (following, _) in zip(gradients, node.next_functions, strict=True):
                if gradient is not None and following is not None and not tracker.follows(gradient):
                    tracker.shadow(gradient)
        except NotLinear:
            if not tracker.lenient:
                raise
            return _tabulated(node, tracker, gradients, cotangents)
        finally:
            tracker.busy, tracker.escaped, tracker.place = False, False, None
        return None

    stack.enter_context(node.register_prehook(enter))
    stack.enter_context(node.register_hook(leave))


def _tabulated(node: Any, tracker: CotangentTracker, gradients: Any, cotangents: Any) -> Any:
    """An opaque backward as a matrix, from one call for each element of the Function's output."""
    given = [c for c in cotangents if c is not None]
    made = [g for g in gradients if g is not None]
    rows, columns = sum(c.numel() for c in given), sum(g.numel() for g in made)
    if rows * columns > _LARGEST_TABLE:
        raise NotLinear(
            tracker.blame(f"leaves torch, and is too large ({rows}×{columns}) to tabulate")
        )
    backward = getattr(node, "apply", node)
    table = given[0].new_empty(rows, columns)
    for row in range(rows):
        unit = table.new_zeros(rows)
        unit[row] = 1
        pairs = zip(trees.operands(backward(*_spread(unit, cotangents))), made, strict=True)
        table[row] = torch.cat([f.sum_to_size(g.shape).reshape(-1) for f, g in pairs])
    return _spread(torch.cat([c.reshape(-1) for c in given]).to(table) @ table, gradients)


def _spread(flat: Tensor, like: Sequence[Tangent]) -> tuple[Tangent, ...]:
    pieces = iter(flat.split([t.numel() for t in like if t is not None]))
    return tuple(None if t is None else next(pieces).view(t.shape).to(t) for t in like)
