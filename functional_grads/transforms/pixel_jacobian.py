"""One gradient for each output element: `torch.func.jacrev` or `jacfwd` of the user's function.

Top to bottom: the options, the order of the routes, the two general routes, and the accelerators.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import trees
from ..cones import cone_routes, structure_routes
from ..engine.arguments import Argnums, checked_argnums, flattened
from ..engine.call import Call, Reductions, Route, Routes, nested
from ..engine.chunks import Sink, chunks
from ..engine.driver import Run
from ..engine.memory import Cost
from ..engine.options import ChunkSize, Memory, Reduce, Settings, unpack
from ..engine.passes import Evaluation, Pass, Result
from ..errors import Disagreement, NeedsStatistics, Unsupported, refusable
from ..forward.adjoints import Tangent
from ..forward.batched_columns import batched_routes
from ..forward.columns import Forward
from ..forward.dual import dual_routes
from ..forward.guards import GuardedEvaluation, forward_level
from ..forward.summed import summed_routes
from ..forward.tangent_basis import as_tangents, basis, columns_needed, size_of
from ..forward.transposed import Transposed
from ..interpreter import DefaultAutogradMode, innermost
from ..narrow import narrow_routes
from ..ops import mend_distances
from ..routes.loop import Loop
from ..routes.pixels import AcrossPixels, Choice, PixelCall, joined
from ..rows.layout import PixelLayout
from .per_sample_grad import AcrossSamples, SamplesEvaluation, SamplesPass
from .transform import Args, Kwargs, P, Transform

_NAME = "pixel_jacobian"
_ONE_JACREV = 2**27  # bytes; more rows than fill this are faster in chunks that stay in the cache
_FEW_CHUNKS = 3  # each chunk of `jacfwd` evaluates `fn` again


def pixel_jacobian(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    pixels: Any = None,
    in_dims: Any = None,
    mode: Literal["auto", "forward", "reverse"] = "auto",
    reduce: Reduce = None,
    has_aux: bool = False,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform[P, Any]:
    """Each output element's gradient. `pixel_jacobian(fn, pixels=index)(x)` is the loop

        [torch.autograd.grad(pixel, x, retain_graph=True) for pixel in fn(x)[index].flatten()]

    with the shapes of `torch.func.jacrev`: `(*fn(x)[index].shape, *leaf.shape)` for each leaf.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Conv2d(3, 2, 3, padding=1))
        >>> x = torch.randn(1, 3, 8, 8)
        >>> fg.pixel_jacobian(f, pixels=fg.at[:, :, 3, 7])(params, x)["weight"].shape
        torch.Size([1, 2, 2, 3, 3, 3])
        >>> fg.pixel_jacobian(f, reduce=fg.reduce.norm())(params, x).shape
        torch.Size([1, 2, 8, 8])

    Args:
        fn: Any function that returns a tensor or a tree of them.
        argnums: The positional argument to differentiate, or a tuple of them.
        pixels: Any index into the output; None is all of it. For a tree it mirrors the tree, with
            None to skip a leaf. A function of the call's arguments may give it, as for a padding
            mask that changes with the batch.
        in_dims: Declares the samples independent, as in `per_sample_grad`; `fn` then sees
            one-sample batches, and a batched leaf loses its own batch axis in the result.
            `pixels` must leave the batch axis whole, or be a boolean mask.
        mode: `"forward"`, `"reverse"`, or `"auto"` for the cheaper one that is known to be right.
        reduce: What to keep of the rows: one of `fg.reduce`, or a dict of them.
        has_aux: Whether `fn` returns `(output, aux)`. The transform then gives `(result, aux)`.
        chunk_size: Rows at once, or columns in forward mode. None is all of them, and `"auto"`
            follows `memory`.
        memory: The budget for `"auto"`, above inputs and result: bytes, or a size like `"2GB"`.
            None takes half of what is free.
        progress: Whether to show a bar. None shows one once the work runs long.
    """
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f'{_NAME}: `mode` is {mode!r}. Pass "auto", "forward" or "reverse".')
    unpack(reduce, _NAME)
    argnums = checked_argnums(argnums, _NAME)
    options = {"pixels": pixels, "in_dims": in_dims, "mode": mode, "reduce": reduce}
    return PixelJacobian(pixel_jacobian, fn, settings, argnums=argnums, **options, has_aux=has_aux)


class PixelJacobian(Transform[P, Any]):
    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        options = dict(self._options)
        argnums, in_dims = options.pop("argnums"), options.pop("in_dims")
        arguments = flattened(_NAME, args, kwargs, argnums, in_dims, split=in_dims is not None)
        if callable(options["pixels"]):
            options["pixels"] = options["pixels"](*args, **kwargs)
        return Pixels.of(self._fn, arguments, settings=self._settings, **options)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pixels(PixelCall):
    """A row for each chosen element. Whichever pass first evaluates `fn` shows which they are."""

    def side_by_side(self, samples: Sequence[int], **options: Any) -> Pass:
        return SamplesPass(self, samples, **options)

    def reference(self) -> Route:
        return Loop(self)

    def routes(self, reductions: Reductions, create_graph: bool) -> Routes:
        """Forward mode, reverse mode and the loop, each after the accelerators that precede it."""

        def before(general: type[Route]) -> Routes:
            for accelerator, precedes in ACCELERATORS:
                if precedes is general:
                    yield from accelerator(self, reductions, create_graph)

        self.offered.clear()
        self.warnings.clear()
        yield from before(Jacfwd)
        plain = not create_graph and Transposed not in self.offered
        if plain and self.preview is not None and _may_go_forward(self, reductions):
            yield Jacfwd(self, reductions)
        yield from before(Jacrev)
        if AcrossPixels not in self.offered:  # what has stopped that `vmap` would stop this one
            yield Jacrev(self, create_graph)
        yield from before(Loop)
        self.findings.aux.forget([0])
        self.forget_evaluations()
        yield Loop(self, create_graph, warns=not self.findings.warned)

    @cached_property
    def layout(self) -> PixelLayout:
        if self.findings.outputs is None:
            with DefaultAutogradMode():
                Pass(self, [0], create_graph=nested())
        choice = self.findings.outputs
        rows = self.layout_of(choice.shapes, choice.by_output)
        common = {own.name: getattr(rows, own.name) for own in fields(rows)}
        picks = list(choice.picks.values())
        return PixelLayout(**common, outputs=choice.outputs, picks=picks, split=self.split)

    def outputs(self, result: Any) -> list[Tensor]:
        if self.findings.outputs is None:
            self.findings.outputs = Choice(self.pixels, result, self.arguments.count)
        context = innermost()
        return self.findings.outputs.of(result, None if context is None else context.sample)

    def signature(self) -> Hashable:
        return super().signature(), _NAME, repr(trees.map_tensors(Tensor.size, self.pixels))


# The general routes


class Jacrev(Route):
    """Reverse mode: `jacrev` of a chunk's pixels, or of all of them where they are few."""

    name = "vectorised"

    def __init__(self, call: Pixels, create_graph: bool) -> None:
        self.call, self.create_graph = call, create_graph
        self._all: list[Tensor] | None = None

    def jacrev(self, samples: range, chosen: slice, chunk_size: int | None = None) -> list[Tensor]:
        """Each leaf's `(samples, pixels, *leaf.shape)` rows, for the `chosen` pixels.

        Several samples run under `vmap`. They cannot mix there, so the Jacobian of their sum holds
        each one's own.
        """
        call, several = self.call, len(samples) > 1
        call.forget_evaluations()
        call.findings.aux.forget(samples)
        kind = SamplesEvaluation if several else Evaluation
        evaluation = kind(call, samples, vmap_safe=True, create_graph=self.create_graph)

        def pixels(*leaves: Tensor) -> tuple[Tensor, Result]:
            outputs, aux = evaluation(*leaves)
            for node in evaluation.survey(outputs, leaves).distances:
                mend_distances(node)
            own = joined(outputs)[..., chosen]
            call.require_as_previewed(own.shape[-1])
            return own.sum(0) if several else own, (outputs, aux)

        every_leaf = tuple(range(len(call.leaves)))
        jacobian = torch.func.jacrev(pixels, every_leaf, has_aux=True, chunk_size=chunk_size)
        try:
            with refusable():
                parts, (outputs, aux) = evaluation.under_func(jacobian)
        except (Disagreement, NeedsStatistics):
            raise Unsupported("the samples take different branches, or share statistics") from None
        evaluation.note(outputs, aux)
        parts = parts if self.create_graph else map(Tensor.detach, parts)
        return [part.transpose(0, 1) if several else part.unsqueeze(0) for part in parts]

    def prepare(self) -> None:
        """Few rows take one evaluation, and `fill` then hands them on."""
        if self._all is None and _fits_one_jacrev(self.call):
            size = self.call.settings.chunk_size
            size = size if isinstance(size, int) and not self.call.split else None
            self._all = self.jacrev(self.call.samples, slice(None), size)

    def own_size(self, run: Run) -> int | None:
        self.prepare()
        return None if self._all is None else max(1, run.layout.count)

    def fill(self, rows: slice, sink: Sink) -> None:
        call = self.call
        apart = call.is_ragged or (call.split and call.arguments.obstacle() is not None)
        for segment in call.segments(rows):
            for own in [range(n, n + 1) for n in segment.samples] if apart else [segment.samples]:
                start = list(call.rows_of(own.start))[segment.output][1].start
                chosen = slice(start + segment.pixels.start, start + segment.pixels.stop)
                if self._all is None:
                    parts = self.jacrev(own, chosen)
                else:
                    parts = [part[own.start : own.stop, chosen] for part in self._all]
                first = segment.number(own.start, segment.pixels.start)
                fold = sink.open(slice(first, first + len(own) * len(segment.pixels)))
                for leaf, part in enumerate(parts):
                    fold.add(leaf, call.leaves[leaf].rows(part.flatten(0, 1)))
                fold.close()

    def notes(self) -> list[str]:
        return ["dense rows, from `torch.func.jacrev`", *self.call.advice()]


