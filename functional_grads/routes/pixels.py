"""A call whose rows are pixels, and the backward passes that share one forward pass of it."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine.call import Call, Segment, nested
from ..engine.chunks import Fold, Sink, index_of
from ..engine.memory import Cost, Meter, keep_freed_pages
from ..engine.passes import Evaluation, Pass
from ..errors import NeedsStatistics, Unsupported, why_not
from ..gram_run import GramRun
from ..indexing import positions
from ..interpreter import Batch
from ..ops import mend_distances
from ..ops.windows import indices
from ..parameter_names import are_parameters
from ..rows.layout import Picks, PixelLayout
from .factored import Vectorised, fold_rows

_CPU_CHUNK_BYTES = 3 * 2**23  # about a last-level cache
_FEWEST_ROWS = 8
_FEW_WEIGHTS = 1024


class Preview(NamedTuple):
    """What one evaluation with no graph shows of the work, before a route is chosen."""

    rows: int
    live: int
    """The most bytes that it held at once. A tangent, or a backward pass, holds about as much."""
    largest: int
    graph: int
    """An upper estimate of the bytes that a graph would keep."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PixelCall(Call):
    """A call whose number of rows only an evaluation shows. The next route may reuse that one."""

    paired_run = GramRun

    mode: str
    pixels: Any = None
    warnings: list[str] = field(default_factory=list, init=False)
    """What it costs that an accelerator has stepped down, for the reverse route to say."""
    spare: list[Pass] = field(default_factory=list, init=False)
    offered: set[type] = field(default_factory=set, init=False)
    """The accelerators that have had their turn, among those that can have it at two places."""

    @property
    @abstractmethod
    def layout(self) -> PixelLayout: ...

    @property
    def is_ragged(self) -> bool:
        """Whether the samples have pixels of their own."""
        return self.split and self.pixels is not None and self.layout.ragged

    @cached_property
    def of_weights(self) -> bool:
        """Whether the rows are for a module's parameters, perhaps among other arguments."""
        tree = self.arguments.tree(self.arguments.differentiated)
        return any(map(are_parameters, tree if isinstance(tree, tuple) else [tree]))

    @cached_property
    def preview(self) -> Preview | None:
        """None for a function that needs its graph, and where it could decide nothing."""
        many_weights = self.of_weights and sum(x.shape.numel() for x in self.leaves) > _FEW_WEIGHTS
        if many_weights or self.warnings or self.arguments.count == 0 or nested():
            return None
        key = Preview, self.signature()
        if key not in self.memo or self.settings.memory is not None:
            self.memo[key] = self._previewed()
        return self.memo[key]

    def _previewed(self) -> Preview | None:
        evaluation, steps = Evaluation(self, [0], vmap_safe=True), list[int]()
        try:
            with Meter(steps.append) as meter:
                outputs, _ = evaluation(*evaluation.primals)
        except (Exception, Unsupported, NeedsStatistics) as error:
            if not isinstance(error, NeedsStatistics) and why_not(error) is None:
                raise
            return None
        largest = meter.main.largest
        return Preview(sum(map(len, outputs)), meter.main.peak, largest, largest * len(steps))

    def columns_pay(self, columns: int, rows: int) -> bool:
        """Reverse mode takes all the samples side by side, and forward mode one by one."""
        return (4 * columns + 32 if len(self.samples) > 1 else columns) < rows

    def require_as_previewed(self, rows: int) -> None:
        """Step down if the function has grown since an earlier call's preview."""
        if self.preview is not None and rows > self.preview.rows:
            self.memo.pop((Preview, self.signature()), None)
            raise Unsupported("`fn` has more outputs than it had")

    def cost_with_graph(self, cost: Cost | None) -> Cost:
        if cost is None and (preview := self.memo.get((Preview, self.signature()))) is not None:
            cost = Cost(0, preview.live + preview.graph)
        return super().cost_with_graph(cost)

    def firsts(self, output: int) -> Sequence[int]:
        """Where each evaluation's rows of an output start, and where the last one's end."""
        picks, (rows, _) = self.layout.picks[output], list(self.layout.groups())[output]
        if isinstance(picks, list):
            return list(accumulate(map(len, picks), initial=rows.start))
        each = (rows.stop - rows.start) // len(self.samples)
        return (
            range(rows.start, rows.stop + 1, each)
            if each
            else [rows.start] * (len(self.samples) + 1)
        )

    def rows_of(self, sample: int) -> Iterator[tuple[slice, slice]]:
        """For each output, a sample's rows among the call's and among its evaluation's own."""
        first = 0
        for output in range(len(self.layout.shapes)):
            start, stop = self.firsts(output)[sample : sample + 2]
            yield slice(start, stop), slice(first, first + stop - start)
            first += stop - start

    def segments(self, rows: slice) -> Iterator[Segment]:
        """Where evaluations differ in their rows, each has segments of its own."""
        every = [self.firsts(output) for output in range(len(self.layout.shapes))]
        if all(isinstance(firsts, range) for firsts in every):
            yield from super().segments(rows)
            return
        for output, firsts in enumerate(every):
            start, stop = max(rows.start, firsts[0]), min(rows.stop, firsts[-1])
            while start < stop:
                sample = bisect_right(firsts, start) - 1
                first, end = firsts[sample], min(stop, firsts[sample + 1])
                pixels = range(start - first, end - first)
                yield Segment(output, range(sample, sample + 1), pixels, first, 0)
                start = end

    def scattered(self, numbers: Sequence[int]) -> Iterator[tuple[Segment, list[int]]]:
        """Any rows, as the pixels of one output and sample at a time, in their order."""
        found: dict[tuple[int, int], list[int]] = defaultdict(list)
        every = [self.firsts(output) for output in range(len(self.layout.shapes))]
        for number in numbers:
            output = next(n for n, firsts in enumerate(every) if number < firsts[-1])
            sample = bisect_right(every[output], number) - 1
            found[sample, output].append(number - every[output][sample])
        for (sample, output), pixels in sorted(found.items()):
            first = every[output][sample]
            yield Segment(output, range(sample, sample + 1), range(0), first, 0), pixels

    def advice(self) -> list[str]:
        """For `explain`, where every backward pass goes through what looks like a whole batch."""
        arguments, count = self.arguments, (*self.layout.outputs[0], 0)[0]
        data = [v for n, v in enumerate(arguments.values) if n not in arguments.wrt]
        batched = any(
            t.shape[:1] == (count,)
            for t in trees.tensors(data) or arguments.differentiated
            if t.ndim > 1 and not t.is_nested
        )
        if self.split or count < 2 or not batched or self.layout.count < 2 * count:
            return []
        return [
            f"each backward pass covers all {count} entries of axis 0; if they are independent "
            f"samples, `in_dims` makes the call up to {count}× cheaper"
        ]

    def rows_each(self, taps: bool, create_graph: bool) -> int:
        """How many rows one evaluation has. Any pass that it takes is kept for the next route."""
        if self.findings.outputs is None:
            if self.preview is not None:
                return self.preview.rows
            self.keep(self.evaluation(0, taps, create_graph))
        return self.layout.count // len(self.samples)

    def evaluation(self, sample: int, taps: bool, create_graph: bool) -> Pass:
        """A sample's forward pass: the one that an earlier route left, if it will do."""
        spare = self.spare.pop() if self.spare else None
        metered = self.settings.memory is not None and torch_private.dispatch_mode_active()
        if spare is not None and spare.samples[0] == sample and not metered:
            factors = any(len(leaf.shape) > 1 for leaf in self.leaves)
            tapped = spare.tape is not None and bool(spare.tape.uses)
            fits = spare.taps == taps or not (factors if taps else tapped)
            if fits and spare.create_graph == create_graph:
                return spare
        del spare
        self.findings.aux.forget([sample])  # they belong to the evaluation that has the rows
        return Pass(self, [sample], taps=taps, vmap_safe=True, create_graph=create_graph)

    def keep(self, forward: Pass) -> None:
        """Leave an evaluation for the next route."""
        self.spare[:] = [forward]

    def forget_evaluations(self) -> None:
        self.spare.clear()


