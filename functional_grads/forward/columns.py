"""What the forward routes share: the reductions' values, from chunks of columns."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..engine.call import Backward, Reductions, Route
from ..engine.chunks import Sink, Values, chunks
from ..engine.driver import Run
from ..engine.memory import Cost, keep_freed_pages
from ..engine.passes import Pass
from ..engine.recompute import Part, pairing
from ..errors import Unsupported, refusable
from ..interpreter import DefaultAutogradMode
from ..reduce.pairs import Gram
from ..reduce.whole import Whole
from ..routes.pixels import PixelCall, joined
from .adjoints import Tangent
from .tangent_basis import TangentBasis, bases_of, columns_needed, probes_of, size_of

_CPU_CHUNK_BYTES = 2**25  # beyond this a batch of tangents leaves the cache, and gains nothing
_HELD_SHARE = 0.35  # of the budget, for the dominant directions or a table of rows
_LIKELY_FEWER = 1024  # columns; beyond this the first evaluation is made for reverse mode


class ByColumns(Route):
    """A route whose values come from `J V` for each reduction's bases `V`."""

    name, explains = "forward", False

    def __init__(self, call: PixelCall, reductions: Reductions) -> None:
        self.call, self.asked = call, reductions
        keep_freed_pages()
        self.columns, self.direct = columns_needed(reductions, call.leaves)
        self._read: list[list[tuple[TangentBasis, Tensor]]] = []
        self._spreads: dict[int, Tensor] = {}
        """For each estimate, by its place, the standard error of its squares."""

    def values(self, run: Run) -> Values:
        """Each reduction's values, from what has been read for its bases."""
        found = []
        for place, (reduction, own) in enumerate(zip(run.reductions, self._read, strict=True)):
            values = [basis.finish(read) for basis, read in own]
            if not reduction.exact:
                value = values[0].detach()
                spread = self._spreads[place] if place in self._spreads else torch.zeros_like(value)
                if not reduction.paired:  # the error of a norm, from that of its square
                    spread = torch.where(value == 0, 0, spread / (2 * value))
                values.append(spread)
            found.append(values)
        return found

    def backward(self, run: Run, place: int, values: list[Tensor]) -> Backward | None:
        """A backward pass goes column by column too, where rows would be far too many."""
        if not self._read or self.call.flags.only_plainly:
            return None
        call, bases = self.call, [basis for basis, _ in self._read[place]]

        def parts() -> Iterator[Part]:
            for n, basis in enumerate(bases):
                for sample, column in product(call.samples, range(basis.columns)):
                    yield partial(_share, call, n, basis, sample, column)

        def finish(reads: list[Tensor]) -> list[Tensor]:
            found = [basis.finish(read) for basis, read in zip(bases, reads, strict=True)]
            return found + values[len(found) :]

        # An estimate's gradient is that of the plain estimate, which has the same mean.
        return Backward([read for _, read in self._read[place]], parts, finish)


def _share(
    call: PixelCall,
    place: int,
    basis: TangentBasis,
    sample: int,
    column: int,
    inputs: list[Tensor],
    cotangents: list[Tensor],
) -> Tensor:
    """One column's part of a result's backward pass, for the basis at `place`."""
    with DefaultAutogradMode():
        jacobian = DoubleBackward(
            Pass(call.with_inputs(inputs), [sample], vmap_safe=True, create_graph=True)
        )
        (pushed,) = jacobian.push(basis.tangents(slice(column, column + 1)))
    if basis.squared:
        squares = basis.squares(list(call.rows_of(sample)))
        return pairing([squares.of(pushed[None])], [cotangents[place][squares.place]])
    own = torch.cat([cotangents[place][rows, column] for rows, _ in call.rows_of(sample)])
    return pairing([pushed], [own])


