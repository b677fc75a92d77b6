"""The forward route: chunks of columns of one evaluation, by `jacfwd` or a transposed pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.chunks import chunks
from ..engine.collect import Sink, Values
from ..engine.driver import Run
from ..engine.meter import Cost, measure
from ..errors import Unsupported
from ..reduce.pairs import Gram
from ..reduce.reduction import Reduction
from ..reduce.whole import Whole
from ..routes.pixels import PixelCall
from .choose_method import Opener
from .columns import ByColumns
from .jacobian import Transposed
from .probes import Estimator, gathered, size_of
from .tangent_basis import TangentBasis, bases_of, probes_of

_CPU_CHUNK_BYTES = 2**25  # beyond this a batch of tangents leaves the cache, and gains nothing
_FEWEST_FOR_JACFWD = 16  # columns in an automatic chunk, as each chunk repeats the evaluation
_HELD_SHARE = 0.35  # of the budget, for the dominant directions or a table of rows


class Forward(ByColumns):
    def __init__(
        self, call: PixelCall, reductions: Sequence[Reduction], create_graph: bool
    ) -> None:
        super().__init__(call, reductions)
        self.create_graph = create_graph
        self.probes = max((probes_of(r, call.leaves) for r in reductions), default=0)
        self.estimates = self.direct and self.probes > 0
        self.opener = Opener(call, create_graph, pulls=self.estimates)
        self._size, self._cost, self._held, self._block = 0, Cost(0, 0), 0, 0
        self._table: tuple[int, slice, list[Tensor]] | None = None

    def notes(self) -> list[str]:
        columns = f"{self.columns} column{'s' * (self.columns != 1)}"
        return [f"{columns} of one evaluation, from {self.opener.means}"]

    # All rows at once

    def compute_all(self, run: Run) -> Values | None:
        self.opener.require_fewer(self.columns)
        run.require_room()
        if not self._is_direct(run):
            return None
        self._plan(self.columns)
        self._read, self._spreads = [], {}
        for place, reduction in enumerate(run.reductions):
            bases = bases_of(reduction, run.layout)
            self._read.append([(basis, self._blank(basis)) for basis in bases])
            if probes_of(reduction, run.layout.leaves):
                self._spreads[place] = self._blank(bases[0])
        for sample in self.call.samples:
            for place, (reduction, own) in enumerate(zip(run.reductions, self._read, strict=True)):
                for number, (basis, out) in enumerate(own):
                    own[number] = basis, self._add(place, reduction, basis, sample, out)
        self.opener.close()
        return self.values(run, lambda _, __, read: read)

    def _is_direct(self, run: Run) -> bool:
        """Whether the values come from the reductions' own columns, an evaluation at a time."""
        partitions = [r.blocks for r in run.reductions if isinstance(r, Gram) and r.blocks]
        self._block = max((blocks.size for blocks in partitions), default=0)
        if self.call.split and any(0 in blocks.axes for blocks in partitions):
            self.direct = self.estimates = False
        return self.direct

    def plan(self, run: Run) -> tuple[int, int] | None:
        try:
            self.opener.require_fewer(self.columns)
        finally:
            self.call.forget_evaluations()  # the next route's peak is to include its evaluation
        if not self._is_direct(run):
            return None
        self._plan(self.columns, afresh=True)
        return self._size, self._cost.peak(self._size, self.call.device)

    def _blank(self, basis: TangentBasis, rows: int | None = None) -> Tensor:
        rows = self.call.layout.count if rows is None else rows
        shape = (rows,) if basis.squared else (rows, basis.columns)
        if (blocks := basis.blocks) is not None:
            return torch.zeros(
                blocks.count, *[blocks.size] * 2, dtype=basis.dtype, device=self.call.device
            )
        make = torch.zeros if basis.squared else torch.empty
        return make(shape, dtype=basis.dtype, device=self.call.device)

    def _add(
        self, place: int, reduction: Any, basis: TangentBasis, sample: int, out: Tensor
    ) -> Tensor:
        """`out` with one sample's rows filled in."""
        spans = list(self.call.rows_of(sample))
        jacobian = self.opener.jacobian(sample)
        if place not in self._spreads:
            return self._filled(basis, sample, out, spans)
        squares = basis.squares(spans)
        if isinstance(jacobian, Transposed):
            room = self._held // max(1, jacobian.count * out.element_size())
            estimator = Estimator(
                jacobian, reduction, squares, out.new_empty(()), self._pushes, room
            )
            with squares.within(out) as total, squares.within(self._spreads[place]) as spread:
                estimator.add_to(total, spread)
            return out
        out = self._filled(basis, sample, out, spans)
        spread = squares.spread(out.detach()[squares.place], basis.columns)
        self._spreads[place] = squares.put(self._spreads[place], spread)
        return out

    def _filled(
        self, basis: TangentBasis, sample: int, out: Tensor, spans: list[tuple[slice, slice]]
    ) -> Tensor:
        """Put the evaluation's rows `own` at `out[rows]`, for each pair in `spans`."""
        jacobian, first = self.opener.jacobian(sample), 0
        parts = self._pushes(basis.columns, lambda span: jacobian.push(basis.tangents(span)))
        if self.create_graph and basis.columns:  # another transform's tensors cannot be written in
            found = torch.cat(list(parts)).to(out.device, out.dtype)
            if basis.squared:
                squares = basis.squares(spans)
                return squares.put(out, squares.of(found))
            for rows, own in spans:
                out = torch.cat([out[: rows.start], found.T[own], out[rows.stop :]])
        elif basis.squared:
            squares = basis.squares(spans)
            with squares.within(out) as total:
                for part in gathered(parts, min(squares.least, self._block // 2)):
                    squares.add(total, part.to(out))
                    del part
        else:
            for part in parts:
                for rows, own in spans:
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
        # A group of probes' sums, and the numbers of each block's rows
        blocks = (
            self.opener.rows * (self._block * call.layout.wide.itemsize + 32) * bool(self._block)
        )
        self._cost = self._cost._replace(fixed=self._cost.fixed + blocks)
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
