"""One gradient for each sample: a `vmap` of one sample's loss, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from ..engine import coupling
from ..engine.arguments import Argnums, checked_argnums, flattened
from ..engine.call import Call, Reductions, Route, Routes, Segment, nested
from ..engine.chunks import Sink, index_of
from ..engine.memory import Cost, keep_freed_pages
from ..engine.options import ChunkSize, Memory, Reduce, Settings, unpack
from ..engine.passes import Evaluation, Pass, Result
from ..errors import Disagreement, Unsupported
from ..gram_run import GramRun
from ..interpreter import Batch
from ..reduce.measures import Dot, Norm
from ..reduce.totals import Sum
from ..routes.factored import Vectorised, fold_rows
from ..routes.groups import InGroups, Picked, checked_ids
from ..routes.loop import Loop
from ..rows import Layout
from .transform import Args, Kwargs, P, Transform

_NAME = "per_sample_grad"
_PLAIN = (Tensor, bool, int, float, complex, str, torch.Size, type(None))
_FEW_TRIES, _SAMPLES_FOR_A_TRY, _LARGE_GROUP = 6, 4, 8
"""Each split throws a pass away. After so many, only a large group is worth another `vmap`."""


_ALONE, _CALLS_ALONE = "calls left whose samples run one at a time", 32
"""After so many calls, `vmap` is tried again: the data may have changed."""


def per_sample_grad(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    in_dims: Any = ...,
    reduce: Reduce = None,
    has_aux: bool = False,
    randomness: Literal["different", "same", "error"] = "different",
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
    groups: Tensor | Callable[..., Tensor] | None = None,
) -> Transform[P, Any]:
    """Each sample's gradient. `per_sample_grad(fn)(params, x, y)` is the loop

        [grad(fn)(params, x[i : i + 1], y[i : i + 1]) for i in range(len(x))]

    with the rows stacked. A shared leaf's rows are `(B, *leaf.shape)`, and a batched one's are
    `(B, *sample.shape)`: for axis 0, the input's own shape.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 2))
        >>> def loss(params, x, y):
        ...     return torch.nn.functional.cross_entropy(f(params, x), y)
        >>> x, y = torch.randn(5, 3), torch.randint(2, (5,))
        >>> fg.per_sample_grad(loss)(params, x, y)["weight"].shape
        torch.Size([5, 2, 3])
        >>> fg.per_sample_grad(loss, reduce=fg.reduce.norm())(params, x, y).shape
        torch.Size([5])

    Args:
        fn: Ordinary batched code that returns one element for a one-sample batch.
        argnums: The positional argument to differentiate, or a tuple of them.
        in_dims: As in `vmap`, plus `"items"` for a list with one entry for each sample. Left out,
            a lone argument is batched; otherwise the first is shared and every other tensor is
            batched on axis 0. Keyword tensors are always batched on axis 0.
        reduce: What to keep of the rows: one of `fg.reduce`, or a dict of them.
        has_aux: Whether `fn` returns `(loss, aux)`. The transform then gives `(result, aux)`,
            with the samples' aux joined on a leading axis of length one, and otherwise stacked.
        randomness: Whether samples get `"different"` random draws, the `"same"`, or an `"error"`.
        chunk_size: Samples at once. None is all of them, and `"auto"` follows `memory`.
        memory: The budget for `"auto"`, above inputs and result: bytes, or a size like `"2GB"`.
            None takes half of what is free.
        progress: Whether to show a bar. None shows one once the work runs long.
        groups: A `(B,)` tensor of integer ids, or a function of the call's arguments that returns
            one. There is then a row for each distinct id, in ascending order: the sum of its
            samples' rows. Aux values stay one for each sample.
    """
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    if randomness not in ("different", "same", "error"):
        raise ValueError(
            f'{_NAME}: `randomness` is {randomness!r}. Pass "different", "same" or "error".'
        )
    unpack(reduce, _NAME)
    argnums = checked_argnums(argnums, _NAME)
    options = {"in_dims": in_dims, "reduce": reduce, "has_aux": has_aux, "randomness": randomness}
    return PerSampleGrad(per_sample_grad, fn, settings, argnums=argnums, groups=groups, **options)


class PerSampleGrad(Transform[P, Any]):
    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        options = dict(self._options)
        argnums, in_dims = options.pop("argnums"), options.pop("in_dims")
        groups, options["settings"] = options.pop("groups"), self._settings
        arguments = flattened(_NAME, args, kwargs, argnums, in_dims, split=True, shared=shared)
        if groups is None:
            return Losses.of(self._fn, arguments, **options)
        given = groups(*args, **kwargs) if callable(groups) else groups
        ids = checked_ids(given, arguments.count or 0)
        return GroupLosses.of(self._fn, arguments, sample_ids=ids, **options)


class SamplesEvaluation(Evaluation):
    """`vmap` of `fn` on one sample. Its primals and outputs have the samples on axis 0.

    Each sample gets a view of the weights to itself, and samples cannot mix under `vmap`. So one
    backward pass from the sum of their losses leaves each sample's gradient in its own view.
    """

    def primal(self, place: int) -> Tensor:
        value, axis = self.values[place], self.call.arguments.axes[place]
        if isinstance(axis, int):
            return value.movedim(axis, 0)
        return value.expand(len(self.samples), *value.shape)

    def leaves_for_autograd(self) -> list[Tensor]:
        """Each primal is a view of its own already."""
        return [t if t.requires_grad else t.requires_grad_() for t in self.primals]

    def __call__(self, *primals: Tensor) -> Result:
        call, count = self.call, len(self.call.leaves)

        stacked = call.arguments.stacked(self.values)

        def one_sample(*data: Tensor) -> Result:
            batch = self.context.batch = Batch(self.samples, call.rng)
            values = list(self.values)
            for place, own in zip(stacked, data, strict=True):
                values[place] = own
            # `vmap` would wrap the weights just so, after a slow walk over them as a pytree.
            result = self.run(values, [*map(batch.wrap, primals[:count]), *primals[count:]])
            if not all(isinstance(leaf, _PLAIN) for leaf in self.aux):  # it may hide tensors
                raise Unsupported("the aux values hold an object that is not a pytree")
            return result

        every_sample = torch.func.vmap(one_sample, randomness=call.rng.under_vmap)
        with self.open_context(None):
            return every_sample(*stacked.values())


class SamplesPass(SamplesEvaluation, Pass):
    """Such an evaluation that has run, with its backward pass."""


class AcrossSamples(Vectorised):
    """One `vmap` of `fn` for a chunk, split where its samples disagree, and one backward pass for
    each element of a sample's result."""

    @property
    def uneven(self) -> bool:
        """Only a value that Python has seen can give a sample shapes of its own."""
        return bool(self.looped)

    def prepare(self) -> None:
        if self.call.settings.memory is None:
            keep_freed_pages()
        shapes = self.call.layout.shapes
        self.rows_per_pass = max(1, min((shape[1:].numel() for shape in shapes), default=1))

    def fill(self, rows: slice, sink: Sink) -> None:
        for segment in self.call.segments(rows):
            alone = list(segment.samples) if self._expects_disagreement() else []
            for forward in () if alone else self._passes(segment, alone):
                output = forward.outputs[segment.output]
                for pixel in segment.pixels:
                    if segment.per_sample == 1:
                        seeds = torch.ones_like(output)
                    else:
                        seeds = torch.zeros_like(output)
                        seeds[:, pixel].fill_(1)
                    index = index_of([segment.number(sample, pixel) for sample in forward.samples])
                    keep = pixel != segment.pixels[-1]
                    backward = partial(forward.pull, {segment.output: seeds}, keep)
                    fold_rows(forward, len(seeds), backward, sink.open(index))
                del forward, output, backward
            if alone:
                self.in_turn = True
                Loop(self.call, self.create_graph).fill_samples(segment, alone, sink)
                if not self.call.findings.alone and 2 * len(alone) > len(segment.samples):
                    self.call.memo[_ALONE] = _CALLS_ALONE

    def _expects_disagreement(self) -> bool:
        """Whether most samples of a recent call ran alone. It is asked once for a call."""
        call = self.call
        if call.findings.alone is None:
            left = call.memo.get(_ALONE, 0) if call.settings.memory is None else 0
            call.findings.alone, call.memo[_ALONE] = left > 0, max(0, left - 1)
        return call.findings.alone

    def _passes(self, segment: Segment, alone: list[int]) -> Iterator[Pass]:
        """Forward passes of samples that agree. Those that agree with few others go in `alone`."""
        options = {"taps": self.taps, "vmap_safe": True, "create_graph": self.create_graph}
        waiting: list[Sequence[int]] = [segment.samples]
        tries = max(_FEW_TRIES, len(segment.samples) // _SAMPLES_FOR_A_TRY)
        while waiting:
            # Under a budget, dense rows may not fit where factors do.
            if len(waiting) > tries and self.call.settings.memory is None:
                few = {sample for own in waiting if len(own) < _LARGE_GROUP for sample in own}
                few.update(alone)
                alone[:] = [sample for sample in segment.samples if sample in few]
                waiting, tries = [own for own in waiting if len(own) >= _LARGE_GROUP], 0
                if not waiting:
                    break
            group = waiting.pop()
            # Those that agree with the first sample to the end cost what it costs.
            if self.rows_like is not None:
                size = max(1, self.rows_like(segment.number(group[0], 0)) // self.rows_per_pass)
                group, later = group[:size], group[size:]
                waiting += [later] if later else []
            try:
                found = [self.call.side_by_side(group, **options)]
            except Disagreement as disagreement:
                self.splits.add(disagreement.operation)
                tries -= 1
                waiting += reversed(disagreement.groups(group))
            else:
                self.observe(found[0])
                yield found.pop()


def factors(call: Call, reductions: Reductions, create_graph: bool) -> Routes:
    """A weight's rows stay the two factors that its operation saw, and are not multiplied out."""
    if not create_graph or _factors_keep_graph(call, reductions):
        yield AcrossSamples(call, taps=True, create_graph=create_graph)


def _factors_keep_graph(call: Call, reductions: Reductions) -> bool:
    plain = (
        isinstance(r, (Dot, Sum)) or (type(r) is Norm and r.metric is None) for r in reductions
    )
    shared = any(call.arguments.axes[place] is None for place in call.arguments.wrt)
    return type(call) is Losses and shared and all(plain) and not nested()


ACCELERATORS = [factors]


class Losses(Call):
    """A row for each sample's loss."""

    paired_run = GramRun

    def side_by_side(self, samples: Sequence[int], **options: Any) -> Pass:
        return SamplesPass(self, samples, **options)

    def reference(self) -> Route:
        return Loop(self)

    def routes(self, reductions: Reductions, create_graph: bool) -> Routes:
        if (obstacle := self.arguments.obstacle()) is None:
            for accelerator in ACCELERATORS:
                yield from accelerator(self, reductions, create_graph)
            yield AcrossSamples(self, taps=False, create_graph=create_graph)
        yield Loop(self, create_graph, obstacle)

    @cached_property
    def layout(self) -> Layout:
        return self.layout_of([torch.Size([self.arguments.count or 0])])

    def outputs(self, result: Any) -> list[Tensor]:
        if not isinstance(result, Tensor):
            pair = isinstance(result, (tuple, list)) and len(result) == 2 and not self.has_aux
            remedy = "For (loss, aux), pass has_aux=True." if pair else "Return the loss alone."
            if isinstance(result, float):
                remedy = "Drop the .item() or float(), which cuts the graph."
            problem = f"`fn` returned a {type(result).__name__}, not a tensor."
            self.refuse(TypeError, f"{problem} {remedy}")
        if result.numel() != 1:
            self.refuse(
                ValueError,
                f"`fn` returned the shape {tuple(result.shape)} for a one-sample batch, but a "
                "gradient needs one element. Sum or average it; for a gradient of each element, "
                "use pixel_jacobian with `in_dims`.",
            )
        if not result.is_floating_point():
            problem = f"`fn` returned a tensor of {result.dtype}."
            self.refuse(TypeError, f"{problem} Return a real floating-point loss.")
        return [result]

    def family(self) -> tuple[Hashable, list[int]] | None:
        pairs = zip(self.arguments.values, self.arguments.axes, strict=True)
        kinds, sizes = list[Any](self.autograd_state.autocast.values()), []
        if self.arguments.obstacle() is not None:
            return None
        for value, axis in pairs:
            if isinstance(value, Tensor):
                kinds.append((value.shape if axis is None else axis, value.dtype, value.device))
                sizes += [] if axis is None else [value.numel() // len(self.samples)]
        return (*kinds, *self.arguments.wrt), sizes

    def cost_with_graph(self, cost: Cost | None) -> Cost:
        dense = super().cost_with_graph(cost)
        if cost is None or not (ACCELERATORS and _factors_keep_graph(self, self.reductions)):
            return dense
        return Cost(4 * self.layout.row_bytes, min(dense.per_row, 8 * cost.per_row))

    def review(self, afresh: bool = False) -> None:
        coupling.review(self, afresh)

    def adds_up(self, tolerance: float) -> bool | None:
        return coupling.adds_up(self, tolerance)


class _PickedLosses(Picked, Losses):
    """Some samples' losses, whose rows are then added up by group."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupLosses(Losses):
    """A row for each group's losses together."""

    sample_ids: Tensor

    @cached_property
    def ids(self) -> Tensor:
        """Each row's."""
        return self.sample_ids.unique()

    @cached_property
    def members(self) -> list[list[int]]:
        """Each row's samples."""
        rows = self.sample_ids.unique(return_inverse=True)[1].tolist()
        found: list[list[int]] = [[] for _ in set(rows)]
        for sample, row in enumerate(rows):
            found[row].append(sample)
        return found

    @cached_property
    def layout(self) -> Layout:
        return self.layout_of([torch.Size([len(self.members)])])

    def reference(self) -> Route:
        samples = self._ungrouped()
        return InGroups(samples.reference(), samples, self.members)

    def routes(self, reductions: Reductions, create_graph: bool) -> Routes:
        samples = self._ungrouped()
        return (
            InGroups(r, samples, self.members) for r in samples.routes(reductions, create_graph)
        )

    def segments(self, rows: slice) -> Iterator[Segment]:
        samples = self._ungrouped()
        samples.picked[:] = [sample for members in self.members[rows] for sample in members]
        return samples.segments(slice(0, len(samples.picked)))

    def signature(self) -> Hashable:
        return super().signature(), tuple(map(len, self.members))

    def family(self) -> None:
        return None

    def cost_with_graph(self, cost: Cost | None) -> Cost:
        each = super().cost_with_graph(None)
        return each._replace(per_row=each.per_row * max(map(len, self.members), default=1))

    def adds_up(self, tolerance: float) -> bool | None:
        return self._ungrouped().adds_up(tolerance)

    def _ungrouped(self) -> _PickedLosses:
        same = {field.name: getattr(self, field.name) for field in fields(Call)}
        largest = max(map(len, self.members), default=1)
        return _PickedLosses(**same, picked=list(self.samples), largest=largest)
