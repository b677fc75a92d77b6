"""Whether forward mode pays and is known to be right, and what to say where it is not."""

from __future__ import annotations

import torch

from ...errors import Unsupported, is_out_of_memory, warn
from ..passes import Pass
from ..pixels import PixelProblem
from .jacobian import ByEvaluation, Traced, Transposed

Products = Transposed | Traced | ByEvaluation

_LIKELY_FEWER = 1024  # columns; beyond this the first evaluation is made for reverse mode


class Opener:
    """Gives each sample's Jacobian in turn."""

    def __init__(self, call: PixelProblem, create_graph: bool, pulls: bool) -> None:
        self.call, self.create_graph, self.pulls = call, create_graph, pulls
        self.forced = call.mode == "forward"
        self.means = "its backward pass transposed"
        self.wants_rows = False
        self._open: tuple[int, Products] | None = None

    def require_fewer(self, columns: int) -> None:
        """Step down to reverse mode unless there are fewer columns than rows."""
        call, self.columns = self.call, columns
        taps = not (self.forced or self.create_graph or columns <= _LIKELY_FEWER)
        self.rows = call.rows_each(taps, self.create_graph)
        # Reverse mode takes all the samples side by side; here they go one by one.
        needed = 4 * columns + 32 if len(call.samples) > 1 else columns
        if not call.layout.count or not (self.forced or needed < self.rows):
            raise Unsupported(f"{columns} columns cost more than {self.rows} rows")

    def jacobian(self, sample: int) -> Products:
        if self._open is None or self._open[0] != sample:
            self._open = None
            forward = self.call.evaluation(sample, taps=False, create_graph=self.create_graph)
            self._open = (
                sample,
                self._traced(forward) if self.create_graph else self._guarded(forward),
            )
        return self._open[1]

    def close(self) -> None:
        self._open = self.call.spare = None

    def _traced(self, forward: Pass) -> Products:
        custom = [f"`{function.__name__}`" for function in forward.context.functions]
        if found := custom + forward.context.hooks:
            self._doubt(f"{found[0]} cannot be shown to be linear inside another transform")
        return Traced(forward)

    def _guarded(self, forward: Pass) -> Products:
        try:
            jacobian = Transposed(forward, lenient=False, pulls=self.pulls)
        except NotImplementedError as error:
            self.call.spare = forward
            self._doubt(str(error))
            self.call.spare = None
        else:
            jacobian.on_failure = self._failed
            return jacobian
        if any(f.jvp is not torch.autograd.Function.jvp for f in forward.functions):
            self.means = "dual numbers and the `jvp` of a custom Function, evaluated for each"
            return ByEvaluation(forward)
        try:
            return Transposed(forward, lenient=True, pulls=self.pulls)
        except NotImplementedError as error:
            raise self._impossible(str(error)) from None

    def _failed(self, error: Exception) -> None:
        """An operation whose backward has no derivative shows only when a tangent reaches it."""
        if not (is_out_of_memory(error)):
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            if self.forced:
                raise self._impossible(reason) from error
            self._doubt(reason)

    def _impossible(self, reason: str) -> RuntimeError:
        remedy = 'Pass mode="reverse", or wrap that step in a custom Function with a `jvp`.'
        owner = self.call.settings.owner
        return RuntimeError(f"{owner}: forward mode cannot run, because {reason}. {remedy}")

    def _doubt(self, reason: str) -> None:
        """Warn; and unless forward mode was asked for, step down."""
        call, owner = self.call, self.call.settings.owner
        message = (
            f'{owner}: mode="forward" may differ from reverse mode here, because {reason}. '
            "It takes that step to be linear."
            if self.forced
            else f"{owner} runs {self.rows:,} backward passes where forward mode would take "
            f'{self.columns:,}, because {reason}. If that step is linear, pass mode="forward"; '
            'mode="reverse" silences this.'
        )
        if (key := ("warned", self.forced, reason)) not in call.memo:
            try:
                warn(message)
            except Warning as error:  # the user has turned warnings into errors
                raise error from None
            call.memo[key] = True
        call.warned = True
        if not self.forced:
            raise Unsupported(reason)