class Jacfwd(Forward):
    """Forward mode: `jacfwd` of a chunk of the inputs, under guards that keep it to reverse mode's
    meaning. The reductions take their columns from the Jacobian, if that fits the budget."""

    def __init__(self, call: Pixels, reductions: Reductions) -> None:
        super().__init__(call, reductions, create_graph=False)
        self._open: tuple[int, Tensor] | None = None
        self._first: tuple[int, Tensor] | None = None

    def jacfwd(self, sample: int, tangents: Sequence[Tangent]) -> Tensor:
        """A sample's `(k, pixels)` columns, along each leaf's `(k, *leaf.shape)` tangents."""
        call, count = self.call, max(len(v) for v in tangents if v is not None)
        call.findings.aux.forget([sample])
        evaluation = GuardedEvaluation(call, [sample], vmap_safe=True)

        def pixels(step: Tensor) -> tuple[Tensor, Result]:
            pairs = zip(evaluation.primals, tangents, strict=True)
            given = ((x, x.new_zeros(count, *x.shape) if v is None else v) for x, v in pairs)
            outputs, aux = evaluation(*(x + torch.tensordot(step.to(v), v, 1) for x, v in given))
            call.require_as_previewed(len(own := joined(outputs)))
            return own, (outputs, aux)

        start = torch.zeros(count, dtype=call.layout_of([]).wide, device=call.device)
        jacobian = torch.func.jacfwd(pixels, has_aux=True, randomness="same")
        with forward_level(), refusable():
            columns, (outputs, aux) = jacobian(start)
        evaluation.note([], aux)
        if not columns.sum().isfinite():
            raise Unsupported("a tangent meets a slope that reverse mode may mask")
        if self._first is None or self._first[0] != sample:
            self._first = sample, joined(outputs).detach()
        elif not torch.equal(joined(outputs), self._first[1]):
            raise Unsupported("`fn` gives another result each time")
        return columns.detach().T

    def jacobian(self, sample: int) -> Tensor:
        """All of a sample's columns."""
        call, leaves = self.call, self.call.leaves
        like = torch.empty((), dtype=call.layout_of([]).wide, device=call.device)

        def work(inputs: slice) -> Tensor:
            units = basis(inputs, size_of(leaves), like)
            return self.jacfwd(sample, as_tangents(units, leaves, range(len(leaves))))

        if self._open is None or self._open[0] != sample:
            self._open, size = None, _columns_at_once(call)
            try:
                parts = chunks(range(self.columns), size, work, call.settings, "column")
                self._open = sample, joined([columns.T for _, columns in parts]).T
            except Unsupported as refusal:
                call.memo[Jacfwd] = str(refusal)
                raise
        return self._open[1]

    def begin(self) -> None:
        super().begin()
        if reason := _why_not_jacfwd(self.call, self.asked):
            raise Unsupported(reason)
        if self.call.findings.outputs is None and _holds_jacobian(self.call):
            self.jacobian(0)  # this evaluation shows the layout too

    def push(self, sample: int, tangents: Sequence[Tangent]) -> Tensor:
        if not _holds_jacobian(self.call):
            return self.jacfwd(sample, tangents)
        leaves, jacobian = self.call.leaves, self.jacobian(sample)
        parts = zip(leaves, tangents, jacobian.split([size_of([x]) for x in leaves]), strict=True)
        terms = [x.matrices(v).flatten(1).to(own) @ own for x, v, own in parts if v is not None]
        return sum(terms[1:], terms[0])

    def column_cost(self, afresh: bool) -> Cost:
        cost = _cost_of_jacfwd(self.call, holds := _holds_jacobian(self.call))
        if not holds:
            return cost
        fixed = cost.fixed + _columns_at_once(self.call) * cost.per_row
        return Cost(fixed, 2 * self.call.layout.wide.itemsize * self.rows)

    def notes(self) -> list[str]:
        return [f"{self.columns} column{'s' * (self.columns != 1)}, from `torch.func.jacfwd`"]


