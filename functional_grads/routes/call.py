"""A function, its arguments, and which of its outputs have rows: what every route works on."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private, trees
from ..engine import Settings
from ..engine.job import Job
from ..interpreter import AutogradState, Context, RetryFlags, RNGState
from ..interpreter.batch_norm import Statistics
from ..rows import Layout
from .arguments import Arguments
from .auxiliary import Aux


class Segment(NamedTuple):
    """A rectangle of rows: some pixels of one output, for some samples."""

    output: int
    samples: range
    pixels: range
    first: int
    """The number of the output's first row."""
    per_sample: int

    def number(self, sample: int, pixel: int) -> int:
        return self.first + sample * self.per_sample + pixel


class Problem(Job):
    """Rows are numbered by output, then by sample, then by pixel. A loss is one pixel."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        settings: Settings,
        memo: dict[Hashable, Any],
        has_aux: bool,
        randomness: str,
    ) -> None:
        self.fn, self.settings, self.memo, self.has_aux = fn, settings, memo, has_aux
        self.autograd_state, self.flags = AutogradState(), RetryFlags()
        arguments = arguments.saveable()
        self.arguments, self.leaves = arguments, arguments.leaves()
        self.device = self.leaves[0].device
        self.split = arguments.count is not None
        """Whether `fn` sees one-sample batches."""
        devices = {tensor.device for tensor in arguments.tensors()}
        self.rng = RNGState(devices, randomness if self.split else "same")
        self.statistics = Statistics() if self.split else None
        self.independent = False
        """Whether a reduction relies on one sample moving one row only."""
        self.closed: dict[int, Tensor] = {}
        self.reached = False
        self.measured: set[Hashable] = set()
        self.offset: int | None = None
        """The rows that came before, if this is one batch of many."""
        self.aux = Aux(self.split)

    @abstractmethod
    def outputs(self, result: Any) -> list[Tensor]:
        """The elements of one evaluation's result that have rows: a vector for each output, or a
        loss as it is."""

    def layout_of(
        self, shapes: Sequence[torch.Size], by_output: Callable[[list[Any]], Any] | None = None
    ) -> Layout:
        tree = self.arguments.tree
        template = tree([self.arguments.values[place] for place in self.arguments.wrt])
        if by_output is None:
            return Layout(self.leaves, template, tree, shapes, offset=self.offset)
        return Layout(self.leaves, template, tree, shapes, by_output, self.offset)

    def context(self, **options: Any) -> Context:
        return Context(
            self.autograd_state, self.rng, flags=self.flags, statistics=self.statistics, **options
        )

    def evaluate(self, context: Context, values: Sequence[Any]) -> tuple[Any, Any]:
        """`fn`'s result and its aux, from the arguments' leaves."""
        result = context.call(self.fn, *self.arguments.unflatten(values))
        if not self.has_aux:
            return result, None
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"{self.settings.owner}: with has_aux=True, `fn` must return a pair "
                f"(result, aux), but it returned a {type(result).__name__}."
            )
        return result[0], result[1]

    def segments(self, rows: slice) -> Iterator[Segment]:
        samples = self.arguments.count or 1
        for output, (own, _) in enumerate(self.layout.groups()):
            start, stop = (
                max(rows.start, own.start) - own.start,
                min(rows.stop, own.stop) - own.start,
            )
            each = (own.stop - own.start) // samples
            while start < stop:
                sample, pixel = divmod(start, each)
                whole = 0 if pixel else (stop - start) // each
                pixels = range(each) if whole else range(pixel, min(each, pixel + stop - start))
                taken = range(sample, sample + max(whole, 1))
                yield Segment(output, taken, pixels, own.start, each)
                start += len(taken) * len(pixels)

    def require_reached(self, finished: bool) -> None:
        """Rows of zeros from a function that ignores its argument are a slip, not a result.

        Before the end, a later sample may still reach it, unless the slip is plain to see.
        """
        if self.reached or not self.layout.count:
            return
        storages = {torch_private.storage_id(self.arguments.values[p]) for p in self.arguments.wrt}
        if finished or not storages.isdisjoint(map(torch_private.storage_id, self.closed.values())):
            raise ValueError(
                f"{self.settings.owner}: the result of `fn` does not depend on the argument "
                "that `argnums` picks. If `fn` calls model(x), call f(params, x) instead, with "
                "`f` from make_pure; also look for a detach() or no_grad on the way."
            )

    def signature(self) -> Hashable:
        arguments = self.arguments
        shapes = [(tensor.shape, tensor.dtype) for tensor in arguments.tensors()]
        autocast = self.autograd_state.autocast.values()
        return *shapes, *arguments.axes, *arguments.wrt, *autocast, self.device

    @property
    def inputs(self) -> list[Tensor]:
        return self.arguments.tensors()

    def with_inputs(self, inputs: list[Tensor]) -> Problem:
        twin = copy.copy(self)
        twin.arguments = self.arguments.with_tensors(inputs)
        twin.aux, twin.closed = Aux(self.split), {}
        return twin


def detached(value: Any) -> Any:
    """A leaf that the function may mark or fill in without touching the caller's."""
    if isinstance(value, Tensor):
        return value.detach()
    return trees.map_tensors(Tensor.detach, value) if isinstance(value, (list, tuple)) else value
