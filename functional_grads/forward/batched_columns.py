"""Samples side by side for the routes that take one evaluation after another.

A column, or a sum of rows, costs the same for a sample alone as within a batch. Only Python and
the weights' traffic would be paid again for each sample, so a group of them is one evaluation.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..engine.call import Reductions, Route, Routes
from ..engine.memory import measure
from ..engine.passes import Pass
from ..errors import Disagreement, NeedsStatistics, Unsupported, refusable
from ..interpreter import Batch, Context
from ..routes.pixels import PixelCall
from ..rows.layout import PixelLayout
from .dual import dual_routes
from .summed import Summed, only_sums
from .tangent_basis import columns_needed, size_of
from .transposed import Transposed

_ROW_SAVING = 4
_GRAPHS = 8
"""The budget that a sample may take, in graphs of its forward pass. A transposed one is a few."""


def batched_routes(call: PixelCall, reductions: Reductions, create_graph: bool) -> Routes:
    """The forward and summed routes on groups of samples, where those share all the leaves."""
    arguments = call.arguments
    shared = all(arguments.axes[place] is None for place in arguments.wrt)
    if create_graph or len(call.samples) < 2 or not shared or arguments.obstacle() is not None:
        return
    common = {own.name: getattr(call, own.name) for own in fields(PixelCall) if own.init}
    passes = 1 if only_sums(reductions) else columns_needed(reductions, call.leaves)[0]
    if passes >= size_of(call.leaves):  # whole rows, which a cone or the narrow point may beat
        passes *= _ROW_SAVING
    common.update(has_aux=False, mode="auto")
    yield from SampleGroups(**common, each=call, passes=passes).routes(reductions, create_graph)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleGroups(PixelCall):
    """The rows of `each`, where `samples` are groups of its samples under `vmap`.

    The differentiated leaves are shared, so a product with a tangent keeps the samples apart.
    """

    each: PixelCall
    passes: int
    """What the route costs, in passes. Reverse mode is better for samples with no more rows."""
    groups: list[range] = field(default_factory=list)

    def routes(self, reductions: Reductions, create_graph: bool) -> Routes:
        """No route takes an estimate, whose values would depend on the groups."""
        direct = columns_needed(reductions, self.leaves)[1]
        if only_sums(reductions):
            yield Summed(self, create_graph)
        elif direct and self.each.mode != "reverse" and all(r.exact for r in reductions):
            yield from dual_routes(self, reductions, create_graph)
            yield Transposed(self, reductions, create_graph)

    @property
    def samples(self) -> range:
        if not self.groups:
            count, (nbytes, rows) = len(self.each.samples), self._one_sample()
            if rows <= self.passes:
                raise Unsupported(f"{self.passes} passes cost as much as {rows} rows")
            most = self.budget.room_for(_GRAPHS * nbytes * count) // max(_GRAPHS * nbytes, 1)
            if most < 2:
                raise Unsupported("two samples do not fit in the memory")
            size = -(-count // -(-count // most))
            self.groups.extend(range(n, min(n + size, count)) for n in range(0, count, size))
        return range(len(self.groups))

    def _one_sample(self) -> tuple[int, int]:
        """The bytes of one sample's forward pass, and its rows."""
        each, key = self.each, (SampleGroups, self.each.signature())
        if key not in self.memo or self.settings.memory is not None:
            nbytes = measure(partial(Pass, each, [0])).fixed
            self.memo[key] = nbytes, -(-each.layout.count // len(each.samples))
        return self.memo[key]

    def signature(self) -> Hashable:
        return self.each.signature(), len(self.samples)

    @property
    def layout(self) -> PixelLayout:
        return self.each.layout

    def firsts(self, output: int) -> Sequence[int]:
        firsts = self.each.firsts(output)
        return [*(firsts[self.groups[group].start] for group in self.samples), firsts[-1]]

    def outputs(self, result: Any) -> list[Tensor]:
        return result

    def reference(self) -> Route:
        return self.each.reference()

    def rows_each(self, taps: bool, create_graph: bool) -> int:
        groups = len(self.samples)
        return self.layout.count // groups

    def context(self, **options: Any) -> Context:
        """Forward mode transposes backward passes, so it needs forms whose own have derivatives."""
        twice = options.get("create_graph") or not only_sums(self.reductions)
        return super().context(**options | {"vmap_safe": True, "create_graph": twice})

    def evaluate(self, context: Context, values: Sequence[Any]) -> tuple[Any, Any]:
        """Samples that disagree on a branch, as padded and unpadded texts do, go in turn."""
        assert context.sample is not None
        group, context.sample = self.groups[self.samples[context.sample]], None
        waiting: list[Sequence[int]] = [group]
        found: list[tuple[Sequence[int], list[Tensor]]] = []
        while waiting:
            samples = waiting.pop()
            try:
                found.append((samples, self._side_by_side(context, values, samples)))
            except Disagreement as disagreement:
                waiting += disagreement.groups(samples)
            except NeedsStatistics:
                raise Unsupported("a BatchNorm takes the whole batch's statistics") from None
        numbers = [sample for samples, _ in found for sample in samples]
        outputs = [torch.cat(own) for own in zip(*(own for _, own in found), strict=True)]
        if numbers != list(group):
            order = sorted(range(len(numbers)), key=numbers.__getitem__)
            outputs = [output[order] for output in outputs]
        return [self._rows(n, output, group) for n, output in enumerate(outputs)], None

    def _side_by_side(
        self, context: Context, values: Sequence[Any], samples: Sequence[int]
    ) -> list[Tensor]:
        """Each output, as `(samples, pixels)`. The aux values go to the findings."""
        arguments, aux = self.arguments, list[Any]()
        each = replace(self.each, fn=self.fn, arguments=arguments)

        def one_sample(data: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            context.batch = Batch(samples, self.rng)
            result, extra = each.evaluate(context, [data.get(n, v) for n, v in enumerate(values)])
            aux[:] = trees.flatten(extra)
            return each.outputs(result), [leaf for leaf in aux[0] if isinstance(leaf, Tensor)]

        live = any(
            values[n].requires_grad for n, axis in enumerate(arguments.axes) if axis is not None
        )
        data = arguments.stacked(arguments.of_samples(samples, detach=not live))
        try:
            with refusable():
                every_sample = torch.func.vmap(one_sample, randomness=self.rng.under_vmap)
                outputs, tensors = every_sample(data)
        finally:
            context.batch = None
        if each.has_aux:
            if not all(isinstance(leaf, (Tensor, int, float, str, type(None))) for leaf in aux[0]):
                raise Unsupported("the aux values hold an object that is not a pytree")
            stacked, own = iter(tensors), [values[place] for place in arguments.wrt]
            leaves = [next(stacked) if isinstance(leaf, Tensor) else leaf for leaf in aux[0]]
            self.findings.close_over(context.survey(tensors, own).closed)
            self.findings.aux.record(samples, leaves, aux[1], create_graph=False)
        return outputs

    def _rows(self, number: int, output: Tensor, group: range) -> Tensor:
        picks = self.layout.picks[number]
        if not isinstance(picks, list):
            return output.flatten()
        starts = range(0, output.numel(), output.shape[1])
        return output.flatten()[torch.cat([picks[n] + starts[n - group.start] for n in group])]