def _fits_one_jacrev(call: PixelCall) -> bool:
    """Whether one call of `jacrev` can take all the rows, for all the samples."""
    size, preview = call.settings.chunk_size, call.preview
    if preview is None or call.settings.memory is not None or call.is_ragged:
        return False
    rows = preview.rows * len(call.samples)
    if call.split and (call.arguments.obstacle() or (isinstance(size, int) and size < rows)):
        return False
    row_bytes = sum(leaf.nbytes for leaf in call.leaves)
    return 0 < rows * (max(2 * preview.live, preview.graph) + 4 * row_bytes) <= _ONE_JACREV


def _may_go_forward(call: PixelCall, reductions: Reductions) -> bool:
    """Without a preview, a forward route finds out for itself whether it pays."""
    if call.mode != "auto" or call.preview is None:
        return call.mode != "reverse"
    return call.columns_pay(columns_needed(reductions, call.leaves)[0], call.preview.rows)


def _cost_of_jacfwd(call: PixelCall, with_jacobian: bool) -> Cost:
    """The memory for the evaluation, and for each column of a chunk."""
    assert call.preview is not None
    rows, live, largest, _ = call.preview
    jacobian = rows * sum(leaf.nbytes for leaf in call.leaves)
    return Cost(live + 2 * jacobian * with_jacobian, live + 3 * largest)


