"""The forward route: chunks of columns of one evaluation, by `jacfwd` or a transposed pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.budget import Cost
from ...engine.chunks import chunks
from ...engine.probe import measure
from ...engine.route import Run, Sink, Values
from ...errors import Unsupported
from ...reduce.base import Reduction
from ...reduce.estimate import NormEstimate
from ...reduce.whole import Whole
from ..pixels import PixelCall
from .columns import ByColumns
from .jacobian import Transposed
from .opening import Opener
from .probes import Estimator, size_of
from .tangent_basis import TangentBasis, bases_of

_CPU_CHUNK_BYTES = 2**25  # beyond this a batch of tangents leaves the cache, and gains nothing
_FEWEST_FOR_JACFWD = 16  # columns in an automatic chunk, as each chunk repeats the evaluation
_HELD_SHARE = 0.35  # of the budget, for the dominant directions or a table of rows


class Forward(ByColumns):
    def __init__(
        self, call: PixelCall, reductions: Sequence[Reduction], create_graph: bool
    ) -> None:
        super().__init__(call, reductions)
        self.create_graph = create_graph
        self.estimates = self.direct and any(
            isinstance(r, NormEstimate) and r.probes < size_of(call.leaves) for r in reductions
        )
        self.opener = Opener(call, create_graph, pulls=self.estimates)
        self._size, self._cost, self._held = 0, Cost(0, 0), 0
        self._table: tuple[int, slice, list[Tensor]] | None = None

    def notes(self) -> list[str]:
        columns = f"{self.columns} column{'s' * (self.columns != 1)}"
        return [f"{columns} of one evaluation, from {self.opener.means}"]

    # All rows at once

    def whole(self, run: Run) -> Values | None:
        self.opener.require_fewer(self.columns)
        run.require_room()
        if not self.direct:
            return None
        self._plan(self.columns)
        self._read, self._spreads = [], {}
        for place, reduction in enumerate(run.reductions):
            bases = bases_of(reduction, run.layout)
            self._read.append([(basis, self._blank(basis)) for basis in bases])
            if self.estimates and isinstance(reduction, NormEstimate):
                self._spreads[place] = self._blank(bases[0])
        for sample in self.call.samples:
            for place, (reduction, own) in enumerate(zip(run.reductions, self._read, strict=True)):
                for number, (basis, out) in enumerate(own):
                    own[number] = basis, self._add(place, reduction, basis, sample, out)
        self.opener.close()
        return self.values(run, lambda _, __, read: read)

    def sizing(self, run: Run) -> tuple[int, int] | None:
        try:
            self.opener.require_fewer(self.columns)
        finally:
            self.call.forget_evaluations()  # the next route's peak is to include its evaluation
        if not self.direct:
            return None
        self._plan(self.columns, afresh=True)
        return self._size, self._cost.peak(self._size, self.call.device)

    def piles_up(self) -> int:
        probes = [r.probes for r in self.asked if self.estimates and isinstance(r, NormEstimate)]
        each = self.call.layout.wide.itemsize * self.opener.rows
        return Estimator.vectors_held(max(probes), self._held // each) * each if probes else 0

    def _blank(self, basis: TangentBasis, rows: int | None = None) -> Tensor:
        rows = self.call.layout.count if rows is None else rows
        shape = (rows,) if basis.squared else (rows, basis.columns)
        make = torch.zeros if basis.squared else torch.empty
        return make(shape, dtype=basis.dtype, device=self.call.device)

    def _add(
        self, place: int, reduction: Any, basis: TangentBasis, sample: int, out: Tensor
    ) -> Tensor:
        """`out` with one sample's rows filled in."""
        spans = list(self.call.rows_of(sample))
        jacobian = self.opener.jacobian(sample)
        if place in self._spreads and isinstance(jacobian, Transposed):
            room = self._held // max(1, jacobian.count * out.element_size())
            like = out.new_empty(())
            estimator = Estimator(jacobian, reduction, like, self._pushes, room)
            for target, found in zip((out, self._spreads[place]), estimator.squares(), strict=True):
                for rows, own in spans:
                    target[rows] = found[own]
            return out
        out = self._filled(basis, sample, out, spans)
        if place in self._spreads:
            self._spreads[place] = out.detach() * (
                (2 / basis.columns) ** 0.5 * (1 + 4 / basis.columns)
            )
        return out

    def _filled(
        self, basis: TangentBasis, sample: int, out: Tensor, spans: list[tuple[slice, slice]]
    ) -> Tensor:
        """Put the evaluation's rows `own` at `out[rows]`, for each pair in `spans`."""
        jacobian, first = self.opener.jacobian(sample), 0
        parts = self._pushes(basis.columns, lambda span: jacobian.push(basis.tangents(span)))
        if self.create_graph and basis.columns:  # another transform's tensors cannot be written in
            found = torch.cat(list(parts)).to(out.device, out.dtype)
            found = found.square().sum(0) if basis.squared else found.T
            for rows, own in spans:
                out = torch.cat([out[: rows.start], found[own], out[rows.stop :]])
            return out
        for part in parts:
            for rows, own in spans:
                if basis.squared:
                    out[rows] += part[:, own].to(out).square().sum(0)
                else:
                    out[rows, first : first + len(part)] = part[:, own].T
            first += len(part)
            del part
        return out

    def _pushes(self, count: int, push: Callable[[slice], Tensor]) -> Iterator[Tensor]:
        found = chunks(range(count), self._size, push, self.call.settings, "column")
        return (part for _, part in found)

    def _plan(self, columns: int, afresh: bool = False) -> None:
        """Choose how many columns go at once, and how many bytes may be held beside them."""
        call, settings, device = self.call, self.call.settings, self.call.device
        key = Forward, call.signature(), self.estimates, self.opener.allows_jacfwd
        afresh = afresh or settings.memory is not None
        if self.create_graph or not (afresh or (settings.automatic and columns > 1)):
            self._cost = Cost(0, 2**20 + 64 * call.layout.count)
        elif afresh or key not in call.memo:
            self._cost = call.memo[key] = self._measure(afresh)
        else:
            self._cost = call.memo[key]
        if self.estimates or not self.direct or self.opener.wants_rows:
            budget, one = call.budget.total(), self._cost.peak(1, device)
            wanted = call.layout.wide.itemsize * call.layout.count // len(call.samples)
            wanted *= columns if self.opener.wants_rows else Estimator.most_held
            self._held = max(0, min(wanted, int(budget * _HELD_SHARE), int((budget - one) / 1.5)))
            self._cost = self._cost._replace(fixed=self._cost.fixed + self._held)
        most = columns
        if device.type == "cpu" and settings.automatic:
            most = min(columns, max(1, _CPU_CHUNK_BYTES // max(1, self._cost.per_row)))
        self._size = call.budget.size(most, self._cost)
        narrow = settings.automatic and self._size < min(columns, _FEWEST_FOR_JACFWD)
        if narrow and self.opener.leave_jacfwd():
            self._plan(columns, afresh)

    def _measure(self, with_evaluation: bool) -> Cost:
        leaves, layout = self.call.leaves, self.call.layout
        if with_evaluation:
            self.opener.close()
        else:
            self.opener.jacobian(0)

        def one_column() -> None:
            ones = [torch.ones(1, *x.shape, dtype=x.dtype, device=x.device) for x in leaves]
            self.opener.jacobian(0).push(ones)

        cost = measure(lambda: self.opener.jacobian(0), lambda: [(1, one_column)])
        # Making the tangents and folding what they give takes a few more vectors of each kind.
        column = cost.per_row + 2 * layout.wide.itemsize * (self.opener.rows + size_of(leaves))
        return Cost(cost.fixed + column * self.estimates, column)

    # Row by row, for a stream or a reduction that needs whole rows

    def prepare(self) -> None:
        if not self.opener.wants_rows:
            everything = size_of(self.call.leaves)
            if self.columns < everything:
                raise Unsupported("rows need every column")
            self.opener.require_fewer(everything)
            self.opener.wants_rows = True
            self._plan(everything)
            self._rows(0, slice(0, 0))

    def fill(self, rows: slice, sink: Sink) -> None:
        self.prepare()
        for segment in self.call.segments(rows):
            for sample in segment.samples:
                start = list(self.call.rows_of(sample))[segment.output][1].start
                own = slice(start + segment.pixels.start, start + segment.pixels.stop)
                first = segment.number(sample, segment.pixels.start)
                fold = sink.open(slice(first, first + len(segment.pixels)))
                for leaf, part in enumerate(self._rows(sample, own)):
                    fold.add(leaf, self.call.leaves[leaf].rows(part))
                fold.close()

    def _rows(self, sample: int, own: slice) -> list[Tensor]:
        """Each leaf's part of some rows. Columns give all rows, so as many as fit are kept."""
        held, window, parts = self._table or (None, own, [])
        if held != sample or own.start < window.start or own.stop > window.stop:
            self._table, parts, layout = None, [], self.call.layout
            count, most = self.opener.jacobian(sample).count, self._held // max(1, layout.row_bytes)
            start = 0 if count <= most else own.start
            window = slice(start, max(own.stop, min(count, start + most)))
            spans = [(slice(0, window.stop - start), window)]
            for basis in bases_of(Whole(), layout):
                blank = self._blank(basis, window.stop - start)
                parts.append(basis.finish(self._filled(basis, sample, blank, spans)))
            self._table = sample, window, parts
        return [part[own.start - window.start : own.stop - window.start] for part in parts]