class Forward(ByColumns):
    """Pushes chunks of tangents through one sample after another. A subclass has the `push`."""

    def __init__(self, call: PixelCall, reductions: Reductions, create_graph: bool) -> None:
        super().__init__(call, reductions)
        self.create_graph, self.wants_rows = create_graph, False
        self.estimates = self.direct and any(probes_of(r, call.leaves) for r in reductions)
        self._size, self._cost, self._held, self._block = 0, Cost(0, 0), 0, 0
        self._table: tuple[int, slice, list[Tensor]] | None = None

    @abstractmethod
    def push(self, sample: int, tangents: Sequence[Tangent]) -> Tensor:
        """A sample's `(k, rows)` columns, from each leaf's `(k, *leaf.shape)` tangents or None."""

    @abstractmethod
    def column_cost(self, afresh: bool) -> Cost:
        """The memory of a push. With `afresh` it includes the evaluation."""

    def begin(self) -> None:
        """Step down to reverse mode unless there are fewer columns than rows."""
        call, columns, forced = self.call, self.columns, self.call.mode == "forward"
        taps = not (forced or self.create_graph or columns <= _LIKELY_FEWER)
        self.rows = call.rows_each(taps, self.create_graph)
        pays = forced or call.columns_pay(columns, self.rows)
        if not (pays and self.rows and call.arguments.count != 0):
            raise Unsupported(f"{columns} columns cost more than {self.rows} rows")

    def close(self) -> None:
        """Let go of the last evaluation."""
        self.call.forget_evaluations()

    def held_vectors(self) -> int:
        """How many vectors of outputs it would like to hold beside a push."""
        return self.columns if self.wants_rows else 0

    # All rows at once

    def compute_all(self, run: Run) -> Values | None:
        self.begin()
        run.require_room()
        if not self._is_direct(run):
            return None
        self._plan()
        self._read, self._spreads, self._bound = [], {}, run.reductions
        for place, reduction in enumerate(run.reductions):
            bases = bases_of(reduction, run.layout)
            self._read.append([(basis, self._blank(basis)) for basis in bases])
            if probes_of(reduction, run.layout.leaves):
                self._spreads[place] = self._blank(bases[0])
        for sample in self.call.samples:
            for place, own in enumerate(self._read):
                for number, (basis, out) in enumerate(own):
                    own[number] = basis, self._add(place, basis, sample, out)
        self.close()
        return self.values(run)

    def _is_direct(self, run: Run) -> bool:
        """Whether the values come from the reductions' own columns, an evaluation at a time."""
        partitions = [r.blocks for r in run.reductions if isinstance(r, Gram) and r.blocks]
        self._block = max((blocks.size for blocks in partitions), default=0)
        if self.call.split and any(0 in blocks.axes for blocks in partitions):
            self.direct = self.estimates = False
        return self.direct

    def plan(self, run: Run) -> tuple[int, int] | None:
        try:
            self.begin()
        finally:
            self.call.forget_evaluations()  # the next route's peak is to include its evaluation
        if not self._is_direct(run):
            return None
        self._plan(afresh=True)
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

    def _add(self, place: int, basis: TangentBasis, sample: int, out: Tensor) -> Tensor:
        """`out` with one sample's rows filled in, for the reduction at `place`."""
        spans = list(self.call.rows_of(sample))
        out = self._filled(basis, sample, out, spans)
        if place in self._spreads:
            squares = basis.squares(spans)
            spread = squares.spread(out.detach()[squares.place], basis.columns)
            self._spreads[place] = squares.put(self._spreads[place], spread)
        return out

    def _filled(
        self, basis: TangentBasis, sample: int, out: Tensor, spans: list[tuple[slice, slice]]
    ) -> Tensor:
        """Put the evaluation's rows `own` at `out[rows]`, for each pair in `spans`."""
        parts = self._pushes(basis.columns, lambda span: self.push(sample, basis.tangents(span)))
        first = 0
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

    def _plan(self, afresh: bool = False) -> None:
        """Choose how many columns go at once, and how many bytes may be held beside them."""
        call, settings, itemsize = self.call, self.call.settings, self.call.layout.wide.itemsize
        cost = self.column_cost(afresh or settings.memory is not None)
        if self._block:  # a group of probes' sums, and the numbers of each block's rows
            cost = cost._replace(fixed=cost.fixed + self.rows * (self._block * itemsize + 32))
        if wanted := itemsize * self.rows * self.held_vectors():
            budget, one = call.budget.total(), cost.peak(1, call.device)
            self._held = max(0, min(wanted, int(budget * _HELD_SHARE), int((budget - one) / 1.5)))
        self._cost, most = cost._replace(fixed=cost.fixed + self._held), self.columns
        if call.device.type == "cpu" and settings.automatic:
            most = min(most, max(1, _CPU_CHUNK_BYTES // max(1, cost.per_row)))
        self._size = call.budget.size(most, self._cost)

    # Row by row, for a stream or a reduction that needs whole rows

    def prepare(self) -> None:
        if not self.wants_rows:
            if self.columns < size_of(self.call.leaves):
                raise Unsupported("rows need every column")
            self.begin()
            self.wants_rows = True
            self._plan()
            self._rows(0, slice(0, 0))

    def fastest_rows(self, cost: Cost) -> int:
        """Rows are views of the table, so no measurement shows that a larger chunk enlarges it."""
        return max(1, self._held // max(1, self.call.layout.row_bytes))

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
            count = list(self.call.rows_of(sample))[-1][1].stop
            most = self._held // max(1, layout.row_bytes)
            start = 0 if count <= most else own.start
            window = slice(start, max(own.stop, min(count, start + most)))
            spans = [(slice(0, window.stop - start), window)]
            for basis in bases_of(Whole(), layout):
                blank = self._blank(basis, window.stop - start)
                parts.append(basis.finish(self._filled(basis, sample, blank, spans)))
            self._table = sample, window, parts
        return [part[own.start - window.start : own.stop - window.start] for part in parts]


def gathered(chunks: Iterator[Tensor], least: int) -> Iterator[Tensor]:
    """Chunks of columns, joined into blocks of at least `least`, which are cheaper to add up."""
    waiting: list[Tensor] = []
    for chunk in chunks:
        waiting.append(chunk)
        if sum(map(len, waiting)) >= least:
            block, waiting = torch.cat(waiting) if len(waiting) > 1 else chunk, []
            yield block
    if waiting:
        yield torch.cat(waiting)


class DoubleBackward:
    """`J V` with its graph: the derivative of a pass's VJP, which is taken to be linear."""

    def __init__(self, forward: Pass) -> None:
        self.forward = forward
        zeros = joined([torch.zeros_like(output) for output in forward.outputs]).detach()
        self._live = list[int]()

        def pull(cotangent: Tensor) -> list[Tensor]:
            found = pulled(forward, cotangent)
            self._live = [leaf for leaf, grad in enumerate(found) if grad is not None]
            return [grad for grad in found if grad is not None]

        if forward.pullback is not None:
            self._grads, self._transpose = torch.func.vjp(pull, zeros)[:2]
        else:
            self._grads = pull(zeros.requires_grad_())
        self._zeros = zeros

    @refusable()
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


def pulled(forward: Pass, cotangent: Tensor, only: Sequence[int] | None = None) -> list[Tangent]:
    """`Jᵀ cotangent` for all leaves or `only` some, by a backward pass for each output."""
    totals: list[Tangent] = [None] * len(forward.call.leaves)
    seeds = cotangent.split([len(output) for output in forward.outputs])
    for number, (output, seed) in enumerate(zip(forward.outputs, seeds, strict=True)):
        for leaf, grad in forward.pull({number: seed.to(output)}, only=only).items():
            totals[leaf] = grad if (before := totals[leaf]) is None else before + grad
    return totals