def _jacfwd_fits(call: PixelCall, with_jacobian: bool) -> bool:
    peak = call.budget.peak(_cost_of_jacfwd(call, with_jacobian), 1)
    return peak <= call.budget.room_for(peak)


_holds_jacobian = partial(_jacfwd_fits, with_jacobian=True)


def _columns_at_once(call: PixelCall) -> int:
    return call.budget.size(size_of(call.leaves), _cost_of_jacfwd(call, _holds_jacobian(call)))


def _why_not_jacfwd(call: PixelCall, reductions: Reductions) -> str | None:
    if columns_needed(reductions, call.leaves)[0] < size_of(call.leaves):
        return "the reductions need only some directions"
    if call.preview is None or any(leaf.dtype.is_complex for leaf in call.leaves):
        return "`jacfwd` takes a few real inputs, of a function that needs no graph"
    return call.memo.get(Jacfwd) if _jacfwd_fits(call, False) else "a column does not fit"


# The accelerators


def _dual_numbers(call: Pixels, reductions: Reductions, create_graph: bool) -> Routes:
    """One column takes 2.6 evaluations on dual numbers, and 3.5 under `jacfwd`."""
    if len(call.samples) == 1:
        yield from dual_routes(call, reductions, create_graph)


def _transposed_pass(call: Pixels, reductions: Reductions, create_graph: bool) -> Routes:
    """Columns of any function whose backward pass is linear."""
    if Transposed not in call.offered and _may_go_forward(call, reductions):
        call.offered.add(Transposed)
        yield Transposed(call, reductions, create_graph)


