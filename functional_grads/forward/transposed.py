"""Columns from the transposed backward pass of one evaluation, which takes any function whose
backward pass is linear; and what the user is told where it is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..engine.memory import Cost, measure
from ..engine.passes import Pass
from ..errors import Unsupported, is_out_of_memory, warn
from ..routes.pixels import joined
from .adjoints import Tangent
from .columns import DoubleBackward, Forward, pulled
from .dual import DualPass
from .estimator import Estimator
from .pushforward import Pushforward
from .tangent_basis import TangentBasis, size_of

Push = Callable[[Sequence[Tangent]], Tensor]


class Transposed(Forward):
    """The function runs once for each sample, however many chunks of columns follow."""

    _open: tuple[int, Push] | None = None
    _means = "its backward pass transposed"

    def notes(self) -> list[str]:
        columns = f"{self.columns} column{'s' * (self.columns != 1)}"
        return [f"{columns} of one evaluation, from {self._means}"]

    def push(self, sample: int, tangents: Sequence[Tangent]) -> Tensor:
        push = self._pusher(sample)
        try:
            return push(tangents)
        except RuntimeError as error:  # a backward with no derivative shows only as it is reached
            if is_out_of_memory(error) or not isinstance(push, TransposedPass) or push.lenient:
                raise
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            if self.call.mode != "forward":
                self._doubt(reason)
            self._impossible(reason)

    def begin(self) -> None:
        super().begin()
        if self.call.findings.outputs is None:  # this evaluation shows the layout too
            self._pusher(0)

    def close(self) -> None:
        self._open = None
        super().close()

    def held_vectors(self) -> int:
        return Estimator.most_held if self.estimates else super().held_vectors()

    def column_cost(self, afresh: bool) -> Cost:
        call, layout = self.call, self.call.layout
        if self.create_graph or not (afresh or (call.settings.automatic and self.columns > 1)):
            return Cost(0, 2**20 + 64 * layout.count)
        key = Transposed, call.signature(), self.estimates
        if afresh or key not in call.memo:
            self.close() if afresh else self._pusher(0)

            def one_column() -> None:
                leaves = call.leaves
                ones = [torch.ones(1, *x.shape, dtype=x.dtype, device=x.device) for x in leaves]
                self.push(0, ones)

            cost = measure(partial(self._pusher, 0), lambda: [(1, one_column)])
            # Making the tangents and folding what they give takes a few more vectors of each kind.
            column = cost.per_row + 2 * layout.wide.itemsize * (self.rows + size_of(call.leaves))
            call.memo[key] = Cost(cost.fixed + column * self.estimates, column)
        return call.memo[key]

    def _add(self, place: int, basis: TangentBasis, sample: int, out: Tensor) -> Tensor:
        """An estimate is sharper where the pass can also pull, to find its dominant directions."""
        own = self._pusher(sample)
        if place not in self._spreads or not isinstance(own, TransposedPass):
            return super()._add(place, basis, sample, out)
        asked: Any = self._bound[place]
        squares = basis.squares(list(self.call.rows_of(sample)))
        room = self._held // max(1, own.count * out.element_size())
        estimator = Estimator(own, asked, squares, out.new_empty(()), self._pushes, room)
        with squares.within(out) as total, squares.within(self._spreads[place]) as spread:
            estimator.add_to(total, spread)
        return out

    def _pusher(self, sample: int) -> Push:
        if self._open is None or self._open[0] != sample:
            self._open = None
            forward = self.call.evaluation(sample, False, self.create_graph)
            self._open = sample, self._checked(forward)
        return self._open[1]

    def _checked(self, forward: Pass) -> Push:
        """The products of a pass. Only `mode="forward"` goes on where they are in doubt."""
        if self.create_graph:
            custom = [f"`{function.__name__}`" for function in forward.context.functions]
            if found := custom + forward.context.hooks:
                self._doubt(f"{found[0]} cannot be shown to be linear inside another transform")
            return DoubleBackward(forward).push
        try:
            return TransposedPass(forward, lenient=False, pulls=self.estimates)
        except NotImplementedError as error:
            self.call.keep(forward)
            self._doubt(str(error))
            self.call.forget_evaluations()
        if any(f.jvp is not torch.autograd.Function.jvp for f in forward.found.functions):
            self._means = "dual numbers and the `jvp` of a custom Function, evaluated for each"
            return partial(self._by_jvp, forward.samples[0])
        try:
            return TransposedPass(forward, lenient=True, pulls=self.estimates)
        except NotImplementedError as error:
            self._impossible(str(error))

    def _by_jvp(self, sample: int, tangents: Sequence[Tangent]) -> Tensor:
        count = next(len(tangent) for tangent in tangents if tangent is not None)
        columns = ([None if t is None else t[k : k + 1] for t in tangents] for k in range(count))
        return torch.cat([DualPass(self.call, sample, own, True).pushed for own in columns])

    def _impossible(self, reason: str) -> NoReturn:
        remedy = 'Pass mode="reverse", or wrap that step in a custom Function with a `jvp`.'
        self.call.refuse(RuntimeError, f"forward mode cannot run, because {reason}. {remedy}")

    def _doubt(self, reason: str) -> None:
        """Warn; and unless forward mode was asked for, step down."""
        call, owner, forced = self.call, self.call.settings.owner, self.call.mode == "forward"
        message = (
            f'{owner}: mode="forward" may differ from reverse mode here, because {reason}. '
            "It takes that step to be linear."
            if forced
            else f"{owner} runs {self.rows:,} backward passes where forward mode would take "
            f'{self.columns:,}, because {reason}. If that step is linear, pass mode="forward"; '
            'mode="reverse" silences this.'
        )
        if (key := ("warned", forced, reason)) not in call.memo:
            warn(message)
            call.memo[key] = True
        call.findings.warned = True
        if not forced:
            raise Unsupported(reason)


class TransposedPass:
    """Called on tangents, it gives `J V` for one pass. Without `pulls`, its graph is let go.

    Raises:
        NotImplementedError: The backward pass is not shown to be linear in its cotangent.
    """

    def __init__(self, forward: Pass, lenient: bool, pulls: bool) -> None:
        self.leaves, self.lenient = forward.call.leaves, lenient
        self.count = sum(len(output) for output in forward.outputs)
        with forward.context:
            self.pushforward = Pushforward(forward.outputs, forward.leaves, lenient=lenient)
        # A backward that runs `backward` itself hands gradients to the leaves behind our back.
        if any(leaf.is_leaf and leaf.grad is not None for leaf in forward.leaves):
            for leaf in forward.leaves:
                leaf.grad = None
            raise NotImplementedError("a custom backward calls `backward` itself")
        self.forward = forward if pulls else None

    def __call__(self, tangents: Sequence[Tangent]) -> Tensor:
        return joined(self.pushforward(tangents))

    def pull(self, cotangent: Tensor, leaves: Sequence[int]) -> list[Tangent]:
        assert self.forward is not None
        return pulled(self.forward, cotangent, leaves)


def require_linear(forward: Pass) -> None:
    """Step down unless a pass's backward is shown to be linear in its cotangent."""
    try:
        TransposedPass(forward, lenient=False, pulls=False)
    except NotImplementedError as error:
        raise Unsupported(str(error)) from None
