"""Whether forward mode pays and is known to be right, and what to say where it is not."""

from __future__ import annotations

from functools import partial
from typing import NoReturn

import torch

from ..engine.passes import Pass
from ..engine.recompute import under_transform
from ..errors import Unsupported, is_out_of_memory, warn
from ..routes.pixels import PixelCall
from .jacfwd import Jacfwd
from .jacobian import ByEvaluation, DoubleBackward, Products, Transposed
from .recording import RecordedPass

_JACFWD, _TRANSPOSED = "`torch.func.jacfwd`", "its backward pass transposed"
_LIKELY_FEWER = 1024  # columns; beyond this the first evaluation is made for reverse mode


class Opener:
    """Gives each sample's Jacobian in turn."""

    def __init__(self, call: PixelCall, create_graph: bool, pulls: bool) -> None:
        self.call, self.create_graph, self.pulls = call, create_graph, pulls
        self.forced = call.mode == "forward"
        self.means = _TRANSPOSED
        self.wants_rows = False
        # Under a budget, a column of `jacfwd` may not fit where one of the transposed pass does.
        self.allows_jacfwd = not (create_graph or pulls) and call.settings.memory is None
        self._open: tuple[int, Products] | None = None

    def require_fewer(self, columns: int) -> None:
        """Step down to reverse mode unless there are fewer columns than rows."""
        call, self.columns = self.call, columns
        taps = not (self.forced or self.create_graph or columns <= _LIKELY_FEWER)
        if not taps and call.findings.outputs is None:
            call.keep(self._evaluation(0))
        self.rows = call.rows_each(taps, self.create_graph)
        # Reverse mode takes all the samples side by side; here they go one by one.
        needed = 4 * columns + 32 if len(call.samples) > 1 else columns
        if not call.layout.count or not (self.forced or needed < self.rows):
            raise Unsupported(f"{columns} columns cost more than {self.rows} rows")

    def jacobian(self, sample: int) -> Products:
        if self._open is None or self._open[0] != sample:
            self._open = None
            self._open = sample, self._products(self._evaluation(sample))
        return self._open[1]

    def leave_jacfwd(self) -> bool:
        """Take the transposed backward pass from now on. False if that changes nothing."""
        if not (self.allows_jacfwd and isinstance(first := self.jacobian(0), Jacfwd)):
            return False
        self.allows_jacfwd, self._open = False, (0, first.fallback())
        return True

    def close(self) -> None:
        self._open = None
        self.call.forget_evaluations()

    def _evaluation(self, sample: int) -> Pass:
        """A pass with plain autograd's graph, recorded wherever `jacfwd` could serve."""
        call = self.call
        recorded = any(isinstance(spare, RecordedPass) for spare in call.spare)
        if recorded or not self.allows_jacfwd or under_transform():
            return call.evaluation(sample, taps=False, create_graph=self.create_graph, plain=True)
        call.forget_evaluations()
        call.findings.aux.forget(
            [sample]
        )  # the aux values belong to the evaluation that has the rows
        return RecordedPass(call, sample)

    def _products(self, forward: Pass) -> Products:
        if self.create_graph:
            return self._with_graph(forward)
        if isinstance(forward, RecordedPass) and forward.recording.obstacle is None:
            self.means = _JACFWD
            return Jacfwd(forward, fallback=partial(self._transposed, forward))
        return self._transposed(forward)

    def _with_graph(self, forward: Pass) -> Products:
        custom = [f"`{function.__name__}`" for function in forward.context.functions]
        if found := custom + forward.context.hooks:
            self._doubt(f"{found[0]} cannot be shown to be linear inside another transform")
        return DoubleBackward(forward)

    def _transposed(self, forward: Pass) -> Products:
        self.means = _TRANSPOSED
        try:
            jacobian = Transposed(forward, lenient=False, pulls=self.pulls)
        except NotImplementedError as error:
            self.call.keep(forward)
            self._doubt(str(error))
            self.call.forget_evaluations()
        else:
            jacobian.on_failure = self._failed
            return jacobian
        if any(f.jvp is not torch.autograd.Function.jvp for f in forward.found.functions):
            self.means = "dual numbers and the `jvp` of a custom Function, evaluated for each"
            return ByEvaluation(forward)
        try:
            return Transposed(forward, lenient=True, pulls=self.pulls)
        except NotImplementedError as error:
            self._impossible(str(error))

    def _failed(self, error: Exception) -> None:
        """An operation whose backward has no derivative shows only when a tangent reaches it."""
        if not (is_out_of_memory(error)):
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            if self.forced:
                self._impossible(reason)
            self._doubt(reason)

    def _impossible(self, reason: str) -> NoReturn:
        remedy = 'Pass mode="reverse", or wrap that step in a custom Function with a `jvp`.'
        self.call.refuse(RuntimeError, f"forward mode cannot run, because {reason}. {remedy}")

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
            warn(message)
            call.memo[key] = True
        call.findings.warned = True
        if not self.forced:
            raise Unsupported(reason)