def _transposed_for_many_chunks(call: Pixels, reductions: Reductions, create_graph: bool) -> Routes:
    """One graph serves every chunk of columns, if it fits: a long simulation's may not."""
    if create_graph or not _may_go_forward(call, reductions) or _why_not_jacfwd(call, reductions):
        return
    assert call.preview is not None
    many = size_of(call.leaves) > _FEW_CHUNKS * _columns_at_once(call)
    if many and call.preview.graph <= call.budget.room_for(call.preview.graph):
        yield from _transposed_pass(call, reductions, create_graph)


def _shared_forward_pass(call: Pixels, reductions: Reductions, create_graph: bool) -> Routes:
    """Backward passes under `vmap` from one graph of plain autograd, with weights as factors."""
    if AcrossPixels in call.offered:
        return
    call.offered.add(AcrossPixels)
    across: type[AcrossPixels] | type[AcrossSamples] = AcrossPixels
    if call.split and call.arguments.obstacle() is None and not call.is_ragged:
        most = max(shape[1:].numel() for shape in call.layout.shapes)
        across = AcrossSamples if most <= (call.arguments.count or 0) else AcrossPixels
    if not (create_graph or call.warnings):
        yield across(call, taps=True)
    route = across(call, taps=False, create_graph=create_graph)
    route.warning = call.warnings[-1] if call.warnings and call.pixels is None else None
    yield route


def _shared_for_weights_or_many_chunks(
    call: Pixels, reductions: Reductions, create_graph: bool
) -> Routes:
    """`jacrev` makes dense rows, and evaluates `fn` again for each chunk."""
    one_chunk = call.settings.chunk_size is None and not (call.warnings or call.is_ragged)
    if (call.of_weights and not create_graph) or not (one_chunk or _fits_one_jacrev(call)):
        yield from _shared_forward_pass(call, reductions, create_graph)


ACCELERATORS: list[tuple[Callable[..., Routes], type[Route]]] = [
    (structure_routes, Jacfwd),  # `diagonal` and `sparse`, by colouring or probes
    (batched_routes, Jacfwd),  # columns and sums of many samples, side by side
    (summed_routes, Jacfwd),  # `sum`, by one backward pass
    (_dual_numbers, Jacfwd),
    (cone_routes, Jacfwd),  # a pixel's backward pass covers only its receptive field
    (_transposed_for_many_chunks, Jacfwd),
    (_transposed_pass, Jacrev),  # where the guards of `jacfwd` refuse
    (narrow_routes, Jacrev),  # pixels that are combinations of a small tensor's elements
    (_shared_for_weights_or_many_chunks, Jacrev),
    (_shared_forward_pass, Loop),  # where `torch.func` cannot follow `fn`
]
"""Each yields its routes for a call, if it has any, and has the general route that it precedes."""