def joined(parts: Sequence[Tensor]) -> Tensor:
    """The outputs' pixels in one tensor, along the last axis."""
    return parts[0] if len(parts) == 1 else torch.cat([p.to(parts[0].device) for p in parts], -1)


def once_each(elements: Tensor, like: Tensor) -> Tensor:
    """Weights for some chosen elements, so that one which `pixels` picks twice counts once."""
    _, places, counts = elements.unique(return_inverse=True, return_counts=True)
    return counts[places].to(like.device, like.dtype).reciprocal()


def pull_rows(forward: Pass, output: int, seeds: Tensor, fold: Fold) -> None:
    """Give `fold` a row for each of `seeds`, `(rows, pixels)`, by a `vmap` of the backward pass."""
    rng, tape = forward.call.rng, forward.tape
    while forward.found.distances:
        mend_distances(forward.found.distances.pop())

    def one_row(seed: Tensor) -> dict[int, Tensor]:
        if tape is not None and tape.listener is not None:
            tape.listener.physical = Batch(range(len(seeds)), rng).unwrap
        return forward.pull({output: seed})

    every_row = torch.func.vmap(one_row, randomness=rng.under_vmap)
    fold_rows(forward, len(seeds), partial(every_row, seeds), fold)


class AcrossPixels(Vectorised):
    """One forward pass for each sample, and a `vmap` of its backward pass for each chunk."""

    probe_rows = 2
    call: PixelCall
    _last: Pass | None = None

    @property
    def uneven(self) -> bool:
        return self.call.split

    def notes(self) -> list[str]:
        return super().notes() + self.call.advice()

    def fastest_rows(self, cost: Cost) -> int | None:
        if self.call.device.type != "cpu" or self.create_graph:
            return None
        return max(_FEWEST_ROWS, _CPU_CHUNK_BYTES // max(1, cost.per_row))

    def prepare(self) -> None:
        if self._last is None:
            keep_freed_pages()
            self._forward(0)

    def _forward(self, sample: int) -> Pass:
        if self._last is None or self._last.samples[0] != sample:
            self._last = None
            self._last = self.call.evaluation(sample, self.taps, self.create_graph)
            self.observe(self._last)
        return self._last

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            self._fill(segment, segment.pixels, sink)

    def fill_some(self, numbers: Sequence[int], sink: Sink) -> None:
        for segment, pixels in self.call.scattered(numbers):
            self._fill(segment, pixels, sink)

    def _fill(self, segment: Segment, pixels: Sequence[int], sink: Sink) -> None:
        for sample in segment.samples:
            first, like = segment.number(sample, 0), self.rows_like
            size = len(pixels) if like is None else like(first + pixels[0])
            for start in range(0, len(pixels), size):
                own = sorted(pixels[start : start + size])
                output = self._forward(sample).outputs[segment.output]
                seeds = torch.zeros(len(own), len(output), dtype=output.dtype, device=output.device)
                seeds.scatter_(1, indices(own, output.device)[:, None], 1)
                fold = sink.open(index_of([first + pixel for pixel in own]))
                pull_rows(self._forward(sample), segment.output, seeds, fold)
                del output


# The `pixels=` option: which elements of a function's result have rows.

_NAME = "pixel_jacobian"


class Choice:
    """The elements that `pixels` chooses, from the shapes of a first result.

    `count` is the number of samples, if they are split.

    Attributes:
        picks: For each leaf that has rows, by its place: the chosen elements of one evaluation's
            flattened leaf.
        shapes: Those leaves' rows' shapes.
        outputs: Their own shapes, in one evaluation.
    """

    def __init__(self, pixels: Any, result: Any, count: int | None) -> None:
        leaves, self._spec = trees.flatten(result)
        self._seen, self._count = _shapes(leaves), count
        self.picks: dict[int, Picks] = {}
        self.shapes: list[torch.Size] = []
        self.outputs: list[torch.Size] = []
        try:
            indices = [...] * len(leaves) if pixels is None else _mirrored(pixels, result)
        except ValueError as error:
            raise ValueError(f"{_NAME}: {error}") from None
        for place, (leaf, index) in enumerate(zip(leaves, indices, strict=True)):
            if isinstance(leaf, Tensor) and leaf.is_complex() and index is not None:
                problem = "`fn` returned a complex tensor. Return torch.view_as_real of it."
                raise TypeError(f"{_NAME}: {problem}")
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and index is not None:
                with torch_private.outside_transforms():  # the picks outlive this evaluation
                    shape, self.picks[place] = self._pick(leaf.shape, index, leaf.device)
                self.shapes.append(shape)
                self.outputs.append(leaf.shape)
        if not self.shapes:
            problem = f"`fn` returned a {type(result).__name__} with no floating-point tensor"
            raise TypeError(f"{_NAME}: {problem} that `pixels` picks, so it has no rows.")

    def of(self, result: Any, sample: int | None) -> list[Tensor]:
        """A vector of the chosen elements for each leaf that has rows.

        Where samples have picks of their own and no one `sample` is meant, it has all elements.
        """
        leaves = trees.flatten(result)[0]
        shapes, seen = _shapes(leaves), self._seen
        if len(shapes) != len(seen) or any(shapes[place] != seen[place] for place in self.picks):
            raise ValueError(
                f"{_NAME}: `fn` returned the shapes {seen} once and {shapes} another time, so its "
                "rows do not stack. Pad its outputs to one shape."
            )
        found = []
        for place, picks in self.picks.items():
            if isinstance(picks, list):
                picks = None if sample is None else picks[sample]
            found.append(
                leaves[place].reshape(-1) if picks is None else leaves[place].reshape(-1)[picks]
            )
        return found

    def by_output(self, parts: list[Any]) -> Any:
        """One value for each leaf that has rows, in the result's tree."""
        by_place = dict(zip(self.picks, parts, strict=True))
        return self._spec.unflatten(map(by_place.get, range(self._spec.num_leaves)))

    def _pick(
        self, shape: torch.Size, index: Any, device: torch.device
    ) -> tuple[torch.Size, Picks]:
        count = self._count
        if count is not None:
            if shape and shape[0] != 1:
                raise ValueError(
                    f"{_NAME}: with `in_dims`, `fn` sees one-sample batches, but it returned the "
                    f"shape {tuple(shape)}. Keep a batch axis of length one in front."
                )
            shape = torch.Size([count, *shape[1:]])
        if index is ...:
            return shape, None
        picked = positions(index, shape, "pixels")
        if count is None:
            return picked.shape, picked.flatten().to(device)
        each = shape[1:].numel()
        samples, own = picked.flatten() // max(each, 1), (picked % max(each, 1)).to(device)
        counts = samples.bincount(minlength=count)
        whole = picked.shape[:1] == (count,) and (counts == counts[:1]).all()
        if (whole or _starts_with_a_mask(index)) and (samples.diff() >= 0).all():
            if whole and (own == own[:1]).all():
                return picked.shape, own[0].flatten() if count else own.new_zeros(
                    own.shape[1:].numel()
                )
            return picked.shape, list(own.flatten().split(counts.tolist())) or own.flatten()
        raise ValueError(
            f"{_NAME}: with `in_dims`, `pixels` must leave the batch axis whole and first, as "
            "fg.at[:, 3, 7] does, or be a boolean mask, such as attention_mask.bool(). To choose "
            "samples, index the inputs."
        )


def _starts_with_a_mask(index: Any) -> bool:
    first = index[0] if isinstance(index, tuple) and index else index
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, bool) or str(getattr(first, "dtype", "")).endswith("bool")


def _shapes(leaves: list[Any]) -> list[torch.Size | None]:
    return [leaf.shape if isinstance(leaf, Tensor) else None for leaf in leaves]


def _mirrored(pixels: Any, result: Any) -> list[Any]:
    """An index for each leaf. A tuple mirrors a tuple of outputs, and is an index into a tensor."""
    if isinstance(result, Tensor):
        return [pixels]
    branches = trees.children(result) or []

    def is_index(option: Any) -> bool:
        keyed = isinstance(result, Mapping) and isinstance(option, (tuple, list))
        return keyed or (isinstance(option, (tuple, list)) and len(option) != len(branches))

    if pixels is None or is_index(pixels) or trees.children(pixels) is None:
        return [pixels] * len(trees.flatten(result)[0])
    own = trees.mirror(pixels, trees.one_level(result), "pixels")
    return [
        i for index, (_, child) in zip(own, branches, strict=True) for i in _mirrored(index, child)
    ]
